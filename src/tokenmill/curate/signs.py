"""Operators and other signs, which tell one sum or program from another but are often only punctuation in prose.

In folded text a sign is one byte under 32, so it parts words as a gap does. The signs that count are then added
to the hashes of the words on both sides. So a text has as many words with its signs as without them.
"""

from functools import lru_cache

import numpy as np

from tokenmill.core.arrays import Array

# The order matters, since each kind is a range of codes.
_POINT = "."  # It counts as a decimal point only.
_BESIDE_OPERATORS = '":'  # They count beside an operator, as in f'(x) and a[1:].
_OUTSIDE_PROSE = "-!#"  # They also count before a word, or beside a number or a single letter.
_OPERATORS = "+*/\\=<>&|^%~$@()[]{}"  # They always count.

CODES = {
    sign: chr(code) for code, sign in enumerate(_POINT + _BESIDE_OPERATORS + _OUTSIDE_PROSE + _OPERATORS, 1)
}
LAST_CODE = len(CODES)
POINT, _DASH = (ord(CODES[sign]) for sign in ".-")

# Summed over a gap, these say which signs it has, and reach _HAS_OPERATOR if one is an operator.
_HAS_OPERATOR = 1 << 32
_WEIGHTS = np.full(LAST_CODE + 1, _HAS_OPERATOR, np.uint64)
_WEIGHTS[[ord(CODES[sign]) for sign in _BESIDE_OPERATORS]] = 0
_WEIGHTS[[ord(CODES[sign]) for sign in _POINT + _OUTSIDE_PROSE]] = 1, 1 << 8, 1 << 16, 1 << 24
_BASE = 0xD1342543DE82EF95
_AFTER = np.uint64(0x94D049BB133111EB)  # A sign after a word is not the same as one before it.


@lru_cache(4)
def _powers(base: int, bits: int) -> Array:
    return np.cumprod(np.full(1 << bits, base, np.uint64))


def _is_digit(data: Array) -> Array:
    return data - np.uint8(ord("0")) < 10


def _signs(data: Array, starts: Array) -> tuple[Array, Array]:
    """Where the signs are, and how many words lie before each. Full stops are left out, and `--` is one dash."""
    # Listing the words and the signs together is twice as fast as a search for each sign among the words.
    is_listed = data - np.uint8(1) < LAST_CODE
    is_listed[starts] = True
    listed = np.flatnonzero(is_listed)
    ranks = np.flatnonzero(data.take(listed) <= LAST_CODE)
    places, words = listed.take(ranks), ranks - np.arange(len(ranks))
    codes, before, ends_at_digit = data.take(places), data.take(places - 1), _is_digit(data[1:].take(places))
    is_decimal = ends_at_digit & (_is_digit(before) | ((before <= LAST_CODE) & (before != POINT)))
    is_repeat = (codes == _DASH) & (before == _DASH) & ~ends_at_digit
    kept = np.flatnonzero(((codes != POINT) | is_decimal) & ~is_repeat)
    return places.take(kept), words.take(kept)


def _totals(values: Array, lasts: Array) -> Array:
    """The sums of some neighbouring runs of values, given the last of each."""
    return np.diff(values.cumsum().take(lasts), prepend=np.uint64(0))


def add_signs(hashes: Array, data: Array, starts: Array, stops: Array, bounds: Array) -> None:
    """Change the hashes of the words that have signs beside them.

    `data` is folded text that ends with a gap. The words, and the texts that `bounds` part, are ranges of it.
    """
    places, later = _signs(data, starts)
    if not len(hashes) or not len(places):
        return
    # Signs are in one gap if no word and no end of a text parts them.
    codes, cuts = data.take(places), places.searchsorted(bounds)
    is_last = np.append(later[1:] != later[:-1], True)
    is_last[cuts - 1] = True
    lasts = np.flatnonzero(is_last)
    later, gaps_in_text, first_words = (
        later.take(lasts),
        np.diff(lasts.searchsorted(cuts)),
        starts.searchsorted(bounds),
    )
    follows_word = later > first_words[:-1].repeat(gaps_in_text)
    precedes_word = later < first_words[1:].repeat(gaps_in_text)

    # Each gap's signs are a polynomial, so that their order counts.
    bits = max(len(codes).bit_length(), 18)
    values = _totals(codes * _powers(_BASE, bits)[: len(codes)], lasts)
    values *= _powers(pow(_BASE, -1, 1 << 64), bits).take(np.append(0, lasts[:-1] + 1))
    weights = _totals(_WEIGHTS.take(codes), lasts)
    values *= weights > 0
    plain = np.flatnonzero((weights > 0) & (weights < _HAS_OPERATOR))
    ends = places[lasts[plain]]
    counts = (
        (data[ends - 1] == 0) & (data[ends + 1] > LAST_CODE) & (data[ends] >= _DASH) & precedes_word[plain]
    )
    for words, exists in (later[plain] - 1, follows_word), (later[plain], precedes_word):
        words = words.clip(0, len(starts) - 1)
        start = starts[words]
        counts |= exists[plain] & ((stops[words] - start == 1) | _is_digit(data[start]))
    values[plain] = (weights[plain] << np.uint64(8)) * counts

    values *= np.uint64(_BASE)
    np.add.at(hashes, np.minimum(later, len(hashes) - 1), values * precedes_word)
    np.add.at(hashes, later - 1, values * _AFTER * follows_word)
