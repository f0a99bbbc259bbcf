"""Views: the documents that a condition chooses, listed once on each machine and read as if they were one shard.

The file is named by all that decides it, appears whole or not at all, and is checked before it is used.
Losing it costs only the time to make it again.
"""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from tokenmill.columns.cautions import warn_of_text
from tokenmill.columns.choosing import Choice, Values, check_fresh, choose
from tokenmill.columns.lists import SEAL_BYTES, draft_path, list_path, making, map_sealed, remove_unused, seal
from tokenmill.columns.reader import AT_A_TIME, Columns
from tokenmill.columns.where.syntax import equality
from tokenmill.core.arrays import ORIGIN, Array, Fingerprint, cut_ranges
from tokenmill.core.schema import digest
from tokenmill.errors import TokenmillError
from tokenmill.shards.manifest import Contents
from tokenmill.shards.reader import OwnShard, ShardReader, ShardRun
from tokenmill.storage.blob import CheckedTogether
from tokenmill.values import show_size

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)
_ARRAYS = ("starts", "ends", "numbers")
Chosen = Sequence[tuple[int, Array]]


class Cell(Struct):
    choice: int
    values: list[Any]
    first: int  # Its first place in the file's arrays.
    documents: int
    tokens: int = 0
    fingerprint: str = ""


class ViewRecipe(NamedTuple):
    key: str
    shards: ShardRun
    step: int
    choose: Callable[
        [], Sequence[dict[Any, Any]]
    ]  # It gives each choice's cells, in chunks of `step` documents.


class ViewIndex:
    """For each chosen document: where it `starts` among its dataset's tokens, where it `ends` among its cell's,
    and its number in the dataset. Serving reads only the first two.

    The file holds those three arrays, the cells as JSON, the JSON's length and a checksum.
    """

    def __init__(self, path: str, recipe: ViewRecipe) -> None:
        self._recipe, self._map = recipe, map_sealed(path)
        end = len(self._map) - SEAL_BYTES - 8
        length = int.from_bytes(self._map[end : end + 8], "little")
        self.cells = msgspec.msgpack.decode(self._map[end - length : end], type=list[Cell])

    def __reduce__(self) -> tuple[Any, ...]:
        return find_index, (self._recipe,)  # The file may be gone by then, or on another machine.

    @cached_property
    def _arrays(self) -> Array:
        count = sum(cell.documents for cell in self.cells)
        return np.frombuffer(self._map, np.int64, len(_ARRAYS) * count).reshape(len(_ARRAYS), count)

    def arrays(self, cell: Cell) -> Array:
        return self._arrays[:, cell.first : cell.first + cell.documents]


def _write(file: IO[bytes], shards: ShardRun, cells: list[Cell], chosen: Sequence[Chosen], step: int) -> None:
    """It is written and not mapped, so that a full disk is an error and not a signal."""
    count = sum(cell.documents for cell in cells)
    by_chunk: dict[int, list[tuple[int, Array]]] = {}
    for number, own in enumerate(chosen):
        for first, places in own:
            by_chunk.setdefault(first, []).append((number, places))
    prints = [Fingerprint()] * len(cells)
    for first, members in sorted(by_chunk.items()):
        last = min(first + step, shards.documents)
        offsets, hashes = shards.offsets(first, last), shards.hashes(first, last)
        lengths = np.diff(offsets)
        for number, narrow in members:
            cell, places = cells[number], narrow.astype(np.intp)
            ends = lengths.take(places).cumsum() + cell.tokens
            for which, values in enumerate((offsets.take(places), ends, places + first)):
                file.seek(8 * (which * count + cell.first + prints[number].documents))
                file.write(values.data)
            cell.tokens = int(ends[-1])
            prints[number] += Fingerprint.of_hashes(hashes.take(places, axis=0))
    for cell, own_print in zip(cells, prints):
        cell.fingerprint = str(own_print)
    listed = msgspec.msgpack.encode(cells, enc_hook=str)
    file.seek(8 * len(_ARRAYS) * count)
    file.write(listed + len(listed).to_bytes(8, "little"))
    seal(file)


def _make(path: str, recipe: ViewRecipe) -> ViewIndex:
    cells: list[Cell] = []
    chosen, count = [], 0
    for number, found in enumerate(recipe.choose()):
        for values in sorted(found, key=lambda values: [(value is None, value) for value in values]):
            cells.append(Cell(number, list(values), count, sum(len(places) for _, places in found[values])))
            chosen.append(found[values])
            count += cells[-1].documents
    draft, size = draft_path(path), 8 * len(_ARRAYS) * count
    try:
        with _explained(f"{show_size(size)} in {os.path.dirname(path)}"):
            remove_unused(os.path.dirname(path), size)
            with open(draft, "w+b") as file:
                _write(file, recipe.shards, cells, chosen, recipe.step)
            os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)
    return ViewIndex(path, recipe)


@contextmanager
def _explained(room: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise TokenmillError(
            f"The list of a view's documents needs {room}: {error.strerror}. "
            "Set TOKENMILL_VIEWS to a local directory that has room and that you can write to."
        ) from None


def find_index(recipe: ViewRecipe) -> ViewIndex:
    """The first process to ask makes the index while the others wait, so that all map the same file."""
    directory = os.environ.get("TOKENMILL_VIEWS")
    with ExitStack() as held:
        with _explained(f"a file in {directory or 'the temporary directory'}"):
            path = list_path(f"{recipe.key}.view")
            with suppress(FileNotFoundError):
                return ViewIndex(path, recipe)
            held.enter_context(making(path))
        with suppress(FileNotFoundError):
            return ViewIndex(path, recipe)
        return _make(path, recipe)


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


_VERSION = 2  # Raise this when an index, or the answer to a condition, changes.


def _key(columns: Columns, choices: Sequence[Choice], contents: Contents) -> str:
    """It covers the files by content, so a copy of a dataset shares its views."""
    files = [
        [blob.checksum or (blob.url, blob.version) for blob in shard.all_files()] for shard in columns.shards
    ]
    origins = [
        (shard.first_input, isinstance(shard, OwnShard) and shard.shard.records_before)
        for shard in columns.shards
    ]
    # The contents say how another tool's files are cut into documents.
    return digest([_VERSION, choices, contents, files, columns.files, origins])


def open_views(
    columns: Columns, given: Sequence[tuple[tuple[str, ...], tuple[str, ...]]], contents: Contents
) -> Iterator[tuple[int, Values, tuple[str, ...], ViewShard]]:
    """Each cell: the number of its choice, its values, the conditions that describe it, and its documents."""
    choices = [Choice(*each) for each in given]
    check_fresh(columns, [name for choice in choices for name in choice.fields])
    warn_of_text(columns, (condition for choice in choices for condition in choice.conditions))
    key = _key(columns, choices, contents)
    index = find_index(ViewRecipe(key, columns.shards, AT_A_TIME, partial(choose, columns, choices)))
    for cell in index.cells:
        choice, values = choices[cell.choice], tuple[Any, ...](cell.values)
        conditions = (*choice.conditions, *map(equality, choice.by, values))
        yield cell.choice, values, conditions, ViewShard(columns.shards, index, cell, contents.dtype)
