"""Several documents as one array of characters, so that the quality rules can measure them all at once.

A position counts characters, as Python's strings do. Each character has traits, which are the bits below.
"""

import re
import string
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.core.tables import from_buffers, numbers_of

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
_MARGIN = 8
# Every character has some trait, so 0 stands for one that has not been met yet.
_known_traits = np.zeros(0x110000, np.uint16)


def traits_of(character: str) -> int:
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    is_space, is_letter, is_digit = character.isspace(), character.isalpha(), character in string.digits
    is_punctuation = character in string.punctuation or category[0] == "P" or category == "Cc"
    is_suffix = character in _QUOTES + _SEPARATORS or category == "So"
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
        UNSPACED: category[0] in "LM" and _UNSPACED_NAME.match(name),
        COMBINING: category[0] == "M",
    }
    return sum(trait for trait, is_held in holds.items() if is_held)


def _look_up_traits(codes: Array) -> Array:
    traits = _known_traits.take(codes)
    if traits.min() == 0:
        unknown = np.flatnonzero(traits == 0)
        for code in set(codes[unknown].tolist()):
            _known_traits[code] = traits_of(chr(code))
        traits[unknown] = _known_traits[codes[unknown]]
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
    """The texts of some documents, with a newline after each."""

    def __init__(self, texts: Sequence[str]) -> None:
        joined = "\n" * _MARGIN + "\n".join(texts) + "\n" * _MARGIN
        self.codes = np.frombuffer(joined.encode("utf-32-le"), "<u4")
        self.traits = _look_up_traits(self.codes)
        self.lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        # Document i lies from bounds[i] up to the newline at bounds[i + 1] - 1.
        self.bounds = offsets_of(self.lengths + 1) + _MARGIN
        self._utf8 = np.frombuffer(joined.encode(), np.uint8)
        self._byte_offsets = np.flatnonzero((self._utf8 & 0xC0) != 0x80)

    def spells(self, positions: Array, expected: str) -> Array:
        """Whether a short string begins at each position."""
        found: Array = self.codes[positions] == ord(expected[0])
        for step, character in enumerate(expected[1:], 1):
            found &= self.codes[positions + step] == ord(character)
        return found

    def count(self, positions: Array) -> Array:
        """How many of some ascending positions lie in each document."""
        return np.diff(positions.searchsorted(self.bounds))

    def total(self, positions: Array, values: Array) -> Array:
        """Each document's sum of the values at some ascending positions."""
        return np.diff(offsets_of(values)[positions.searchsorted(self.bounds)])

    def documents_at(self, positions: Array) -> Array:
        """The document of each of some ascending positions."""
        return np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.count(positions))

    def strings(self, starts: Array, stops: Array) -> Any:
        """An Arrow array of some spans, which are in order. The gap after each is a null, so no text is copied."""
        offsets = np.zeros(2 * len(starts) + 1, np.int32)
        offsets[0:-1:2], offsets[1::2] = self._byte_offsets[starts], self._byte_offsets[stops]
        offsets[-1] = len(self._utf8)
        is_span = np.zeros(2 * len(starts), bool)
        is_span[::2] = True
        return from_buffers(pa.string(), offsets, self._utf8, valid=is_span)

    def numbered(self, starts: Array, stops: Array) -> tuple[Array, Any]:
        """A number for each span, which equal spans share, and an Arrow array of what the numbers stand for."""
        encoded = self.strings(starts, stops).dictionary_encode()
        return numbers_of(encoded.indices, "i4")[::2].astype(np.int64), encoded.dictionary
