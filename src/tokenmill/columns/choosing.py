"""Choosing documents by their columns. Any number of requests share one pass over the columns that they name."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.columns.compared import warn_of_changed
from tokenmill.columns.reader import Columns
from tokenmill.columns.where import Where
from tokenmill.columns.where.kernels import plain
from tokenmill.core.arrays import Array
from tokenmill.errors import TokenmillError, UsageError

log = logging.getLogger(__name__)

MOST_CELLS = 10_000
Values = tuple[Any, ...]  # One for each column of a request's `by`.
Chosen = list[tuple[int, Array]]  # The first document of each chunk, and the places in it of the chosen ones.


class Choice(NamedTuple):
    """The documents for which every condition holds, in one cell for each value of the columns `by`."""

    conditions: tuple[str, ...] = ()
    by: tuple[str, ...] = ()

    @property
    def where(self) -> Where | None:
        return Where(*self.conditions) if self.conditions else None

    @property
    def fields(self) -> tuple[str, ...]:
        return (*(where.fields if (where := self.where) else ()), *self.by)


def check_fresh(columns: Columns, names: Sequence[str]) -> None:
    """A column that was worked out from all documents is wrong, not just short, once they have changed."""
    for name in dict.fromkeys(map(columns.column_with, names)):
        if (column := columns.stored.get(name)) is None:
            continue
        if not column.stale:
            warn_of_changed(columns.path, column)
        elif column.made_by == "annotate":
            log.warning(
                "The column %r of %s is null for some documents: %s.", name, columns.path, column.stale
            )
        else:
            raise TokenmillError(
                f"The column {name!r} of {columns.path} is out of date: {column.stale}. "
                f"Run `tokenmill {column.made_by}` again."
            )


def groupable(column: Any, name: str) -> Any:
    """The column in a form in which equal values hash alike."""
    if pa.types.is_nested(column.type):
        raise UsageError(f"The column {name!r} holds {column.type}, so documents cannot be grouped by it.")
    column = column.cast(pa.string()) if pa.types.is_null(column.type) else plain(column)
    return pc.add(column, 0.0) if pa.types.is_floating(column.type) else column  # This makes 0.0 of -0.0.


def _codes(column: Any, name: str) -> tuple[Array, list[Any]]:
    """Each row's number among the column's distinct values, and those values."""
    encoded = pc.dictionary_encode(groupable(column, name), null_encoding="encode").combine_chunks()
    if len(encoded.dictionary) > MOST_CELLS:
        raise too_many_cells([name])
    return encoded.indices.to_numpy().astype(np.int64), encoded.dictionary.to_pylist()


def too_many_cells(by: Sequence[str]) -> UsageError:
    return UsageError(
        f"{' and '.join(by)} would make over {MOST_CELLS:,} cells. Group by a column with fewer values, "
        "or give each band its own where."
    )


def _cells(table: Any, by: Sequence[str], places: Array) -> Iterator[tuple[Values, Array]]:
    if len(places) < len(table):
        table = table.select([*dict.fromkeys(by)]).take(places)
    cells: Array = np.zeros(len(places), np.int64)
    keys: list[Values] = [()]
    for name in by:
        codes, values = _codes(table[name], name)
        cells = cells * len(values) + codes
        used = np.flatnonzero(np.bincount(cells))
        if len(used) > MOST_CELLS:
            raise too_many_cells(by)
        keys = [(*keys[cell // len(values)], values[cell % len(values)]) for cell in used.tolist()]
        renumbered = np.zeros(used[-1] + 1, np.int64)
        renumbered[used] = np.arange(len(used))
        cells = renumbered[cells]
    in_order = places[cells.astype(np.uint16).argsort(kind="stable")]  # NumPy sorts 16 bits in linear time.
    yield from zip(keys, np.split(in_order, np.bincount(cells).cumsum()[:-1]))


def _places(kept: Any) -> Array:
    """Where an Arrow array is true. Few rows are in each of many cells, so empty bytes are skipped first."""
    if not len(kept) or kept.offset:
        return np.flatnonzero(kept).astype(np.uint32)
    packed = np.frombuffer(kept.buffers()[1], np.uint8, -(-len(kept) // 8))
    used = np.flatnonzero(packed != 0)
    bits = np.flatnonzero(np.unpackbits(packed[used], bitorder="little").view(bool))
    places: Array = (used[bits >> 3] * 8 + (bits & 7)).astype(np.uint32)
    return places[: places.searchsorted(len(kept))]


def choose(columns: Columns, choices: Sequence[Choice]) -> list[dict[Values, Chosen]]:
    """For each choice, its cells. One without `by` has the single cell `()`, even if that is empty."""
    wheres = [choice.where for choice in choices]
    found: list[dict[Values, Chosen]] = [{} if choice.by else {(): []} for choice in choices]
    names = [*dict.fromkeys(name for choice in choices for name in choice.fields)]
    for first, table in columns.chunks(names or ["tokens"]):
        known: dict[Any, Any] = {}  # Conditions often share comparisons, and each is made once.
        for choice, where, cells in zip(choices, wheres, found):
            places = (
                _places(where.on_columns(table, known)) if where else np.arange(len(table), dtype=np.uint32)
            )
            if len(places):
                parts = _cells(table, choice.by, places) if choice.by else [((), places)]
                for values, own in parts:
                    cells.setdefault(values, []).append((first, own))
            if len(cells) > MOST_CELLS:
                raise too_many_cells(choice.by)
    return found
