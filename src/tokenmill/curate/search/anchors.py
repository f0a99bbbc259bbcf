"""Ruling out most of a corpus without decoding it.

Wherever a phrase occurs, each of its bytes lies in some token, and few tokens of a vocabulary agree with the phrase
around a given byte. The anchor is the byte for which those tokens are rarest.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.curate.spelling import Strings

_PLACES_TRIED = 24
_IN_CACHE = 1 << 17  # ids
_MOST_COMPARED = 32  # bytes of ids; more are quicker to look up in a table
_ID_COST = 2000  # Comparing with one more id costs as much as following up one token in so many.


class RareByte(NamedTuple):
    """Tables by id, of the tokens that can hold the anchor and of those that can then stand beside them."""

    holds: Array
    opens: Array  # It can reach the phrase's start, so anything may come before it.
    closes: Array
    before: Array
    after: Array

    def places(self, ids: Array) -> Array:
        """Every occurrence of the phrase includes one of these places."""
        wanted = np.flatnonzero(self.holds[: np.iinfo(ids.dtype).max + 1]).astype(ids.dtype)
        parts = []
        for at in range(0, len(ids), _IN_CACHE):
            own = ids[at : at + _IN_CACHE]
            if len(wanted) * ids.itemsize > _MOST_COMPARED:
                held = self.holds.take(own)
            else:
                held = np.zeros(len(own), bool)
                for number in wanted:
                    held |= own == number
            parts.append(np.flatnonzero(held) + at)
        places = np.concatenate(parts)
        places = places[self.opens[ids[places]] | self.before[ids.take(places - 1, mode="clip")]]
        kept: Array = places[self.closes[ids[places]] | self.after[ids.take(places + 1, mode="clip")]]
        return kept


def _placements(vocabulary: Strings, phrase: Array, place: int) -> tuple[Array, Array, Array]:
    """Each way to lay a token over a byte of the phrase: its id, and its start and stop in the phrase."""
    found = np.flatnonzero(vocabulary.data == phrase[place])
    ids = vocabulary.offsets.searchsorted(found, "right") - 1
    shifts = found - place
    starts, stops = vocabulary.offsets[ids] - shifts, vocabulary.offsets[ids + 1] - shifts
    agrees, compared, distance = np.ones(len(ids), bool), np.arange(len(ids)), 0
    while len(compared):
        distance, reaches = distance + 1, np.zeros(len(compared), bool)
        for at in (place - distance, place + distance):
            if 0 <= at < len(phrase):
                covers = (starts[compared] <= at) & (at < stops[compared])
                differs = vocabulary.data.take(shifts[compared] + at, mode="clip") != phrase[at]
                agrees[compared[covers & differs]] = False
                reaches |= covers
        compared = compared[reaches & agrees[compared]]
    return ids[agrees], starts[agrees], stops[agrees]


def choose_anchor(vocabulary: Strings, phrase: bytes, counts: Array) -> RareByte:
    """`counts` says how often each id occurs in a sample. It decides the speed, and never the result."""

    @cache
    def over(place: int) -> tuple[Array, Array, Array]:
        return _placements(vocabulary, np.frombuffer(phrase, np.uint8), place)

    def table(ids: Array) -> Array:
        chosen = np.zeros(len(counts), bool)
        chosen[ids] = True
        return chosen

    def cost(place: int) -> float:
        ids = over(place)[0]
        return float(counts[ids].sum() + len(ids) * counts.sum() / _ID_COST)

    tried = range(0, len(phrase), -(-len(phrase) // _PLACES_TRIED))
    ids, starts, stops = over(min(tried, key=cost))
    before = np.diff(vocabulary.offsets) == 0  # A token that adds nothing may stand anywhere.
    after = before.copy()
    for start in set(starts[starts > 0].tolist()):
        neighbours, _, their_stops = over(start - 1)
        before[neighbours[their_stops == start]] = True
    for stop in set(stops[stops < len(phrase)].tolist()):
        neighbours, their_starts, _ = over(stop)
        after[neighbours[their_starts == stop]] = True
    return RareByte(table(ids), table(ids[starts <= 0]), table(ids[stops >= len(phrase)]), before, after)
