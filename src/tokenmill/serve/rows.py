"""The rows of a batch, while its sources fill them."""

from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from tokenmill.core.arrays import Array, counting
from tokenmill.errors import TokenmillError
from tokenmill.serve import buffers
from tokenmill.storage.blob import LocalBlob, read_ranges

UNTRAINED = -100
SIDES = ("chosen_", "rejected_")  # a preference pair has each key twice, with these prefixes
_SHORT = 256  # below this mean length, one step over all tokens is quicker than a copy for each document

Lengths = TypeVar("Lengths", int, Array)


def aligned(lengths: Lengths, align: int) -> Lengths:
    """The room that documents take in a row: each length, rounded up to a multiple of `align`."""
    return lengths + -lengths % align


class NoSamplesError(TokenmillError):
    """A dataset or a view has too little to fill one row."""


class Extent(NamedTuple):
    """Tokens `start` to `stop` of one document, counted from the document's own start."""

    document: int
    start: int
    stop: int


class Rows:
    """Each row has one id more than the sequence, so that inputs and targets are two views of it."""

    def __init__(
        self, count: int, seq_len: int, dtype: np.dtype, boundaries: bool, pad_id: int, align: int = 1
    ) -> None:
        self.seq_len, self._pad_id, self.align = seq_len, pad_id, align
        self.ids = buffers.empty((count, seq_len + 1), dtype)
        # Where documents start, counted over all rows end to end; a row's own start need not be listed.
        self.starts: list[int] | None = [] if boundaries else None
        self.reads: list[tuple[LocalBlob, int, int, int]] = []  # of all sources, made together by `finish`
        self.is_fetched = False  # Whether `ids` has the stored tokens already.
        self._trained: Array | None = None
        # True at the padding that aligns a document.
        self._gaps = np.zeros((count, seq_len), bool) if align > 1 and boundaries else None

    @property
    def trained(self) -> Array:
        """True where an id is a target. Made on first use, since plain text has no need of it."""
        if self._trained is None:
            self._trained = buffers.empty(self.ids.shape, bool)
            self._trained.fill(True)
        return self._trained

    def pad(self, row: int, start: int) -> None:
        """Fill the rest of a row with padding, which is untrained and counts as a document of its own."""
        self.ids[row, start:], self.trained[row, start:] = self._pad_id, False
        if self.starts is not None and start < self.seq_len:
            self.starts.append(row * self.seq_len + start)

    def pad_to_align(self, row: int, stop: int) -> int:
        """Pad the document that ends at `stop` to a multiple of `align`, and return where the next one may begin.

        This padding is untrained and belongs to its document, so the positions count on through it.
        """
        if (end := aligned(stop, self.align)) > stop:
            self.ids[row, stop:end], self.trained[row, stop:end] = self._pad_id, False
            if self._gaps is not None:
                self._gaps[row, stop:end] = True
        return end

    def finish(self) -> dict[str, Array]:
        if self.reads:
            read_ranges(self.ids, self.reads)
        shape = (len(self.ids), self.seq_len)
        inputs, targets = buffers.empty(shape, np.int64), buffers.empty(shape, np.int64)
        inputs[:], targets[:] = self.ids[:, :-1], self.ids[:, 1:]
        if self._trained is not None:
            np.copyto(targets, UNTRAINED, where=~self._trained[:, 1:])
        batch = {"input_ids": inputs, "targets": targets}
        if self.starts is not None:
            self._separate_documents(self.starts, batch)
        if self._gaps is not None:
            batch["align_padding"] = self._gaps
        return batch

    def _separate_documents(self, starts: list[int], batch: dict[str, Array]) -> None:
        size, positions = batch["targets"].size, buffers.empty(batch["targets"].shape, np.int64)
        # What follows a document's last token is another document, which it cannot see.
        batch["targets"].put([start - 1 for start in starts if start % self.seq_len], UNTRAINED)
        bounds = sorted([*starts, *range(0, size + 1, self.seq_len)])
        if size > _SHORT * len(bounds):
            # A memoryview is much quicker to slice than an array.
            into, numbers = positions.reshape(-1).data, counting(size).data
            for start, stop in pairwise(bounds):
                into[start:stop] = numbers[: stop - start]
        else:
            edges = np.array(bounds)
            np.subtract(counting(size), np.repeat(edges[:-1], np.diff(edges)), out=positions.reshape(-1))
        batch["position_ids"] = positions
