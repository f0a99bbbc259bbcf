"""Many ranges of many local files, copied in one call.

The files are mapped, but this process never touches the maps: it would be killed if a file had been cut short.
The kernel copies from them with Linux's process_vm_readv, which reports that as an error.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.errors import TokenmillError
from tokenmill.storage.blob import LocalBlob
from tokenmill.storage.watch import ChangeWatch

_MOST_MAPS = 1 << 14  # A quarter of Linux's usual limit for a process.
_RANGES_A_CALL = 1024  # Linux's IOV_MAX.
_VECTOR_BYTES = 16  # A struct iovec is an address and a size.
_MAP_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None)
_address, _size, _int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
# Python's own mmap keeps a descriptor open for each map, and a process has too few for thousands of shards.
_libc.mmap.argtypes, _libc.mmap.restype = (_address, _size, _int, _int, _int, ctypes.c_long), _address
_libc.munmap.argtypes = (_address, _size)
if _readv := getattr(_libc, "process_vm_readv", None):
    _readv.argtypes, _readv.restype = (_int, _address, _size, _address, _size, _size), ctypes.c_ssize_t


def _kernel_copies() -> bool:
    """Other systems lack the call, and some containers forbid it."""
    byte = np.zeros(1, np.uint8)
    vector = np.array([byte.ctypes.data, 1], np.int64)
    return bool(_readv) and _readv(os.getpid(), vector.ctypes.data, 1, vector.ctypes.data, 1, 0) == 1  # type: ignore[misc]


def worth_mapping(blobs: Sequence[LocalBlob]) -> bool:
    """Files that cannot all be in memory are better read plainly: their page tables would grow without end."""
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    return len(blobs) <= _MOST_MAPS and sum(blob.size for blob in blobs) <= memory and _kernel_copies()


def _unmap(maps: list[tuple[int, int]]) -> None:
    for address, size in maps:
        _libc.munmap(address, size)


class Copy(NamedTuple):
    """Ranges that are ready to be copied into one array."""

    sources: Array  # A row for each range: its address and its size.
    places: Array  # Likewise, with its offset in the array.
    files: list[int]
    size: int


class MappedFiles:
    """Maps each file when it is first needed. The maps last as long as this object, and belong to its process."""

    def __init__(self, blobs: Sequence[LocalBlob]) -> None:
        self._blobs, self._watch, self._process = blobs, ChangeWatch(blobs), os.getpid()
        self._addresses = np.zeros(len(blobs), np.int64)
        self._maps: list[tuple[int, int]] = []
        weakref.finalize(self, _unmap, self._maps).atexit = False

    def _map(self, number: int) -> None:
        blob = self._blobs[number]
        try:
            descriptor = blob.reopen()
        except TokenmillError:
            return  # The batch that needs this file reads it plainly, and then says what is wrong.
        address = _libc.mmap(None, blob.size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor.number, 0)
        if address != _MAP_FAILED:
            self._maps.append((address, blob.size))
            self._addresses[number] = address

    def prepare(self, files: Array, offsets: Array, places: Array, sizes: Array, edges: Array) -> list[Copy]:
        """Each range is a file's number, an offset in it, one in an array, and a size, in bytes.

        The ranges between two neighbouring `edges` go into the same array.
        """
        for number in np.unique(files[self._addresses[files] == 0]).tolist():
            self._map(number)
        bases = self._addresses[files]
        # A copy from address 0 fails, as one from a file with no map must.
        sources = np.stack([np.where(bases, bases + offsets, 0), sizes], axis=1)
        into, numbers, bounds = np.stack([places, sizes], axis=1), files.tolist(), edges.tolist()
        totals = np.diff(np.r_[0, sizes.cumsum()][edges]).tolist()
        return [
            Copy(sources[first:last], into[first:last], numbers[first:last], total)
            for first, last, total in zip(bounds, bounds[1:], totals)
        ]

    def copy(self, copy: Copy, out: Array) -> bool:
        """Fill `out`, and raise if a file has changed. After False, read the ranges plainly."""
        assert _readv
        places = copy.places.copy()
        places[:, 0] += _address_of(out)
        count, copied = len(places), 0
        for first in range(0, count, _RANGES_A_CALL):
            some, skip = min(count - first, _RANGES_A_CALL), first * _VECTOR_BYTES
            copied += _readv(
                self._process, _address_of(places) + skip, some, _address_of(copy.sources) + skip, some, 0
            )
        self._watch.check(copy.files)
        return copied == copy.size


def _address_of(array: Array) -> int:
    """As `array.ctypes.data`, in a third of its time."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
