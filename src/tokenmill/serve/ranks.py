"""Which rank this process is, and the guards that keep two processes from serving the same samples.

A Loader is a position in a run. A copy in another process would serve the same samples again, and the position
that goes into a checkpoint would never move.
"""

import os
import sys
import threading
from collections.abc import Generator, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeVar

from tokenmill.errors import UsageError
from tokenmill.values import parse_count

T = TypeVar("T")

NO_DATALOADER = (
    "A Loader makes whole batches and reads ahead by itself, so iterate over it directly. For torch's "
    "DataLoader, give that the Mix: DataLoader(mix, batch_size, collate_fn=tm.collate)."
)

# The innermost launcher comes first: torchrun or mpirun starts more processes inside one of Slurm's tasks.
_SIZES = (
    "WORLD_SIZE",  # torchrun, Accelerate, DeepSpeed
    "HOROVOD_SIZE",
    "OMPI_COMM_WORLD_SIZE",  # Open MPI
    "MV2_COMM_WORLD_SIZE",  # MVAPICH
    "PMI_SIZE",  # MPICH, Intel MPI
    "JSM_NAMESPACE_SIZE",  # LSF's jsrun
    "FLUX_JOB_SIZE",
    "SLURM_STEP_NUM_TASKS",  # srun
    "SLURM_NTASKS",  # srun, and sbatch for its whole job
    "SLURM_NPROCS",
)
# PMIx and Cray's PALS give a rank and no size, as do some hand-written scripts.
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID")


class Launch(NamedTuple):
    size: int | None  # None for several processes, whose number was not given.
    evidence: str  # For messages, such as "SLURM_NTASKS is 4".


def _number(variable: str) -> int:
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else 0


def find_launch() -> Launch:
    """How many processes the job has, as far as whatever launched this one has said."""
    distributed = sys.modules.get("torch.distributed")  # A process that never imported it is in no group.
    if distributed and distributed.is_available() and distributed.is_initialized():
        size = distributed.get_world_size()
        return Launch(size, f"torch.distributed has {size} ranks")
    for variable in _SIZES:
        if size := _number(variable):
            return Launch(size, f"{variable} is {size}")
    for variable in _RANKS:
        if rank := _number(variable):
            return Launch(None, f"{variable} is {rank}")
    return Launch(1, "")


def check_alone() -> None:
    if (launch := find_launch()).size != 1:
        raise UsageError(
            f"{launch.evidence}, so give dp_rank and dp_size. With plain data parallelism they are the global "
            "rank and world size; with tensor or pipeline parallelism they are not. If only this process "
            "trains, give dp_rank=0 and dp_size=1."
        )


def checked_ranks(dp_rank: int | None, dp_size: int | None) -> tuple[int, int]:
    if dp_rank is None or dp_size is None:
        check_alone()
    size = parse_count(1 if dp_size is None else dp_size, "dp_size")
    rank = parse_count(dp_rank or 0, "dp_rank", least=0)
    if (dp_rank is None and size > 1) or rank >= size:
        raise UsageError(f"dp_rank must be from 0 to {size - 1}, not {dp_rank}.")
    return rank, size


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
