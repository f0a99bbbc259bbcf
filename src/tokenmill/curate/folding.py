"""Text without letter case, punctuation or spacing: words of UTF-8, with zero bytes between them.

`fold` also drops accents and signs, so that a search misses little. `fold_strictly` keeps them, so that texts
which say different things are not taken for copies.
"""

import threading
import unicodedata
from collections.abc import Callable

import numpy as np

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.curate.signs import CODES
from tokenmill.curate.spelling import Strings

GAP = "\0"
_CHARACTERS = 0x110000
# By the first byte of a character in UTF-8: how many bytes it has, and then which of their bits spell it.
_BYTES = np.repeat([1, 2, 3, 4], [0xC0, 0x20, 0x10, 0x10])
_SPARE_BITS = (6 * (4 - _BYTES)).astype(np.uint32)
_POINT_MASKS = np.array([0x7F, 0x7FF, 0xFFFF, 0x1FFFFF], np.uint32)[_BYTES - 1]
_LEARNING = threading.Lock()  # The threads of a search share a Folding.
# Each character of these scripts is a word, because they put no spaces between words.
_UNSPACED = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# Other scripts' marks are vowels, which tell words apart.
_ACCENTS = ("COMBINING", "HEBREW", "ARABIC", "VARIATION")
# Symbols that decorate a text or stand for damage to it.
_ORNAMENTS = ("BOX", "BLACK", "WHITE", "REPLACEMENT", "OBJECT", "COPYRIGHT", "REGISTERED", "BULLET")
_TRADE_MARKS = "™℠"
_SAME_SIGN = dict.fromkeys("'`´ʼ′‚„「」『』〝〞〟", '"') | {
    "\u2212": "-",
    "⁄": "/",
    "∕": "/",
    "∗": "*",
    "٫": ".",
}
_DOT_ABOVE = "\u0307"  # It comes and goes with the case of a Turkish i.
_OWN_WORDS = "\u3099\u309a\u0338"  # The voicing marks of kana, and the stroke that negates a relation.


def _folded_part(character: str) -> str:
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    if (category == "Cf" and character != "\u200b") or (category[0] == "M" and name.startswith(_ACCENTS)):
        return ""
    if category[0] not in "LMN":
        return GAP
    return f"{GAP}{character}{GAP}" if name.startswith(_UNSPACED) else character


def _caseless(character: str) -> str:
    # Upper case comes first, since some letters that differ have the same capital.
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).upper().casefold())


def fold(character: str) -> str:
    if (
        unicodedata.category(character)[0] in "PS"
    ):  # Some, such as the trade mark sign, decompose into letters.
        return GAP
    return "".join(map(_folded_part, _caseless(character)))


def _strict_part(character: str) -> str:
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    sign = (
        "-" if category == "Pd" else '"' if category in ("Pi", "Pf") else _SAME_SIGN.get(character, character)
    )
    if sign in CODES:
        return CODES[sign]
    if character in _OWN_WORDS or (category in ("Sm", "Sc", "So") and not name.startswith(_ORNAMENTS)):
        return f"{GAP}{character}{GAP}"
    if category == "Nd" and not name.startswith(_UNSPACED):
        return str(unicodedata.decimal(character))
    is_accent = name.startswith("COMBINING") and character != _DOT_ABOVE
    return character if is_accent else _folded_part(character)


def fold_strictly(character: str) -> str:
    if character in _SAME_SIGN:
        return _strict_part(character)
    if character in _TRADE_MARKS or (unicodedata.category(character) == "Sk" and not character.isascii()):
        return GAP
    # Without these, 2³ would be 23 and 1½ would be 11/2.
    form = unicodedata.decomposition(character).partition(" ")[0]
    before = {"<super>": CODES["^"], "<sub>": GAP, "<fraction>": GAP}.get(form, "")
    return before + "".join(map(_strict_part, _caseless(character)))


def _code_points(data: Array, starts: Array) -> Array:
    """Bytes that are not UTF-8 give some character, so they can never stop the work."""
    padded = np.concatenate([data, np.zeros(3, np.uint8)])
    leads = padded.take(starts)
    # Four bytes are read for every character, and those that belong to the next are shifted out again.
    points = leads.astype(np.uint32)
    for step in (1, 2, 3):
        points <<= 6
        points |= padded[step:].take(starts) & 0x3F
    leads = leads.astype(np.intp)
    points >>= _SPARE_BITS.take(leads)
    points &= _POINT_MASKS.take(leads)
    return np.minimum(points, _CHARACTERS - 1).astype(np.intp)


class Folding:
    """Folds strings. Each distinct character is looked up in Python once, when it is first met."""

    def __init__(self, rule: Callable[[str], str]) -> None:
        self._rule = rule
        self._known = Strings.of([])
        self._places = np.full(_CHARACTERS, -1, np.int32)

    def _learn(self, points: Array) -> None:
        new = np.flatnonzero(np.bincount(points))
        self._places[new] = np.arange(len(new)) + len(self._known.offsets) - 1
        self._known = self._known.followed_by(
            Strings.of([self._rule(chr(point)).encode() for point in new.tolist()])
        )

    def __call__(self, strings: Strings) -> Strings:
        """A character that is cut between two strings goes with the one in which it begins."""
        begins = (strings.data & 0xC0) != 0x80
        points = _code_points(strings.data, np.flatnonzero(begins))
        with _LEARNING:
            places = self._places.take(points)
            if places.min(initial=0) < 0:
                self._learn(points[places < 0])
                places = self._places.take(points)
        folded = self._known.take(places)
        return Strings(folded.data, folded.offsets.take(offsets_of(begins).take(strings.offsets)))
