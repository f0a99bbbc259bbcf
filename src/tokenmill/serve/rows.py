"""A batch being filled, and what a source of samples must do to fill one."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from tokenmill.arrays import Array, counting
from tokenmill.dataset.reading import Dataset
from tokenmill.serve import buffers

UNTRAINED = -100
_SHORT = 128  # below this mean length, one step over all tokens is quicker than a copy for each document


class Extent(NamedTuple):
    """Some tokens of one document."""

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
        self._trained: Array | None = None

    @property
    def trained(self) -> Array:
        """True where an id is a target. Made on first use, since plain text has no need of it."""
        if self._trained is None:
            self._trained = buffers.empty(self.ids.shape, bool)
            self._trained.fill(True)
        return self._trained

    def pad(self, row: int, start: int) -> None:
        self.ids[row, start:], self.trained[row, start:] = self._pad_id, False
        if self.starts is not None and start < self.seq_len:
            self.starts.append(row * self.seq_len + start)

    def finish(self) -> dict[str, Array]:
        shape = (len(self.ids), self.seq_len)
        inputs, targets = buffers.empty(shape, np.int64), buffers.empty(shape, np.int64)
        inputs[:], targets[:] = self.ids[:, :-1], self.ids[:, 1:]
        if self._trained is not None:
            np.copyto(targets, UNTRAINED, where=~self._trained[:, 1:])
        batch = {"input_ids": inputs, "targets": targets}
        if self.starts is not None:
            documents = np.array(self.starts, np.int64)
            # What follows a document's last token is another document, which it cannot see.
            targets.reshape(-1)[documents[documents % self.seq_len > 0] - 1] = UNTRAINED
            batch["position_ids"] = self._positions(documents).reshape(shape)
        return batch

    def _positions(self, documents: Array) -> Array:
        """Each token's place in its document, over all rows end to end."""
        size = len(self.ids) * self.seq_len
        numbers, positions = counting(size + 1), buffers.empty((size,), np.int64)
        bounds = np.sort(np.concatenate([documents, numbers[:: self.seq_len]]))
        lengths = bounds[1:] - bounds[:-1]
        if size > _SHORT * len(lengths):
            np.concatenate([numbers[:length] for length in lengths.tolist()], out=positions)
        else:
            np.subtract(numbers[:-1], np.repeat(bounds[:-1], lengths), out=positions)
        return positions


class Samples(Protocol):
    """A dataset cut into numbered samples of one sequence length."""

    dataset: Dataset
    count: int
    identity: str  # of everything that decides what each sample holds

    def fill(self, samples: Mapping[int, int], rows: Rows) -> None:
        """Put samples in their rows. They are given by row."""

    def extents(self, sample: int) -> list[Extent]: ...

    def containing(self, document: int) -> list[int]:
        """The samples in which a document appears."""

    def describe(self) -> dict[str, Any]:
        """What is left out, such as `unused_tokens`."""
