"""A tar archive's members, listed and read where they lie. Nothing is extracted."""

import io
import logging
import os
import posixpath
import re
import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import xxhash

from tokenmill.core.schema import ArchiveMember, Input
from tokenmill.errors import TokenmillError
from tokenmill.storage.compression import COMPRESSIONS, decompress
from tokenmill.values import plural

log = logging.getLogger(__name__)

_SHORT_SUFFIXES = {"tgz": "gzip", "tbz": "bz2", "tbz2": "bz2", "txz": "xz", "tzst": "zstd"}
_NAME = re.compile(rf"\.(?:tar|tar\.({'|'.join(COMPRESSIONS)})|({'|'.join(_SHORT_SUFFIXES)}))(?:#\d+)?\Z")
_STEP = 1 << 18


def _suffix(url: str) -> re.Match[str] | None:
    return _NAME.search(url.partition("::")[0].lower())


def is_tar(file: Input) -> bool:
    """Whether the file's name says that it is an archive. One inside another is not opened."""
    return not file.member and is_tar_name(file.url)


def is_tar_name(url: str) -> bool:
    return bool(_suffix(url))


def _compression(archive: Input) -> str | None:
    found = _suffix(archive.url)
    return (COMPRESSIONS | _SHORT_SUFFIXES).get(found[1] or found[2]) if found else None


class _Unpacked:
    """A compressed archive's own bytes. Going forward is cheap, and going back starts again."""

    def __init__(self, file: BinaryIO, archive: Input) -> None:
        self._file, self._archive, self._position = file, archive, 0
        self._rewind()

    def _rewind(self) -> None:
        archive = self._archive
        self._chunks = decompress(self._file, archive.url, archive.size, _compression(archive), _STEP)
        self._start, self._held = 0, b""

    def seek(self, position: int) -> None:
        self._position = position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        if self._position < self._start:
            self._rewind()
        parts, end = [], self._position + size
        while self._position < end:
            if part := self._held[self._position - self._start : end - self._start]:
                parts.append(part)
                self._position += len(part)
            elif chunk := next(self._chunks, b""):
                self._start, self._held = self._start + len(self._held), chunk
            else:
                break
        return b"".join(parts)


def unpacked(file: BinaryIO, archive: Input) -> BinaryIO:
    """The archive without its compression. Members that share this are read in one pass."""
    return cast(BinaryIO, _Unpacked(file, archive)) if _compression(archive) else file


class MemberStream(io.RawIOBase):
    """One member of an unpacked archive, as a file of its own."""

    def __init__(self, archive: BinaryIO, offset: int, size: int) -> None:
        self._archive, self._offset, self._size, self._position = archive, offset, size, 0

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        self._archive.seek(self._offset + self._position)
        data = self._archive.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        """A reader that jumps about should copy a member of a compressed archive first."""
        return not isinstance(self._archive, _Unpacked)


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` would silently pass over a damaged header, and with it a member."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None


def _headers(stream: BinaryIO, url: str) -> Iterator[tarfile.TarInfo]:
    try:
        # Reading on past an end mark finds the members of archives that were joined with `cat`.
        with tarfile.TarFile(
            fileobj=stream, tarinfo=_StrictHeader, ignore_zeros=True, encoding="utf-8", errors="replace"
        ) as archive:
            end = 0
            while header := archive.next():
                if header.size < 0 or archive.offset <= end:
                    raise tarfile.ReadError("a member has a negative size")
                end = archive.offset
                cast(Any, archive).members.clear()  # It would keep every header.
                yield header
            if archive.offset == end:
                raise tarfile.ReadError("it has no end mark")
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise TokenmillError(
            f"{url} is damaged, cut short or not a tar archive ({error}). "
            "Fetch it again, or give it its true suffix, such as .tar.gz."
        ) from None


def read_members(file: BinaryIO, archive: Input) -> Iterator[tuple[str, int, BinaryIO]]:
    """Each file's path in the archive, its size and its content, in one pass."""
    stream = unpacked(file, archive)
    for header in _headers(stream, archive.url):
        if header.isfile():
            content = cast(BinaryIO, MemberStream(stream, header.offset_data, header.size))
            yield posixpath.normpath(f"/{header.name.lstrip('/')}"), header.size, content


def _content_version(member: MemberStream) -> str:
    hasher = xxhash.xxh3_128()
    while chunk := member.read(_STEP):
        hasher.update(chunk)
    return hasher.hexdigest()


def list_members(file: BinaryIO, archive: Input, left_out: dict[str, str] | None = None) -> list[Input]:
    """An archive's files, each named as if the archive were a folder.

    A compressed archive has to be read to be listed, so its members' versions are hashes of their content.
    `left_out` is given the members that cannot be read, each with the reason.
    """
    stream, compressed = unpacked(file, archive), bool(_compression(archive))
    folder, chain, outer = archive.url.partition("::")
    members: dict[str, Input] = {}
    links, replaced = [], []
    for header in _headers(stream, archive.url):
        url = folder + posixpath.normpath(f"/{header.name.lstrip('/')}") + chain + outer
        if header.issparse():
            raise TokenmillError(f"{url} is stored as a sparse file. Unpack the archive, and read that.")
        if header.isfile():
            offset, size = header.offset_data, header.size
            version = f"{archive.version}+{offset}"
            if compressed:
                version = _content_version(MemberStream(stream, offset, size))
            if url in members:
                replaced.append(url)
            member = ArchiveMember(archive, offset, compressed)
            members[url] = Input(url, size, version, ranges=archive.ranges and not compressed, member=member)
        elif not header.isdir():
            links.append(url)
    if links:
        message = "Not reading %s, such as %s. To store what links lead to, give tar -h --hard-dereference."
        log.warning(message, plural(len(links), "link"), links[0])
    if replaced:
        message = "Not reading %s that a later one of the same name replaces, such as %s."
        log.warning(message, plural(len(replaced), "member"), replaced[0])
    if left_out is not None:
        left_out |= dict.fromkeys(links, "link") | dict.fromkeys(replaced, "replaced")
    return list(members.values())
