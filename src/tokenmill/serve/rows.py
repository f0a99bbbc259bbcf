"""The rows of a batch, while its sources fill them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Array, counting
from tokenmill.errors import TokenmillError
from tokenmill.serve import buffers
from tokenmill.storage.blob import LocalBlob, read_ranges

UNTRAINED = -100
SIDES = ("chosen_", "rejected_")  # a preference pair has each key twice, with these prefixes
_SHORT = 256  # below this mean length, one step over all tokens is quicker than a copy for each document


class NoSamplesError(TokenmillError):
    """A dataset or a view has too little to fill one row."""


class Extent(NamedTuple):
    """Tokens `start` to `stop` of one document, counted from the document's own start."""

    document: int
    start: int
    stop: int


class Rows:
    """Each row has one id more than the sequence, so that inputs and targets are two views of it."""

    def __init__(self, count: int, seq_len: int, dtype: np.dtype, boundaries: bool, pad_id: int) -> None:
        self.seq_len, self._pad_id = seq_len, pad_id
        self.ids = buffers.empty((count, seq_len + 1), dtype)
        # Where documents start, counted over all rows end to end; a row's own start need not be listed.
        self.starts: list[int] | None = [] if boundaries else None
        self.reads: list[tuple[LocalBlob, int, int, int]] = []  # of all sources, made together by `finish`
        self._trained: Array | None = None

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

    def finish(self) -> dict[str, Array]:
        read_ranges(self.ids, self.reads)
        shape = (len(self.ids), self.seq_len)
        inputs, targets = buffers.empty(shape, np.int64), buffers.empty(shape, np.int64)
        inputs[:], targets[:] = self.ids[:, :-1], self.ids[:, 1:]
        if self._trained is not None:
            np.copyto(targets, UNTRAINED, where=~self._trained[:, 1:])
        batch = {"input_ids": inputs, "targets": targets}
        if self.starts is not None:
            self._separate_documents(self.starts, batch)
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
