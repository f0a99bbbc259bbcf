"""A dataset for the `datasets` library, whose tables are Arrow files that it maps from disk."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.arrays import Array, Documents, gather, offsets_of
from tokenmill.core.schema import digest
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.shards.manifest import Contents
from tokenmill.shards.reader import ShardReader
from tokenmill.storage.disk import atomic_create
from tokenmill.values import PathLike

CHAT_COLUMNS = ("input_ids", "labels")
PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
_IGNORED_LABEL = -100
_VERSION = 1  # of what a cached file holds


def import_datasets() -> Any:
    try:
        return importlib.import_module("datasets")
    except ImportError:
        raise UsageError("to_hf() needs the datasets library. Install it: pip install datasets") from None


def schema_of(columns: tuple[str, ...]) -> Any:
    return pa.schema([(name, pa.list_(pa.int32())) for name in columns])


def prompt_length(chosen: Array, chosen_mask: Array, rejected: Array, rejected_mask: Array) -> int:
    """The prompt ends where the two chats differ, or where either is first trained."""
    both = min(len(chosen), len(rejected))
    answered = (chosen[:both] != rejected[:both]) | chosen_mask[:both] | rejected_mask[:both]
    return int(answered.argmax()) if answered.any() else both


def _lists(values: Array, offsets: Array) -> Any:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), pa.array(values, pa.int32()))


def _pair_columns(pairs: Documents) -> list[Any]:
    ids, mask = pairs.ids, pairs.mask
    assert mask is not None
    starts, stops = pairs.offsets[:-1], pairs.offsets[1:]
    pivots = starts + pairs.origins["pivot"].astype(np.int64)
    bounds = zip(starts.tolist(), pivots.tolist(), stops.tolist())
    sides = ((slice(start, pivot), slice(pivot, stop)) for start, pivot, stop in bounds)
    prompts = np.array([prompt_length(ids[one], mask[one], ids[other], mask[other]) for one, other in sides])
    parts = [(starts, starts + prompts), (starts + prompts, pivots), (pivots + prompts, stops)]
    return [_lists(gather(ids, first, last), offsets_of(last - first)) for first, last in parts]


def _columns(documents: Documents, names: tuple[str, ...]) -> list[Any]:
    if names == PAIR_COLUMNS:
        return _pair_columns(documents)
    columns = [documents.ids]
    if "labels" in names:
        trained = True if documents.mask is None else documents.mask
        columns.append(np.where(trained, documents.ids.astype(np.int64), _IGNORED_LABEL))
    return [_lists(values, documents.offsets) for values in columns]


def _write(shards: list[ShardReader], names: tuple[str, ...], path: Path) -> None:
    schema = schema_of(names)
    with atomic_create(str(path)) as file, pa.ipc.new_stream(file, schema) as writer:
        for shard in shards:
            for documents in shard.batches():
                writer.write_batch(pa.record_batch(_columns(documents, names), schema=schema))


def to_hf(
    where: str, contents: Contents, shards: list[ShardReader], fingerprint: str, cache_dir: PathLike | None
) -> Any:
    """The shards of one split as a table. `fingerprint` is the whole dataset's, and names the cached file."""
    datasets = import_datasets()
    names: tuple[str, ...] = ("input_ids",)
    if contents.kind == "preference":
        names = PAIR_COLUMNS
    elif contents.kind == "chat" or contents.masked:
        names = CHAT_COLUMNS
    cache = Path(cache_dir or Path(datasets.config.HF_DATASETS_CACHE) / "tokenmill").expanduser()
    # The file has a folder to itself, because `map` and `filter` put their results beside it.
    path = cache / digest([_VERSION, fingerprint, shards[0].split, names]) / "documents.arrow"
    try:
        if not path.exists():
            _write(shards, names, path)
    except pa.ArrowInvalid as error:
        problem = "has an id or a document too large for 32-bit Arrow lists"
        raise TokenmillError(f"{where} {problem} ({error}).") from None
    return datasets.Dataset.from_file(str(path))
