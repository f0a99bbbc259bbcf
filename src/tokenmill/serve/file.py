"""A mix as a TOML file. Paths in it are relative to the file, so a project can move whole."""

import logging
import os
from dataclasses import fields, replace
from inspect import signature
from typing import Any, TypeVar

from tokenmill.config.units import parse_count
from tokenmill.config.values import text
from tokenmill.errors import UsageError, explain_os_errors
from tokenmill.serve.base import CHAT_DEFAULTS, MixBase, chat_options
from tokenmill.serve.source import Source, listed
from tokenmill.storage import PathLike, is_url, locate, open_folder
from tokenmill.storage.toml import read_toml, table_of

log = logging.getLogger(__name__)

AnyMix = TypeVar("AnyMix", bound=MixBase)

VERSION = 1
_SETTINGS = [name for name in signature(MixBase).parameters if name != "sources"]
_SYNONYMS = {"sources": "source", "stages": "stage"}
_SOURCE_KEYS = [field.name for field in fields(Source)]


def _one_or_several(given: object) -> list[Any]:
    return given if isinstance(given, list) else [given]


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
        sources.append(Source(**keys))
    return sources


def _start(stage: dict[str, Any], seq_len: int) -> int:
    if "at_tokens" in stage:
        return parse_count(stage["at_tokens"], "at_tokens", least=seq_len) // seq_len
    if "at_sample" in stage:
        return parse_count(stage["at_sample"], "at_sample")
    raise UsageError("Every [[stage]] needs at_sample or at_tokens.")


def _for_validation(stages: list[list[Source]]) -> list[Source]:
    """List each dataset once. A run's weights and limits would repeat one validation split and cut another short."""
    found: dict[object, Source] = {}
    for sources in stages:
        for source in listed(sources, "val"):
            found.setdefault(source.path, replace(source, weight=None, max_epochs=None, split="val"))
    return list(found.values())


def _place_chat_options(
    settings: dict[str, Any], stages: list[list[Source]], may_ignore: bool
) -> list[dict[str, Any]]:
    """Move pack and overlong out of `settings`, to the arguments of the first stage that has chats."""
    pack, overlong = chat_options(settings.pop("pack", True), settings.pop("overlong", "refuse"))
    options = {"pack": pack, "overlong": overlong}
    placed: list[dict[str, Any]] = [{} for _ in stages]
    if (pack, overlong) == CHAT_DEFAULTS:
        return placed
    for number, sources in enumerate(stages):
        with explain_os_errors():
            found = listed(sources, settings.get("split", "train"))
            kinds = {source.open().contents.kind for source in found}
        if kinds != {"text"}:
            placed[number] = options
            return placed
    if may_ignore:
        log.warning("The mix has only text, so its pack and overlong do nothing. Take them out of its file.")
    else:
        placed[0] = options  # the Mix refuses them
    return placed


def load(mix_class: type[AnyMix], path: PathLike, split: str | None) -> AnyMix:
    document, directory = read_toml(path), os.path.dirname(locate(path))
    try:
        settings = table_of(document, "the top level", [*_SETTINGS, "version", "source", "stage"], _SYNONYMS)
        # Release 0.1.0 saved pack and overlong for text too, and its files must keep opening.
        was_saved = {"version", "pack", "overlong"} <= settings.keys()
        version = settings.pop("version", VERSION)
        if version != VERSION:
            raise UsageError(f"It has version {version!r}; this reads {VERSION}. Upgrade tokenmill.")
        if absent := {"seq_len", "source"} - settings.keys():
            raise UsageError(
                f"It has no `{min(absent)}`. A mix needs a seq_len and a [[source]] with a path."
            )
        stages, first = settings.pop("stage", []), _sources(settings.pop("source"), directory)
        later = [
            table_of(stage, "[[stage]]", ["at_sample", "at_tokens", "source"], _SYNONYMS)
            for stage in _one_or_several(stages)
        ]
        seq_len = parse_count(settings["seq_len"], "seq_len")
        starts = [_start(stage, seq_len) for stage in later]
        if starts != sorted(set(starts)):
            raise UsageError(f"Its stages begin at samples {starts}. Each must begin after the one before.")
        sources = [first, *(_sources(stage.pop("source", []), directory) for stage in later)]
        if split == "val" and settings.get("split") != "val":
            sources, later, starts = [_for_validation(sources)], [], []
            settings = {k: v for k, v in settings.items() if k not in ("tokens", "samples", "max_epochs")}
        if split is not None:
            settings["split"] = split
        options = _place_chat_options(settings, sources, may_ignore=was_saved)
        # Each stage is first given only its own length, so that max_epochs judges the run as it will be.
        budget = {key: settings.pop(key, None) for key in ("tokens", "samples")}
        ends = [{"samples": start} for start in starts]
        budgets = [*ends, budget] if any(budget.values()) else [budget] * (len(later) + 1)
        mix = mix_class(sources[0], **settings, **budgets[0], **options[0])
        for number, stage in enumerate(later, 1):
            mix = mix.then(sources[number], **stage, **budgets[number], **options[number])
        return mix
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def save(mix: MixBase, path: PathLike) -> None:
    import tomli_w

    directory, name = os.path.split(locate(path))

    def number(value: object) -> object:
        return value if type(value) in (int, float) else str(value)

    def table(source: Source, weight: object) -> dict[str, Any]:
        where = str(source.path)
        keys = vars(source) | {
            "path": where if is_url(where) else os.path.relpath(where, directory),
            "weight": weight,
        }
        if source.tokenizer and os.path.exists(source.tokenizer):
            keys["tokenizer"] = os.path.relpath(source.tokenizer, directory)
        keys["split"] = None if source.split == mix.split else source.split
        numbers = ("weight", "max_epochs", "eos_id")
        return {k: number(v) if k in numbers else v for k, v in keys.items() if v is not None}

    first, *later = (
        {"source": [table(mix.sources[n], weight) for n, weight in members]} for _, members in mix.stages
    )
    settings = {key: getattr(mix, key) for key in _SETTINGS if key not in ("tokens", "samples")}
    settings |= {
        "samples": mix.budget,
        "boundaries": mix.wants_boundaries,
        "max_epochs": mix.max_epochs and number(mix.max_epochs),
    }
    if all(samples.dataset.contents.kind == "text" for samples in mix.samples):
        del settings["pack"], settings["overlong"]
    given = {key: value for key, value in settings.items() if value is not None}
    document = {"version": VERSION} | given | first
    if later:
        document["stage"] = [{"at_sample": start} | stage for (start, _), stage in zip(mix.stages[1:], later)]
    open_folder(directory).write(name, tomli_w.dumps(document).encode())
