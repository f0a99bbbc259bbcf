"""Reading benchmarks: the text of each item, with the file and line that it came from."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import Struct

from tokenmill.core.fields import MISSING, lookup
from tokenmill.core.schema import Input
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.inputs import Reading, read_blocks, unit_name
from tokenmill.inputs.base import Row
from tokenmill.inputs.discover import Finder, check_header, kind_of
from tokenmill.options import Recipe
from tokenmill.storage.secrets import hide
from tokenmill.storage.sources import open_inputs

MOST_CHARACTERS = 1 << 28  # Of one benchmark. Every worker holds an index of all items.
_OWN_OPTION = re.compile(r",(key|subset|split)=([^,]*)")
_WHOLE_REPOSITORY = re.compile(r"hf://datasets/[^/]+/[^/@]+(@(refs/\w+/\w+|[^/]+))?/?")
_SPEAKER, _SAID = {"role", "from"}, ("content", "value")
_FIELDS_NAMED = 40


class Benchmark(Struct):
    name: str
    keys: list[str]  # Those of the keys that its records have.
    texts: list[str]
    origins: list[str]  # Each item's file and line.
    without_text: int  # Records that have nothing under any of the keys.
    # For each item, the strings under each key. It is empty for an item that is one string.
    fields: list[list[list[str]]] = []


class _Record(NamedTuple):
    origin: str
    row: Row


def _files(source: str, recipe: Recipe, own: dict[str, str]) -> tuple[list[Input], bool]:
    """A benchmark's files, and whether they were chosen by split. The split that people mean is `test`."""
    subset = own.get("subset", recipe.subset)
    split: str | None = own.get("split", recipe.hub_split or "test")
    is_repository = bool(_WHOLE_REPOSITORY.fullmatch(source))
    if source.startswith("hf://") and not is_repository:
        subset = split = None
    finder = Finder(replace(recipe, subset=subset, hub_split=split), lambda url: False)
    files = finder.files(source)
    has_splits = is_repository or finder.met_splits
    if ("subset" in own and not is_repository) or ("split" in own and not has_splits):
        raise UsageError(f"{source} has no subsets or splits to choose from. Leave out subset= and split=.")
    return files, has_splits


def _records(files: Sequence[Input], recipe: Recipe, keys: Sequence[str]) -> Iterator[_Record]:
    reading = Reading.of(
        recipe, fields=None, required=tuple(keys), key_advice="the one that holds the question with --key"
    )
    opened = open_inputs(files, lambda number, _: [(0, files[number].size)], slots=4, ahead=8 << 20)
    for file, opening in zip(files, opened):
        kind, before = kind_of(file.url, recipe.input_format), 1
        with opening as stream:
            for block in read_blocks(stream, file.url, file.size, kind, 0, file.size, reading):
                records = block.decode(reading)
                for reject in records.rejects:  # An item that is skipped would leak unseen.
                    why = reject.detail or f"The record cannot be read ({reject.reason})."
                    raise TokenmillError(f"{file.url}, {unit_name(kind)} {before + reject.number}: {why}")
                for number, row in zip(records.numbers, records.rows):
                    yield _Record(f"{file.url}:{before + number}", row)
                before += records.count


def _strings(value: Any) -> Iterator[str]:
    """The text in a value, in order. Of a chat's message, only what is said counts."""
    if isinstance(value, dict):
        said = [value[name] for name in _SAID if name in value] if _SPEAKER & value.keys() else []
        is_part = "text" in value and (value.get("type") == "text" or value.keys() == {"text", "label"})
        yield from _strings(value["text"] if is_part else said or list(value.values()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _strings(each)
    elif isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif value is not None and value is not MISSING:
        yield str(value)


def _field_names(row: Row, prefix: str = "") -> Iterator[str]:
    for name, value in row.items():
        yield prefix + name
        if isinstance(value, dict) and not prefix:
            yield from _field_names(value, f"{name}.")


def _listed(fields: dict[str, None]) -> str:
    names = list(fields)
    return ", ".join(names[:_FIELDS_NAMED]) + (", ..." if len(names) > _FIELDS_NAMED else "")


def _read(name: str, records: Iterator[_Record], keys: Sequence[str]) -> tuple[Benchmark, str]:
    """The benchmark, and a list of its fields for a message."""
    benchmark, fields, met, size = Benchmark(name, [], [], [], 0), dict[str, None](), set[str](), 0
    for origin, row in records:
        if len(fields) <= _FIELDS_NAMED:
            fields |= dict.fromkeys(_field_names(row))
        # Without a key, a record's only field is the item, as in a text file.
        values = {key: lookup(row, key) for key in keys or (row if len(fields) == 1 else ())}
        if not values:
            raise UsageError(
                f"Say with --key which fields of {name} make an item. It has: {_listed(fields)}."
            )
        met |= {key for key, value in values.items() if value is not MISSING and value is not None}
        strings = [list(_strings(value)) for value in values.values()]
        if not (text := "\n".join(each for own in strings for each in own).strip()):
            benchmark.without_text += 1
            continue
        benchmark.texts.append(text)
        benchmark.fields.append(strings if sum(map(len, strings)) > 1 or len(strings) > 1 else [])
        benchmark.origins.append(origin)
        if (size := size + len(text)) > MOST_CHARACTERS:
            raise UsageError(
                f"The items of {name} hold over {MOST_CHARACTERS:,} characters. Name only the test split, "
                "or compare a corpus with `tokenmill dedup --against`."
            )
    if not benchmark.texts and not benchmark.without_text:
        raise TokenmillError(f"The benchmark {name} is empty: it has no records. Check the path.")
    benchmark.keys = [key for key in keys or fields if key in met]
    if not benchmark.texts:
        raise UsageError(
            f"No record of {name} has text under --key {' or '.join(map(repr, keys or fields))}. "
            f"Its fields are: {_listed(fields)}."
        )
    return benchmark, _listed(fields)


def _require(keys: Sequence[str], read: Sequence[tuple[Benchmark, str]]) -> None:
    for key in keys:
        if not any(key in benchmark.keys for benchmark, _ in read):
            fields = " ".join(f"The fields of {benchmark.name} are: {names}." for benchmark, names in read)
            raise UsageError(f"No record has the --key {key!r}. {fields}")


def read_benchmarks(sources: Sequence[str], keys: Sequence[str], recipe: Recipe) -> list[Benchmark]:
    """Each benchmark takes those of the keys that it has, unless it names its own, as in `FILE,key=prompt`."""
    benchmarks, sharing, has_splits, has_subsets = [], [], False, False
    taken, listed = set[str](), list[Input]()
    for given in dict.fromkeys(sources):
        source, options = hide(_OWN_OPTION.sub("", given), taken), _OWN_OPTION.findall(given)
        own_keys = [value for option, value in options if option == "key"]
        files, by_split = _files(source, recipe, dict(options))
        listed += files
        has_splits, has_subsets = (
            has_splits or by_split,
            has_subsets or bool(_WHOLE_REPOSITORY.fullmatch(source)),
        )
        name = source + "".join(f",{option}={value}" for option, value in options)
        read = _read(name, _records(files, recipe, own_keys or keys), own_keys or keys)
        _require(own_keys, [read])
        benchmarks.append(read[0])
        if not own_keys:
            sharing.append(read)
    check_header(listed, recipe)
    _require(keys, sharing)
    if (recipe.subset and not has_subsets) or (recipe.hub_split and not has_splits):
        raise UsageError(
            "--subset and --hub-split choose among the files of an hf://datasets/OWNER/NAME input."
        )
    return benchmarks
