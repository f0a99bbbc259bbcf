"""The one runner: it joins a pipeline to an executor, and resumes whatever was begun before."""

import sys
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tokenmill.core.paths import JOURNAL, RUN_OPTIONS, WORK
from tokenmill.core.schema import dump
from tokenmill.errors import TokenmillError
from tokenmill.executors.base import Executor, Job
from tokenmill.executors.slurm import queue
from tokenmill.pipeline.audit import audit
from tokenmill.pipeline.base import Pipeline, Result
from tokenmill.pipeline.beginning import begin, find_unfinished
from tokenmill.pipeline.publishing import publish
from tokenmill.pipeline.remote import run_item
from tokenmill.pipeline.shares import at_work
from tokenmill.pipeline.status import Status, status
from tokenmill.storage.folder import unique
from tokenmill.storage.lease import Lease, current_holder


class Started(NamedTuple):
    """One of the two is set: the finished result, or the job that the executor has yet to finish."""

    result: Any = None
    job: Job | None = None


def job_of(pipeline: Pipeline[Any]) -> Job:
    folder, plan_id = pipeline.workspace.folder, pipeline.plan.id
    command = [sys.executable, "-m", "tokenmill", "task", folder.url, plan_id]
    run_remotely = partial(run_item, folder.url, plan_id, unique())
    return Job(pipeline.stages, pipeline.width, folder, command, run_remotely)


def start(pipeline: Pipeline[Any], executor: Executor) -> Started:
    """Do the work here, or hand it to a cluster without waiting."""
    folder = pipeline.workspace.folder
    result = None if pipeline.options.overwrite else pipeline.result()
    finished = result is not None and not pipeline.damage
    if finished and not folder.sizes(WORK):  # This needs no lease, so a read-only folder serves too.
        return Started(result)
    unfinished = None
    with suppress(TokenmillError):  # `begin` deals with a damaged plan.
        unfinished, _ = find_unfinished(pipeline)
    is_new = not unfinished or unfinished.plan.id != pipeline.plan.id
    # Tidying up may be all that is left. That needs no input, so the check waits until there is work.
    # The same goes while another process builds, since the check may load an engine that a waiter never uses.
    holder = current_holder(folder)
    is_held = holder is not None and holder.alive() is not False
    may_only_tidy = finished or is_held or folder.find(JOURNAL) is not None
    if is_new and not may_only_tidy:
        pipeline.check()
    with Lease(folder) as lease:
        if begin(pipeline, just_published=lease.waited):
            if is_new and may_only_tidy:
                pipeline.check()
            pipeline.check_limits()
            if not pipeline.options.task and not queue.is_busy(folder):
                audit(folder)
            if executor.remote:
                # Only the submitter needs sbatch's options, and they may export a key.
                folder.write(RUN_OPTIONS, dump(replace(pipeline.options, slurm=())))
                pipeline.hand_over()
            job = job_of(pipeline)
            if not executor.start(job):
                return Started(job=job)
            publication = pipeline.publication()
            pipeline.check_room()  # A file may have come while the work went on.
            lease.check()
            publish(pipeline.workspace, pipeline.output, publication)
        return Started(pipeline.result())


def finish(pipeline: Pipeline[Result], executor: Executor, started: Started) -> Result | Status:
    folder, options = pipeline.workspace.folder, pipeline.options
    if started.job:
        with at_work(folder, options.task[0]) if options.task else nullcontext():
            executor.finish(started.job)
    if options.task or (options.detach and started.job):
        return status(folder.url)
    result = pipeline.result() if started.job else started.result
    if result is None:
        raise TokenmillError(
            f"What is in {folder.url} changed before this work ended. Run the command again."
        )
    return result


def run(pipeline: Pipeline[Result], executor: Executor) -> Result | Status:
    """Do whatever is left to do, and return the result. With --task or --detach, return the status."""
    return finish(pipeline, executor, start(pipeline, executor))
