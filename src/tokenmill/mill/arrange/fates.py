"""The fate of each document: training, validation, a duplicate, or past the budget."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from tokenmill.arrays import Array
from tokenmill.dataset.shard import ShardReader
from tokenmill.mill.selection import ranks, threshold
from tokenmill.options import Arrangement
from tokenmill.storage.blob import Blob

TRAIN, VAL, DUPLICATE, OVER_BUDGET = range(4)
SPLITS = ("train", "val")

_AT_A_TIME = 1 << 20  # documents
_MOST_BUCKETS = 256  # each is an open file


class Source(NamedTuple):
    shard: ShardReader
    keys: Blob | None  # 16 bytes a document, where documents are compared


class Fates:
    """One byte a document, in a temporary file under `scratch`."""

    def __init__(self, sources: Sequence[Source], arrangement: Arrangement, scratch: str) -> None:
        self._sources, self._arrangement, self._scratch = sources, arrangement, scratch
        count = sum(source.shard.documents for source in sources)
        with tempfile.TemporaryFile(dir=scratch) as file:
            for (
                source,
                first,
                last,
                _,
            ) in self._chunks():  # written out, so a full disk is an error and no signal
                file.write(bytes([SPLITS.index(source.shard.split)]) * (last - first))
            file.flush()
            self.array: Array = (
                np.memmap(file, np.uint8, "r+", shape=count) if count else np.empty(0, np.uint8)
            )
        val, budget = arrangement.val, arrangement.max_tokens
        self.cut: int | None = None  # the first document past the budget
        self.shortfall = 0  # tokens that the budget still has room for
        if arrangement.dedup:
            self._mark_duplicates()
        if isinstance(val, float):
            self._hold_out(threshold(val))
        if budget:
            # Validation tokens are drawn from what is read, so they cannot wait until after the cut.
            self._cut(budget + (val if isinstance(val, int) else 0))
        if isinstance(val, int):
            self._hold_out(self._rank_that_holds(val))

    def _chunks(self) -> Iterator[tuple[Source, int, int, int]]:
        """A source, a range of its documents, and the number of the first among all documents."""
        before = 0
        for source in self._sources:
            for first in range(0, source.shard.documents, _AT_A_TIME):
                yield source, first, min(first + _AT_A_TIME, source.shard.documents), before + first
            before += source.shard.documents

    @staticmethod
    def _keys(source: Source, first: int, last: int) -> Array:
        assert source.keys
        return source.keys.read("<u8", 16 * first, 2 * (last - first)).reshape(-1, 2)

    def _mark_duplicates(self) -> None:
        """Equal keys meet in one bucket on disk, in input order; a stable sort then puts the first first."""
        count = min(len(self.array) // _AT_A_TIME + 1, _MOST_BUCKETS)
        with ExitStack() as stack:
            buckets = [stack.enter_context(tempfile.TemporaryFile(dir=self._scratch)) for _ in range(count)]
            for source, first, last, number in self._chunks():
                numbers = np.arange(number, number + last - first, dtype=np.uint64)
                rows = np.column_stack([self._keys(source, first, last), numbers])
                which = (rows[:, 1] % np.uint64(count)).astype(np.uint8)
                parts = np.split(rows[which.argsort(kind="stable")], np.bincount(which).cumsum())
                for bucket, part in zip(buckets, parts):
                    bucket.write(part.tobytes())
            for bucket in buckets:
                bucket.seek(0)
                rows = np.frombuffer(bucket.read(), np.uint64).reshape(-1, 3)
                rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]
                self.array[rows[1:, 2][(rows[1:, :2] == rows[:-1, :2]).all(axis=1)]] = DUPLICATE

    def _training(self) -> Iterator[tuple[Array, Array, Array]]:
        """The numbers, lengths and validation ranks of the documents that are so far for training."""
        for source, first, last, number in self._chunks():
            kept = np.flatnonzero(self.array[number : number + last - first] == TRAIN)
            lengths = np.diff(source.shard.offsets(first, last))[kept]
            keys = self._keys(source, first, last)[kept] if self._arrangement.val else np.empty((0, 2), "u8")
            yield kept + number, lengths, ranks(keys, self._arrangement.seed, "val")

    def _hold_out(self, highest: np.uint64) -> None:
        for numbers, _, rank in self._training():
            self.array[numbers[rank <= highest]] = VAL

    def _rank_that_holds(self, tokens: int) -> np.uint64:
        """The least rank up to which documents have that many tokens, found 16 bits at a time."""
        found = 0
        for shift in (48, 32, 16, 0):
            histogram = np.zeros(1 << 16, np.int64)
            for _, lengths, rank in self._training():
                digits = (rank >> np.uint64(shift)) ^ np.uint64(found << 16)
                inside = digits < 1 << 16
                np.add.at(histogram, digits[inside].astype(np.intp), lengths[inside])
            digit = min(int(histogram.cumsum().searchsorted(tokens)), 0xFFFF)
            found, tokens = found << 16 | digit, tokens - int(histogram[:digit].sum())
        return np.uint64(found)

    def _cut(self, room: int) -> None:
        for numbers, lengths, _ in self._training():
            if (fit := int(lengths.cumsum().searchsorted(room, "right"))) < len(lengths):
                self.cut = int(numbers[fit])
                rest = self.array[self.cut :]
                # Another dataset's validation split is kept whole; one drawn here ends where reading did.
                number = 0
                for source in self._sources:
                    if source.shard.split == "train":
                        stop = number + source.shard.documents
                        rest[max(number - self.cut, 0) : max(stop - self.cut, 0)] = OVER_BUDGET
                    number += source.shard.documents
                return
            room -= int(lengths.sum())
        self.shortfall = room + 1
