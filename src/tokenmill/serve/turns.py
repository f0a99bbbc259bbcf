"""Who may advance a Loader: any thread of the process that made it, one at a time.

A Loader is a position in a run. A copy in another process would serve the same samples again, and the
position that goes into a checkpoint would never move.
"""

import os
import sys
import threading
from collections.abc import Generator, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

from tokenmill.errors import UsageError

T = TypeVar("T")

NO_DATALOADER = (
    "A Loader makes whole batches and reads ahead by itself, so iterate over it directly. For torch's "
    "DataLoader, give that the Mix: DataLoader(mix, batch_size, collate_fn=tm.collate)."
)


def _dataloader_worker() -> Any:
    data = sys.modules.get("torch.utils.data")  # a process that never imported it is no worker
    return data and data.get_worker_info()


def check_worker_rank(dp_rank: int, dp_size: int) -> None:
    """Loaders that are made inside a DataLoader's workers must each be a rank of their own."""
    worker = _dataloader_worker()
    if worker and (dp_size % worker.num_workers or dp_rank % worker.num_workers != worker.id):
        raise UsageError(
            f"Each of the DataLoader's {worker.num_workers} workers would serve the same samples. "
            f"{NO_DATALOADER} Or make each worker a rank: dp_rank=rank * num_workers + worker_id, "
            "dp_size=size * num_workers."
        )


class LoaderLock:
    """A lock that refuses other processes. It does so before it waits, since a fork may copy it held."""

    def __init__(self, process: int | None = None) -> None:
        self._process, self._lock = process or os.getpid(), threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderLock, ()  # A saved or deep copy belongs to whoever loads it.

    def __enter__(self) -> None:
        if os.getpid() == self._process:
            self._lock.acquire()
        elif _dataloader_worker():
            raise UsageError(
                "A Loader cannot be used inside a DataLoader's workers: each would serve the same samples, "
                f"and its saved state would not move. {NO_DATALOADER}"
            )
        else:
            raise UsageError(
                "This Loader was made in another process, and its copy would serve the same samples again. "
                "Pass the Mix, and make the Loader in the process that uses it."
            )

    def __exit__(self, *error: object) -> None:
        self._lock.release()


# Handing a Loader to a child or a pool of processes is like a fork, so that copy remembers its maker.
ForkingPickler.register(LoaderLock, lambda lock: (LoaderLock, (lock._process,)))


class LockedIterator(Iterator[T]):
    """A generator that threads can share."""

    def __init__(self, items: Generator[T, None, None], lock: LoaderLock) -> None:
        self._items, self._lock = items, lock

    def __next__(self) -> T:
        with self._lock:
            return next(self._items)

    def close(self) -> None:
        with self._lock:
            self._items.close()
