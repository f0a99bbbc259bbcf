"""A mix as a TOML file. Paths in it are relative to the file, so a project can move whole."""

import logging
import os
from collections.abc import Mapping
from dataclasses import fields
from inspect import signature
from itertools import pairwise
from typing import Any

from tokenmill.errors import UsageError, explain_os_errors
from tokenmill.serve import legacy
from tokenmill.serve.schedule import CHAT_DEFAULTS, Schedule, chat_options, validation_of
from tokenmill.serve.source import Source, label, listed, open_source
from tokenmill.storage import is_url, locate, open_folder
from tokenmill.storage.toml import read_toml, table_of
from tokenmill.values import PathLike, parse_count, text

log = logging.getLogger(__name__)

VERSION = 1
_SETTINGS = [name for name in signature(Schedule).parameters if name != "sources"]
_OF_TRAINING = ("tokens", "samples", "epochs", "max_epochs")
_SYNONYMS = {"sources": "source", "stages": "stage"}
_STARTS = {"at_sample": "samples", "at_tokens": "tokens"}
_STAGE_KEYS = [*_STARTS, "source", "epochs", "seq_len"]
_SOURCE_KEYS = [field.name for field in fields(Source)]


def _one_or_several(given: object) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _by_value(table: dict[str, Any]) -> dict[str, Any]:
    """TOML reads the bare key 3.5 as a table 3 with the key 5. This joins such keys again."""
    joined: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            joined |= {f"{key}.{rest}": number for rest, number in _by_value(value).items()}
        else:
            joined[key] = value
    return joined


def _sources(given: object, directory: str) -> list[Source]:
    """Read sources from [[source]] tables, a list of paths, or one table from paths to weights."""
    if isinstance(given, dict) and "path" not in given:
        given = [{"path": path, "weight": weight} for path, weight in given.items()]
    sources = []
    for entry in _one_or_several(given):
        keys = table_of({"path": entry} if isinstance(entry, str) else entry, "[[source]]", _SOURCE_KEYS)
        path = text(keys.get("path"), "A source's `path`")
        keys["path"] = path if is_url(path) else os.path.join(directory, os.path.expanduser(path))
        if "tokenizer" in keys and os.path.exists(beside := os.path.join(directory, str(keys["tokenizer"]))):
            keys["tokenizer"] = beside
        keys |= {
            key: _by_value(keys[key]) for key in ("weights", "epochs") if isinstance(keys.get(key), dict)
        }
        sources.append(Source(**keys))
    return sources


def _check_order(stages: list[dict[str, Any]]) -> None:
    for key in _STARTS:
        given = [parse_count(stage[key], key) for stage in stages if key in stage]
        if given != sorted(set(given)):
            raise UsageError(f"Its stages have {key} {given}. Each must begin after the one before.")


def _budget_until(stage: dict[str, Any]) -> dict[str, Any]:
    """The budget that ends a run where a stage begins. It is empty for a stage that follows epochs."""
    return {budget: stage[key] for key, budget in _STARTS.items() if key in stage}


def _place_chat_options(
    settings: dict[str, Any], stages: list[list[Source]], may_ignore: bool
) -> list[dict[str, Any]]:
    """Move pack and overlong out of `settings`, to the arguments of the first stage that has chats."""
    pack, overlong = chat_options(settings.pop("pack", True), settings.pop("overlong", "refuse"))
    options = {"pack": pack, "overlong": overlong}
    placed: list[dict[str, Any]] = [{} for _ in stages]
    if pack == "fit":  # It is for text too, so it stays with the whole run.
        settings["pack"] = options.pop("pack")
    if (bool(pack), overlong) == CHAT_DEFAULTS:
        return placed
    for number, sources in enumerate(stages):
        with explain_os_errors():
            found = listed(sources, settings.get("split", "train"))
            kinds = {open_source(source).contents.kind for source in found}
        if kinds != {"text"}:
            placed[number] = options
            return placed
    if may_ignore and pack != "fit":
        log.warning("The mix has only text, so its pack and overlong do nothing. Take them out of its file.")
    else:
        placed[0] = options  # the Mix refuses them
    return placed


def load(path: PathLike, split: str | None) -> Schedule:
    document, directory = read_toml(path), os.path.dirname(locate(path))
    try:
        settings = table_of(document, "the top level", [*_SETTINGS, "version", "source", "stage"], _SYNONYMS)
        may_ignore = legacy.may_have_idle_chat_options(settings)
        version = settings.pop("version", VERSION)
        if version != VERSION:
            raise UsageError(f"It has version {version!r}; this reads {VERSION}. Upgrade tokenmill.")
        if absent := {"seq_len", "source"} - settings.keys():
            raise UsageError(
                f"It has no `{min(absent)}`. A mix needs a seq_len and a [[source]] with a path."
            )
        stages, first = settings.pop("stage", []), _sources(settings.pop("source"), directory)
        later = [table_of(stage, "[[stage]]", _STAGE_KEYS, _SYNONYMS) for stage in _one_or_several(stages)]
        _check_order(later)
        sources = [first]
        for stage in later:  # A stage that changes only the length keeps the sources of the one before.
            is_length_only = "seq_len" in stage and "source" not in stage
            sources.append(sources[-1] if is_length_only else _sources(stage.pop("source", []), directory))
        # A file that is itself of the validation split is served as it is written.
        is_for_validation = split == "val" and settings.get("split") != "val"
        if split is not None and not is_for_validation:
            settings["split"] = split
        options = _place_chat_options(settings, sources, may_ignore)
        # Each stage is first given only its own length, so that max_epochs judges the run as it will be.
        budget = {key: settings.pop(key, None) for key in ("tokens", "samples")}
        ends = [_budget_until(stage) for stage in later]
        budgets = [*ends, budget] if any(budget.values()) else [budget] * (len(later) + 1)
        schedule = Schedule(sources[0], **settings, **budgets[0], **options[0])
        for number, stage in enumerate(later, 1):
            if not ends[number - 1] and not schedule.stages[-1].epochs:
                raise UsageError("Every [[stage]] needs at_sample or at_tokens, unless it follows epochs.")
            schedule.budget = None
            schedule = schedule.then(sources[number], **stage, **budgets[number], **options[number])
        return validation_of(schedule, None) if is_for_validation else schedule
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def save(schedule: Schedule, path: PathLike) -> None:
    import tomli_w

    directory, name = os.path.split(locate(path))

    def number(value: object) -> object:
        return value if type(value) in (int, float) else str(value)

    # A later stage may raise a cap, and the last one holds for the whole run.
    caps = {
        (source.path, source.split, source.where, source.name): source.max_epochs
        for source in schedule.sources
    }

    def plain(key: str, value: Any) -> object:
        if isinstance(value, Mapping):
            return {label(values): number(each) for values, each in value.items()}
        if isinstance(value, tuple):
            return value[0] if len(value) == 1 else list(value)
        return number(value) if key in ("weight", "max_epochs", "eos_id", "alpha", "epochs") else value

    def table(source: Source) -> dict[str, Any]:
        place = str(source.path)
        keys = vars(source) | {"path": place if is_url(place) else os.path.relpath(place, directory)}
        if not source.by:
            keys["max_epochs"] = caps.get((place, source.split, source.where, source.name), source.max_epochs)
        if source.tokenizer and os.path.exists(source.tokenizer):
            keys["tokenizer"] = os.path.relpath(source.tokenizer, directory)
        keys["split"] = None if source.split == schedule.split else source.split
        return {key: plain(key, value) for key, value in keys.items() if value is not None}

    first, *later = ({"source": list(map(table, stage.written))} for stage in schedule.stages)
    settings = {key: getattr(schedule, key) for key in _SETTINGS if key not in _OF_TRAINING}
    settings |= {
        # A budget in tokens stays one, so that a longer stage that is added later does not lengthen the run.
        "tokens": schedule.token_budget,
        "samples": None if schedule.token_budget else schedule.budget,
        "global_batch": {str(step): size for step, size in (schedule.global_batch or {}).items()} or None,
        "align": schedule.align if schedule.align > 1 else None,
        "boundaries": schedule.wants_boundaries,
        "max_epochs": schedule.max_epochs and number(schedule.max_epochs),
    }
    if all(samples.dataset.contents.kind == "text" for samples in schedule.samples):
        settings |= {"pack": "fit" if schedule.pack == "fit" else None, "overlong": None}
    given = {key: value for key, value in settings.items() if value is not None}
    document = {"version": VERSION} | given | first
    if later:
        document["stage"] = [
            ({} if before.epochs else {"at_sample": stage.start})
            | ({} if before.seq_len == stage.seq_len else {"seq_len": stage.seq_len})
            | sources
            for (before, stage), sources in zip(pairwise(schedule.stages), later)
        ]
    open_folder(directory).write(name, tomli_w.dumps(document).encode())
