"""Knowing that none of thousands of files has changed, without asking about each after every read."""

import ctypes
import fcntl
import os
import termios
import time
import weakref
from collections.abc import Sequence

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
