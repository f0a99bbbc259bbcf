"""Reading a batch: from each row's source and sample to its ids, targets and boundaries.

Text and chats are read alike. A source says which ranges of its stored tokens make a sample, `BatchReader` reads
those ranges into `BatchRows`, and the source then marks where its documents begin and what is padding.

Shards are read and never mapped, so a shard that is cut short is an error and not a crash.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tokenmill.core.arrays import Array, counting, cut_ranges, offsets_of
from tokenmill.dataset.split import DatasetSplit
from tokenmill.errors import TokenmillError
from tokenmill.serve.order import Cutting
from tokenmill.shards.reader import ShardReader
from tokenmill.storage import is_url
from tokenmill.storage.blob import CheckedTogether, LocalBlob, read_ranges

UNTRAINED = -100
SIDES = ("chosen_", "rejected_")  # A preference pair has each key twice, with these prefixes.
NO_SOURCE = -1  # The source of a row that is all padding.
_SHORT = 256  # Below this mean length, one step over all tokens is quicker than a copy for each document.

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


class Ranges(NamedTuple):
    """The ranges of a dataset's stored tokens that make up some samples."""

    samples: Array  # The sample of each, counted among those that were asked for.
    offsets: Array  # Where each begins in its sample. A pair's rejected side begins at seq_len + 1.
    starts: Array  # Where each begins among the stored tokens, which are numbered across the shards.
    lengths: Array

    @staticmethod
    def of_windows(windows: Array, seq_len: int) -> "Ranges":
        count = len(windows)
        return Ranges(
            np.arange(count), np.zeros(count, np.int64), windows * seq_len, np.full(count, seq_len + 1)
        )

    @staticmethod
    def end_to_end(counts: Array, starts: Array, lengths: Array, align: int = 1) -> "Ranges":
        """`counts` says how many go into each sample. Each takes room up to a multiple of `align`."""
        samples = np.arange(len(counts)).repeat(counts)
        room_before = offsets_of(aligned(lengths, align))
        first_of_sample = offsets_of(counts)[samples]
        return Ranges(samples, room_before[:-1] - room_before[first_of_sample], starts, lengths)

    def joined(self) -> "Ranges":
        """Neighbours in both the shards and their sample become one, which saves a read."""
        is_first = np.ones(len(self.samples), bool)
        is_first[1:] = (
            (np.diff(self.starts) != self.lengths[:-1])
            | (np.diff(self.offsets) != self.lengths[:-1])
            | (np.diff(self.samples) != 0)
        )
        [firsts] = is_first.nonzero()
        lengths = np.add.reduceat(self.lengths, firsts)
        return Ranges(self.samples[firsts], self.offsets[firsts], self.starts[firsts], lengths)


class BatchRows:
    """A batch while it is filled. A row has one id more than the sequence, for its last target.

    Each sample has one row, except that a preference pair has two neighbouring ones.
    """

    def __init__(
        self, count: int, seq_len: int, dtype: np.dtype, boundaries: bool, pad_id: int, align: int
    ) -> None:
        self._seq_len, self._pad_id, self._align = seq_len, pad_id, align
        self.ids = np.empty((count, seq_len + 1), dtype)
        # Where documents start, counted over all rows end to end. A row's own start is not listed.
        self.starts: list[int] | None = [] if boundaries else None
        self.bounds: list[int] | None = None  # From `finish`: every start, in order, and then the end.
        self._trained: Array | None = None
        self._align_padding = np.zeros((count, seq_len), bool) if align > 1 and boundaries else None

    @property
    def trained(self) -> Array:
        """True where an id is a target. It is made on first use, since plain text has no need of it."""
        if self._trained is None:
            self._trained = np.ones(self.ids.shape, bool)
        return self._trained

    def mark_documents(self, row: int, lengths: Iterable[int]) -> None:
        """A row holds documents of these lengths, each aligned, and then padding.

        The padding at the end counts as a document of its own.
        """
        at = 0
        for length in lengths:
            self._mark_start(row, at)
            at += length
            if self._align > 1 and at < self._seq_len:
                at = self._pad_to_align(row, at)
        if at <= self._seq_len:
            self._mark_start(row, at)
            self._pad(row, slice(at, None))

    def _mark_start(self, row: int, at: int) -> None:
        if self.starts is not None and 0 < at < self._seq_len:
            self.starts.append(row * self._seq_len + at)

    def _pad(self, row: int, places: slice) -> None:
        self.ids[row, places], self.trained[row, places] = self._pad_id, False

    def _pad_to_align(self, row: int, stop: int) -> int:
        """Pad the document that ends at `stop`, and return where the next one may begin.

        This padding belongs to its document, so the positions count on through it.
        """
        if (end := aligned(stop, self._align)) > stop:
            self._pad(row, slice(stop, end))
            if self._align_padding is not None:
                self._align_padding[row, stop:end] = True
        return end

    def finish(self) -> dict[str, Array]:
        keys = ["input_ids", "targets"] + ([] if self.starts is None else ["position_ids"])
        # The C allocator keeps one freed block of this size for the next batch. Separate arrays would go back to
        # the system together, and each of their pages would then cost a fault.
        block = np.empty((len(keys), len(self.ids), self._seq_len), np.int64)
        batch = dict(zip(keys, block))
        batch["input_ids"][:], batch["targets"][:] = self.ids[:, :-1], self.ids[:, 1:]
        if self._trained is not None:
            np.copyto(batch["targets"], UNTRAINED, where=~self._trained[:, 1:])
        if self.starts is not None:
            # What follows a document's last token is another document, which it cannot see.
            batch["targets"].put([start - 1 for start in self.starts if start % self._seq_len], UNTRAINED)
            self.bounds = sorted({*self.starts, *range(0, batch["targets"].size + 1, self._seq_len)})
            self._number_tokens(self.bounds, batch["position_ids"].reshape(-1))
        if self._align_padding is not None:
            batch["align_padding"] = self._align_padding
        return batch

    def _number_tokens(self, bounds: list[int], positions: Array) -> None:
        """Count from 0 in each document."""
        size = len(positions)
        if size > _SHORT * len(bounds):
            # A memoryview is quicker to slice than an array.
            into, numbers = positions.data, counting(size).data
            for start, stop in pairwise(bounds):
                into[start:stop] = numbers[: stop - start]
        else:
            edges = np.array(bounds)
            np.subtract(counting(size), np.repeat(edges[:-1], np.diff(edges)), out=positions)


class Samples(ABC):
    """A dataset cut into numbered samples of one length: windows, fitted rows or packed chats."""

    dataset: DatasetSplit
    count: int
    cutting: Cutting
    identity: str  # It covers everything that decides what each sample holds.
    figures: Mapping[str, Any]  # For the mix's summary.
    is_plain = False  # Whether its ranges are just `Ranges.of_windows`, with no padding.

    @abstractmethod
    def ranges(self, samples: Array) -> Ranges:
        """Where the tokens of some samples are stored."""

    @abstractmethod
    def mark(self, samples: Mapping[int, int], rows: BatchRows) -> None:
        """Add boundaries and padding to rows that have been read. `samples` maps a first row to its sample."""

    @abstractmethod
    def extents(self, sample: int) -> list[Extent]:
        """The stretches of documents that a sample holds, in order."""

    @abstractmethod
    def containing(self, extent: Extent) -> list[int]:
        """The samples that hold any token of an extent."""


def prepare_shards(dataset: DatasetSplit) -> None:
    """Expect many small reads, and find a damaged header before the run begins."""
    for shard in dataset.stored:
        for file in shard.files.values():
            file.use_cache()
        if not is_url(dataset.path):  # Asking a remote shard would download its header.
            _ = shard.reader


class BatchPlan(NamedTuple):
    """What one batch holds, and the reads that fill it."""

    seq_len: int
    sources: list[int]
    samples: list[int]
    # Four lists, with an entry in each for a read: its shard, its first token there, its place in the batch's
    # ids, counted over all rows end to end, and its length.
    reads: list[list[int]]


class BatchReader:
    """Reads the samples of one length. It numbers the stored tokens of all sources end to end."""

    def __init__(self, sources: Mapping[int, Samples], seq_len: int, dtype: np.dtype, sides: int) -> None:
        self._sources, self._seq_len, self._sides = sources, seq_len, sides
        self._shards: list[ShardReader] = []
        # For each shard whose bytes can go straight into a batch: its file, and where its ids begin.
        self._files: list[tuple[LocalBlob, int] | None] = []
        first_shards: dict[int, int] = {}  # The views of one dataset have the same stored shards.
        for dataset in (samples.dataset for samples in sources.values()):
            if id(dataset.stored) not in first_shards:
                first_shards[id(dataset.stored)] = len(self._shards)
                contents = dataset.contents
                is_bare = contents.kind == "text" and not contents.masked and dtype == contents.dtype
                is_direct = is_bare and not is_url(dataset.path)
                self._shards += dataset.stored
                self._files += [shard.reader.local_ids() if is_direct else None for shard in dataset.stored]
        self._first_tokens = offsets_of([shard.tokens for shard in self._shards])
        self._first_of_source = np.zeros(max(sources) + 1, np.int64)
        self._is_plain = np.zeros(max(sources) + 1, bool)
        for number, samples in sources.items():
            self._first_of_source[number] = self._first_tokens[first_shards[id(samples.dataset.stored)]]
            self._is_plain[number] = samples.is_plain
        self._are_all_plain = all(samples.is_plain for samples in sources.values())

    def _ranges(self, sources: Array, samples: Array) -> Ranges:
        """Plain windows need no call for each source, and a mix may have thousands."""
        is_served = sources != NO_SOURCE
        is_plain = is_served & self._is_plain[sources]
        if is_plain.all():
            return Ranges.of_windows(samples, self._seq_len)
        [chosen] = is_plain.nonzero()
        parts = [Ranges.of_windows(samples[chosen], self._seq_len)._replace(samples=chosen)]
        for source in set(sources[is_served & ~is_plain].tolist()):
            [chosen] = (sources == source).nonzero()
            own = self._sources[source].ranges(samples[chosen])
            parts.append(own._replace(samples=chosen[own.samples]))
        every = Ranges(*map(np.concatenate, zip(*parts)))
        has_tokens = every.lengths > 0  # An empty document may lie past the last token.
        return Ranges(*(column[has_tokens] for column in every))

    def plan(self, sources: Array, samples: Array, batch_size: int) -> Iterable[BatchPlan]:
        """A plan for each `batch_size` samples. Many batches cost little more to plan than one."""
        ranges = self._ranges(sources, samples)
        batches, within = np.divmod(ranges.samples, batch_size)
        places = within * (self._sides * (self._seq_len + 1)) + ranges.offsets
        starts = ranges.starts + self._first_of_source[sources[ranges.samples]]
        order = np.lexsort((starts, batches))  # A batch then goes through each file once, from front to back.
        batches, reads = self._in_shards(batches[order], places[order], starts[order], ranges.lengths[order])
        edges = batches.searchsorted(np.arange(len(sources) // batch_size + 1)).tolist()
        for number, (low, high) in enumerate(pairwise(edges)):
            own = slice(number * batch_size, (number + 1) * batch_size)
            own_reads = reads[:, low:high].tolist()
            yield BatchPlan(self._seq_len, sources[own].tolist(), samples[own].tolist(), own_reads)

    def _in_shards(self, batches: Array, places: Array, starts: Array, lengths: Array) -> tuple[Array, Array]:
        """Cut ranges of the stored tokens into reads of one shard each. Returns each read's batch, and the reads."""
        firsts, ends, stops = self._first_tokens, self._first_tokens[1:], starts + lengths
        shards = ends.searchsorted(starts, "right")
        if (stops <= ends[shards]).all():
            return batches, np.array([shards, starts - firsts[shards], places, lengths])
        counts, shards, within, lengths = cut_ranges(ends, starts, stops)
        places = (places - starts).repeat(counts) + firsts[shards] + within
        has_tokens = lengths > 0  # A shard may have only empty documents.
        return batches.repeat(counts)[has_tokens], np.array([shards, within, places, lengths])[:, has_tokens]

    def fill(self, plan: BatchPlan, rows: BatchRows) -> None:
        with CheckedTogether():
            self._read(plan.reads, rows)
            if rows.starts is not None or not self._are_all_plain or NO_SOURCE in plan.sources:
                self._mark(plan.sources, plan.samples, rows)

    def _read(self, reads: list[list[int]], rows: BatchRows) -> None:
        files, id_bytes, direct = self._files, rows.ids.itemsize, []
        for number, first, place, length in zip(*reads):
            if file := files[number]:
                blob, header = file
                direct.append((blob, header + first * id_bytes, place * id_bytes, length * id_bytes))
            else:  # It has a loss mask, or must be downloaded, decoded or widened.
                shard, into = self._shards[number], slice(place, place + length)
                rows.ids.reshape(-1)[into] = shard.ids(first, first + length)
                if (mask := shard.mask(first, first + length)) is not None:
                    rows.trained.reshape(-1)[into] = mask
        read_ranges(rows.ids, direct)

    def _mark(self, sources: Sequence[int], samples: Sequence[int], rows: BatchRows) -> None:
        by_source: dict[int, dict[int, int]] = {source: {} for source in set(sources)}
        for number, source in enumerate(sources):
            by_source[source][number * self._sides] = samples[number]
        for row in by_source.pop(NO_SOURCE, ()):
            for side in range(self._sides):
                rows.mark_documents(row + side, [])
        for source, own in by_source.items():
            self._sources[source].mark(own, rows)
