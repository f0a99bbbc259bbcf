"""How many processes a job has, as far as whatever launched this one has said."""

import os
import sys
from typing import NamedTuple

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
