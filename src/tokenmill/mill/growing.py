"""The rules for changing a finished dataset: what --append may add, and what --update would lose."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from msgspec.structs import replace as amend

from tokenmill.config.options import RunOptions
from tokenmill.config.units import plural
from tokenmill.core.schema import Input
from tokenmill.dataset.making import Addition
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.mill.arrange.budget import Budget
from tokenmill.mill.existing import Existing
from tokenmill.mill.plan.differences import changed_settings
from tokenmill.mill.plan.model import Built, Plan
from tokenmill.storage import is_url
from tokenmill.storage.compression import COMPRESSIONS

log = logging.getLogger(__name__)

# These say how the new files are read or laid out. Any other would make the new documents unlike the old.
_FREE_SETTINGS = {
    *("text_key", "text_unit", "input_format", "encoding", "records_key", "header", "map"),
    *("piece_size", "shard_tokens", "shuffle"),
}
_COMPRESSED = re.compile(rf"\.({'|'.join(COMPRESSIONS)})(?=/|$)", re.IGNORECASE)


def _uncompressed(url: str) -> str:
    return _COMPRESSED.sub("", re.sub(r"\.tgz(?=/)", ".tar", url))


def _namesakes(plan: Plan, new: Sequence[Input], existing: Existing) -> list[tuple[Input, Input]]:
    """The new files that look like a later state of a held one, each with that one.

    Such a file has the same name, apart from its compression. If the dataset was moved together with its
    inputs, only the part of the name below their common folder counts.
    """
    old, output = existing.built.plan, existing.folder.url
    held = {_uncompressed(file.url): file for file in old.inputs}
    found = [held.get(_uncompressed(file.url)) for file in new]
    local = [file.url for file in new if not is_url(file.url)]
    if local and not is_url(output) and plan.place in (old.place, *existing.built.requests):
        home = os.path.commonpath([output, *local]).rstrip("/") + "/"
        by_ending = {
            name[slash.end() :]: file
            for name, file in held.items()
            if not name.startswith(home) and not is_url(name)
            for slash in re.finditer("/", name)
        }
        found = [
            known or by_ending.get(_uncompressed(file.url.removeprefix(home)))
            for file, known in zip(new, found)
        ]
    return [(file, known) for file, known in zip(new, found) if known]


def plan_append(plan: Plan, new: Sequence[Input], existing: Existing) -> Plan:
    """The settings for adding some files to a dataset. What would not fit it is refused."""
    old, where = existing.built.plan, existing.folder.url
    if old.converts:
        raise TokenmillError(
            f"{where} was made by convert. Build the new inputs beside it, and convert both together."
        )
    if Budget.of(plan.arrangement) or Budget.of(old.arrangement):
        raise TokenmillError(
            f"A dataset with a token budget cannot grow. Build the new inputs beside {where}."
        )
    changed = changed_settings(old, plan)
    if lines := [line for name, line in changed.items() if name not in _FREE_SETTINGS]:
        advice = "Give --append the options that built it, which `tokenmill inspect` shows."
        raise TokenmillError("\n  ".join([f"{where} was built with other settings:", *lines]) + f"\n{advice}")
    for file, known in _namesakes(plan, new, existing):
        then = "" if file.url == known.url else f" as {known.url}"
        if not plan.arrangement.dedup:
            redo = "--overwrite" if existing.built.appends else "--update"
            raise TokenmillError(
                f"{file.url} has changed since {where} took it in{then}, so adding it could repeat documents. "
                "If it is a new file, give it a new name, and if it holds nothing new, leave it out. "
                f"To build from today's inputs alone, give {redo}."
            )
        log.warning(
            "%s has changed since it was added%s. Its old documents stay, and its new ones join them.",
            file.url,
            then,
        )
    if not new:
        log.info("%s already holds every input.", where)
    elif plan.arrangement.shuffle:
        log.warning("--shuffle shuffles only the new documents, which follow the old ones.")
    if new and isinstance(plan.arrangement.val, int) and plan.val_groups and not old.recipe.val_by:
        log.warning(
            "--val is a number of tokens, so only new documents of its groups join the validation split."
        )
    elif new and isinstance(plan.arrangement.val, int):
        if old.recipe.val_by:
            raise UsageError(
                "--val is a number of tokens, so new records could not join their --val-by group in the "
                "validation split. Build again with a share, such as --val 0.01, and --overwrite."
            )
        log.warning("--val is a number of tokens, so the validation split stays as it is.")
        plan = amend(plan, arrangement=replace(plan.arrangement, val=None))
    return amend(plan, grows=existing.id)


def _tell_loss(lost: int | None, gone: Sequence[Input], existing: Existing, options: RunOptions) -> None:
    """Only --drop-missing gives up documents, since the dataset may hold their last copy."""
    dropping = options.update and options.drop_missing
    message = (
        f"--update {'drops' if dropping else 'would lose'} "
        f"{'documents' if lost is None else plural(lost, 'document')} of {existing.folder.url}, "
        f"from {plural(len(gone), 'input')} that it no longer has, such as {gone[0].url}."
    )
    if not dropping:
        keep = (
            "Name that input too"
            if existing.built.plan.converts
            else "--append keeps them and adds what is new"
        )
        message += f" {keep}. To give them up, add --drop-missing."
    if options.update and not dropping:
        raise TokenmillError(message)
    log.warning("%s", message)


def tell_losses(
    files: Sequence[Input], matches: Sequence[int | None], existing: Existing, options: RunOptions
) -> None:
    """Say how many documents would go with the inputs that are gone, and refuse an --update that would lose them."""
    old, listed = existing.built.plan.inputs, {file.url for file in files}
    grown = bool(existing.built.appends)
    # An edited file is simply redone. But a dataset that grows may have had several files of one name.
    gone = {n for n, file in enumerate(old) if grown or file.url not in listed} - set(matches)
    if gone and (lost := existing.documents_from(gone)) != 0:
        _tell_loss(lost, [old[number] for number in sorted(gone)], existing, options)


def check_replacement(plan: Plan, existing: Existing, options: RunOptions) -> None:
    """As `tell_losses`, where the old or the new plan is a conversion. A dataset that was moved is not gone."""
    urls, versions = {each.url for each in plan.inputs}, {each.version for each in plan.inputs}
    old = existing.built.plan.inputs
    if gone := [each for each in old if each.url not in urls and each.version not in versions]:
        _tell_loss(None, gone, existing, options)


def grown_record(old: Built, new: Built) -> Built:
    """The record of a dataset once `new` is added. It is that of one build over all the inputs."""
    before = len(old.plan.inputs)
    pieces = [
        amend(piece, spans=[amend(span, input=span.input + before) for span in piece.spans])
        for piece in new.plan.pieces
    ]
    addition = Addition(new.plan.names, len(new.plan.inputs), new.plan.recipe, new.plan.arrangement)
    return amend(
        old,
        plan=amend(old.plan, inputs=old.plan.inputs + new.plan.inputs, pieces=old.plan.pieces + pieces),
        receipts=old.receipts + new.receipts,
        content=old.content | {number + before: ranges for number, ranges in new.content.items()},
        keys=old.keys + new.keys,
        additions=[*old.additions, addition],
        appends=[*old.appends, new.plan.id],
        requests=sorted({*old.requests, new.plan.request, new.plan.place}),
    )
