"""Which executor runs. Adding one is a module with an `Executor`, and a line in this table."""

from pkgutil import resolve_name

from tokenmill.config.options import RunOptions
from tokenmill.errors import UsageError, choices
from tokenmill.executors.base import Executor

EXECUTORS = {
    "local": "tokenmill.executors.local:LocalExecutor",
    "ray": "tokenmill.executors.ray:RayExecutor",
    "slurm": "tokenmill.executors.slurm.executor:SlurmExecutor",
}


def executor_for(options: RunOptions) -> Executor:
    """The executor that the options name. Options that it would ignore are refused."""
    if (name := options.executor) not in EXECUTORS:
        raise UsageError(f"--executor cannot be {options.executor!r}. {choices(name, EXECUTORS)}")
    if name != "slurm" and (options.jobs or options.slurm or options.detach):
        raise UsageError("--jobs, --slurm and --detach need --executor slurm.")
    if options.task and name != "local":
        raise UsageError("--task does one share on this machine. Leave out --executor.")
    return resolve_name(EXECUTORS[name])(options)
