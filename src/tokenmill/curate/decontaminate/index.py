"""The n-grams of all items, arranged so that a document's own are looked up in a few array operations.

An n-gram that many items of a benchmark share does not count, and an item's own words are those that no such
n-gram covers. An item with too few of them, such as one of many that fill in the same template, is found only whole.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import xxhash

from tokenmill.core.arrays import Array, offsets_of, scramble
from tokenmill.curate.decontaminate.benchmarks import Benchmark
from tokenmill.curate.words import grams, words_of_texts

GRAM = 8  # words
ENOUGH = 13  # Words that must be covered, unless all of an item's own are.
MANY = 5  # An n-gram that so many items of a benchmark share does not count.
_FEW = 3  # Nor does one that so many share, if they are most of the benchmark.
_LEAST_OWN = 5  # words
_LEAST_IN_A_TEMPLATE = 10  # Words that can be covered, where under GRAM of them are the item's own.
_CHARACTERS_AT_A_TIME = 1 << 19
_BASE = 0x9E3779B97F4A7C15


def ranges(starts: Array, counts: Array) -> Array:
    """The numbers of some ranges, end to end."""
    offsets = offsets_of(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


def run_starts(values: Array) -> Array:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.concatenate([np.ones(min(len(values), 1), bool), values[1:] != values[:-1]]))


def passage_hashes(words: Array, starts: Array, lengths: Array) -> Array:
    """A hash of each of some runs of words, at a cost that does not depend on their lengths."""
    powers = np.cumprod(np.full(len(words), _BASE, np.uint64))
    inverses = np.cumprod(np.full(len(words), pow(_BASE, -1, 1 << 64), np.uint64))
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(words * powers)])
    return (sums[starts + lengths] - sums[starts]) * inverses[starts]


class Lookup:
    """Some numbers for each of some keys."""

    def __init__(self, keys: Array, numbers: Array) -> None:
        order = keys.argsort()
        self._keys, self._numbers = keys[order], numbers[order]

    def look_up(self, keys: Array) -> tuple[Array, Array]:
        """For each number that is found, the place of its key among those given; and the numbers."""
        starts = self._keys.searchsorted(keys)
        counts = self._keys.searchsorted(keys, "right") - starts
        return np.repeat(np.arange(len(keys)), counts), self._numbers[ranges(starts, counts)]


class Bitmap:
    """Lets some keys by, and at most one in 2 ** `rarity` of all others."""

    def __init__(self, keys: Array, rarity: int) -> None:
        bits = min(max(len(keys).bit_length() + rarity, 16), 31)
        self._shift, self._bytes = np.uint64(67 - bits), np.zeros(1 << bits - 3, np.uint8)
        np.bitwise_or.at(self._bytes, self._places(keys), np.uint8(1) << (keys.astype(np.uint8) & 7))

    def _places(self, keys: Array) -> Array:
        return (keys >> self._shift).view(np.int64)

    def passing(self, keys: Array) -> Array:
        """The places of the keys that get by."""
        bits = self._bytes.take(self._places(keys)) >> (keys.astype(np.uint8) & 7)
        return np.flatnonzero((bits & 1).view(bool))


def _words_of(texts: Sequence[str]) -> list[Array]:
    batch = offsets_of(list(map(len, texts)))[:-1] // _CHARACTERS_AT_A_TIME
    found: list[Array] = []
    for low, high in pairwise([*run_starts(batch).tolist(), len(texts)]):
        words = words_of_texts(texts[low:high])
        found += [words.hashes[start:stop] for start, stop in pairwise(words.offsets.tolist())]
    return found


def _covered(starts: Array, size: int) -> Array:
    """For each word, whether one of the n-grams that begin at `starts` covers it."""
    steps = np.zeros(size + 1, np.int8)
    steps[starts] = 1
    steps[starts + GRAM] -= 1
    return steps[:-1].cumsum(dtype=np.int8) > 0


def _sharing(keys: Array, items: Array) -> tuple[Array, Array]:
    """For each n-gram: how many items have it, and whether this is its first place in its item."""
    order = keys.argsort(kind="stable")
    starts, is_first = run_starts(keys[order]), np.zeros(len(keys), bool)
    is_first[starts] = is_first[run_starts(items[order])] = True
    counts, firsts = np.empty(len(keys), np.int64), np.empty(len(keys), bool)
    counts[order] = np.repeat(
        np.add.reduceat(is_first, starts, dtype=np.int64), np.diff(starts, append=len(keys))
    )
    firsts[order] = is_first
    return counts, firsts


class ItemIndex:
    """Items of one benchmark that have the same words are one item here, which the first of them stands for."""

    def __init__(self, benchmarks: Sequence[Benchmark]) -> None:
        self.places: list[tuple[int, int]] = []  # For each item, its benchmark and its number there.
        copies, parts = list[int](), [np.empty(0, np.uint64)]
        for owner, benchmark in enumerate(benchmarks):
            seen: dict[int, int] = {}
            for number, words in enumerate(_words_of(benchmark.texts)):
                if len(words) >= GRAM:
                    item = seen.setdefault(xxhash.xxh3_128_intdigest(words.data), len(copies))
                    if item == len(copies):
                        self.places.append((owner, number))
                        parts.append(words)
                        copies.append(0)
                    copies[item] += 1
        self.copies = np.array(
            copies, np.int64
        )  # It is 0 for an item that turns out to have nothing to find.
        self.owners = np.array([owner for owner, _ in self.places], np.int64)
        self.lengths = np.array(list(map(len, parts[1:])), np.int64)
        self.offsets = offsets_of(self.lengths)  # The words of all items are numbered as one run.
        if self.places:
            self._arrange(np.concatenate(parts))

    def _totals(self, words: Array) -> Array:
        return np.add.reduceat(words, self.offsets[:-1], dtype=np.int64)

    def _arrange(self, words: Array) -> None:
        counts, all_grams = self.lengths - GRAM + 1, grams(words, GRAM)
        starts, items = ranges(self.offsets[:-1], counts), np.repeat(np.arange(len(counts)), counts)
        sharing, is_first = _sharing(all_grams[starts] + self.owners[items].astype(np.uint64), items)
        is_most = (sharing >= _FEW) & (2 * sharing > np.bincount(self.owners)[self.owners[items]])
        is_common = is_most | (sharing >= MANY)
        # An n-gram that an item repeats counts once, or eight zeros would cover a table of them.
        counts_here = is_first & ~is_common
        coverable = _covered(starts[counts_here], len(words))
        is_own = coverable & ~_covered(starts[is_common], len(words))
        self.own, self.own_before = self._totals(is_own), offsets_of(is_own)

        first_grams, reach = offsets_of(counts)[:-1], self._totals(coverable)
        is_thin = (self.own < _LEAST_OWN) | ((self.own < GRAM) & (reach < _LEAST_IN_A_TEMPLATE))
        is_thin |= (reach < ENOUGH) & ~np.logical_and.reduceat(is_first, first_grams)
        self.copies[np.logical_and.reduceat(is_most, first_grams)] = (
            0  # Such an item is only the instruction.
        )
        counted = starts[counts_here & ~is_thin[items]]
        self.grams = Lookup(all_grams[counted], counted)

        thin = np.flatnonzero(is_thin & (self.copies > 0))
        firsts, lengths = self.offsets[thin], self.lengths[thin]
        openings = np.unique(np.stack([all_grams[firsts], lengths.astype(np.uint64)]), axis=1)
        self.openings = Lookup(openings[0], openings[1].astype(np.int64))  # From a first n-gram to lengths.
        self.wholes = Lookup(passage_hashes(words, firsts, lengths), thin)

        wanted = self._wanted = np.sort(np.concatenate([all_grams[counted], openings[0]]))
        # The first is small enough for the processor's cache, and few n-grams reach the second.
        self._coarse, self._fine = Bitmap(wanted, 4), Bitmap(scramble(wanted), 6)

    def known(self, keys: Array) -> Array:
        """The places of the n-grams that are an item's."""
        places = self._coarse.passing(keys)
        places = places.take(self._fine.passing(scramble(keys.take(places))))
        likely = keys[places]
        return places[self._wanted.take(self._wanted.searchsorted(likely), mode="clip") == likely]

    def totals(self, items: Array, benchmarks: int) -> list[int]:
        """For each benchmark, how many of its records some distinct items stand for."""
        return np.bincount(self.owners[items], self.copies[items], benchmarks).astype(np.int64).tolist()
