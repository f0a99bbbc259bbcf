"""A remote file read at any offset, directly or through a bounded cache on local disk.

Every process of a user on a machine shares the cache. An entry is named by its file's version, appears
whole or not at all, and is removed when it is the least recently used and the cache is over its size.
"""

import io
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.core.paths import cache_directory
from tokenmill.core.schema import Input, digest
from tokenmill.errors import explain_os_errors
from tokenmill.storage.blob import Blob
from tokenmill.storage.folder import again_if_stale, locked, unique
from tokenmill.storage.remote.filesystem import fetcher
from tokenmill.values import parse_size

BLOCK = 4 << 20
_LOCKS = 64
_ABANDONED_SECONDS = 3600  # A draft that has not grown for this long was left by a killed process.
_added = 0  # bytes that this process has put in the cache since it last trimmed it


def _trim(directory: str, incoming: int) -> None:
    """Listing the cache is slow, so each trim leaves room for a sixteenth of it to be added."""
    global _added
    limit = parse_size(os.environ.get("TOKENMILL_CACHE_SIZE", "16GiB"), "TOKENMILL_CACHE_SIZE")
    if _added and _added + incoming <= limit // 16:
        _added += incoming
        return
    _added, entries = incoming, again_if_stale(partial(_entries, directory))
    excess = sum(size for _, size, _ in entries) + max(incoming, limit // 16) - limit
    for used, size, path in sorted(entries):
        being_written = path.endswith(".part") and time.time() - used < _ABANDONED_SECONDS
        if excess > 0 and size and not being_written:
            with suppress(FileNotFoundError):
                os.unlink(path)  # A process on this machine that has it open can still read it.
            excess -= size


def _entries(directory: str) -> list[tuple[float, int, str]]:
    """Each file's time of last use, its size and its path."""
    entries = []
    for entry in os.scandir(directory):
        with suppress(FileNotFoundError):
            entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    return entries


class RemoteBlob(Blob):
    def __init__(self, file: Input) -> None:
        self._file, self._key = file, digest(file)
        self.url, self.size, self.version = file.url, file.size, file.version
        self._through_cache = False

    def use_cache(self) -> None:
        self._through_cache = True

    def _download(self, start: int, end: int) -> Iterator[bytes]:
        fetch = fetcher(self._file)
        with explain_os_errors():
            yield from (fetch(at, min(at + 4 * BLOCK, end)) for at in range(start, end, 4 * BLOCK))

    def _entry(self, start: int, end: int) -> io.FileIO:
        """Open the cache's copy of a range, after downloading it if it is absent."""
        directory = cache_directory("blocks")
        path = f"{directory}/{self._key}-{start}-{end}"
        with suppress(FileNotFoundError):
            return _opened(path, end - start)
        # One download for all the processes that want an entry at the same time.
        stripe = f"{directory}/{(int(self._key[:4], 16) + start // BLOCK) % _LOCKS}"
        os.makedirs(directory, exist_ok=True)
        with locked(f"{stripe}.lock"):
            with suppress(FileNotFoundError):
                return _opened(path, end - start)
            _trim(directory, end - start)
            draft = f"{path}.{unique()}.part"
            try:
                with open(draft, "wb") as file:
                    file.writelines(self._download(start, end))
                entry = io.FileIO(draft)
                os.replace(draft, path)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft)
            return entry

    def _read_block(self, out: Array, offset: int) -> int:
        """Read no further than the end of the block that holds `offset`, and return the count of bytes."""
        start = offset - offset % BLOCK
        with self._entry(start, min(start + BLOCK, self.size)) as entry:
            return os.preadv(entry.fileno(), (out.data,), offset - start)

    def read_into(self, out: Array, offset: int) -> None:
        rest = out.reshape(-1).view(np.uint8)
        if offset + len(rest) > self.size:
            raise self.damaged("it is too short")
        if not self._through_cache:
            for data in self._download(offset, offset + len(rest)):
                rest[: len(data)] = np.frombuffer(data, np.uint8)
                rest = rest[len(data) :]
        while len(rest):
            with explain_os_errors():
                got = again_if_stale(partial(self._read_block, rest, offset))
            rest, offset = rest[got:], offset + got

    def chunks(self, size: int = 4 * BLOCK) -> Iterator[Array]:
        return super().chunks(size)

    def mapped(self) -> Array:
        return _map(self) if self.size else np.empty(0, np.uint8)


def _opened(path: str, size: int) -> io.FileIO:
    entry = io.FileIO(path)
    if os.fstat(entry.fileno()).st_size != size:  # as after a power cut
        entry.close()
        raise FileNotFoundError(path)
    os.utime(entry.fileno())
    return entry


@lru_cache(128)
def _map(blob: RemoteBlob) -> Array:
    with explain_os_errors(), again_if_stale(partial(blob._entry, 0, blob.size)) as entry:
        return np.frombuffer(mmap.mmap(entry.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
