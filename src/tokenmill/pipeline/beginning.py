"""Finding a folder's state, and making its workspace ready for a plan. The caller holds the lease."""

from contextlib import suppress
from typing import Any

from msgspec import Raw

from tokenmill.core.paths import JOURNAL, PENDING, WORK
from tokenmill.core.schema import dump, sealed
from tokenmill.dataset.journal import Journal
from tokenmill.errors import TokenmillError
from tokenmill.executors.slurm import queue
from tokenmill.pipeline.base import Pipeline, restore
from tokenmill.pipeline.publishing import finish_publishing
from tokenmill.pipeline.states import Action, Finding, State, action_for
from tokenmill.pipeline.workspace import Pending


def find_unfinished(pipeline: Pipeline[Any]) -> tuple[Pipeline[Any] | None, bool]:
    """Whatever was begun in the pipeline's folder, and whether it began with --overwrite."""
    folder = pipeline.workspace.folder
    if pending := folder.read_json(PENDING, Pending):
        return restore(folder, pending, pipeline.options), pending.afresh
    return None, False


def _survey(pipeline: Pipeline[Any], just_published: bool) -> Finding:
    try:
        if pipeline.workspace.folder.read_json(JOURNAL, Journal):
            return Finding(State.JOURNAL)
        unfinished, afresh = find_unfinished(pipeline)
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


def begin(pipeline: Pipeline[Any], just_published: bool) -> bool:
    """Return whether there is work to do.

    `just_published` means that any result in the folder is new. So when many callers all say --overwrite,
    those that waited take the first one's result.
    """
    folder, finding = pipeline.workspace.folder, _survey(pipeline, just_published)
    action = action_for(finding.state, pipeline.options)
    if action is Action.REFUSE:
        raise TokenmillError(finding.refusal)
    if action is Action.FINISH_PUBLISHING:
        fresh = True
        with suppress(TokenmillError):
            unfinished, afresh = find_unfinished(pipeline)
            fresh = afresh or not unfinished
        finish_publishing(pipeline.workspace, pipeline.output)
        return begin(pipeline, fresh)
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
    queue.abandon(folder)
    if action is Action.REUSE:
        pipeline.carry_over()
    else:
        folder.remove(WORK)
    options = pipeline.options
    shared = bool(options.task) or options.executor == "slurm"
    folder.write(PENDING, sealed(Pending(Raw(dump(pipeline.plan)), options.overwrite, pipeline.name, shared)))
    return True
