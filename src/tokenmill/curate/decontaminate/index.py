"""The n-grams of all items, arranged so that a document's own are looked up in a few array operations.

An n-gram that many items of a benchmark share does not count, and an item's own words are those that no such
n-gram covers. An item with too few of them, such as one of many that fill in the same template, is found only whole.
"""

from collections.abc import Mapping, Sequence
from itertools import islice, pairwise

import numpy as np
import xxhash

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.curate.decontaminate.benchmarks import Benchmark
from tokenmill.curate.decontaminate.labelled import ANCHOR, LabelledItems
from tokenmill.curate.decontaminate.lookups import ItemTexts, Lookup, Sieve, ranges, run_starts
from tokenmill.curate.decontaminate.readings import FEW, MANY, pieces_of, readings_of
from tokenmill.curate.words import grams, words_of_texts

GRAM = 8  # words
ENOUGH = 13  # Words that must be covered, unless all of an item's own are.
_LEAST_OWN = 5  # words
_LEAST_IN_A_TEMPLATE = 10  # Words that can be covered, where under GRAM of them are the item's own.
_CHARACTERS_AT_A_TIME = 1 << 19


def _words_of(texts: Sequence[str]) -> list[Array]:
    batch = offsets_of(list(map(len, texts)))[:-1] // _CHARACTERS_AT_A_TIME
    found: list[Array] = []
    for low, high in pairwise([*run_starts(batch).tolist(), len(texts)]):
        words = words_of_texts(texts[low:high])
        found += [words.hashes[start:stop] for start, stop in pairwise(words.offsets.tolist())]
    return found


def _labelled(strings: Mapping[int, list[str]]) -> LabelledItems | None:
    """Those of some items that labels could break up."""
    texts = {item: own for item, each in strings.items() if len(own := pieces_of(each)) > 1}
    words = iter(_words_of([text for own in texts.values() for text in own]))
    found = {}
    for item, own in texts.items():
        pieces = [piece for piece in islice(words, len(own)) if len(piece)]
        if sum(map(len, pieces)) >= GRAM and max(map(len, pieces)) >= ANCHOR:
            found[item] = pieces
    return LabelledItems(list(found), list(found.values())) if found else None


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
    """Each reading of a record is an item here. Records that read the same are one item, named after the first."""

    def __init__(self, benchmarks: Sequence[Benchmark]) -> None:
        self.places: list[tuple[int, int]] = []  # For each item, its benchmark and its record's number there.
        self._firsts = offsets_of([len(benchmark.texts) for benchmark in benchmarks])
        parts, strings, readings, records = (
            list[Array](),
            list[list[str]](),
            list[int](),
            list[tuple[int, int]](),
        )
        every = ((owner, reading) for owner, each in enumerate(benchmarks) for reading in readings_of(each))
        for count, (owner, reading) in enumerate(every):
            seen: dict[int, int] = {}
            texts = list(map("\n".join, reading.strings))
            for number, own, words in zip(reading.numbers, reading.strings, _words_of(texts)):
                if len(words) >= GRAM:
                    item = seen.setdefault(xxhash.xxh3_128_intdigest(words.data), len(parts))
                    if item == len(parts):
                        self.places.append((owner, number))
                        parts.append(words)
                        strings.append(own)
                        readings.append(count)
                    records.append((item, self._firsts[owner] + number))
        self._records = np.array(records, np.int64).reshape(-1, 2)  # Each with the item that stands for it.
        self.owners = np.array([owner for owner, _ in self.places], np.int64)
        self.lengths = np.array(list(map(len, parts)), np.int64)
        self.offsets = offsets_of(self.lengths)  # The words of all items are numbered as one run.
        self._is_sought = np.ones(len(parts), bool)
        if self.places:
            self._arrange(np.concatenate(parts), np.array(readings))
            self.labelled = _labelled(
                {item: strings[item] for item in np.flatnonzero(self._is_sought).tolist()}
            )

    def _totals(self, words: Array) -> Array:
        return np.add.reduceat(words, self.offsets[:-1], dtype=np.int64)

    def _arrange(self, words: Array, readings: Array) -> None:
        counts, all_grams = self.lengths - GRAM + 1, grams(words, GRAM)
        starts, items = ranges(self.offsets[:-1], counts), np.repeat(np.arange(len(counts)), counts)
        sharing, is_first = _sharing(all_grams[starts] + readings[items].astype(np.uint64), items)
        is_most = (sharing >= FEW) & (2 * sharing > np.bincount(readings)[readings[items]])
        is_common = is_most | (sharing >= MANY)
        # An n-gram that an item repeats counts once, or eight zeros would cover a table of them.
        counts_here = is_first & ~is_common
        coverable = _covered(starts[counts_here], len(words))
        is_own = coverable & ~_covered(starts[is_common], len(words))
        self.own, self.own_before = self._totals(is_own), offsets_of(is_own)

        first_grams, reach = offsets_of(counts)[:-1], self._totals(coverable)
        is_thin = (self.own < _LEAST_OWN) | ((self.own < GRAM) & (reach < _LEAST_IN_A_TEMPLATE))
        is_thin |= (reach < ENOUGH) & ~np.logical_and.reduceat(is_first, first_grams)
        self._is_sought = ~np.logical_and.reduceat(
            is_most, first_grams
        )  # The others are only the instruction.
        counted = starts[counts_here & ~is_thin[items]]
        self.grams = Lookup(all_grams[counted], counted)

        thin = np.flatnonzero(is_thin & self._is_sought)
        firsts, lengths = self.offsets[thin], self.lengths[thin]
        openings = np.unique(np.stack([all_grams[firsts], lengths.astype(np.uint64)]), axis=1)
        self.openings = Lookup(openings[0], openings[1].astype(np.int64))  # From a first n-gram to lengths.
        self.wholes = Lookup(ItemTexts(words).hashes(firsts, lengths), thin)

        self.sieve = Sieve(np.concatenate([all_grams[counted], openings[0]]))

    def totals(self, items: Array) -> list[int]:
        """For each benchmark, how many of its records some items stand for."""
        records = self._records[np.isin(self._records[:, 0], items[self._is_sought[items]]), 1]
        return np.diff(np.unique(records).searchsorted(self._firsts)).tolist()
