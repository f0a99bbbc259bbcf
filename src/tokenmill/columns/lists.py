"""The directory in which a machine keeps lists that it can make again: views' documents, and fitted rows."""

import mmap
import os
import re
import time
from contextlib import AbstractContextManager, suppress
from typing import IO, Any

from tokenmill.storage.blob import checksum
from tokenmill.storage.folder import again_if_stale, locked, private_temporary, unique

_KEPT_SECONDS, _KEPT_BYTES = 7 * 24 * 3600, 4 * 10**9
_IN_USE_SECONDS = 600  # The other ranks of a run may still be about to open a file this young.
_NAME = re.compile(r"[0-9a-f]{16,}\.(view|rows)(\.[0-9a-f]+)?(\.draft)?")
SEAL_BYTES = 16


def list_path(name: str) -> str:
    return os.path.join(os.environ.get("TOKENMILL_VIEWS") or os.path.join(private_temporary(), "views"), name)


def making(path: str) -> AbstractContextManager[Any]:
    """The right to make a list. Lists share a few locks, because a lock's file cannot safely be removed."""
    directory, name = os.path.split(path)
    os.makedirs(directory, exist_ok=True)
    return locked(os.path.join(directory, f"{name[:2]}.lock"))


def draft_path(path: str) -> str:
    """A name that no other machine writes to, since a shared disk's locks may hold only within one machine."""
    return f"{path}.{unique()}.draft"


def seal(file: IO[bytes]) -> None:
    """End a file with the checksum of all that it holds."""
    file.seek(0)
    file.write(checksum(iter(lambda: file.read(1 << 20), b"")).encode())


def map_sealed(path: str) -> mmap.mmap:
    """A damaged file is as good as none, so it too raises FileNotFoundError."""
    return again_if_stale(lambda: _map_sealed(path))


def _map_sealed(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size - SEAL_BYTES
        chunks = (file.read(min(1 << 20, size - at)) for at in range(0, size, 1 << 20))
        if size < 8 or checksum(chunks).encode() != file.read():
            raise FileNotFoundError(path)
        with suppress(OSError):
            os.utime(file.fileno())
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def remove_unused(directory: str, needed: int) -> None:
    """Keep the most recently used files that fit beside a new one. A process can still read one that it maps."""
    found = []
    for entry in os.scandir(directory):
        with suppress(OSError):  # Another process or machine may be removing it.
            if _NAME.fullmatch(entry.name):
                found.append((time.time() - entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for age, size, path in sorted(found):
        needed += size
        if age > _KEPT_SECONDS or (needed > _KEPT_BYTES and age > _IN_USE_SECONDS):
            with suppress(FileNotFoundError):
                os.unlink(path)
