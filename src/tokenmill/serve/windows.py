"""Text as samples: windows of seq_len + 1 tokens at a stride of seq_len, across documents and shards."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import xxhash

from tokenmill.columns.views import ViewShard
from tokenmill.core.arrays import Array, offsets_of
from tokenmill.dataset.split import DatasetSplit
from tokenmill.serve.order import Cutting
from tokenmill.serve.rows import Extent, NoSamplesError, Rows, aligned
from tokenmill.shards.reader import ShardReader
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

    def __init__(self, dataset: DatasetSplit) -> None:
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


_PROBES, _PROBE_TOKENS = 64, 1 << 14


def identity_of(dataset: DatasetSplit) -> str:
    """Other tools' files have no fingerprint, and may be terabytes: a million tokens stand for them."""
    if dataset.manifest:
        return str(dataset.split_fingerprint)
    total = dataset.num_tokens
    digest = xxhash.xxh3_128(b"%d" % total)
    for start in range(0, total, max(total // _PROBES, _PROBE_TOKENS)):
        for shard, first, last in dataset.shards.cut_tokens(start, min(start + _PROBE_TOKENS, total)):
            digest.update(shard.ids(first, last).astype("<u4").data)
    return digest.hexdigest()


class Windows:
    def __init__(
        self, dataset: DatasetSplit, seq_len: int, reader: RangeReader, max_seq_len: int | None = None
    ) -> None:
        self.dataset, self._seq_len, self.reader = dataset, seq_len, reader
        self._shards = dataset.shards
        self._starts = [0, *accumulate(shard.tokens for shard in self._shards)]
        self._view = view if isinstance(view := self._shards[0], ViewShard) else None
        longest = max_seq_len or seq_len
        self.cutting = Cutting(
            max(dataset.num_tokens - 1, 0) // longest, longest, longest // seq_len, bool(max_seq_len)
        )
        self.count = self.cutting.size
        if not self.count:
            raise NoSamplesError(
                f"{dataset.path} has {dataset.num_tokens:,} tokens in its {dataset.split} split, too few for one "
                f"sample of {longest:,}. Lower {'max_' * bool(max_seq_len)}seq_len, or leave it out."
            )
        self.figures = {"unused_tokens": dataset.num_tokens - self.count * seq_len - 1}
        self.identity = identity_of(dataset)

    def _by_shard(self, start: int, stop: int) -> Iterator[tuple[int, ShardReader, int, int]]:
        """Cut a range of the dataset's tokens into a range in each shard, given with the shard and its number."""
        while start < stop:
            number = bisect_right(self._starts, start) - 1
            base, end = self._starts[number], min(self._starts[number + 1], stop)
            yield number, self._shards[number], start - base, end - base
            start = end

    @property
    def is_contiguous(self) -> bool:
        """Whether each sample is one run of the stored tokens, which in a view it need not be."""
        return self._view is None

    def runs(self, samples: Array) -> StoredRuns:
        whole = StoredRuns.of_windows(samples, self._seq_len)
        if self._view is None:
            return whole
        return StoredRuns.end_to_end(
            *self._view.stored_ranges(whole.starts, whole.starts + whole.lengths)
        ).joined()

    def _ranges(self, samples: Mapping[int, int]) -> TokenRanges:
        length, width = self._seq_len, self._seq_len + 1
        if self.is_contiguous:  # With one range a sample, arrays would cost more than they save.
            return [(row * width, sample * length, width) for row, sample in samples.items()]
        return self.runs(np.array(list(samples.values()))).ranges(samples, width)

    def fill(self, samples: Mapping[int, int], rows: Rows) -> None:
        """Copy samples into the batch. `samples` maps the number of a row to the number of its sample."""
        if not rows.is_fetched:
            self.reader.fill(self._ranges(samples), rows)
        if rows.starts is not None:
            self._mark_ends(samples, rows, rows.starts)

    def _mark_ends(self, samples: Mapping[int, int], rows: Rows, marks: list[int]) -> None:
        """Note where documents end within each sample, a shard at a time."""
        length, starts = self._seq_len, self._starts
        for row, sample in samples.items():
            low = sample * length
            stop, number = low + length, bisect_right(starts, low) - 1
            while low < stop:
                base = starts[number]
                if found := self._shards[number].ends_between(low - base, stop - base):
                    shift = (row - sample) * length + base
                    for end in found:
                        marks.append(end + shift)
                    if found[-1] + base == stop:  # the last target opens the next document
                        rows.trained[row, -1] = False
                number += 1
                low = starts[number]

    def extents(self, sample: int) -> list[Extent]:
        """The stretches of documents that a sample holds, in order."""
        extents = []
        begin = sample * self._seq_len
        for number, shard, first, last in self._by_shard(begin, begin + self._seq_len + 1):
            low, high = shard.documents_to(first), shard.documents_to(last - 1)
            offsets, before = shard.offsets(low, high + 1).tolist(), int(self.dataset.first_documents[number])
            for document, (start, stop) in enumerate(pairwise(offsets), before + low):
                if start < stop:
                    extents.append(Extent(document, max(first - start, 0), min(last, stop) - start))
        return extents

    def containing(self, extent: Extent) -> list[int]:
        """The samples that hold any token of an extent."""
        base = int(self._shards.offsets(extent.document, extent.document + 1)[0])
        start, stop = base + extent.start, base + extent.stop
        first, last = max(start - 1, 0) // self._seq_len, (stop - 1) // self._seq_len
        return list(range(first, min(last + 1, self.count))) if start < stop else []
