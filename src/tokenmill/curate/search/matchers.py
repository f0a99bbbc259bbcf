"""Finding phrases among token ids: by their exact bytes, or loosely by their words.

`test_it_finds_what_in_finds` compares the exact matcher with `phrase in text`.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.curate.words import WordFinder, words_of_texts
from tokenmill.dataset.token_bytes import Strings, token_bytes
from tokenmill.errors import UsageError
from tokenmill.tokenizer import Tokenizer

_FEW_NEEDLES = 3  # So many are quicker to find one by one.
_SLOT_BITS = 20
# Each is a gram's width and a stride. A needle of width + stride - 1 bytes always covers one whole gram.
_GRIDS = ((32, 32), (16, 16), (12, 8), (8, 4), (4, 1), (2, 1))
_ODD = np.uint64(0x9E3779B97F4A7C15)

_MOST_ANCHORS = 4  # With more phrases, it is quicker to spell everything out once.
_PLACES_TRIED = 24  # Bytes of a phrase, as its anchor.
_IN_CACHE = 1 << 17  # ids
_MOST_COMPARED = 32  # Bytes of ids. More are quicker to look up in a table.
_ID_COST = 2000  # Comparing with one more id costs as much as following up one token in so many.

_PROBE = "All the letters, too: it's  naïve 12.\n"
_SPACE = ord(" ")
_HASH_BYTES = 8
_LONGEST_CHARACTER = 4  # Bytes of UTF-8.


def _slots(data: bytes, width: int, stride: int) -> Array:
    """A short hash of the `width` bytes at each multiple of the stride."""
    count, size = max((len(data) - width) // stride + 1, 0), min(width, 8)
    hashes = np.zeros(count, np.uint64)
    if count:
        for at in (*range(0, width - size, size), width - size):
            hashes += np.ndarray((count,), f"<u{size}", data, at, (stride,))
            hashes *= _ODD
    return (hashes >> np.uint64(64 - _SLOT_BITS)).view(np.int64)


class _Grid:
    """Looks at one gram in each stride of the data, and at the needles only where one of them has that gram."""

    def __init__(self, needles: dict[int, bytes], width: int, stride: int) -> None:
        self._needles, self._width, self._stride = needles, width, stride
        self._holders: dict[bytes, list[tuple[int, int]]] = defaultdict(list)
        for number, needle in needles.items():
            for offset in range(stride):
                self._holders[needle[offset : offset + width]].append((number, offset))
        self._is_wanted = np.zeros(1 << _SLOT_BITS, bool)
        self._is_wanted[_slots(b"".join(self._holders), width, width)] = True

    def find(self, data: bytes) -> Iterator[tuple[int, int]]:
        wanted = self._is_wanted.take(_slots(data, self._width, self._stride))
        for at in (np.flatnonzero(wanted) * self._stride).tolist():
            for number, offset in self._holders.get(data[at : at + self._width], ()):
                if offset <= at and data.startswith(self._needles[number], at - offset):
                    yield number, at - offset


class Needles:
    """Finds many strings of bytes in one pass. For a few dozen phrases it is several times as fast as Aho-Corasick."""

    def __init__(self, needles: Sequence[bytes]) -> None:
        self._lengths = np.array([len(needle) for needle in needles])
        self._alone, self._grids = dict(enumerate(needles)), []
        for width, stride in _GRIDS:
            fitting = {n: needle for n, needle in self._alone.items() if len(needle) >= width + stride - 1}
            if len(fitting) > _FEW_NEEDLES:
                self._grids.append(_Grid(fitting, width, stride))
                self._alone = {n: needle for n, needle in self._alone.items() if n not in fitting}

    def _occurrences(self, data: bytes) -> Iterator[tuple[int, int]]:
        for grid in self._grids:
            yield from grid.find(data)
        for number, needle in self._alone.items():
            at = -1
            while (at := data.find(needle, at + 1)) >= 0:
                yield number, at

    def find(self, data: bytes, bounds: Array) -> tuple[Array, Array, Array]:
        """The needle, start and stop of every occurrence that crosses none of the bounds. They may overlap."""
        numbers, starts = np.fromiter(self._occurrences(data), np.dtype((np.int64, 2))).T
        stops = starts + self._lengths[numbers]
        inside = stops <= bounds[bounds.searchsorted(starts, "right")]
        return numbers[inside], starts[inside], stops[inside]


class _Anchor(NamedTuple):
    """The byte of a phrase for which the tokens that can hold it are rarest. Its tables are by id.

    Wherever a phrase occurs, that byte lies in some token, and few tokens agree with the phrase around it.
    So most of a corpus is ruled out without being decoded.
    """

    holds: Array  # The token can hold the byte.
    opens: Array  # It can reach the phrase's start, so anything may come before it.
    closes: Array  # It can reach the phrase's end.
    before: Array  # It can come just before one that holds the byte.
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
        previous = ids.take(places - 1, mode="clip")
        places = places[self.opens[ids[places]] | self.before[previous]]
        following = ids.take(places + 1, mode="clip")
        kept: Array = places[self.closes[ids[places]] | self.after[following]]
        return kept


def _placements(vocabulary: Strings, phrase: Array, place: int) -> tuple[Array, Array, Array]:
    """Each way to lay a token over a byte of the phrase: its id, and its start and stop in the phrase."""
    found = np.flatnonzero(vocabulary.data == phrase[place])
    ids = vocabulary.offsets.searchsorted(found, "right") - 1
    shifts = found - place
    starts, stops = vocabulary.offsets[ids] - shifts, vocabulary.offsets[ids + 1] - shifts
    # Compare outwards from the byte, until each token has ended or disagrees with the phrase.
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


def _choose_anchor(vocabulary: Strings, phrase: bytes, counts: Array) -> _Anchor:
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

    tried = range(0, len(phrase), math.ceil(len(phrase) / _PLACES_TRIED))
    ids, starts, stops = over(min(tried, key=cost))
    before = np.diff(vocabulary.offsets) == 0  # A token that adds nothing may stand anywhere.
    after = before.copy()
    for start in set(starts[starts > 0].tolist()):
        neighbours, _, their_stops = over(start - 1)
        before[neighbours[their_stops == start]] = True
    for stop in set(stops[stops < len(phrase)].tolist()):
        neighbours, their_starts, _ = over(stop)
        after[neighbours[their_starts == stop]] = True
    return _Anchor(table(ids), table(ids[starts <= 0]), table(ids[stops >= len(phrase)]), before, after)


def _squeezed(text: bytes) -> bytes:
    return text.replace(b" ", b"")


def _realigned(text: bytes, spelled: bytes, places: Array) -> Array:
    """Move places from a text to one that differs from it only in its spaces."""
    own, other = (
        np.r_[-1, np.flatnonzero(np.frombuffer(each, np.uint8) != _SPACE), len(each)]
        for each in (text, spelled)
    )
    following = own.searchsorted(places)
    moved = np.maximum(other[following] - (own[following] - places), other[following - 1] + 1)
    return moved.clip(max=len(spelled) - 1)


class ExactMatcher:
    """Finds the exact text of phrases, however it was tokenized.

    The text of a byte-level tokenizer is its tokens' bytes, end to end. Other decoders also add and drop spaces,
    so there the bytes without spaces only propose passages, and the decoder itself has the last word.
    """

    def __init__(self, tokenizer: Tokenizer, phrases: Sequence[str], sample: Array) -> None:
        spellings, wanted = token_bytes(tokenizer), [phrase.encode() for phrase in phrases]
        self._tokenizer, self._spelled, self._needles = tokenizer, Strings.of(spellings), Needles(wanted)
        self.continues = self._spelled.begin_inside_a_character()
        probe = np.asarray(tokenizer.reference(True)(_PROBE), np.int64)
        decoded, joined = tokenizer.decode(probe).encode(), self._spelled.take(probe).data.tobytes()
        # A decoder writes U+FFFD for bytes that are not UTF-8, and no token spells that.
        predictable = _squeezed(decoded) == _squeezed(joined) and not any(
            "\ufffd" in each for each in phrases
        )
        self._is_literal = predictable and decoded == joined and tokenizer.byte_lengths is not None
        self._rough = self._spelled
        if not self._is_literal:
            self._rough, wanted = Strings.of(list(map(_squeezed, spellings))), list(map(_squeezed, wanted))
        self._rough_needles = Needles(wanted) if predictable and all(wanted) else None
        self._anchors = []
        if self._rough_needles and len(wanted) <= _MOST_ANCHORS:
            counts = np.bincount(
                sample.astype(np.int64).clip(0, len(spellings) - 1), minlength=len(spellings)
            )
            self._anchors = [_choose_anchor(self._rough, phrase, counts) for phrase in wanted]

    def likely_places(self, ids: Array) -> Array | None:
        """Every match includes one of these tokens. None means that it could be anywhere."""
        return np.concatenate([anchor.places(ids) for anchor in self._anchors]) if self._anchors else None

    def find(self, ids: Array, offsets: Array) -> Array:
        """A row for each match in some passages: its phrase, its first token and its last."""
        spans = list(pairwise(offsets.tolist()))
        if self._rough_needles:
            text = self._rough.take(ids)
            bounds = text.offsets[offsets]
            phrases, starts, stops = self._rough_needles.find(text.data.tobytes(), bounds)
            if self._is_literal:
                tokens = text.offsets.searchsorted([starts, stops - 1], "right") - 1
                return np.column_stack([phrases, *tokens])
            spans = [spans[number] for number in np.unique(bounds.searchsorted(starts, "right") - 1).tolist()]
        found = [self._find_decoded(ids[start:stop]) + np.array([0, start, start]) for start, stop in spans]
        return np.concatenate([np.empty((0, 3), np.int64), *found])

    def _find_decoded(self, ids: Array) -> Array:
        text = self._tokenizer.decode(ids).encode()
        phrases, starts, stops = self._needles.find(text, np.array([0, len(text)]))
        if not len(phrases):
            return np.empty((0, 3), np.int64)
        spelled = self._spelled.take(ids)
        if _squeezed(joined := spelled.data.tobytes()) == _squeezed(text):
            places = _realigned(text, joined, np.array([starts, stops - 1]))
            return np.column_stack([phrases, *(spelled.offsets.searchsorted(places, "right") - 1)])

        def end_of(token: int) -> int:
            return len(self._tokenizer.decode(ids[: token + 1]).encode())

        # Nothing is known of this decoder, except that more tokens give more text.
        tokens = range(len(ids) - 1)
        firsts = [bisect_right(tokens, start, key=end_of) for start in starts.tolist()]
        lasts = [bisect_left(tokens, stop, first, key=end_of) for first, stop in zip(firsts, stops.tolist())]
        return np.column_stack([phrases, firsts, lasts])


class LooseMatcher:
    """Finds phrases by their words, without letter case, accents, punctuation or spacing."""

    def __init__(self, tokenizer: Tokenizer, phrases: Sequence[str]) -> None:
        words = words_of_texts(phrases)
        wanted = [hashes.tobytes() for hashes in np.split(words.hashes, words.offsets[1:-1])]
        if b"" in wanted:
            raise UsageError(
                f"A loose search compares words, and {phrases[wanted.index(b'')]!r} has none. Search for it exactly."
            )
        self._needles, self._finder = Needles(wanted), WordFinder(tokenizer)
        self.continues = self._finder.continues

    def likely_places(self, ids: Array) -> None:
        """Any token could be part of a word that is wanted."""

    def find(self, ids: Array, offsets: Array) -> Array:
        """A row for each match: its phrase, its first token and its last."""
        words = self._finder(ids, offsets)
        phrases, starts, stops = self._needles.find(words.hashes.tobytes(), words.offsets * _HASH_BYTES)
        firsts, lasts = words.token_of(starts // _HASH_BYTES), words.last_token_of(stops // _HASH_BYTES - 1)
        # A character that is cut between tokens counts with the first, so the others are added here.
        ends = offsets[offsets.searchsorted(lasts, "right")]
        for _ in range(_LONGEST_CHARACTER - 1):
            lasts += (lasts + 1 < ends) & self.continues[ids.take(lasts + 1, mode="clip")]
        return np.column_stack([phrases, firsts, lasts])[starts % _HASH_BYTES == 0]
