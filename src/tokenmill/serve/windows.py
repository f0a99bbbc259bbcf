"""Text as samples: windows of seq_len + 1 tokens at a stride of seq_len, across documents and shards."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise

import numpy as np
import xxhash

from tokenmill.core.arrays import Array
from tokenmill.dataset.reading import Dataset
from tokenmill.dataset.shard import ShardReader
from tokenmill.dataset.view_shard import ViewShard
from tokenmill.serve.order import Cutting
from tokenmill.serve.ranges import RangeReader, StoredRuns, TokenRanges
from tokenmill.serve.rows import Extent, NoSamplesError, Rows

_PROBES, _PROBE_TOKENS = 64, 1 << 14


def identity_of(dataset: Dataset) -> str:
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
        self, dataset: Dataset, seq_len: int, reader: RangeReader, max_seq_len: int | None = None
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
