"""Groups: runs of documents that fit in memory, and that give a split's documents in their final order.

Unshuffled, a group is a stretch of the source. Shuffled, each document gets a 64-bit key, a bijection of
its number, and the order is that of the keys. Scattering sorts each stretch by key into a run file; a
group is then one range of keys, gathered from every run. Where the sources are small enough for the page
cache, a run says only where each document lies, which saves writing the ids twice.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from msgspec import Struct

from tokenmill.core.arrays import ORIGIN, Array, Documents, offsets_of, salt, scramble
from tokenmill.core.schema import File
from tokenmill.dataset.manifest import Contents
from tokenmill.mill.arrange.fates import SPLITS, KeyedShard
from tokenmill.storage.blob import Blob, CheckedTogether
from tokenmill.storage.output import Output

ENTRY = np.dtype([("key", "<u8"), ("start", "<i8"), ("length", "<i8"), ("origin", ORIGIN)])
_DOCUMENT_COST = 32  # The memory that a document's bookkeeping takes, counted in tokens.
_SMALLEST_GROUP, _LARGEST_GROUP = 1 << 23, 1 << 28
_SLICE = 1 << 15  # A group should find this many tokens in each run, so that reads are not tiny.
_BATCH_TOKENS = 1 << 19
_LONG_DOCUMENT, _MOST_BYTES_IN_PLACE, _MOST_SHARDS_IN_PLACE = 256, 2 << 30, 256


def cost(documents: int | Array, tokens: int | Array) -> int | Array:
    return tokens + documents * _DOCUMENT_COST


def group_size(total: int) -> int:
    """There are total / size runs and as many groups, so the size must grow with the root of the total."""
    return min(max(math.isqrt(total * _SLICE), _SMALLEST_GROUP), _LARGEST_GROUP)


class Stretch(Struct, frozen=True, array_like=True):
    """Neighbouring documents of one shard, few enough to fit in memory."""

    source: int
    first: int
    last: int
    number: int  # Its first document's number among those of all sources.
    tokens: int


class Selected(Struct, frozen=True):
    """The receipt of the select stage."""

    sources: int  # How many sources are needed. Under a budget that can be fewer than all.
    fates: File
    dropped: dict[str, int]
    stretches: list[Stretch]
    buckets: int  # The ranges of keys in each split. There are none without a shuffle.
    sizes: list[list[tuple[int, int]]]  # By split and group, the counts of documents and tokens.
    in_place: bool  # Whether runs point into the sources instead of holding ids.
    keys: File | None = None  # With --dedup, the keys of the kept documents, for a later --append.


def can_read_in_place(sources: Sequence[KeyedShard], contents: Contents) -> bool:
    """One read for each document pays only if they are long and no read waits for a disk."""
    shards = [source.shard for source in sources]
    tokens, dtype = sum(shard.tokens for shard in shards), np.dtype(contents.dtype)
    return (
        not contents.masked
        and len(shards) <= _MOST_SHARDS_IN_PLACE
        and tokens >= _LONG_DOCUMENT * sum(shard.documents for shard in shards)
        and tokens * dtype.itemsize <= _MOST_BYTES_IN_PLACE
        and all(shard.reader.cheap_to_seek and shard.reader.dtype == dtype for shard in shards)
    )


def shuffle_keys(numbers: Array, seed: int) -> Array:
    return scramble(scramble(numbers.astype(np.uint64) + salt("shuffle", seed)) ^ salt("again", seed))


def bucket_of(keys: Array, buckets: int) -> Array:
    return ((keys >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32)).astype(np.intp)


def in_batches(documents: Documents, order: Array) -> Iterator[Documents]:
    """`documents[order]`, without a second copy of all of it."""
    batch = documents.lengths[order].cumsum() // _BATCH_TOKENS
    for part in np.split(order, np.flatnonzero(np.diff(batch)) + 1):
        yield documents[part]


class Groups(Protocol):
    def lengths(self, split: int, group: int) -> Array: ...

    def load(self, split: int, group: int) -> tuple[Documents, Array]:
        """Some documents, and the order in which the group has them."""


class Stretches:
    """The groups of an unshuffled dataset: each is one stretch, read from its source."""

    def __init__(
        self,
        sources: Sequence[KeyedShard],
        selected: Selected,
        fates: Blob,
        contents: Contents,
        columns: Sequence[str],
    ) -> None:
        self._sources, self._selected, self._fates, self._contents = sources, selected, fates, contents
        self._columns = columns

    def fates(self, stretch: Stretch) -> Array:
        return self._fates.read(np.uint8, stretch.number, stretch.last - stretch.first)

    def lengths(self, split: int, group: int) -> Array:
        stretch = self._selected.stretches[group]
        offsets = self._sources[stretch.source].shard.offsets(stretch.first, stretch.last)
        return np.diff(offsets)[self.fates(stretch) == split]

    def read(self, stretch: Stretch) -> Documents:
        shard, dtype = self._sources[stretch.source].shard, np.dtype(self._contents.dtype)
        documents = shard.read(stretch.first, stretch.last)
        ids, mask = documents.ids, documents.mask
        if ids.dtype != dtype and len(ids) and (ids.min() < 0 or ids.max() > np.iinfo(dtype).max):
            raise shard.files["tokens"].damaged(f"it has an id that {dtype} cannot hold")
        if mask is None and self._contents.masked:
            mask = np.ones(len(ids), bool)
        return replace(documents, ids=ids.astype(dtype, copy=False), mask=mask)

    def _table(self, stretch: Stretch) -> Any:
        if not self._columns:
            return None
        from tokenmill.mill.arrange.column_runs import read_columns

        return read_columns(self._sources[stretch.source].shard, stretch.first, stretch.last, self._columns)

    def load(self, split: int, group: int) -> tuple[Documents, Array]:
        stretch = self._selected.stretches[group]
        return replace(self.read(stretch), columns=self._table(stretch)), np.flatnonzero(
            self.fates(stretch) == split
        )

    def scatter(self, stretch: Stretch, seed: int, output: Output) -> tuple[int, int]:
        """Write a run: where each bucket starts, an entry for each document, the ids, any mask and any columns.

        Returns its numbers of documents and tokens.
        """
        shard = self._sources[stretch.source].shard
        fates, buckets = self.fates(stretch), self._selected.buckets
        offsets = shard.offsets(stretch.first, stretch.last)
        kept = np.flatnonzero(fates < len(SPLITS))
        keys = shuffle_keys(kept + stretch.number, seed)
        bucket = fates[kept].astype(np.intp) * buckets + bucket_of(keys, buckets)
        by_bucket = bucket.argsort(kind="stable")
        order = kept[by_bucket]
        entries = np.empty(len(order), ENTRY)
        entries["key"], entries["length"] = keys[by_bucket], np.diff(offsets)[order]
        entries["start"] = offsets[order]
        entries["origin"] = shard.origins(stretch.first, stretch.last)[order]
        firsts = offsets_of(np.bincount(bucket, minlength=len(SPLITS) * buckets))
        output.write(np.column_stack([firsts, offsets_of(entries["length"])[firsts]]))
        output.write(entries)
        if not self._selected.in_place:
            documents = self.read(stretch)
            for values in (documents.ids, documents.mask):
                if values is not None:
                    for batch in in_batches(replace(documents, ids=values, mask=None), order):
                        output.write(batch.ids)
        if self._columns:
            from tokenmill.mill.arrange.column_runs import scatter_columns

            scatter_columns(self._table(stretch).take(order), firsts, output)
        return len(entries), int(entries["length"].sum())


class Scattered(Struct, frozen=True):
    """The receipt of one stretch's scatter."""

    file: File
    documents: int
    tokens: int


class Buckets:
    """The groups of a shuffled dataset: each is one range of keys, gathered from every run."""

    def __init__(
        self,
        runs: Sequence[tuple[Scattered, Blob]],
        sources: Sequence[KeyedShard],
        selected: Selected,
        contents: Contents,
        has_columns: bool,
    ) -> None:
        self._has_columns = has_columns
        self._runs, self._sources, self._selected, self._contents = runs, sources, selected, contents
        self._entries_at = 16 * (len(SPLITS) * selected.buckets + 1)

    def _entries(self, split: int, group: int) -> tuple[Array, list[list[int]]]:
        """The bucket's entries from every run, and where in each run its documents and tokens lie."""
        bucket = split * self._selected.buckets + group
        bounds = [blob.read("<i8", 16 * bucket, 4).tolist() for _, blob in self._runs]
        entries = [
            blob.read(ENTRY, self._entries_at + first * ENTRY.itemsize, last - first)
            for (_, blob), (first, _, last, _) in zip(self._runs, bounds)
        ]
        return np.concatenate(entries), bounds

    def lengths(self, split: int, group: int) -> Array:
        entries, _ = self._entries(split, group)
        return entries["length"][entries["key"].argsort()]

    def _table(self, split: int, group: int) -> Any:
        if not self._has_columns:
            return None
        from tokenmill.mill.arrange.column_runs import gather_columns

        runs, buckets = [blob for _, blob in self._runs], self._selected.buckets
        return gather_columns(runs, split * buckets + group, len(SPLITS) * buckets)

    def load(self, split: int, group: int) -> tuple[Documents, Array]:
        entries, bounds = self._entries(split, group)
        order, table = entries["key"].argsort(), self._table(split, group)
        if self._selected.in_place:
            counts = [last - first for first, _, last, _ in bounds]
            sources = np.repeat([stretch.source for stretch in self._selected.stretches], counts)
            documents = self._from_sources(entries[order], sources[order])
            return replace(documents, columns=None if table is None else table.take(order)), np.arange(
                len(order)
            )
        offsets = offsets_of(entries["length"])
        ids = np.empty(offsets[-1], self._contents.dtype)
        mask = np.empty(len(ids), bool) if self._contents.masked else None
        at = 0
        for (run, blob), (_, start, _, stop) in zip(self._runs, bounds):
            ids_at, into = self._entries_at + run.documents * ENTRY.itemsize, slice(at, at + stop - start)
            blob.read_into(ids[into], ids_at + start * ids.itemsize)
            if mask is not None:
                blob.read_into(mask[into], ids_at + run.tokens * ids.itemsize + start)
            at = into.stop
        return Documents(ids, offsets, entries["origin"], mask, columns=table), order

    def _from_sources(self, entries: Array, sources: Array) -> Documents:
        offsets = offsets_of(entries["length"])
        ids = np.empty(offsets[-1], self._contents.dtype)
        reads = [source.shard.reader.read_into for source in self._sources]
        places = zip(sources.tolist(), entries["start"].tolist(), pairwise(offsets.tolist()))
        with CheckedTogether():
            for source, start, (begin, end) in places:
                reads[source](ids[begin:end], start)
        return Documents(ids, offsets, entries["origin"])
