"""Filling a batch from ranges of stored tokens. Text is served in two steps, and this is the second."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.dataset.reading import Dataset
from tokenmill.serve.rows import Rows, aligned
from tokenmill.storage import is_url
from tokenmill.storage.blob import LocalBlob

# A range is a place in a batch's ids, counted over all rows end to end; a start among a dataset's stored tokens,
# which are numbered across its shards; and a length.
TokenRanges = Iterable[tuple[int, int, int]]


class StoredRuns(NamedTuple):
    """Runs of stored tokens, in the order in which they lie in some rows."""

    rows: Array  # The row of each, counted among the samples that were asked for.
    offsets: Array  # Where each begins in its row.
    starts: Array  # Where each begins among the stored tokens.
    lengths: Array

    @staticmethod
    def of_windows(samples: Array, seq_len: int) -> "StoredRuns":
        count = len(samples)
        return StoredRuns(
            np.arange(count), np.zeros(count, np.int64), samples * seq_len, np.full(count, seq_len + 1)
        )

    @staticmethod
    def end_to_end(counts: Array, starts: Array, lengths: Array, align: int = 1) -> "StoredRuns":
        """`counts` says how many go into each row. Each takes room up to a multiple of `align`."""
        rows, before = np.arange(len(counts)).repeat(counts), offsets_of(aligned(lengths, align))
        return StoredRuns(rows, before[:-1] - before[offsets_of(counts)[rows]], starts, lengths)

    def joined(self) -> "StoredRuns":
        """Neighbours in both the store and their row become one, which saves a read."""
        is_first = np.ones(len(self.rows), bool)
        is_first[1:] = (
            (np.diff(self.starts) != self.lengths[:-1])
            | (np.diff(self.offsets) != self.lengths[:-1])
            | (np.diff(self.rows) != 0)
        )
        [firsts] = is_first.nonzero()
        return StoredRuns(
            self.rows[firsts],
            self.offsets[firsts],
            self.starts[firsts],
            np.add.reduceat(self.lengths, firsts),
        )

    def ranges(self, rows: Iterable[int], width: int) -> TokenRanges:
        """`rows` gives each sample's row in a batch of that width."""
        places = np.array(list(rows))[self.rows] * width + self.offsets
        return zip(places.tolist(), self.starts.tolist(), self.lengths.tolist())


class RangeReader:
    """Reads the shards that a dataset stores. All views of the dataset can share one."""

    def __init__(self, dataset: Dataset) -> None:
        self._shards, self._dtype = dataset.stored, np.dtype(dataset.contents.dtype)
        self._firsts: list[int] = self._shards.first_tokens.tolist()
        for shard in self._shards:
            for file in shard.files.values():
                file.use_cache()
        self._local: list[tuple[LocalBlob, int] | None] = [None] * len(self._shards)
        if not is_url(dataset.path):  # Asking a remote shard would download its header.
            readers = [shard.reader for shard in self._shards]  # Opening a reader checks its shard's header.
            if not dataset.contents.masked:
                self._local = [reader.local_ids() for reader in readers]

    @property
    def tokens(self) -> int:
        return self._firsts[-1]

    def local_shards(self, dtype: np.dtype) -> list[tuple[LocalBlob, int, int]]:
        """Each shard's file, the offset of its ids, and their count, if all are plain ids of `dtype`."""
        found = [(*local, shard.tokens) for local, shard in zip(self._local, self._shards) if local]
        return found if dtype == self._dtype and len(found) == len(self._shards) else []

    def fill(self, ranges: TokenRanges, rows: Rows) -> None:
        """Copy the ranges into the batch, with any loss mask. Plain local reads wait for `rows.finish`."""
        firsts, width, as_stored = self._firsts, self._dtype.itemsize, rows.ids.dtype == self._dtype
        reads, low, high, blob, base = rows.reads, 0, 0, None, 0
        for place, start, length in ranges:
            if not low <= start < high:
                if not length:  # An empty document may lie past the last token.
                    continue
                number = bisect_right(firsts, start) - 1
                low, high = firsts[number], firsts[number + 1]
                blob, base = (as_stored and self._local[number]) or (None, 0)
            if blob and start + length <= high:  # nearly always: one read, straight into the batch
                reads.append((blob, base + (start - low) * width, place * width, length * width))
            else:
                self._fill_by_shard(place, start, start + length, rows)

    def _fill_by_shard(self, place: int, start: int, stop: int, rows: Rows) -> None:
        for shard, first, last in self._shards.cut_tokens(start, stop):
            into = slice(place, place + last - first)
            rows.ids.reshape(-1)[into] = shard.ids(first, last)
            if (mask := shard.mask(first, last)) is not None:
                rows.trained.reshape(-1)[into] = mask
            place = into.stop
