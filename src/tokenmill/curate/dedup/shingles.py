"""A document as the set of its word 5-grams, and the true similarity of two such sets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Array, Documents, gather, offsets_of
from tokenmill.curate.words import WordFinder, grams

SIZE = 5
_ODD = np.uint64(0xBF58476D1CE4E5B9)
_KEPT_BITS = np.uint64(46)  # To compare many sets in one sort, the higher bits say whose a shingle is.
MOST_SETS = 1 << 18


class Shingles(NamedTuple):
    """Hashes of each document's 5-grams. The lowest bit is set in those of a chat's untrained part."""

    values: Array
    offsets: Array

    @classmethod
    def joined(cls, parts: Sequence["Shingles"]) -> "Shingles":
        counts = np.concatenate([np.diff(part.offsets) for part in parts])
        return cls(np.concatenate([part.values for part in parts]), offsets_of(counts))

    def sums(self) -> Array:
        """For each document, a number that is the same if its shingles are."""
        sums, has_any = np.zeros(len(self.offsets) - 1, np.uint64), np.diff(self.offsets) > 0
        sums[has_any] = np.add.reduceat(self.values, self.offsets[:-1][has_any])
        return sums

    def owners(self) -> Array:
        return np.repeat(np.arange(len(self.offsets) - 1, dtype=np.uint64), np.diff(self.offsets))


def _of_words(hashes: Array, offsets: Array, untrained: bool) -> Shingles:
    """A text of fewer than five words is one shingle."""
    words = np.diff(offsets)
    if (short := (words > 0) & (words < SIZE)).any():
        hashes = np.insert(hashes, np.repeat(offsets[1:][short], SIZE - words[short]), 0)
        offsets = offsets_of(words := np.where(short, SIZE, words))
    counts = np.maximum(words - SIZE + 1, 0)
    values = gather(grams(hashes, SIZE), offsets[:-1], offsets[:-1] + counts) * _ODD
    values ^= values >> np.uint64(31)
    values <<= np.uint64(1)
    return Shingles(values | np.uint64(1) if untrained else values, offsets_of(counts))


def shingles_of(documents: Documents, finder: WordFinder) -> Shingles:
    if (mask := documents.mask) is None:
        words = finder(documents.ids, documents.offsets)
        return _of_words(words.hashes, words.offsets, untrained=False)
    runs = np.union1d(documents.offsets, np.flatnonzero(mask[1:] != mask[:-1]) + 1)
    words = finder(documents.ids, runs)
    is_trained = np.repeat(mask[runs[:-1]], np.diff(words.offsets))
    bounds = words.offsets[runs.searchsorted(documents.offsets)]
    parts = [
        _of_words(words.hashes[chosen], offsets_of(chosen)[bounds], untrained)
        for chosen, untrained in ((is_trained, False), (~is_trained, True))
    ]
    order = np.concatenate([part.owners() for part in parts]).argsort(kind="stable")
    return Shingles(
        np.concatenate([part.values for part in parts])[order], parts[0].offsets + parts[1].offsets
    )


def as_sets(shingles: Shingles) -> Shingles:
    """Each document's distinct shingles, cut to the bits that are compared. There are at most MOST_SETS."""
    low_bits = (np.uint64(1) << _KEPT_BITS) - np.uint64(1)
    tagged = shingles.values & low_bits | shingles.owners() << _KEPT_BITS
    tagged.sort()
    tagged = tagged[np.r_[True, tagged[1:] != tagged[:-1]][: len(tagged)]]
    counts = np.bincount((tagged >> _KEPT_BITS).astype(np.intp), minlength=len(shingles.offsets) - 1)
    return Shingles(tagged & low_bits, offsets_of(counts))


def similarities(sets: Shingles, ones: Array, others: Array) -> Array:
    """The Jaccard index of each pair of sets. For chats it is the lower of the trained and the untrained parts'."""
    members = np.column_stack([ones, others]).reshape(-1)
    starts, stops = sets.offsets[members], sets.offsets[members + 1]
    pairs = np.repeat(np.arange(len(members), dtype=np.uint64) >> np.uint64(1), stops - starts)
    tagged = gather(sets.values, starts, stops) | pairs << _KEPT_BITS
    tagged.sort()
    parts = (tagged >> _KEPT_BITS << np.uint64(1) | tagged & np.uint64(1)).astype(np.intp)
    both = np.bincount(parts[1:][tagged[1:] == tagged[:-1]], minlength=2 * len(ones))
    either = np.bincount(parts, minlength=2 * len(ones)) - both
    return np.where(either > 0, both / np.maximum(either, 1), 1.0).reshape(-1, 2).min(axis=1)
