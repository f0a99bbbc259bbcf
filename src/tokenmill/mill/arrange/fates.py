"""The fate of each document: it is for training, it is for validation, or it is dropped for some reason."""

import tempfile
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.dataset.shard import ShardReader
from tokenmill.storage.blob import Blob

if TYPE_CHECKING:
    from tokenmill.dataset.columns import Columns

SPLITS = ("train", "val")
TRAIN, VAL = range(len(SPLITS))  # Each higher fate is a reason to drop.

AT_A_TIME = 1 << 20  # documents


class KeyedShard(NamedTuple):
    shard: ShardReader
    keys: Blob | None  # A hash of 16 bytes for each document, where documents are compared.


class Slice(NamedTuple):
    """Some neighbouring documents of one shard."""

    source: KeyedShard
    first: int
    last: int
    numbers: Array  # Their numbers among the documents of all shards.

    def lengths(self) -> Array:
        return np.diff(self.source.shard.offsets(self.first, self.last))

    def keys(self) -> Array:
        assert self.source.keys
        return self.source.keys.read("<u8", 16 * self.first, 2 * len(self.numbers)).reshape(-1, 2)

    def val_keys(self) -> Array:
        """Documents that have the same one of these are held out together."""
        if (blob := self.source.shard.files.get("val_keys")) is None:
            return self.keys()
        return blob.read("<u8", 16 * self.first, 2 * len(self.numbers)).reshape(-1, 2)


class HeldDocuments(NamedTuple):
    """With --append, the documents that the dataset has already."""

    keys: Sequence[Blob]  # Hashes of the documents' texts, which each build with --dedup leaves.
    unkeyed: Sequence[ShardReader]  # The shards that those do not cover. Their ids are compared instead.

    def text_keys(self) -> Iterator[Array]:
        for blob in self.keys:
            for chunk in blob.chunks(16 * AT_A_TIME):
                yield chunk.view("<u8").reshape(-1, 2)

    def id_keys(self) -> Iterator[Array]:
        for shard in self.unkeyed:
            for batch in shard.batches():
                yield batch.hashes()


class Wanted(NamedTuple):
    """The documents that a conversion is to keep."""

    conditions: tuple[str, ...]
    sample: float | None
    columns: "Columns"  # Those of all its shards.


class Fates:
    """One byte for each document, in a temporary file under `scratch`. Each begins in its shard's split."""

    def __init__(
        self,
        sources: Sequence[KeyedShard],
        scratch: str,
        held: HeldDocuments | None = None,
        wanted: Wanted | None = None,
    ) -> None:
        self.held, self.wanted = held, wanted
        self.sources, self.scratch = sources, scratch
        # By reason, the number of the first document that it dropped.
        self.first_dropped: dict[str, int] = {}
        count = sum(source.shard.documents for source in sources)
        with tempfile.TemporaryFile(dir=scratch) as file:
            # The file is written out in full, so that a full disk is an error and not a signal.
            for part in self.slices():
                file.write(bytes([SPLITS.index(part.source.shard.split)]) * len(part.numbers))
            file.flush()
            self.array: Array = (
                np.memmap(file, np.uint8, "r+", shape=count) if count else np.empty(0, np.uint8)
            )

    def slices(self) -> Iterator[Slice]:
        """Every document, a bounded number at a time."""
        before = 0
        for source in self.sources:
            for first in range(0, source.shard.documents, AT_A_TIME):
                last = min(first + AT_A_TIME, source.shard.documents)
                yield Slice(source, first, last, np.arange(before + first, before + last))
            before += source.shard.documents

    def training(self) -> Iterator[tuple[Slice, Array]]:
        """Each slice, with a mask of its documents that are still meant for training."""
        for part in self.slices():
            yield part, self.array[part.numbers] == TRAIN
