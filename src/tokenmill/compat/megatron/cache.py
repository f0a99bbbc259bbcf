"""Index arrays kept on disk under a hash of all that decides them, so that a cache is never stale.

Every rank may build and store them: each file appears whole, and all write the same bytes. So no rank waits
for another, and a folder that cannot be written only costs time.
"""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import xxhash

from tokenmill.core.arrays import Array
from tokenmill.storage import is_url
from tokenmill.storage.folder import unique

log = logging.getLogger(__name__)


def content_hash(*arrays: Array) -> str:
    return "".join(xxhash.xxh3_64_hexdigest(np.ascontiguousarray(array).data) for array in arrays)


class Cached:
    """Arrays that are loaded, or else built and stored. Once stored, they are pickled as their paths."""

    def __init__(
        self, directory: str | None, key: object, names: Sequence[str], build: Callable[[], Sequence[Array]]
    ) -> None:
        stem = xxhash.xxh3_128_hexdigest(repr(key).encode())
        local = directory and not is_url(directory)
        self._paths = [f"{directory}/{stem}-{name}.npy" for name in names] if local else []
        self.arrays: Sequence[Array] = []
        with suppress(OSError, ValueError, EOFError):
            self._load()
        if not self.arrays:
            self.arrays = build()
            self._store()

    def _load(self) -> None:
        self.arrays = [np.asarray(np.load(path, mmap_mode="r", allow_pickle=False)) for path in self._paths]

    def _store(self) -> None:
        for path, array in zip(self._paths, self.arrays):
            directory, draft = os.path.dirname(path), f"{path}.{unique()}"
            try:
                os.makedirs(directory, exist_ok=True)
                with open(draft, "wb") as file:
                    np.save(file, array)
                os.replace(draft, path)
            except OSError as error:
                with suppress(OSError):
                    os.unlink(draft)
                log.warning("Indices are not cached in %s (%s). Set path_to_cache.", directory, error)
                self._paths = []
                return
        if self._paths:  # so that the ranks on a machine share one copy
            self._load()

    def __getstate__(self) -> dict[str, object]:
        return {"_paths": self._paths, "arrays": [] if self._paths else self.arrays}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self._paths:
            self._load()
