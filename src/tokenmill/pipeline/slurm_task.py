"""The body of one task of a Slurm array: one share of one stage, or publishing."""

import os
from contextlib import suppress
from dataclasses import replace

from tokenmill.config.values import parse_task
from tokenmill.errors import TokenmillError, explain_os_errors
from tokenmill.executors.local import LocalExecutor
from tokenmill.executors.pool import usable_cores
from tokenmill.executors.slurm import commands, queue
from tokenmill.pipeline.remote import take_over
from tokenmill.pipeline.run import job_of, run
from tokenmill.storage import open_folder


def _run_share(output: str, plan_id: str, stage_name: str, share: int, of: int) -> None:
    pipeline = take_over(output, plan_id)
    cores = min(commands.task_cores() or usable_cores(), usable_cores())
    executor = LocalExecutor(replace(pipeline.options, workers=pipeline.options.workers or cores))
    job = job_of(pipeline)
    for stage in job.stages:
        if stage.name == stage_name:
            executor.run_share(job, stage, share, of)
            queue.record_outcome(job.folder, _array(), share, "")
            return
        if stage.open_ended and of == 1:  # Its own tasks could only estimate how much was needed.
            executor.run_share(job, stage)
        if stage.pending():
            raise TokenmillError(f"The {stage.name} stage is not finished.")
    run(pipeline, executor)  # Every stage is done, so this publishes.


def _array() -> str:
    return os.environ.get("SLURM_ARRAY_JOB_ID", "")


def run_slurm_task(output: str, plan_id: str, stage: str, task: str) -> None:
    share, of = parse_task(task, "task")
    try:
        with explain_os_errors():
            _run_share(output, plan_id, stage, share, of)
    except TokenmillError as error:
        with suppress(OSError, TokenmillError):
            queue.record_outcome(open_folder(output), _array(), share, str(error))
        raise
