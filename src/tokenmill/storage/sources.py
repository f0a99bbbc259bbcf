"""Input files: listing them with their versions, and opening the version that was listed."""

import glob
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, BinaryIO, NamedTuple, cast

from tokenmill.core.schema import Input
from tokenmill.errors import TokenmillError
from tokenmill.storage import is_url, locate
from tokenmill.storage.blob import local_version
from tokenmill.storage.remote import transport


class Listing(NamedTuple):
    how: str  # "file", "folder", "glob", or "card" for the files that a Hub dataset lists, in its order
    root: str  # names that begin with a dot are hidden only below this
    files: list[Input]


def _local(path: str) -> Input:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise TokenmillError(f"{path} is not a regular file. Save it to one, so that a build can resume.")
    try:
        path.encode()
    except UnicodeError:
        raise TokenmillError(f"The name of {path} is not valid UTF-8. Rename the file.") from None
    return Input(path, status.st_size, local_version(status))


def _walk(directory: str, parents: tuple[str, ...] = ()) -> Iterator[Input]:
    if (real := os.path.realpath(directory)) in parents:  # a link that leads back up
        return
    with os.scandir(directory) as found:
        entries = [entry for entry in found if not entry.name.startswith(".")]
    if parents and os.path.isdir(f"{directory}/.tokenmill"):  # an earlier output
        return
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, (*parents, real))
        elif entry.is_file() or entry.is_symlink():
            yield _local(entry.path)


def list_files(source: str, **hub_options: str | None) -> Listing:
    """The files of a file, folder or glob. Only a glob's listing can be empty of its own accord."""
    path = locate(source)
    if is_url(path):
        return transport(path).list_files(path, **(hub_options if path.startswith("hf://") else {}))
    if os.path.isdir(path):
        return Listing("folder", path, list(_walk(path)))
    if os.path.lexists(path):
        return Listing("file", path, [_local(path)])
    if not glob.has_magic(source):
        raise TokenmillError(f"{source} does not exist. Give a file, a folder or a glob.")
    # The working directory is no part of the pattern, whatever characters its name has.
    files: list[Input] = []
    for match in map(locate, glob.glob(os.path.expanduser(source.removeprefix("file://")), recursive=True)):
        if not os.path.isdir(match):
            files.append(_local(match))
        elif "**" not in source and not os.path.isdir(f"{match}/.tokenmill"):
            files.extend(_walk(match))
    return Listing("glob", os.path.commonpath([file.url for file in files] or ["/"]), files)


def open_inputs(
    files: Sequence[Input],
    wanted: Callable[[int, BinaryIO], Iterable[tuple[int, int]]],
    slots: int,
    ahead: int,
) -> Iterator[AbstractContextManager[BinaryIO]]:
    """Each file in turn. Remote ones download the `wanted` ranges up to `ahead` bytes early, across files."""
    early: dict[int, Any] = {}
    try:
        for number, file in enumerate(files):
            if not is_url(file.url):
                yield open_input(file)
                continue
            from tokenmill.storage.remote.stream import RemoteStream

            room = ahead
            for later, upcoming in enumerate(files[number : number + 2 * slots], number):
                if room > 0 and later not in early and is_url(upcoming.url):
                    early[later] = RemoteStream(upcoming, slots, ahead)
                    early[later].expect(partial(wanted, later))
                room -= upcoming.size
            early[number].ready()
            yield early.pop(number)
    finally:
        for stream in early.values():
            stream.close()


@contextmanager
def open_input(file: Input) -> Iterator[BinaryIO]:
    """The file as it was listed. It is checked before reading and after, so versions never mix."""
    if is_url(file.url):
        from tokenmill.storage.remote.stream import RemoteStream

        with RemoteStream(file, 1, 1 << 20) as remote:
            yield cast(BinaryIO, remote)
        return
    with open(file.url, "rb") as stream:
        _check(file, stream)
        try:
            yield stream
        except TokenmillError:  # a change explains any damage better
            _check(file, stream)
            raise
        _check(file, stream)


def _check(file: Input, stream: BinaryIO) -> None:
    status = os.fstat(stream.fileno())
    if (status.st_size, local_version(status)) != (file.size, file.version):
        raise TokenmillError(
            f"{file.url} changed during the build. Once nothing writes to it, run again with --update."
        )
