"""Whether a plan keeps related documents on one side of --val by a hash that is stored with each."""

from msgspec.structs import replace as amend

from tokenmill.core.paths import PENDING
from tokenmill.core.schema import load
from tokenmill.errors import TokenmillError
from tokenmill.mill.plan.model import Plan
from tokenmill.pipeline.workspace import Pending
from tokenmill.storage.folder import Folder


def _asked_of_val(plan: Plan) -> tuple[object, ...]:
    recipe = plan.recipe
    return plan.converts, plan.contents.kind, recipe.val_by, bool(recipe.fim), bool(plan.arrangement.val)


def _unfinished(folder: Folder, overwrite: bool) -> Plan | None:
    """The plan that this request would resume."""
    try:
        pending = folder.read_json(PENDING, Pending)
        if pending and pending.pipeline in ("build", "convert") and (pending.afresh or not overwrite):
            return load(bytes(pending.plan), Plan, folder.path(PENDING))
    except TokenmillError:  # The runner names the damage, or mends it.
        pass
    return None


def with_val_groups(plan: Plan, old: Plan | None, folder: Folder, overwrite: bool) -> Plan:
    """`old` made the dataset that is in the folder, unless that is to be overwritten.

    Plain texts need no group hash, since copies of one have the same ids. A dataset that was made without
    group hashes stays so, or its documents would change sides when it is updated.
    """
    if plan.contents.kind == "text" and not (plan.recipe.val_by or plan.recipe.fim):
        return plan
    old = old or _unfinished(folder, overwrite)
    if old and not old.val_groups and _asked_of_val(old) == _asked_of_val(plan):
        return amend(plan, val_groups=False)
    return amend(plan, val_groups=True)
