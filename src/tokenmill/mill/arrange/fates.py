"""The fate of each document: it is for training, it is for validation, or it is dropped for some reason."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.dataset.shard import ShardReader
from tokenmill.executors.stage import Item
from tokenmill.storage.blob import Blob

if TYPE_CHECKING:
    from tokenmill.dataset.columns import Columns

SPLITS = ("train", "val")
TRAIN, VAL = range(len(SPLITS))  # Each higher fate is a reason to drop.

AT_A_TIME = 1 << 22  # The most documents in a section.
_ROWS_A_READ = 1 << 12


class KeyedShard(NamedTuple):
    shard: ShardReader
    keys: Blob | None  # A hash of 16 bytes for each document, where documents are compared.
    val_keys: Blob | None = None  # Group hashes that were worked out, in place of the shard's own.

    def group_hashes(self, first: int, last: int) -> Array:
        """Documents that have the same one of these are held out together. One with no group goes by its key."""
        if self.val_keys:
            return _read_keys(self.val_keys, first, last)
        stored = self.shard.val_keys(first, last)
        if self.keys is None or stored[:, 0].all():
            return stored
        return np.where(stored[:, :1], stored, _read_keys(self.keys, first, last))


def _read_keys(blob: Blob, first: int, last: int) -> Array:
    return blob.read("<u8", 16 * first, 2 * (last - first)).reshape(-1, 2)


class Slice(NamedTuple):
    """Some neighbouring documents of one shard."""

    source: KeyedShard
    source_number: int
    first: int
    last: int
    numbers: Array  # Their numbers within their section.

    def lengths(self) -> Array:
        return np.diff(self.source.shard.offsets(self.first, self.last))

    def keys(self) -> Array:
        assert self.source.keys
        return _read_keys(self.source.keys, self.first, self.last)

    def val_keys(self) -> Array:
        return self.source.group_hashes(self.first, self.last)


def section_size(documents: int) -> int:
    """Each bucket of keys reads from every section, so the size must grow with the root of the total."""
    return min(max(math.isqrt(documents * _ROWS_A_READ), _ROWS_A_READ), AT_A_TIME)


class Sections:
    """The documents of some shards, cut into equal ranges whose keys fit in memory."""

    def __init__(self, sources: Sequence[KeyedShard]) -> None:
        self.sources = sources
        # The number of each source's first document, and then the count of all.
        self.firsts = list(accumulate((source.shard.documents for source in sources), initial=0))
        self.documents = self.firsts[-1]
        self.size = section_size(self.documents)

    def __len__(self) -> int:
        return -(-self.documents // self.size)

    def items(self, what: str) -> list[Item]:
        return [Item(number, f"{what} of section {number}", 16 * self.size) for number in range(len(self))]

    def source_of(self, document: int) -> int:
        return bisect_right(self.firsts, document) - 1

    def slices(self, section: int) -> Iterator[Slice]:
        start = at = section * self.size
        stop = min(start + self.size, self.documents)
        while at < stop:
            source = self.source_of(at)
            before, end = self.firsts[source], min(self.firsts[source + 1], stop)
            numbers = np.arange(at - start, end - start)
            yield Slice(self.sources[source], source, at - before, end - before, numbers)
            at = end


class HeldDocuments(NamedTuple):
    """With --append, the documents that the dataset has already."""

    keys: Sequence[Blob]  # Hashes of the documents' texts, which each build with --dedup leaves.
    unkeyed: Sequence[ShardReader]  # The shards that those do not cover. Their ids are compared instead.
    validation: Sequence[ShardReader] = ()  # New documents of these shards' groups are held out too.


class Wanted(NamedTuple):
    """The documents that a conversion is to keep."""

    conditions: tuple[str, ...]
    sample: float | None
    columns: "Columns"  # Those of all its shards.


class Fates:
    """One byte for each document of a section. Each begins in its shard's split."""

    def __init__(self, sections: Sections, section: int, wanted: Wanted | None = None) -> None:
        self.wanted = wanted
        self.first = section * sections.size  # The number of its first document among those of all shards.
        self.slices = list(sections.slices(section))
        splits = np.array([SPLITS.index(part.source.shard.split) for part in self.slices], np.uint8)
        self.array: Array = splits.repeat([len(part.numbers) for part in self.slices])

    def kept(self, part: Slice) -> Array:
        """A mask of the slice's documents that no reason has dropped yet."""
        return self.array[part.numbers] < len(SPLITS)

    def training(self) -> Iterator[tuple[Slice, Array]]:
        """Each slice, with a mask of its documents that are still meant for training."""
        for part in self.slices:
            yield part, self.array[part.numbers] == TRAIN
