"""A stored file that is read at any offset. However many there are, few are open at a time."""

import io
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike

from tokenmill.arrays import Array
from tokenmill.errors import TokenmillError

# Together well under the usual limit of 1,024 descriptors; a map holds one too.
_OPEN_FILES, _OPEN_MAPS = 384, 192
_CHUNK = 1 << 20


class Blob(ABC):
    url: str
    size: int
    version: str  # changes whenever the content does

    @abstractmethod
    def read_into(self, out: Array, offset: int) -> None:
        """Fill a contiguous array with the bytes at `offset`."""

    @abstractmethod
    def mapped(self) -> Array:
        """The whole file as bytes, paged in as they are touched."""

    def read(self, dtype: DTypeLike, offset: int, count: int) -> Array:
        if offset + count * np.dtype(dtype).itemsize > self.size:
            raise self.damaged("it is too short")
        out = np.empty(count, dtype)
        self.read_into(out, offset)
        return out

    def head(self, count: int) -> bytes:
        return self.read(np.uint8, 0, min(count, self.size)).tobytes()

    def chunks(self, size: int = _CHUNK) -> Iterator[Array]:
        for offset in range(0, self.size, size):
            yield self.read(np.uint8, offset, min(size, self.size - offset))

    def use_cache(self) -> None:  # noqa: B027
        """Expect many small reads, so that a remote file is worth keeping on local disk."""

    def damaged(self, why: str) -> TokenmillError:
        return TokenmillError(f"{self.url} is damaged: {why}. Restore it from a copy, or build it again.")


class _Descriptor:
    """Closes when the last user lets go, so one thread's eviction cannot end another's read."""

    def __init__(self, path: str) -> None:
        self.file = io.FileIO(path)
        self.number = self.file.fileno()

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()


def local_version(status: os.stat_result) -> str:
    # The change time too: tools such as `cp -p` put a modification time back.
    return f"{status.st_mtime_ns}-{status.st_ctime_ns}"


class LocalBlob(Blob):
    def __init__(self, path: str) -> None:
        status = os.stat(path)
        self.url, self.size, self._modified = path, status.st_size, status.st_mtime_ns
        self.version = local_version(status)

    def read_into(self, out: Array, offset: int) -> None:
        descriptor = _descriptor(self)
        got = os.preadv(descriptor.number, (out,), offset)  # type: ignore[arg-type]
        if got != out.nbytes:
            if not got:
                raise self.damaged("it is too short")
            self.read_into(out.reshape(-1).view(np.uint8)[got:], offset + got)  # one call moves under 2 GiB

    def mapped(self) -> Array:
        return _map(self) if self.size else np.empty(0, np.uint8)

    def reopen(self) -> _Descriptor:
        try:
            descriptor = _Descriptor(self.url)
        except OSError as error:
            raise TokenmillError(f"{self.url} cannot be read: {error.strerror}.") from None
        status = os.fstat(descriptor.number)
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise TokenmillError(f"{self.url} has changed since its dataset was opened. Open it again.")
        return descriptor


_descriptor = lru_cache(_OPEN_FILES)(LocalBlob.reopen)


@lru_cache(_OPEN_MAPS)
def _map(blob: LocalBlob) -> Array:
    descriptor = blob.reopen()
    return np.frombuffer(mmap.mmap(descriptor.number, 0, access=mmap.ACCESS_READ), np.uint8)
