"""Some splits of some datasets, as one numbered run of documents that is cut into stretches of work."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from msgspec import Struct

from tokenmill.builder.arrange.check import check_blob
from tokenmill.core.arrays import Array, Documents, offsets_of
from tokenmill.curate.roles import RoleFinder
from tokenmill.curate.words import WordFinder
from tokenmill.dataset.split import DatasetSplit
from tokenmill.shards.reader import ShardReader

_BLOCK_TOKENS = 1 << 19  # Smaller blocks cost more calls, and larger ones leave the processor's cache.
_GAP_READ = 1 << 10  # Tokens between two wanted documents that are cheaper to read than to skip.


class CorpusStretch(Struct, frozen=True, array_like=True):
    """Neighbouring documents of one split."""

    split: int  # Its place in the corpus.
    first: int
    last: int
    number: int  # Its first document's number in the corpus.
    tokens: int


def _stretch_limits(documents: int, tokens: int) -> tuple[int, int]:
    """Each stretch reads a little from every other, so the limits grow with the root of the corpus."""
    return min(max(32 * math.isqrt(documents), 1 << 16), 1 << 20), min(
        max(math.isqrt(tokens << 18), 1 << 23), 1 << 31
    )


def in_blocks(documents: Documents) -> Iterator[tuple[int, Documents]]:
    """Runs of whole documents that are small enough for the cache, each with the place of its first."""
    block = (documents.offsets[:-1] + 64 * np.arange(len(documents))) // _BLOCK_TOKENS
    for first, last in pairwise([0, *(np.flatnonzero(np.diff(block)) + 1).tolist(), len(documents)]):
        yield first, documents[first:last]


class Corpus:
    def __init__(self, splits: Sequence[DatasetSplit]) -> None:
        self.splits = splits
        self.firsts = offsets_of([len(split) for split in splits])
        self._finders: dict[tuple[str, bool], WordFinder] = {}
        self._role_finders: dict[str, RoleFinder] = {}

    def finder(self, split: int, strict: bool = False) -> WordFinder:
        """Datasets that share a vocabulary share its tables."""
        dataset = self.splits[split]
        key = ((info := dataset.contents.tokenizer) and info.vocabulary) or dataset.path, strict
        if key not in self._finders:
            self._finders[key] = WordFinder(dataset.tokenizer, strict)
        return self._finders[key]

    def role_finder(self, split: int) -> RoleFinder | None:
        """None for plain text. A dataset that has no record of its chat template tries those of the others."""
        dataset = self.splits[split]
        if not dataset.contents.masked:
            return None
        if dataset.path not in self._role_finders:
            from tokenmill.curate.roles import headers_of

            self._role_finders[dataset.path] = RoleFinder(dataset.tokenizer, headers_of(dataset, self.splits))
        return self._role_finders[dataset.path]

    @cached_property
    def stretches(self) -> list[CorpusStretch]:
        """They follow from the manifests alone. Big shards are cut into equal counts, and small ones are joined."""
        most_documents, most_tokens = _stretch_limits(
            int(self.firsts[-1]), sum(each.num_tokens for each in self.splits)
        )
        stretches: list[CorpusStretch] = []
        for split, (dataset, before) in enumerate(zip(self.splits, self.firsts.tolist())):
            first = last = tokens = 0
            for shard in dataset.shards:
                parts = min(
                    math.ceil(max(shard.documents / most_documents, shard.tokens / most_tokens)),
                    shard.documents,
                )
                for part in range(parts):
                    count = shard.documents * (part + 1) // parts - shard.documents * part // parts
                    if last > first and (
                        last - first + count > most_documents or tokens + shard.tokens // parts > most_tokens
                    ):
                        stretches.append(CorpusStretch(split, first, last, before + first, tokens))
                        first, tokens = last, 0
                    last, tokens = last + count, tokens + shard.tokens // parts
            if last > first:
                stretches.append(CorpusStretch(split, first, last, before + first, tokens))
        return stretches

    @cached_property
    def stretch_firsts(self) -> Array:
        return np.array([*(stretch.number for stretch in self.stretches), self.firsts[-1]])

    def stretch_of(self, numbers: Array) -> Array:
        return self.stretch_firsts.searchsorted(numbers, "right") - 1

    def blocks(self, stretch: CorpusStretch) -> Iterator[tuple[int, Documents]]:
        """A stretch's documents, a few at a time, each time with the place in the stretch of the first."""
        at = 0
        for shard, low, high in self.splits[stretch.split].shards.cut(stretch.first, stretch.last):
            for first, last in shard.ranges(low, high):
                for place, block in in_blocks(shard.read(first, last)):
                    yield at + place, block
                at += last - first

    def checked_blocks(self, stretch: CorpusStretch) -> Iterator[tuple[int, Documents]]:
        """As `blocks`. Each shard is compared with its checksums by the stretch in which it begins."""
        for shard, low, _ in self.splits[stretch.split].shards.cut(stretch.first, stretch.last):
            if low == 0:
                for blob in shard.files.values():
                    check_blob(blob)
        return self.blocks(stretch)

    def fetch(self, numbers: Array) -> Iterator[tuple[int, Documents]]:
        """Some documents by their sorted numbers in the corpus, a few at a time, each time with their split."""
        for split, own in enumerate(np.split(numbers, numbers.searchsorted(self.firsts[1:-1]))):
            shards = self.splits[split].shards
            places = own - self.firsts[split]
            by_shard = np.split(places, places.searchsorted(shards.first_documents[1:-1])) if len(own) else []
            for shard, before, wanted in zip(shards, shards.first_documents.tolist(), by_shard):
                if len(wanted):
                    for _, block in in_blocks(_scattered(shard, wanted - before)):
                        yield split, block


def _scattered(shard: ShardReader, places: Array) -> Documents:
    """Some documents of a shard. Those that lie near one another are read together."""
    near = max(_GAP_READ * shard.documents // max(shard.tokens, 1), 1)
    parts = []
    # No one read is much longer than a few blocks, however many documents lie near one another.
    is_far = (np.diff(places) > near) | (np.diff(places // (near * _GAP_READ)) > 0)
    for run in np.split(places, np.flatnonzero(is_far) + 1):
        parts.append(shard.read(int(run[0]), int(run[-1]) + 1)[run - run[0]])
    masks = [part.mask for part in parts if part.mask is not None]
    return Documents(
        np.concatenate([part.ids for part in parts]),
        offsets_of(np.concatenate([part.lengths for part in parts])),
        np.concatenate([part.origins for part in parts]),
        np.concatenate(masks) if masks else None,
    )
