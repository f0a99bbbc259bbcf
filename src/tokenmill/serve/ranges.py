"""Filling a batch from ranges of stored tokens. Text is served in two steps, and this is the second."""

from bisect import bisect_right
from collections.abc import Iterable

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.dataset.reading import Dataset
from tokenmill.serve.rows import Rows
from tokenmill.storage import is_url
from tokenmill.storage.blob import LocalBlob

# A range is a place in a batch's ids, counted over all rows end to end; a start among a dataset's stored tokens,
# which are numbered across its shards; and a length.
TokenRanges = Iterable[tuple[int, int, int]]


def joined(places: Array, starts: Array, lengths: Array) -> TokenRanges:
    """Ranges from arrays. Neighbours in both the store and the batch become one, which saves a read."""
    is_first = np.ones(len(starts), bool)
    is_first[1:] = (starts[1:] - starts[:-1] != lengths[:-1]) | (places[1:] - places[:-1] != lengths[:-1])
    [firsts] = is_first.nonzero()
    return zip(places[firsts].tolist(), starts[firsts].tolist(), np.add.reduceat(lengths, firsts).tolist())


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
