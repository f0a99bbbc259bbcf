"""From a request to the plan of its build, given what the output folder already holds. Nothing is written."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from msgspec.structs import replace as amend

from tokenmill.config.options import Recipe
from tokenmill.config.units import plural
from tokenmill.config.values import each_of
from tokenmill.core.paths import PENDING
from tokenmill.core.schema import Input, digest, load
from tokenmill.dataset.recorded import recorded_files
from tokenmill.errors import TokenmillError
from tokenmill.inputs.discover import Finder
from tokenmill.mill.arrange.budget import part_size
from tokenmill.mill.carrying import warn_of_overwriting
from tokenmill.mill.existing import find_existing
from tokenmill.mill.filtering.loading import is_same_code, joint_version, load_filters
from tokenmill.mill.growing import plan_append, tell_losses
from tokenmill.mill.plan.contents import describe_contents
from tokenmill.mill.plan.differences import changed_settings
from tokenmill.mill.plan.grouping import with_val_groups
from tokenmill.mill.plan.held import as_held, match_held
from tokenmill.mill.plan.model import Plan
from tokenmill.mill.plan.pieces import with_piece_size, with_pieces
from tokenmill.mill.plan.request import Request
from tokenmill.pipeline.room import true_path
from tokenmill.pipeline.workspace import Pending
from tokenmill.storage import is_url, locate
from tokenmill.storage.folder import Folder
from tokenmill.storage.remote.retry import without_retries
from tokenmill.storage.secrets import hide_each
from tokenmill.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def _place(names: Sequence[str], recipe: Recipe, folder: Folder) -> str:
    relative = [
        n if is_url(n) or is_url(folder.url) else os.path.relpath(n, folder.url) for n in map(locate, names)
    ]
    return digest([relative, recipe.subset, recipe.hub_split])


def _settings(request: Request, tokenizer: Tokenizer, folder: Folder) -> Plan:
    """The plan with no input listed yet."""
    recipe, names = request.recipe, hide_each(request.inputs)
    contents = describe_contents(recipe, request.arrangement, tokenizer)
    versions = {"filter": joint_version(load_filters(each_of(recipe.filter)))} if recipe.filter else {}
    templates = {}
    if recipe.kind != "text":
        from tokenmill.mill.encode.chats import find_templates

        templates = find_templates(recipe, tokenizer)
        versions["template"] = digest([templates, tokenizer.named_tokens, recipe.bos_token, recipe.eos_token])
    named = digest([names, recipe.subset, recipe.hub_split, recipe.input_format])
    return Plan(
        recipe,
        request.arrangement,
        contents,
        [],
        [],
        versions,
        templates,
        named,
        names=names,
        place=_place(names, recipe, folder),
    )


def finder_for(recipe: Recipe, folder: Folder) -> Finder:
    """The output may lie among the inputs, and the files that its records list are not input."""
    inside, true_folder = f"{true_path(folder.url)}/", cache(true_path)
    recorded = cache(partial(recorded_files, folder))  # Most builds never need it.

    def ours(url: str) -> bool:
        directory, _, name = url.rpartition("/")
        path = f"{true_folder(directory)}/{name}"
        return path.startswith(inside) and path.removeprefix(inside) in recorded()

    return Finder(recipe, ours)


def _list_what_is_left(plan: Plan, old: Plan, finder: Finder, ask_hub: bool) -> list[Input]:
    """The inputs of a finished dataset, which may have been deleted or be out of reach."""
    files: dict[str, Input] = {}
    for name in plan.names:
        if name.startswith("hf://") and not ask_hub:
            files |= {file.url: file for file in old.inputs if file.url.startswith("hf://")}
            continue
        try:
            with without_retries():
                files |= {file.url: file for file in finder.files(name)}
        except (TokenmillError, OSError) as error:
            log.warning("%s cannot be listed, so it is taken to be unchanged. %s", name, error)
    return list(files.values())


def _listed_by_another_share(request: Request, plan: Plan, folder: Folder) -> list[Input] | None:
    """Shares go by the first one's listing of remote inputs, so that all of them read the same versions."""
    options = request.options
    if not options.task or options.update or not all(map(is_url, request.inputs)):
        return None
    pending = folder.read_json(PENDING, Pending)
    if not pending or pending.pipeline != "build" or (options.overwrite and not pending.afresh):
        return None
    shared = load(bytes(pending.plan), Plan, folder.path(PENDING))
    return shared.inputs if shared.request == plan.request else None


def _cut(plan: Plan, files: list[Input]) -> Plan:
    plan = amend(plan, recipe=with_piece_size(plan.recipe, files), inputs=files)
    return with_pieces(plan, part_size(plan))


def plan_build(request: Request, tokenizer: Tokenizer, folder: Folder, finder: Finder) -> Plan:
    plan, options, existing = _settings(request, tokenizer, folder), request.options, None
    if options.append:
        existing = find_existing(folder)
    elif options.overwrite:
        warn_of_overwriting(folder)
    else:
        with suppress(TokenmillError):  # The runner names the damage, or mends it.
            existing = find_existing(folder)
    plan = with_val_groups(plan, existing.built.plan if existing else None, folder, options.overwrite)
    if existing is None or (existing.built.plan.converts and not options.append):
        return _cut(plan, _listed_by_another_share(request, plan, folder) or finder.all_files(plan.names))

    old = existing.built.plan
    recorded = old.versions.get("filter", "?")
    if not options.update and is_same_code(recorded, plan.versions.get("filter", "")):
        plan = amend(plan, versions=plan.versions | {"filter": recorded})  # An older release recorded less.
    # The pieces stay as they were when the input grows, or --update would have to redo all of them.
    plan = amend(
        plan, recipe=replace(plan.recipe, piece_size=plan.recipe.piece_size or old.recipe.piece_size)
    )
    same_request = bool({plan.request, plan.place} & {old.request, old.place, *existing.built.requests})
    may_be_gone = same_request and not options.update
    if may_be_gone:
        # Every rank of every run opens a finished dataset, which would soon use up the Hub's rate limit.
        ask_hub = options.append or bool(changed_settings(old, plan)) or folder.find(PENDING) is not None
        files = _list_what_is_left(plan, old, finder, ask_hub)
    else:
        files = finder.all_files(plan.names)
    matches = match_held(files, existing.built)
    if options.append:
        new = [file for file, match in zip(files, matches) if match is None]
        grown = plan_append(plan, new, existing)
        return _cut(grown, new) if new else old
    if may_be_gone and None not in matches and not changed_settings(old, plan):
        if files and (gone := len(old.inputs) - len(files)):
            log.warning(
                "%s of %s cannot be found. The dataset keeps their documents.",
                plural(gone, "input"),
                folder.url,
            )
        return old
    if not files:
        files = finder.all_files(plan.names)  # This says why there are none, unless they are back.
        matches = match_held(files, existing.built)
    files = [
        file if match is None else as_held(file, old.inputs[match]) for file, match in zip(files, matches)
    ]
    tell_losses(files, matches, existing, options)
    if options.update and not existing.built.receipts and _cut(plan, files).id != old.id:
        log.warning(
            "The dataset was regrouped without --keep-pieces, so --update tokenizes everything again."
        )
    return _cut(plan, files)
