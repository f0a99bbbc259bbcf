"""A view's documents, read as if they were one shard. No token is copied until it is asked for."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tokenmill.core.arrays import ORIGIN, Array, Fingerprint, cut_ranges
from tokenmill.dataset.shard import ShardReader, ShardRun
from tokenmill.dataset.view_index import Cell, ViewIndex
from tokenmill.storage.blob import CheckedTogether

_BLOCK = 1 << 16  # Facts about documents are read for this many stored ones at a time.


class ViewShard(ShardReader):
    def __init__(self, stored: ShardRun, index: ViewIndex, cell: Cell, dtype: str) -> None:
        self.stored, self._index, self._cell, self._dtype = stored, index, cell, np.dtype(dtype)
        self.files, self.split, self.tokens = {}, stored[0].split, cell.tokens
        self.fingerprint = Fingerprint.parse(cell.fingerprint, cell.documents)

    @property
    def ends(self) -> Array:
        return self._index.arrays(self._cell)[1]

    @property
    def numbers(self) -> Array:
        """Each document's number in the whole dataset."""
        return self._index.arrays(self._cell)[2]

    def stored_ranges(self, starts: Array, stops: Array) -> tuple[Array, Array, Array]:
        """Cut ranges of the view's tokens, none of them empty, into ranges of the stored tokens.

        Returns how many parts each range has, and every part's start and length.
        """
        stored_starts, ends, _ = self._index.arrays(self._cell)
        counts, documents, within, lengths = cut_ranges(ends, starts, stops)
        return counts, stored_starts[documents] + within, lengths

    def stored_starts(self, tokens: Array) -> Array:
        """Where some of the view's tokens lie among the stored ones."""
        starts, ends, _ = self._index.arrays(self._cell)
        documents = ends.searchsorted(tokens, "right")
        stored: Array = starts[documents] + tokens - np.where(documents > 0, ends[documents - 1], 0)
        return stored

    def _parts(self, start: int, stop: int) -> Iterator[tuple[ShardReader, int, int]]:
        if start < stop:
            _, starts, lengths = self.stored_ranges(np.array([start]), np.array([stop]))
            stops = starts + lengths
            apart = starts[1:] != stops[:-1]  # Neighbours are read as one.
            for low, high in zip(starts[np.r_[True, apart]].tolist(), stops[np.r_[apart, True]].tolist()):
                yield from self.stored.cut_tokens(low, high)

    def ids(self, start: int, stop: int) -> Array:
        with CheckedTogether():
            parts = [shard.ids(low, high) for shard, low, high in self._parts(start, stop)]
        return np.concatenate(parts) if parts else np.empty(0, self._dtype)

    def mask(self, start: int, stop: int) -> Array | None:
        if self.stored[0].mask(0, 0) is None:
            return None
        with CheckedTogether():
            parts: list[Any] = [shard.mask(low, high) for shard, low, high in self._parts(start, stop)]
        return np.concatenate(parts) if parts else np.empty(0, bool)

    def _blocks(self, first: int, last: int) -> Iterator[tuple[int, int, Array]]:
        """Ranges of stored documents, each with the places in it of the view's."""
        numbers = self.numbers[first:last]
        for own in np.split(numbers, np.flatnonzero(np.diff(numbers // _BLOCK)) + 1):
            if len(own):
                yield int(own[0]), int(own[-1]) + 1, own - own[0]

    def origins(self, first: int, last: int) -> Array:
        parts = [self.stored.origins(low, high)[places] for low, high, places in self._blocks(first, last)]
        origins = np.concatenate(parts) if parts else np.empty(0, ORIGIN)
        origins["input"] += self.first_input
        return origins

    def hashes(self, first: int, last: int) -> Array:
        parts = [self.stored.hashes(low, high)[places] for low, high, places in self._blocks(first, last)]
        return np.concatenate(parts) if parts else np.empty((0, 2), np.uint64)

    def column_schema(self) -> Any:
        from tokenmill.core.tables import common_schema

        return common_schema(shard.column_schema() for shard in self.stored)

    def columns(self, first: int, last: int, names: Sequence[str]) -> Any:
        import pyarrow as pa

        from tokenmill.core.tables import conformed

        known = self.column_schema()
        if not (schema := pa.schema([known.field(name) for name in names if name in known.names])):
            return super().columns(first, last, names)
        tables = [schema.empty_table()]
        for low, high, places in self._blocks(first, last):
            parts = [
                conformed(shard.columns(a, b, names), schema) for shard, a, b in self.stored.cut(low, high)
            ]
            tables.append(pa.concat_tables(parts).take(places))
        return pa.concat_tables(tables)

    def over(self, stored: ShardRun) -> "ViewShard":
        """The same documents, read from a later opening of the same shards."""
        return ViewShard(stored, self._index, self._cell, self._dtype.name)
