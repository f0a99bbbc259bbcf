"""Which stretches of documents each fitted row holds. How they are chosen is part of the stored order.

A document that is longer than a row gives full rows, and its rest is packed like any other document. Documents
are packed a block at a time, into a file that all processes of a machine share, so memory stays bounded.
"""

import io
import logging
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

import numpy as np

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.dataset.lists import SEAL_BYTES, list_path, making, map_sealed, remove_unused, seal
from tokenmill.dataset.shard import ShardRun
from tokenmill.errors import TokenmillError
from tokenmill.serve.pack import pack_block, runs

log = logging.getLogger(__name__)

_BLOCK = 1 << 18  # The most stretches that are packed together, unless one document has more.
_FEW = 1 << 11  # So few stretches are packed sooner than a file is made.
_SMALL_FILE = 1 << 20  # A map holds its file open, which a mix of thousands of small sources cannot afford.
_STRETCH_BYTES = 24  # at most, with its row
_BLOCK_FIELDS = 4


class FitRecipe(NamedTuple):
    key: str  # It covers all that decides the rows.
    shards: ShardRun
    seq_len: int
    align: int


def _blocks(shards: ShardRun, seq_len: int) -> Iterator[tuple[Array, Array]]:
    """Each block's offsets of documents, and how many stretches each of them is cut into."""
    first = 0
    while first < shards.documents:
        offsets = shards.offsets(first, min(first + _BLOCK, shards.documents))
        cuts = (np.diff(offsets) + (seq_len - 1)) // seq_len
        count = max(int(cuts.cumsum().searchsorted(_BLOCK, "right")), 1)
        if offsets[count] > offsets[0]:
            yield offsets[: count + 1], cuts[:count]
        first += count


def _fit(offsets: Array, cuts: Array, seq_len: int, align: int) -> tuple[Array, Array]:
    """A block's stretches in the order of their rows, and how many each row has."""
    starts = offsets[:-1].repeat(cuts) + runs(np.zeros_like(cuts), cuts) * seq_len
    lengths = np.minimum(offsets[1:].repeat(cuts) - starts, seq_len + 1)
    members, widths = pack_block((np.minimum(lengths, seq_len) + (align - 1)) // align, seq_len // align)
    # Packing sorts rows by length, which would show in a run that is not fully shuffled.
    firsts = offsets_of(widths)[:-1]
    order = members[firsts].argsort()
    members = members[runs(firsts[order], widths[order])]
    return np.column_stack([starts, lengths]).take(members, axis=0), widths[order]


def _write(file: IO[bytes], recipe: FitRecipe) -> None:
    table, rows, documents = [], 0, 0
    for offsets, cuts in _blocks(recipe.shards, recipe.seq_len):
        stretches, widths = _fit(offsets, cuts, recipe.seq_len, recipe.align)
        place = file.tell() // 8
        file.write(stretches.data)
        file.write((place + 2 * offsets_of(widths)).data)
        table += [int(offsets[0]), rows, place + stretches.size, len(widths)]
        rows, documents = rows + len(widths), documents + int(np.count_nonzero(cuts > 1))
    file.write(np.array([*table, len(table), documents], np.int64).data)
    seal(file)


def _in_memory(recipe: FitRecipe) -> bytes:
    _write(file := io.BytesIO(), recipe)
    return file.getvalue()


def _on_disk(recipe: FitRecipe, size: int) -> mmap.mmap:
    """The first process to ask packs while the others wait, so that all map the same file."""
    path = list_path(f"{recipe.key}.rows")
    with suppress(FileNotFoundError):
        return map_sealed(path)
    with making(path):
        with suppress(FileNotFoundError):
            return map_sealed(path)
        remove_unused(os.path.dirname(path), size)
        try:
            with open(f"{path}.draft", "w+b") as file:
                _write(file, recipe)
            os.replace(file.name, path)
        finally:
            with suppress(OSError):
                os.unlink(f"{path}.draft")
        return map_sealed(path)


def _find(recipe: FitRecipe) -> bytes | mmap.mmap:
    most = recipe.shards.documents + int(recipe.shards.first_tokens[-1]) // recipe.seq_len
    if most <= _FEW:
        return _in_memory(recipe)
    try:
        mapped = _on_disk(recipe, most * _STRETCH_BYTES)
    except (OSError, TokenmillError) as error:
        held = _in_memory(recipe)  # If the fault lies with the dataset, this raises it again.
        log.warning(
            "Fitted rows cannot be kept on disk (%s), so each process packs them and holds them in memory. "
            "Set TOKENMILL_VIEWS to a local directory that has room and that you can write to.",
            error,
        )
        return held
    return mapped if len(mapped) > _SMALL_FILE else mapped[:]


class FitIndex:
    """A stretch is a start among the dataset's tokens and a length. A length of seq_len + 1 marks a full row
    whose document goes on: the extra token is its last target, and the first input of the next stretch.

    The file is all int64. Each block has its stretches, and then the place in the file of each of its rows.
    A table of the blocks follows, then that table's size, the count of cut documents and a checksum.
    """

    def __init__(self, recipe: FitRecipe) -> None:
        self._recipe = recipe
        self._words = words = np.frombuffer(_find(recipe), np.int64)[: -SEAL_BYTES // 8]
        size, self.cut_documents = words[-2:].tolist()
        table = words[-2 - size : -2].reshape(-1, _BLOCK_FIELDS).T.copy()
        self._first_tokens, self._first_rows, self._row_places, self._row_counts = table
        self._shifts = self._row_places - self._first_rows
        self.count = int(self._row_counts.sum())
        self._sorted: tuple[int, Array, Array] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FitIndex, (self._recipe,)  # The file may be gone by then, or on another machine.

    def stretches(self, rows: Array) -> tuple[Array, Array, Array]:
        """How many stretches each of some rows has, and every stretch's start and length."""
        at = rows + self._shifts[self._first_rows.searchsorted(rows, "right") - 1]
        lows = self._words[at]
        sizes = self._words[at + 1] - lows
        pairs = self._words[runs(lows, sizes)]
        return sizes >> 1, pairs[::2], pairs[1::2]

    def rows_holding(self, start: int, stop: int) -> list[int]:
        """The rows that have any of a range of one document's tokens, as an input or as a target."""
        block = int(self._first_tokens.searchsorted(start, "right")) - 1
        if (known := self._sorted) is None or known[0] != block:  # Searches ask about many in one block.
            rows = np.arange(self._row_counts[block]) + self._first_rows[block]
            counts, starts, lengths = self.stretches(rows)
            order = starts.argsort()
            bounds = np.stack([starts[order], (starts + lengths)[order]])
            known = self._sorted = block, bounds, rows.repeat(counts)[order]
        _, (starts, stops), rows = known
        return sorted(rows[stops.searchsorted(start, "right") : starts.searchsorted(stop)].tolist())
