"""Operators and other signs, which tell one sum or program from another but are often only punctuation in prose.

In folded text a sign is one byte under 32, so it parts words as a gap does. The signs that count are then added
to the hashes of the words on both sides. So a text has as many words with its signs as without them.
"""

import numpy as np

from tokenmill.core.arrays import Array, scramble

# The order matters, since each kind is a range of codes.
_POINT = "."  # It counts as a decimal point only.
_BESIDE_OPERATORS = '":'  # They count beside an operator, as in f'(x) and a[1:].
_OUTSIDE_PROSE = "-!#"  # They also count before a word, or beside a number or a single letter.
_OPERATORS = "+*/\\=<>&|^%~$@()[]{}"  # They always count.

CODES = {
    sign: chr(code) for code, sign in enumerate(_POINT + _BESIDE_OPERATORS + _OUTSIDE_PROSE + _OPERATORS, 1)
}
LAST_CODE = len(CODES)
_POINT_CODE, _DASH, _FIRST_OPERATOR = (ord(CODES[sign]) for sign in ".-+")


def _is_digit(data: Array) -> Array:
    return data - np.uint8(ord("0")) < 10


def _places(data: Array) -> Array:
    """Where the signs are, without the full stops, and with a dash that is typed as `--` taken once."""
    places = np.flatnonzero(data - np.uint8(1) < LAST_CODE)
    codes, before, ends_at_digit = data[places], data[places - 1], _is_digit(data[places + 1])
    is_decimal = ends_at_digit & (_is_digit(before) | ((before <= LAST_CODE) & (before != _POINT_CODE)))
    is_repeat = (codes == _DASH) & (before == _DASH) & ~ends_at_digit
    return places[np.where(codes == _POINT_CODE, is_decimal, ~is_repeat)]


def add_signs(hashes: Array, data: Array, starts: Array, stops: Array, bounds: Array) -> None:
    """Change the hashes of the words that have signs beside them.

    `data` is folded text that ends with a gap. The words, and the texts that `bounds` part, are ranges of it.
    """
    if not len(hashes) or not len(places := _places(data)):
        return
    codes, texts, later = data[places], bounds.searchsorted(places, "right"), starts.searchsorted(places)
    earlier, next_word = np.maximum(later - 1, 0), np.minimum(later, len(starts) - 1)
    sides = [
        (earlier, (later > 0) & (starts[earlier] >= bounds[texts - 1])),
        (next_word, (later < len(starts)) & (starts[next_word] < bounds[texts])),
    ]
    gaps = later + texts  # Signs have the same number here if no word and no end of a text parts them.
    has_operator = np.zeros(gaps[-1] + 1, bool)
    has_operator[gaps[codes >= _FIRST_OPERATOR]] = True
    is_mathematical = (data[places - 1] == 0) & (data[places + 1] > LAST_CODE)
    for words, exists in sides:
        is_mathematical |= exists & ((stops[words] - starts[words] == 1) | _is_digit(data[starts[words]]))
    counted = np.flatnonzero(
        has_operator[gaps] | (codes == _POINT_CODE) | ((codes >= _DASH) & is_mathematical)
    )
    gaps, order = gaps[counted], np.arange(len(counted))
    ranks = order - np.maximum.accumulate(order * (np.diff(gaps, prepend=-1) > 0))
    values = (ranks << 8 | codes[counted]).astype(np.uint64)
    for words, exists in sides:
        values = scramble(values)  # A sign before a word is not the same as one after it.
        np.add.at(hashes, words[counted], values * exists[counted])
