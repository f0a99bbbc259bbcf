"""A document as the set of its word 5-grams, and the true similarity of two such sets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Array, Documents, gather, offsets_of
from tokenmill.curate.roles import Role, RoleFinder, sides_of
from tokenmill.curate.words import WordFinder, grams

SIZE = 5
_ODD = np.uint64(0xBF58476D1CE4E5B9)
_KEPT_BITS = np.uint64(46)  # To compare many sets in one sort, the higher bits say whose a shingle is.
MOST_SETS = 1 << 18

# Two chats must be alike in each of the first four parts, so a long one that they share hides no other.
_ANSWER, _PROMPT, _HISTORY, _REJECTED, _SYSTEM, _MARKUP = range(6)
_PARTS, _PART_BITS, _PART_MASK = 4, np.uint64(2), np.uint64(3)
_OWN_PARTS = {Role.MARKUP: _MARKUP, Role.SYSTEM: _SYSTEM, Role.UNSURE: _HISTORY}
_PART_OF_ROLE = np.array([_OWN_PARTS.get(role, _PROMPT) for role in Role], np.uint8)


class Shingles(NamedTuple):
    """Hashes of each document's 5-grams. The lowest bits say which part of a chat each is from."""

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

    def without_history(self) -> "Shingles":
        """A long history would make all turns of a chat candidates, which would crowd out the true copies."""
        kept = np.flatnonzero(self.values & _PART_MASK != _HISTORY)
        return Shingles(self.values[kept], kept.searchsorted(self.offsets))

    def owners(self) -> Array:
        return np.repeat(np.arange(len(self.offsets) - 1, dtype=np.uint64), np.diff(self.offsets))


def _of_words(hashes: Array, offsets: Array, part: int) -> Shingles:
    """A text of fewer than five words is one shingle."""
    words = np.diff(offsets)
    if (short := (words > 0) & (words < SIZE)).any():
        hashes = np.insert(hashes, np.repeat(offsets[1:][short], SIZE - words[short]), 0)
        offsets = offsets_of(words := np.where(short, SIZE, words))
    counts = np.maximum(words - SIZE + 1, 0)
    values = gather(grams(hashes, SIZE), offsets[:-1], offsets[:-1] + counts)
    values *= _ODD
    values ^= values >> np.uint64(31)
    values <<= _PART_BITS
    return Shingles(values | np.uint64(part) & _PART_MASK if part else values, offsets_of(counts))


def _parts(chats: Documents, roles: Array, mask: Array) -> Array:
    """For each token, the part that it is compared in, or _SYSTEM or _MARKUP."""
    parts = _PART_OF_ROLE.take(roles)
    parts[(roles == Role.ASSISTANT) & mask] = _ANSWER
    sides = sides_of(chats)
    # The history ends where the last message before the first trained token begins.
    is_asked = (roles == Role.USER) | (roles == Role.TOOL)
    asked = np.r_[0, np.flatnonzero(is_asked[1:] & ~is_asked[:-1]) + 1]
    answered = np.r_[np.flatnonzero(parts == _ANSWER), len(parts)]
    first_answers = np.minimum(answered[answered.searchsorted(sides[:-1])], sides[1:])
    latest = np.maximum(asked[np.maximum(asked.searchsorted(first_answers) - 1, 0)], sides[:-1])
    parts[_before(latest, sides) & (parts == _PROMPT)] = _HISTORY
    if (pivots := chats.origins["pivot"]).any():
        parts[~_before(chats.offsets[:-1] + pivots, chats.offsets) & (parts == _ANSWER)] = _REJECTED
    return parts


def _before(cuts: Array, offsets: Array) -> Array:
    """For each token of some texts, whether it lies before its text's cut."""
    lengths = np.column_stack([cuts - offsets[:-1], offsets[1:] - cuts])
    return np.tile([True, False], len(cuts)).repeat(lengths.reshape(-1))


def shingles_of(documents: Documents, finder: WordFinder, role_finder: RoleFinder | None) -> Shingles:
    if role_finder is None or documents.mask is None:
        words = finder(documents.ids, documents.offsets)
        return _of_words(words.hashes, words.offsets, _ANSWER)
    parts = _parts(documents, role_finder(documents), documents.mask)
    runs = np.union1d(documents.offsets, np.flatnonzero(parts[1:] != parts[:-1]) + 1)
    words = finder(documents.ids, runs)
    part_of_word = np.repeat(parts[runs[:-1]], np.diff(words.offsets))
    bounds = words.offsets[runs.searchsorted(documents.offsets)]

    def of_part(part: int) -> Shingles:
        chosen = np.flatnonzero(part_of_word == part)
        return _of_words(words.hashes[chosen], chosen.searchsorted(bounds), part)

    compared = list(map(of_part, range(_PARTS)))
    owners = np.concatenate([each.owners() for each in compared])
    # The system prompt changes every hash, so chats that differ in it have nothing in common.
    salts = of_part(_SYSTEM).sums() << _PART_BITS
    values = np.concatenate([each.values for each in compared]) ^ salts[owners]
    return Shingles(
        values[owners.argsort(kind="stable")], np.sum([each.offsets for each in compared], axis=0)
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
    """The Jaccard index of each pair of sets. For chats it is the lowest of their parts'."""
    members = np.column_stack([ones, others]).reshape(-1)
    starts, stops = sets.offsets[members], sets.offsets[members + 1]
    pairs = np.repeat(np.arange(len(members), dtype=np.uint64) >> np.uint64(1), stops - starts)
    tagged = gather(sets.values, starts, stops) | pairs << _KEPT_BITS
    tagged.sort()
    parts = (tagged >> _KEPT_BITS << _PART_BITS | tagged & _PART_MASK).astype(np.intp)
    both = np.bincount(parts[1:][tagged[1:] == tagged[:-1]], minlength=_PARTS * len(ones))
    either = np.bincount(parts, minlength=_PARTS * len(ones)) - both
    return np.where(either > 0, both / np.maximum(either, 1), 1.0).reshape(-1, _PARTS).min(axis=1)
