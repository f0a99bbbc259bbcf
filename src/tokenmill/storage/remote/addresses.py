"""The signed addresses of files, shared by a process and the workers that it forks.

An address opens a gated file to anyone, so it is kept only in memory. The table has a fixed size, and a
file that loses its place in it is merely resolved again.
"""

import fcntl
import mmap
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import xxhash

_SLOTS, _SLOT_SIZE, _SEAL_SIZE = 4096, 4096, 16
_table = mmap.mmap(-1, _SLOTS * _SLOT_SIZE)
# An empty file, with a lock on one byte for each slot. Unlike a semaphore, such a lock ends with its holder.
with tempfile.TemporaryFile() as _empty:
    _locks = os.dup(_empty.fileno())


@cache
def _thread_lock(pid: int, slot: int) -> threading.Lock:
    """The system's locks do not keep threads apart. A child makes its own, since a fork may copy a held one."""
    return threading.Lock()


class SharedAddress:
    """One file's place in the table."""

    def __init__(self, key: str) -> None:
        self._key = key.encode()
        self._slot = xxhash.xxh3_64_intdigest(self._key) % _SLOTS
        self._start = self._slot * _SLOT_SIZE

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for whoever is resolving the file. Where the system refuses the lock, both resolve it."""
        with _thread_lock(os.getpid(), self._slot):
            with suppress(OSError):
                fcntl.lockf(_locks, fcntl.LOCK_EX, 1, self._slot)
            try:
                yield
            finally:
                with suppress(OSError):
                    fcntl.lockf(_locks, fcntl.LOCK_UN, 1, self._slot)

    def _seal(self, address: bytes) -> bytes:
        """It tells this file's address from another's, and from one that was half written."""
        return xxhash.xxh3_128_digest(self._key + b"\0" + address)

    def read(self) -> str | None:
        entry = _table[self._start : self._start + _SLOT_SIZE]
        address = entry[_SEAL_SIZE:].partition(b"\0")[0]
        return address.decode() if entry[:_SEAL_SIZE] == self._seal(address) else None

    def write(self, address: str) -> None:
        entry = self._seal(address.encode()) + address.encode() + b"\0"
        if len(entry) <= _SLOT_SIZE:
            _table[self._start : self._start + len(entry)] = entry
