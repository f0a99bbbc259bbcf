"""Many ranges of many local files, copied in one call, with a watch on the files for changes.

The files are mapped, but this process never touches the maps: it would be killed if a file had been cut short.
The kernel copies from them with Linux's process_vm_readv, which reports that as an error.
"""

import ctypes
import fcntl
import mmap
import os
import termios
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.errors import TokenmillError
from tokenmill.storage.blob import LocalBlob

_FEW_FILES = 8  # So few are asked about every time, since a user may have only 128 watches of this kind.
# Linux tells nothing of what another machine writes. NFS itself answers from its cache for at least this long.
_TRUSTED_SECONDS = 3.0
# From inotify.h: IN_MODIFY, IN_ATTRIB, IN_MOVED_FROM, IN_MOVED_TO, IN_DELETE, IN_DELETE_SELF and IN_MOVE_SELF.
_CHANGES = 0x2 | 0x4 | 0x40 | 0x80 | 0x200 | 0x400 | 0x800
_NO_BYTES = bytes(4)


class _FolderAlarm:
    """Goes off for good once anything in some folders changes, or at once if they cannot be watched."""

    def __init__(self, folders: set[str]) -> None:
        libc = ctypes.CDLL(None)
        self._descriptor = libc.inotify_init1(os.O_CLOEXEC)
        self._is_set = self._descriptor >= 0
        if self._is_set:
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            self._is_set = all(
                libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _CHANGES) >= 0
                for folder in folders
            )

    def is_quiet(self) -> bool:
        # The events are counted and never read, so no thread can take one from another.
        return self._is_set and fcntl.ioctl(self._descriptor, termios.FIONREAD, _NO_BYTES) == _NO_BYTES


class ChangeWatch:
    """A file that passed its check is trusted for a few seconds, as long as nothing in its folder changes."""

    def __init__(self, blobs: Sequence[LocalBlob]) -> None:
        self._blobs, self._folders = blobs, set[str]()
        if len(blobs) > _FEW_FILES:
            paths = (os.path.realpath(blob.url) if os.path.islink(blob.url) else blob.url for blob in blobs)
            self._folders = set(map(os.path.dirname, paths))
        # One value, so that threads see an alarm together with the files that were checked under it.
        self._period: tuple[float, _FolderAlarm | None, set[int]] = (0.0, None, set())

    def _trusted(self) -> set[int]:
        if not self._folders:
            return set()
        end, alarm, trusted = self._period
        if alarm is None or time.monotonic() > end:
            alarm = alarm if alarm and alarm.is_quiet() else _FolderAlarm(self._folders)
            trusted = set()
            self._period = (time.monotonic() + _TRUSTED_SECONDS, alarm, trusted)
        return trusted if alarm.is_quiet() else set()

    def check(self, numbers: list[int]) -> None:
        """Raise if one of these files, which were just read, is no longer the one that was opened."""
        trusted = self._trusted()
        for number in set(numbers) - trusted:
            self._blobs[number].check()
            trusted.add(number)


_MOST_MAPS = 1 << 14  # A quarter of Linux's usual limit for a process.
_RANGES_A_CALL = 1024  # Linux's IOV_MAX.
_Vector = ctypes.c_size_t * 2  # A struct iovec: an address and a size.
_VECTOR_BYTES = ctypes.sizeof(_Vector)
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
    byte = ctypes.c_char()
    vector = _Vector(ctypes.addressof(byte), 1)
    return _readv is not None and _VECTOR_BYTES == 16 and _readv(os.getpid(), vector, 1, vector, 1, 0) == 1


def worth_mapping(blobs: Sequence[LocalBlob]) -> bool:
    """Files that cannot all be in memory are better read plainly: their page tables would grow without end."""
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    return len(blobs) <= _MOST_MAPS and sum(blob.size for blob in blobs) <= memory and _kernel_copies()


def _unmap(maps: list[tuple[int, int]]) -> None:
    for address, size in maps:
        _libc.munmap(address, size)


class Copy(NamedTuple):
    """Ranges that are ready to be copied into one array."""

    vectors: Array  # The address and size of each range, among those of other copies.
    first: int
    last: int
    # The offset in the array and the size of each range, unless they fill it from its start with no gap.
    places: Array | None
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
        vectors = np.stack([np.where(bases, bases + offsets, 0), sizes], axis=1)
        before = offsets_of(sizes)
        is_packed = np.array_equal(places, before[:-1] - before[edges[:-1]].repeat(np.diff(edges)))
        into = (
            None
            if is_packed and np.diff(edges).max() <= _RANGES_A_CALL
            else np.stack([places, sizes], axis=1)
        )
        numbers, bounds = files.tolist(), edges.tolist()
        return [
            Copy(vectors, first, last, None if into is None else into[first:last], numbers[first:last], size)
            for first, last, size in zip(bounds, bounds[1:], np.diff(before[edges]).tolist())
        ]

    def copy(self, copy: Copy, out: Array) -> bool:
        """Fill `out`, and raise if a file has changed. After False, read the ranges plainly."""
        assert _readv
        vectors, first, last, places, files, size = copy
        sources, count = _address_of(vectors) + first * _VECTOR_BYTES, last - first
        if places is None:
            copied = _readv(self._process, _Vector(_address_of(out), size), 1, sources, count, 0)
        else:
            copied, places = 0, places + np.array([_address_of(out), 0])
            for done in range(0, count, _RANGES_A_CALL):
                some, skip = min(count - done, _RANGES_A_CALL), done * _VECTOR_BYTES
                copied += _readv(self._process, _address_of(places) + skip, some, sources + skip, some, 0)
        self._watch.check(files)
        return copied == size


def _address_of(array: Array) -> int:
    """As `array.ctypes.data`, in a third of its time."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
