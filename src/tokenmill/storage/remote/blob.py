"""A remote file read at any offset, directly or through the cache on local disk."""

import mmap
import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import IO, TypeVar

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.core.schema import Input, digest
from tokenmill.errors import explain_os_errors
from tokenmill.storage.blob import Blob
from tokenmill.storage.cache import BLOCKS
from tokenmill.storage.remote.filesystem import fetcher

T = TypeVar("T")
BLOCK = 4 << 20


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

    def _cached(self, start: int, end: int, read: Callable[[int], T]) -> T:
        """Pass `read` the descriptor of the cache's copy of a range, which is downloaded if it is absent."""

        def read_if_whole(entry: IO[bytes]) -> T:
            if os.fstat(entry.fileno()).st_size != end - start:  # as after a power cut
                raise FileNotFoundError(entry.name)
            return read(entry.fileno())

        def download(entry: IO[bytes]) -> None:
            entry.writelines(self._download(start, end))

        with explain_os_errors():
            return BLOCKS.find_or_make(f"{self._key}-{start}-{end}", read_if_whole, download)

    def _read_block(self, out: Array, offset: int) -> int:
        """Read no further than the end of the block that holds `offset`, and return the count of bytes."""
        start = offset - offset % BLOCK
        end = min(start + BLOCK, self.size)
        return self._cached(start, end, lambda entry: os.preadv(entry, (out.data,), offset - start))

    def read_into(self, out: Array, offset: int) -> None:
        rest = out.reshape(-1).view(np.uint8)
        if offset + len(rest) > self.size:
            raise self.damaged("it is too short")
        if not self._through_cache:
            for data in self._download(offset, offset + len(rest)):
                rest[: len(data)] = np.frombuffer(data, np.uint8)
                rest = rest[len(data) :]
        while len(rest):
            got = self._read_block(rest, offset)
            rest, offset = rest[got:], offset + got

    def chunks(self, size: int = 4 * BLOCK) -> Iterator[Array]:
        return super().chunks(size)

    def mapped(self) -> Array:
        return _map(self) if self.size else np.empty(0, np.uint8)


@lru_cache(128)
def _map(blob: RemoteBlob) -> Array:
    mapped = blob._cached(0, blob.size, lambda entry: mmap.mmap(entry, 0, access=mmap.ACCESS_READ))
    return np.frombuffer(mapped, np.uint8)
