"""A large file being written, with its checksum taken on the way."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from tokenmill.core.schema import File
from tokenmill.storage.blob import LocalBlob, checksum
from tokenmill.storage.folder import Folder

_SENT_AT_ONCE = 8 << 20


class Output:
    closed = False  # pyarrow asks this of a file

    def __init__(self, folder: Folder, name: str, lasting: bool = False) -> None:
        """A `lasting` file is sent on to the disk as it grows, so that publishing need not wait for all of it."""
        self._sent = 0 if lasting and hasattr(os, "posix_fadvise") else None
        self._folder, self._name = folder, name
        self._draft = folder.draft(name)
        self._file = open(self._draft, "xb", buffering=0)  # noqa: SIM115
        self._hasher: xxhash.xxh3_64 | None = xxhash.xxh3_64()
        self.size = 0

    def write(self, data: Any) -> int:
        """Append an array, or anything else that has bytes."""
        return self.write_at(self.size, data)

    def write_all(self, chunks: Iterable[Any]) -> File:
        for chunk in chunks:
            self.write(chunk)
        return self.finish()

    def write_at(self, offset: int, data: Any) -> int:
        if isinstance(data, np.ndarray):
            data = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        view = memoryview(data).cast("B")
        if offset != self.size:
            self._hasher = None
        elif self._hasher:
            self._hasher.update(view)
        try:
            self._file.seek(offset)
            done = 0
            while done < len(view):
                done += self._file.write(view[done:])
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._draft) from None
        self.size = max(self.size, offset + done)
        self._send_to_disk(_SENT_AT_ONCE)
        return done

    def _send_to_disk(self, least: int) -> None:
        # This starts the writing without waiting for it. Pages that are not yet written stay in the cache.
        if self._sent is not None and self.size - self._sent >= least:
            os.posix_fadvise(self._file.fileno(), self._sent, self.size - self._sent, os.POSIX_FADV_DONTNEED)
            self._sent = self.size

    def written(self) -> LocalBlob:
        """What has been written so far, to read back."""
        return LocalBlob(self._draft)

    def finish(self) -> File:
        self._send_to_disk(1)
        self._file.close()
        total = self._hasher.hexdigest() if self._hasher else checksum(self.written().chunks())
        self._folder.commit(self._draft, self._name)
        return File(self._name, self.size, total)

    def __del__(self) -> None:
        with suppress(AttributeError, OSError):
            self._file.close()
