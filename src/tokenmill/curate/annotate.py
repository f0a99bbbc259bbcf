"""`annotate`: adding a table's columns to a dataset, by key or by order."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.arrays import offsets_of
from tokenmill.core.tables import common_schema, conformed, schema_of
from tokenmill.curate.adding import add_columns, writable_manifest
from tokenmill.curate.given_table import given_table
from tokenmill.curate.joining import KeyMatch, match_keys
from tokenmill.dataset.dataset import Dataset, unwrapped
from tokenmill.dataset.split import DatasetSplit, open_dataset
from tokenmill.errors import TokenmillError, UsageError, explain_os_errors
from tokenmill.options import Recipe, parse
from tokenmill.shards.manifest import BUILT_IN_COLUMNS
from tokenmill.values import PathLike, as_list, plural, switch

log = logging.getLogger(__name__)


def _splits(dataset: DatasetSplit) -> list[DatasetSplit]:
    """Each split, the training one first."""
    names = sorted({shard.split for shard in dataset.all_shards})
    return [
        DatasetSplit(dataset.folder, dataset.contents, dataset.all_shards, name, dataset.manifest)
        for name in names
    ]


def _by_order(dataset: DatasetSplit, rows: int) -> list[DatasetSplit]:
    """The splits whose documents the rows stand for."""
    splits = _splits(dataset)
    total = sum(map(len, splits))
    if rows == len(dataset):
        return [dataset]
    if rows == total:
        return splits
    both = f" in its {dataset.split} split and {total:,} in all" if len(splits) > 1 else ""
    raise TokenmillError(
        f"The table has {plural(rows, 'row')}, and {dataset.path} has {plural(len(dataset), 'document')}{both}. "
        "Give one row for each document, in order, or name a key with --on. "
        "A record that the build dropped has no document."
    )


def _refuse_if_regrouped(splits: Sequence[DatasetSplit]) -> None:
    """A table that was made from the raw files has the right number of rows, and would be wrong unseen."""
    origins = np.concatenate([split.shards.origins(0, len(split)) for split in splits])
    files, records = (np.diff(origins[name].astype(np.int64)) for name in ("input", "record"))
    if ((files < 0) | ((files == 0) & (records < 0))).any():
        raise UsageError(
            f"--shuffle or --val has put the documents of {splits[0].path} in another order than its inputs, so "
            "rows that follow the inputs would land on the wrong documents. Name a key, such as --on file,record. "
            "If the rows are in the dataset's own order, say so with --in-order."
        )


def _check_letter_case(dataset: DatasetSplit, names: Sequence[str]) -> None:
    """SQL cannot tell `Score` from `score`, and a condition on the old name would go on reading the old values."""
    stored = [name for name in dataset.columns if name not in BUILT_IN_COLUMNS]
    spellings = {name.lower(): name for name in stored}
    for name in names:
        if name not in stored and (other := spellings.setdefault(name.lower(), name)) != name:
            raise UsageError(
                f"The table's column {name!r} differs only in letter case from the column {other!r}. "
                "Spell the two alike if they are one column, or else rename one."
            )


def _by_key(splits: Sequence[DatasetSplit], table: Any, keys: Sequence[str]) -> KeyMatch:
    parts = [split.table(keys) for split in splits]
    schema = common_schema(map(schema_of, parts))
    return match_keys(table, pa.concat_tables(conformed(part, schema) for part in parts), keys)


def _shard_spans(dataset: DatasetSplit, splits: Sequence[DatasetSplit]) -> dict[int, slice]:
    """By a shard's number, where its documents lie among those of the splits."""
    shards = dataset.all_shards
    numbers = [n for split in splits for n, shard in enumerate(shards) if shard.split == split.split]
    firsts = offsets_of([shards[number].documents for number in numbers]).tolist()
    return dict(zip(numbers, map(slice, firsts, firsts[1:])))


def annotate(
    dataset: Dataset | PathLike,
    table: Any,
    on: str | Sequence[str] | None = None,
    replace: bool = False,
    *,
    in_order: bool = False,
    split: str | None = None,
    header: str | Sequence[str] | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Add a table's columns to a dataset, and return the counts of what matched.

    `table` is a pyarrow Table, a pandas DataFrame, a dict of lists, or Parquet, CSV or JSON Lines files.
    `on` names the key columns, which are matched in every split. Without it, the table has a row for each
    document in order: of one split, or of the training split and then the validation split. If that is not
    the order of the inputs, `in_order=True` must say that the rows follow the dataset. `header` names the
    columns of a CSV file that has no header.
    """
    keys = [] if on is None else list(dict.fromkeys(as_list(on, "key column")))
    replace, in_order = switch(replace, "replace"), switch(in_order, "in_order")
    recipe = parse(Recipe, {"header": header, "input_format": input_format, "encoding": encoding})
    if keys and in_order:
        raise UsageError("--on matches rows by a key, and --in-order by their place. Give one of them.")
    if split and (keys or isinstance(dataset, Dataset)):
        raise UsageError(
            "--split is for rows in order, with a dataset's path. Keys are matched in every split."
        )
    with explain_os_errors():
        opened = (
            unwrapped(dataset) if isinstance(dataset, Dataset) else open_dataset(dataset, split or "train")
        )
        writable_manifest(opened)
        given = given_table(table, keys, recipe)
        _check_letter_case(opened, [name for name in given.column_names if name not in keys])
        splits = _splits(opened) if keys else _by_order(opened, len(given))
        if not keys and not in_order:
            _refuse_if_regrouped(splits)
        match = _by_key(splits, given, keys) if keys else KeyMatch(np.arange(len(given)))
        # Taking from a column in many chunks would join them again for every shard.
        values, spans = given.drop_columns(keys).combine_chunks(), _shard_spans(opened, splits)

        def shard_values(number: int) -> Any:
            if number not in spans:
                return None
            rows = match.rows[spans[number]]
            return values.take(pa.array(rows, mask=rows < 0))

        add_columns(opened, "annotate", values.column_names, shard_values, replace=replace, quiet=quiet)
    documents, matched = sum(shard.documents for shard in opened.all_shards), int((match.rows >= 0).sum())
    oddities = {
        "unmatched document": documents - matched,
        "unmatched row": match.unmatched_rows,
        "repeated key": match.repeated_keys,
    }
    if found := [plural(count, noun) for noun, count in oddities.items() if count]:
        log.warning("The columns were added to %s, with %s.", opened.path, " and ".join(found))
    return {
        "path": opened.path,
        "columns": {field.name: str(field.type) for field in values.schema},
        "rows": len(given),
        "documents": documents,
        "matched": matched,
        "unmatched_documents": documents - matched,
        "unmatched_rows": match.unmatched_rows,
        "repeated_keys": match.repeated_keys,
    }
