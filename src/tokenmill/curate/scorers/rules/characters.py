"""Several documents as one array of characters, so that the quality rules can measure them all at once.

A position counts characters, as Python's strings do. Each character has traits, which are the bits below.
"""

import re
import string
import unicodedata
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.arrays import Array, expand_ranges, offsets_of
from tokenmill.core.tables import numbers_of

SPACE = 1 << 0
LINE_BREAK = 1 << 1  # Where `str.splitlines` cuts.
LETTER = 1 << 2
LOWER = 1 << 3  # A letter of a script without case is both lower and upper.
UPPER = 1 << 4
DIGIT = 1 << 5
SIGN = 1 << 6  # Anything but a space, a letter or a digit.
WORDLIKE = 1 << 7  # Anything but a space, punctuation or a control character.
TERMINAL = 1 << 8  # It ends a sentence.
PREFIX = 1 << 9  # At the start of a word, it is a word of its own.
SUFFIX = 1 << 10  # The same at the end.
QUOTE = 1 << 11
ICON = 1 << 12
HYPHEN = 1 << 13
UNSPACED = 1 << 14  # Its script puts no spaces between words.
COMBINING = 1 << 15

_QUOTES = "'\"`´‘’‚“”„«»「」『』（）〔〕【】《》〈〉⟦⟧,"
_SEPARATORS = "!?:;()[]{}<>_#*&…–—¿¡·。？！，、；：～।،؛؟۔"
_TERMINAL_NAME = re.compile("FULL STOP|(?<!INVERTED )(QUESTION|EXCLAMATION) MARK|DANDA|SIGN (KHAN|SECTION)")
_UNSPACED_NAME = re.compile("CJK|IDEOGRAPHIC|HIRAGANA|(HALFWIDTH )?KATAKANA|THAI|LAO|KHMER|MYANMAR|TIBETAN")
# Blank lines around the documents let a rule look a few characters past either end.
_MARGIN = b"\n" * 8
# The characters beyond ASCII that a rule names have a byte each, and all the others share one.
_OTHER = 0x80
_STAND_INS = {character: code for code, character in enumerate("…•’£€¥", _OTHER + 1)}
# Every character has some trait, so 0 stands for one that has not been met yet.
_known_traits = np.zeros(0x110000, np.uint16)
# For each length of a word, the bits that its letters take in a uint64, and the length in the last byte.
_FIRST_BYTES = np.array([*((1 << 8 * length) - 1 for length in range(8)), 0], np.uint64)
_LENGTH_BYTE = np.array([*(length << 56 for length in range(8)), 0], np.uint64)


def packed_word(word: str) -> np.uint64:
    """Up to seven ASCII characters and their count, as one number."""
    return np.uint64(int.from_bytes(word.encode("ascii"), "little") | len(word) << 56)


def traits_of(character: str) -> int:
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    is_space, is_letter, is_digit = character.isspace(), character.isalpha(), character in string.digits
    is_punctuation = character in string.punctuation or category[0] == "P" or category == "Cc"
    is_suffix = character in _QUOTES + _SEPARATORS or category == "So"
    is_wide = unicodedata.east_asian_width(character) in ("W", "F")
    holds = {
        SPACE: is_space,
        LINE_BREAK: character.splitlines() == [""],
        LETTER: is_letter,
        LOWER: is_letter and not character.isupper(),
        UPPER: is_letter and not character.islower(),
        DIGIT: is_digit,
        SIGN: not (is_space or is_letter or is_digit),
        WORDLIKE: not (is_space or is_punctuation),
        TERMINAL: category == "Po" and _TERMINAL_NAME.search(name),
        PREFIX: is_suffix or character in "§%=" or category == "Sc",
        SUFFIX: is_suffix,
        QUOTE: character in _QUOTES,
        ICON: category == "So" or character == "…",
        HYPHEN: character in "-–—~",
        UNSPACED: _UNSPACED_NAME.match(name) if category[0] in "LM" else is_punctuation and is_wide,
        COMBINING: category[0] == "M",
    }
    return sum(trait for trait, is_held in holds.items() if is_held)


_ASCII_TRAITS = np.array([traits_of(chr(code)) for code in range(0x80)], np.uint16)


def _code(character: str) -> int:
    return ord(character) if character.isascii() else _STAND_INS[character]


def _look_up_traits(codes: Array) -> Array:
    for code in set(codes[_known_traits[codes] == 0].tolist()):
        _known_traits[code] = traits_of(chr(code))
    traits: Array = _known_traits[codes]
    return traits


def has(traits: Array, wanted: int) -> Array:
    """Whether each has any of the wanted traits."""
    found: Array = (traits & wanted) != 0
    return found


def runs_of(positions: Array) -> tuple[Array, Array]:
    """The starts and stops of the runs of consecutive numbers: 2, 3, 7 gives [2, 7] and [4, 8]."""
    is_edge = np.ones(len(positions) + 1, bool)
    is_edge[1:-1] = np.diff(positions) != 1
    edges = np.flatnonzero(is_edge)
    return positions[edges[:-1]], positions[edges[1:] - 1] + 1


class Characters:
    """The texts of a `pyarrow.LargeStringArray`, with a newline after each."""

    def __init__(self, texts: Any) -> None:
        offsets = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset :][: len(texts) + 1]
        data = memoryview(texts.buffers()[2])
        parts = [data[start:stop] for start, stop in pairwise(offsets.tolist())]
        self._utf8 = np.frombuffer(b"\n".join([_MARGIN, *parts, _MARGIN]), np.uint8)

        high = np.flatnonzero(self._utf8 >= 0x80)
        high_bytes = self._utf8[high]
        continuing = high.compress(high_bytes < 0xC0)
        # For each byte that continues a character, the position of the next character.
        self._after_extra_bytes = continuing - np.arange(len(continuing))
        self.beyond_ascii = self._after_extra_bytes.compress(self._utf8[continuing - 1] >= 0xC0) - 1
        code_points = np.frombuffer(high_bytes.tobytes().decode().encode("utf-32-le"), "<u4")

        # Document i lies from bounds[i] up to the newline at bounds[i + 1] - 1.
        byte_bounds = offsets_of(np.diff(offsets) + 1) + len(_MARGIN) + 1
        self.bounds = byte_bounds - continuing.searchsorted(byte_bounds)
        self.lengths = np.diff(self.bounds) - 1

        # A byte for each character: itself if it is ASCII, or else its stand-in.
        self.codes = np.delete(self._utf8, continuing)
        self.codes[self.beyond_ascii] = _OTHER
        for character, stand_in in _STAND_INS.items():
            self.codes[self.beyond_ascii[code_points == ord(character)]] = stand_in
        self.traits = _ASCII_TRAITS.take(self.codes, mode="clip")
        self.traits[self.beyond_ascii] = _look_up_traits(code_points)

        # Nearly every rule is about signs, so they are listed once.
        self._signs = np.flatnonzero(has(self.traits, SIGN))
        self._sign_codes, self._sign_traits = self.codes[self._signs], self.traits[self._signs]

    def signs_among(self, characters: str) -> Array:
        """The positions of some signs."""
        is_wanted = self._sign_codes == _code(characters[0])
        for character in characters[1:]:
            is_wanted |= self._sign_codes == _code(character)
        return self._signs.compress(is_wanted)

    def signs_having(self, trait: int) -> Array:
        return self._signs.compress(has(self._sign_traits, trait))

    def spells(self, positions: Array, expected: str) -> Array:
        """Whether a short string begins at each position."""
        found: Array = self.codes[positions] == _code(expected[0])
        for step, character in enumerate(expected[1:], 1):
            found &= self.codes[step:][positions] == _code(character)
        return found

    def _in_bytes(self, positions: Array) -> Array:
        """Where some ascending positions lie in the UTF-8."""
        if len(positions) < len(self._after_extra_bytes):
            extra = self._after_extra_bytes.searchsorted(positions, "right")
        else:  # It is quicker to search for the few among the many.
            places = positions.searchsorted(self._after_extra_bytes)
            extra = np.bincount(places, minlength=len(positions) + 1)[:-1].cumsum()
        offsets: Array = positions + extra
        return offsets

    def count(self, positions: Array) -> Array:
        """How many of some ascending positions lie in each document."""
        return np.diff(positions.searchsorted(self.bounds))

    def total(self, positions: Array, values: Array) -> Array:
        """Each document's sum of the values at some ascending positions."""
        return np.diff(offsets_of(values)[positions.searchsorted(self.bounds)])

    def traits_within(self, starts: Array, stops: Array) -> Array:
        """The traits that any character of each span has."""
        inside = self.traits[expand_ranges(starts, stops - starts)]
        traits: Array = np.bitwise_or.reduceat(inside, offsets_of(stops - starts)[:-1])
        return traits

    def documents_at(self, positions: Array) -> Array:
        """The document of each of some ascending positions."""
        return np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.count(positions))

    def strings(self, starts: Array, stops: Array) -> Any:
        """An Arrow array of some spans, which are in order. The gap after each is a null, so no text is copied."""
        offsets = np.zeros(2 * len(starts) + 1, np.int32)
        offsets[0:-1:2], offsets[1::2] = self._in_bytes(starts), self._in_bytes(stops)
        offsets[-1] = len(self._utf8)
        validity = bytes([0b01010101]) * (len(starts) // 4 + 1)
        buffers = [pa.py_buffer(each) for each in (validity, offsets, self._utf8)]
        return pa.Array.from_buffers(pa.string(), 2 * len(starts), buffers)

    def numbered(self, starts: Array, stops: Array) -> Array:
        """A number for each span, which only equal spans share. It is less than the count of spans."""
        return numbers_of(self.strings(starts, stops).dictionary_encode().indices, "i4")[::2].astype(np.int64)

    def packed(self, starts: Array, stops: Array) -> Array:
        """The `packed_word` of each span, or 0 if it is too long or is not all ASCII."""
        windows = np.ndarray(
            len(self.codes) - 7, "<u8", self.codes, strides=(1,)
        )  # Eight from each position.
        lengths = np.minimum(stops - starts, 8)
        packed: Array = windows[starts]
        packed &= _FIRST_BYTES[lengths]
        packed |= _LENGTH_BYTE[lengths]
        packed *= (packed & np.uint64(0x8080808080808080)) == 0
        return packed
