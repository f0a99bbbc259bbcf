"""With --dedup, the stages that drop all but one of the documents that say exactly the same.

As in `tokenmill dedup`, the copy that stays is one that the dataset holds already, or else one from a validation
split, or else the first.

Each section deals its distinct keys into buckets, and each bucket is matched alone. A text has at most one row
from each section, so its copies cannot swell a bucket.
"""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from msgspec import Struct

from tokenmill.builder.arrange.candidates import (
    DUPLICATE,
    SPLITS,
    ArrangeStage,
    Fates,
    KeyedShard,
    Sections,
    Slice,
)
from tokenmill.core.arrays import Array, first_equal
from tokenmill.core.schema import File
from tokenmill.pipeline.spill import read_partition, write_partitions
from tokenmill.pipeline.stage import Advance, Item
from tokenmill.storage.blob import Blob
from tokenmill.storage.checksums import read_checked

_ROW = np.dtype([("key", "<u8", 2), ("document", "<i8")])
_NUMBER = np.dtype("<i8")
_HELD = -1  # Stands for the number of a document that the dataset has already.


def _is_first(keys: Array) -> Array:
    is_first: Array = first_equal(keys) == np.arange(len(keys))
    return is_first


def _stays(keys: Array, documents: Array, sections: Sections) -> Array:
    """Which of some documents are the one copy of their key to keep. Any held ones come first."""
    is_training = (documents != _HELD) & ~sections.in_validation(documents)
    if (np.diff(is_training.view(np.int8)) >= 0).all():  # They are in order of preference already.
        return _is_first(keys)
    order, stays = is_training.argsort(kind="stable"), np.empty(len(keys), bool)
    stays[order] = _is_first(keys[order])
    return stays


def _id_keys(slices: list[Slice]) -> Array:
    return np.concatenate([part.source.shard.hashes(part.first, part.last) for part in slices])


class Dealt(Struct, frozen=True):
    """The receipt of one item of the deal stage. Its files of keys are partitioned by bucket."""

    texts: File | None = None
    ids: File | None = None  # Only for comparing with held documents whose texts have no keys.
    fates: File | None = None  # Only for a section.


class DealStage(ArrangeStage[Dealt]):
    """The items are the sections, and then the ranges of any held documents."""

    name, title, receipt_type = "deal", "Sorting keys", Dealt

    @cached_property
    def _all_documents(self) -> int:
        held = self.candidates.held
        old = sum(blob.size // 16 for blob in held.keys) + sum(shard.documents for shard in held.unkeyed)
        return self.candidates.sections.documents + old

    @cached_property
    def buckets(self) -> int:
        return -(-self._all_documents // Sections.size_for(self._all_documents))

    @cached_property
    def _jobs(self) -> list[Callable[[], Dealt]]:
        held, size = self.candidates.held, Sections.size_for(self._all_documents)
        unkeyed = Sections([KeyedShard(shard, None) for shard in held.unkeyed])
        ranges = [(blob, first) for blob in held.keys for first in range(0, blob.size // 16, size)]
        return [
            *(partial(self._deal_section, number) for number in range(len(self.candidates.sections))),
            *(partial(self._deal_held_texts, blob, first, size) for blob, first in ranges),
            *(partial(self._deal_held_ids, unkeyed, number) for number in range(len(unkeyed))),
        ]

    def items(self) -> list[Item]:
        size = 16 * self.candidates.sections.size
        return [Item(number, f"the keys of section {number}", size) for number in range(len(self._jobs))]

    def files(self, receipt: Dealt) -> list[File]:
        return [file for file in (receipt.texts, receipt.ids, receipt.fates) if file]

    def work(self, item: Item, advance: Advance) -> Dealt:
        dealt = self._jobs[item.number]()
        advance(item.size, 0)
        return dealt

    def _deal(self, keys: Array, documents: Array | int) -> File:
        rows = np.empty(len(keys), _ROW)
        rows["key"], rows["document"] = keys, documents
        buckets = keys[:, 1] % np.uint64(self.buckets)
        return write_partitions(self.workspace.new_file(), rows, buckets, self.buckets)

    def _deal_section(self, section: int) -> Dealt:
        fates = self.candidates.fates(section)
        kept = np.flatnonzero(fates.array < len(SPLITS))  # A dropped copy must not cost a wanted one.
        keys = np.concatenate([part.keys()[fates.kept(part)] for part in fates.slices])
        is_first = _stays(keys, fates.first + kept, self.candidates.sections)
        fates.array[kept[~is_first]] = DUPLICATE
        kept, ids = kept[is_first], None
        if self.candidates.held.unkeyed:
            ids = self._deal(_id_keys(fates.slices)[kept], fates.first + kept)
        texts = self._deal(keys[is_first], fates.first + kept)
        return Dealt(texts, ids, self.workspace.new_file().write_all([fates.array]))

    def _deal_held_texts(self, blob: Blob, first: int, most: int) -> Dealt:
        keys = blob.read("<u8", 16 * first, 2 * min(most, blob.size // 16 - first)).reshape(-1, 2)
        return Dealt(texts=self._deal(keys, _HELD))

    def _deal_held_ids(self, unkeyed: Sections, section: int) -> Dealt:
        keys = _id_keys(list(unkeyed.slices(section)))
        return Dealt(ids=self._deal(keys[_is_first(keys)], _HELD))


class CopiesStage(ArrangeStage[File]):
    """An item is a bucket. Its file has the numbers of the duplicates, partitioned by section."""

    name, title, receipt_type = "match", "Finding copies", File

    def __init__(self, deal: DealStage) -> None:
        super().__init__(deal.candidates)
        self.deal = deal

    @cached_property
    def _dealt(self) -> list[Dealt]:
        return self.deal.results()

    @cached_property
    def _texts_and_ids(self) -> tuple[list[Blob], list[Blob]]:
        """Held documents come first, since the earliest copy is the one to keep."""
        count, blob = len(self.candidates.sections), self.workspace.folder.blob
        dealt = self._dealt[count:] + self._dealt[:count]
        return [blob(d.texts.path) for d in dealt if d.texts], [blob(d.ids.path) for d in dealt if d.ids]

    @cached_property
    def _found(self) -> list[Blob]:
        return [self.workspace.folder.blob(file.path) for file in self.results()]

    def items(self) -> list[Item]:
        size = 16 * self.candidates.sections.size
        return [Item(number, f"the keys of bucket {number}", size) for number in range(self.deal.buckets)]

    def files(self, receipt: File) -> list[File]:
        return [receipt]

    def work(self, item: Item, advance: Advance) -> File:
        texts, ids = (read_partition(blobs, _ROW, item.number) for blobs in self._texts_and_ids)
        # Two new documents with the same ids may differ in their texts, so only a held one counts here.
        is_held = ids["document"][first_equal(ids["key"])] == _HELD
        sections = self.candidates.sections
        stays = _stays(texts["key"], texts["document"], sections)
        copies = np.r_[texts["document"][~stays], ids["document"][is_held]]
        copies = copies[copies != _HELD]
        advance(item.size, 0)
        return write_partitions(self.workspace.new_file(), copies, sections.section_of(copies), len(sections))

    def fates(self, section: int) -> Fates:
        """A section's fates once its duplicates are dropped."""
        fates, dealt = Fates(self.candidates.sections, section), self._dealt[section].fates
        assert dealt
        fates.array = read_checked(self.workspace.folder.recorded(dealt))
        fates.array[read_partition(self._found, _NUMBER, section) - fates.first] = DUPLICATE
        return fates
