"""The one runner: it joins a pipeline to an executor, here or in a cluster's task, and resumes what was begun."""

import os
import sys
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from msgspec import Raw

from tokenmill.core.paths import JOURNAL, MANIFEST, PENDING, RUN_OPTIONS, WORK
from tokenmill.core.schema import dump, sealed
from tokenmill.errors import TokenmillError, explain_os_errors
from tokenmill.options import RunOptions
from tokenmill.pipeline.base import Pipeline, Result, restore
from tokenmill.pipeline.executors.base import Executor, Job, cancel_tasks, has_live_tasks
from tokenmill.pipeline.executors.local import LocalExecutor
from tokenmill.pipeline.publishing import finish_publishing, publish
from tokenmill.pipeline.stage import Item
from tokenmill.pipeline.states import Action, Finding, State, action_for
from tokenmill.pipeline.status import Status, status
from tokenmill.pipeline.workspace import Pending, audit
from tokenmill.shards.manifest import Journal
from tokenmill.storage import open_folder
from tokenmill.storage.disk import unique
from tokenmill.storage.lease import Lease, current_holder, holding_share


def _find_unfinished(pipeline: Pipeline[Any]) -> tuple[Pipeline[Any] | None, bool]:
    """Whatever was begun in the pipeline's folder, and whether it began with --overwrite."""
    folder = pipeline.workspace.folder
    if pending := folder.read_json(PENDING, Pending):
        return restore(folder, pending, pipeline.options), pending.afresh
    return None, False


def _survey(pipeline: Pipeline[Any], just_published: bool) -> Finding:
    try:
        if pipeline.workspace.folder.read_json(JOURNAL, Journal):
            return Finding(State.JOURNAL)
        unfinished, afresh = _find_unfinished(pipeline)
    except TokenmillError as error:
        return Finding(State.UNREADABLE, str(error))
    begun = unfinished is not None and unfinished.plan.id == pipeline.plan.id
    if begun and afresh:
        return Finding(State.BEGUN_AFRESH)
    if pipeline.result() is not None and not pipeline.damage:
        return Finding(State.JUST_PUBLISHED if just_published and not unfinished else State.THIS_RESULT)
    if begun:
        return Finding(State.BEGUN)
    at_stake = unfinished if unfinished and unfinished.resumable else None
    return pipeline.obstacle(at_stake) or Finding(State.NOTHING)


def _begin(pipeline: Pipeline[Any], executor: Executor, just_published: bool) -> bool:
    """Return whether there is work to do.

    `just_published` means that any result in the folder is new. So when many callers all say --overwrite,
    those that waited take the first one's result.
    """
    folder, finding = pipeline.workspace.folder, _survey(pipeline, just_published)
    action = action_for(finding.state, pipeline.options)
    if action is Action.REFUSE:
        raise TokenmillError(finding.refusal)
    if action is Action.FINISH_PUBLISHING:
        fresh, unfinished = True, None
        with suppress(TokenmillError):
            unfinished, afresh = _find_unfinished(pipeline)
            fresh = afresh or not unfinished
        if unfinished and not unfinished.resumable and pipeline.output.find(MANIFEST) is not None:
            # No file has moved yet, or else all have. Readers see a whole result either way, and it must stay.
            folder.remove(JOURNAL)
            folder.remove(WORK)
        else:
            finish_publishing(pipeline.workspace, pipeline.output)
        return _begin(pipeline, executor, fresh)
    if action is not Action.KEEP:
        pipeline.check_room()
    if action is Action.RESUME:
        return True
    if action is Action.KEEP:
        # What a stopped run left is not wanted. But tasks may still be at work on the result's replacement.
        pending = folder.read_json(PENDING, Pending)
        if not pending or not pending.shared:
            folder.remove(WORK)
        return False
    cancel_tasks(folder)
    if action is Action.REUSE:
        pipeline.carry_over()
    else:
        folder.remove(WORK)
    options = pipeline.options
    shared = bool(options.task) or executor.queues
    folder.write(PENDING, sealed(Pending(Raw(dump(pipeline.plan)), options.overwrite, pipeline.name, shared)))
    return True


def _take_over(url: str, plan_id: str) -> Pipeline[Any]:
    """The pipeline that was handed over in a folder."""
    folder = open_folder(url)
    pending, options = folder.read_json(PENDING, Pending), folder.read_json(RUN_OPTIONS, RunOptions)
    if pending and options and (pipeline := restore(folder, pending, options)).plan.id == plan_id:
        return pipeline
    raise TokenmillError(
        f"This task's work is not in {folder.url}. Either it has ended or been replaced, or this machine "
        f"({os.uname().nodename}) does not share that folder: put -o on a shared disk or in S3."
    )


@lru_cache(1)
def _kept_pipeline(url: str, plan_id: str, run_id: str, stage: str) -> Pipeline[Any]:
    """A worker lives on, and keeps its engine. A new run or stage must not go by receipts read earlier."""
    return _take_over(url, plan_id)


def run_item(url: str, plan_id: str, run_id: str, stage_name: str, item: Item) -> tuple[Any, int]:
    """Do one item. Return what its stage's `run` returned, and its count of tokens."""
    tokens: list[int] = []
    with explain_os_errors():
        stages = _kept_pipeline(url, plan_id, run_id, stage_name).stages
        stage = next(stage for stage in stages if stage.name == stage_name)
        return stage.run(item, lambda _, count: tokens.append(count)), sum(tokens)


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
    with suppress(TokenmillError):  # `_begin` deals with a damaged plan.
        unfinished, _ = _find_unfinished(pipeline)
    is_new = not unfinished or unfinished.plan.id != pipeline.plan.id
    # Tidying up may be all that is left. That needs no input, so the check waits until there is work.
    # The same goes while another process builds, since the check may load an engine that a waiter never uses.
    holder = current_holder(folder)
    is_held = holder is not None and holder.alive() is not False
    may_only_tidy = finished or is_held or folder.find(JOURNAL) is not None
    if is_new and not may_only_tidy:
        pipeline.check()
    with Lease(folder) as lease:
        if _begin(pipeline, executor, just_published=lease.waited):
            if is_new and may_only_tidy:
                pipeline.check()
            pipeline.check_limits()
            if not pipeline.options.task and not has_live_tasks(folder):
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
        with holding_share(folder, options.task[0]) if options.task else nullcontext():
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


def run_task(output: str, plan_id: str, stage_name: str, share: int, of: int, cores: int) -> None:
    """What `Job.command` does on another machine: one share of a stage, or after the last stage the publishing."""
    pipeline = _take_over(output, plan_id)
    executor = LocalExecutor(replace(pipeline.options, workers=pipeline.options.workers or cores))
    job = job_of(pipeline)
    for stage in job.stages:
        if stage.name == stage_name:
            executor.run_share(job, stage, share, of)
            return
        if stage.open_ended and of == 1:  # Its own tasks could only estimate how much was needed.
            executor.run_share(job, stage)
        if stage.pending():
            raise TokenmillError(f"The {stage.name} stage is not finished.")
    run(pipeline, executor)  # Every stage is done, so this publishes.
