"""Text without letter case, accents, punctuation or spacing: words of UTF-8, with zero bytes between them."""

import threading
import unicodedata

import numpy as np

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.curate.spelling import Strings

GAP = "\0"
_CHARACTERS = 0x110000
_LEARNING = threading.Lock()  # The threads of a search share a Folding.
# Each character of these scripts is a word, because they put no spaces between words.
_UNSPACED = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# Other scripts' marks are vowels, which tell words apart.
_ACCENTS = ("COMBINING", "HEBREW", "ARABIC", "VARIATION")


def _folded_part(character: str) -> str:
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    if (category == "Cf" and character != "\u200b") or (category[0] == "M" and name.startswith(_ACCENTS)):
        return ""
    if category[0] not in "LMN":
        return GAP
    return f"{GAP}{character}{GAP}" if name.startswith(_UNSPACED) else character


def fold(character: str) -> str:
    if (
        unicodedata.category(character)[0] in "PS"
    ):  # Some, such as the trade mark sign, decompose into letters.
        return GAP
    # Upper case comes first, since some letters that differ have the same capital.
    cased = unicodedata.normalize("NFKD", character).upper().casefold()
    return "".join(map(_folded_part, unicodedata.normalize("NFKD", cased)))


def _code_points(data: Array, starts: Array) -> Array:
    """Bytes that are not UTF-8 give some character, so they can never stop the work."""
    padded = np.concatenate([data, np.zeros(3, np.uint8)])
    points = padded.take(starts).astype(np.int32)
    longer = np.flatnonzero(points >= 0xC0)
    value, places = points.take(longer), starts.take(longer)
    spare = (value < 0xE0).astype(np.int32) + (value < 0xF0)  # Of the four bytes that are read.
    value &= (8 << spare) - 1
    for step in (1, 2, 3):
        value <<= 6
        value |= padded[step:].take(places) & 0x3F
    points[longer] = np.minimum(value >> 6 * spare, _CHARACTERS - 1)
    return points


class Folding:
    """Folds strings. Each distinct character is looked up in Python once, when it is first met."""

    def __init__(self) -> None:
        self._known = Strings.of([])
        self._places = np.full(_CHARACTERS, -1, np.int32)

    def _learn(self, points: Array) -> None:
        new = np.flatnonzero(np.bincount(points))
        self._places[new] = np.arange(len(new)) + len(self._known.offsets) - 1
        self._known = self._known.followed_by(
            Strings.of([fold(chr(point)).encode() for point in new.tolist()])
        )

    def __call__(self, strings: Strings) -> Strings:
        """A character that is cut between two strings goes with the one in which it begins."""
        begins = (strings.data & 0xC0) != 0x80
        points = _code_points(strings.data, np.flatnonzero(begins))
        with _LEARNING:
            if (unknown := self._places.take(points) < 0).any():
                self._learn(points[unknown])
        folded = self._known.take(self._places.take(points))
        return Strings(folded.data, folded.offsets.take(offsets_of(begins).take(strings.offsets)))
