"""What a build does about whatever is already in its output folder: nothing, resume, redo or refuse."""

from contextlib import suppress

from tokenmill.dataset.manifest import MANIFEST, WORK, read_manifest
from tokenmill.dataset.reading import Dataset, open_own
from tokenmill.errors import TokenmillError
from tokenmill.mill.plan import Plan, differences
from tokenmill.mill.publish import finish_publishing, shard_files
from tokenmill.mill.workspace import BUILT, PENDING, Built, Pending, Workspace, read_json
from tokenmill.options import Run
from tokenmill.schema import dump
from tokenmill.storage.folder import Folder


def already_built(folder: Folder, plan: Plan) -> Dataset | None:
    """The dataset, if it is exactly what the plan would make and none of its files is missing."""
    with suppress(TokenmillError):
        built = read_json(folder, BUILT, Built)
        if built and built.plan.id == plan.id and (manifest := read_manifest(folder)):
            return open_own(folder, manifest)
    return None


def _refusal(what: str, old: Plan, new: Plan) -> TokenmillError:
    return TokenmillError(
        "\n  ".join([f"{what} from other inputs or settings:", *differences(old, new)])
        + "\nGive --update to redo only what changed, --overwrite to start afresh, or another -o."
    )


def _pending(folder: Folder, run: Run) -> tuple[bool, Pending | None]:
    """Whether an earlier build has only now been published, and what it set out to do."""
    try:
        return finish_publishing(folder), read_json(folder, PENDING, Pending)
    except TokenmillError:
        if not run.overwrite:
            raise
        return False, None


def _cancel_jobs(folder: Folder) -> None:
    """Those of a plan that is being replaced. One that cannot be cancelled from here stops by itself."""
    if "slurm.json" in folder.sizes(WORK):
        from tokenmill.mill import queued

        with suppress(TokenmillError):
            queued.cancel_live(folder, queued.submitted(folder))
        folder.remove(queued.SUBMITTED)


def begin(folder: Folder, plan: Plan, run: Run, waited: bool) -> Dataset | None:
    """With the lease held, make the workspace ready for the plan. Returns the dataset if all is done."""
    (published, pending), workspace = _pending(folder, run), Workspace(folder)
    # Of many callers that all say --overwrite, those that waited take the first one's result, if it has one.
    afresh = run.overwrite and not (published and pending.afresh if pending else waited)
    if not afresh and (dataset := already_built(folder, plan)):
        if not pending or pending.plan.id == plan.id:
            folder.remove(WORK)
        return dataset
    if pending and pending.plan.id == plan.id and (pending.afresh or not afresh):
        return None
    if run.overwrite:
        _cancel_jobs(folder)
        folder.remove(WORK)
    else:
        manifest, keys = read_manifest(folder), {piece.key for piece in plan.pieces}
        built = read_json(folder, BUILT, Built) if manifest else None
        if not built and not pending and (there := [MANIFEST] if manifest else shard_files(folder)):
            raise TokenmillError(
                f"{folder.path(there[0])} is from another build. Give --overwrite, or another -o."
            )
        if manifest and built and not run.update:
            if built.plan.id == plan.id:
                open_own(folder, manifest)  # names the damage
            raise _refusal(f"{folder.url} was built", built.plan, plan)
        # Mending the line that stopped a build needs no --update unless finished work would be lost.
        done = workspace.parts(pending.plan) if pending else {}
        if pending and not run.update and any(parts and key not in keys for key, parts in done.items()):
            raise _refusal(f"The unfinished build in {folder.url} began", pending.plan, plan)
        _cancel_jobs(folder)
        for receipt in built.receipts if built else []:
            if receipt.key in keys:
                workspace.save_part(receipt)
    folder.write(PENDING, dump(Pending(plan, run.overwrite)))
    return None
