"""A batch being filled, a row at a time, and what a source of samples must do to fill one."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from tokenmill.arrays import Array, counting
from tokenmill.dataset.reading import Dataset

UNTRAINED = -100


class Extent(NamedTuple):
    """Some tokens of one document."""

    document: int
    start: int
    stop: int


class Rows:
    """Each row has one id more than the sequence, so that inputs and targets are two views of it."""

    def __init__(self, count: int, seq_len: int, dtype: np.dtype, boundaries: bool, pad_id: int) -> None:
        self.seq_len, self._pad_id = seq_len, pad_id
        self.ids = np.empty((count, seq_len + 1), dtype)
        # Where documents start, counted over all rows end to end; a row's own start need not be listed.
        self.starts: list[Any] | None = [] if boundaries else None
        self._trained: Array | None = None

    @property
    def trained(self) -> Array:
        """True where an id is a target. Made on first use, since plain text has no need of it."""
        if self._trained is None:
            self._trained = np.ones(self.ids.shape, bool)
        return self._trained

    def pad(self, row: int, start: int) -> None:
        self.ids[row, start:], self.trained[row, start:] = self._pad_id, False
        if self.starts is not None and start < self.seq_len:
            self.starts.append([row * self.seq_len + start])

    def finish(self) -> dict[str, Array]:
        inputs, targets = self.ids[:, :-1].astype(np.int64), self.ids[:, 1:].astype(np.int64)
        if self._trained is not None:
            np.copyto(targets, UNTRAINED, where=~self._trained[:, 1:])
        batch = {"input_ids": inputs, "targets": targets}
        if self.starts is not None:
            documents = np.concatenate([np.empty(0, np.int64), *self.starts]).astype(np.int64)
            # What follows a document's last token is another document, which it cannot see.
            targets.reshape(-1)[documents[documents % self.seq_len > 0] - 1] = UNTRAINED
            bounds = np.sort(np.concatenate([documents, counting(inputs.size + 1)[:: self.seq_len]]))
            positions = np.repeat(-bounds[:-1], bounds[1:] - bounds[:-1])
            positions += counting(inputs.size + 1)[:-1]
            batch["position_ids"] = positions.reshape(inputs.shape)
        return batch


class Samples(Protocol):
    """A dataset cut into numbered samples of one sequence length."""

    dataset: Dataset
    count: int
    identity: str  # of everything that decides what each sample holds

    def fill(self, sample: int, rows: Rows, row: int) -> None: ...

    def extents(self, sample: int) -> list[Extent]: ...

    def containing(self, document: int) -> list[int]:
        """The samples in which a document appears."""

    def describe(self) -> dict[str, Any]:
        """What is left out, such as `unused_tokens`."""
