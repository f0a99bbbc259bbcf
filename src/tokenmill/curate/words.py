"""From token ids to a hash for each word, which is the same however the text was tokenized."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.curate.folding import GAP, Folding, fold, fold_strictly
from tokenmill.curate.signs import LAST_CODE, POINT, add_signs
from tokenmill.curate.spelling import Strings, stray_id, token_bytes
from tokenmill.tokenizer import Tokenizer

_ODD = np.uint64(0x9E3779B97F4A7C15)
_BASE = 0xD1342543DE82EF95
_LONG_WORD = 64  # bytes; a longer one is hashed by itself
_MASKS = np.array([(1 << 8 * length) - 1 for length in range(9)], np.uint64)
# A token's traits: it holds a part of a character, it holds no word or part of one, or it begins with a gap.
_PARTIAL, _BLANK, _AFTER_GAP = 1, 2, 4
_folding = cache(Folding)  # What is learnt of a character serves every text and tokenizer.


class Words(NamedTuple):
    hashes: Array
    offsets: Array  # Text i has the words hashes[offsets[i]:offsets[i + 1]].
    starts: Array  # Where each word begins in the folded text.
    stops: Array  # Where each word ends.
    tokens: Array  # The places of the tokens that the folded text is made of.
    token_starts: Array  # Where each of them begins there.

    def token_of(self, words: Array) -> Array:
        """The token in which each of some words begins."""
        return self.tokens[self.token_starts.searchsorted(self.starts[words], "right") - 1]

    def last_token_of(self, words: Array) -> Array:
        """The token in which the last character of each of some words begins."""
        return self.tokens[self.token_starts.searchsorted(self.stops[words], "left") - 1]


def _mix(values: Array) -> Array:
    values *= _ODD
    values ^= values >> np.uint64(32)
    return values


def _hashes(data: Array, starts: Array, lengths: Array) -> Array:
    """Words are read eight bytes at a time. `data` has eight bytes to spare."""
    eights = np.ndarray((len(data) - 7,), "<u8", data, strides=(1,))
    hashes = eights[starts]
    hashes &= _MASKS.take(lengths, mode="clip")
    _mix(hashes)
    longer = np.flatnonzero(lengths > 8)
    for at in range(8, _LONG_WORD, 8):
        if not len(longer):
            break
        left = lengths[longer] - at
        hashes[longer] = _mix(
            _mix(hashes[longer]) + (eights[starts[longer] + at] & _MASKS.take(left, mode="clip"))
        )
        longer = longer[left > 8]
    for word, start, length in zip(longer.tolist(), starts[longer].tolist(), lengths[longer].tolist()):
        hashes[word] = xxhash.xxh3_64_intdigest(data[start : start + length].data)
    return hashes


def _words(folded: Strings, tokens: Array, offsets: Array, strict: bool = False) -> Words:
    """Each string is one of `tokens`. Text i has those from offsets[i] to offsets[i + 1]."""
    data = np.zeros(len(folded.data) + 9, np.uint8)
    data[1:-8] = folded.data
    inside = data > LAST_CODE
    edges, bounds = np.flatnonzero(inside[1:] != inside[:-1]), folded.offsets[tokens.searchsorted(offsets)]
    if len(cut := np.unique(bounds[inside[bounds] & inside[bounds + 1]])):  # A word ends with its text.
        edges = np.insert(edges, edges.searchsorted(cut).repeat(2), cut.repeat(2))
    starts, stops = np.ascontiguousarray(edges[::2]), edges[1::2]
    hashes = _hashes(data[1:], starts, stops - starts)
    if strict:
        add_signs(hashes, data[1:], starts, stops, bounds)
    return Words(hashes, starts.searchsorted(bounds), starts, stops, tokens, folded.offsets)


def words_of_texts(texts: Sequence[str]) -> Words:
    strings = Strings.of([text.encode(errors="replace") for text in texts])
    return _words(_folding(fold)(strings), np.arange(len(texts)), np.arange(len(texts) + 1))


def _is_whole(spelling: bytes) -> bool:
    return spelling.isascii() or spelling.decode(errors="ignore").encode() == spelling


def _traits(folded: Strings, is_partial: Array) -> Array:
    starts, stops = folded.offsets[:-1], folded.offsets[1:]
    letters = offsets_of(folded.data > POINT)  # A point that a gap follows is no decimal point.
    is_blank = letters[starts] == letters[stops]
    is_after_gap = (stops > starts) & (folded.data.take(starts, mode="clip") == 0)
    return np.where(is_partial, _PARTIAL, is_blank * _BLANK + is_after_gap * _AFTER_GAP).astype(np.uint8)


class WordFinder:
    """Most tokens are folded once, here. Those that hold a part of a character are folded where they occur."""

    def __init__(self, tokenizer: Tokenizer, strict: bool = False) -> None:
        """With `strict`, a word's accents and the signs beside it are part of its hash."""
        self._strict = strict
        spellings = token_bytes(tokenizer)
        for number in tokenizer.special_tokens.values():
            spellings[number] = GAP.encode()
        self._fold, self._spelled = _folding(fold_strictly if strict else fold), Strings.of(spellings)
        self._folded = self._fold(self._spelled)
        self._traits = _traits(self._folded, ~np.fromiter(map(_is_whole, spellings), bool, len(spellings)))
        self.continues = self._spelled.begin_inside_a_character()

    def __call__(self, ids: Array, offsets: Array) -> Words:
        """Text i is ids[offsets[i]:offsets[i + 1]]. About half a million ids at a time are fastest."""
        if len(ids) and (ids.min() < 0 or ids.max() >= len(self._traits)):
            raise stray_id()
        table, traits = self._folded, self._traits.take(ids)
        # Copying a token is the dearest step, and a blank one before a gap changes no word.
        is_needed = traits & _BLANK == 0
        is_needed[:-1] |= traits[1:] & _AFTER_GAP == 0
        if len(partial := np.flatnonzero(traits == _PARTIAL)):
            own = self._fold(self._spelled.take(ids.take(partial)))
            is_needed[partial] = own.offsets[1:] > own.offsets[:-1]
            ids = ids.astype(np.int32)
            ids[partial] = np.arange(len(partial)) + len(self._traits)
            table = table.followed_by(own)
        tokens = np.flatnonzero(is_needed)
        return _words(table.take(ids.take(tokens)), tokens, offsets, self._strict)


def grams(hashes: Array, size: int) -> Array:
    """A hash of each run of `size` words, by the place of its first. Runs that cross texts are among them."""
    if len(hashes) < size:
        return hashes[:0]
    total, covered = hashes, 1
    while covered < size:
        # Runs double in length while they can, and then grow by a word at a time.
        more, count = (total, covered) if 2 * covered <= size else (hashes, 1)
        total = total[:-count] * np.uint64(pow(_BASE, count, 1 << 64))
        total += more[covered:]
        covered += count
    return total
