"""Finding the characters on which an engine and the reference differ, as their Unicode tables may."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import tokenizers

from tokenmill.core.arrays import offsets_of
from tokenmill.engines.base import Engine, Flat, attempt
from tokenmill.tokenizer.huggingface import HuggingFace

# A character's neighbours show whether it is taken for a letter, a capital, a numeral, a space or the end of a
# contraction. The last two marks have the highest and lowest combining class, so any other mark moves past one.
_CONTEXTS = "a{0}a1{0}1!{0}!A{0}Aa'{0}a  {0}\na\u0345{0}{0}\u0334"
_NEIGHBOURS = "aA1!'ĠĊ"  # A byte-level vocabulary spells a space and a newline as the last two.
_PACKED = 64  # characters tried in one text
_UNKNOWN, _SAME, _DIFFERENT = range(3)


def in_contexts(code: int) -> str:
    # A normalizer may or may not put the character together again from its parts.
    return _CONTEXTS.format(chr(code)) + f"a{unicodedata.normalize('NFD', chr(code))}a"


def witness(normalizer: Any, pre_tokenizer: Any) -> HuggingFace:
    """A byte-level pipeline with a small vocabulary whose ids show every cut beside a character in context.

    A real vocabulary hides most wrong cuts, since no merge happens to cross them in the text that is tried.
    """
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    others = [byte for byte in alphabet if not byte.isascii() and byte not in _NEIGHBOURS]
    merges = [pair for near in _NEIGHBOURS for byte in others for pair in ((near, byte), (byte, near))]
    vocabulary = {text: number for number, text in enumerate([*alphabet, *map("".join, merges)])}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    library.decoder = tokenizers.decoders.ByteLevel()
    steps = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer}
    return HuggingFace("witness", msgspec.json.encode(msgspec.json.decode(library.to_str()) | steps))


def differing(engine: Engine, reference: Engine, codes: Sequence[int]) -> list[int]:
    """The code points on which the ids differ, or on which either side fails."""

    def agree(some: Sequence[int]) -> bool:
        texts = ["".join(map(in_contexts, some))]
        given, right = attempt(engine.encode, texts), attempt(reference.encode, texts)
        if isinstance(given, BaseException) or isinstance(right, BaseException):
            return False
        return np.array_equal(given[0], right[0])

    found: list[int] = []
    for start in range(0, len(codes), _PACKED):
        if not agree(pack := codes[start : start + _PACKED]):
            found += [code for code in pack if not agree([code])] or pack
    return found


class Vetted:
    """An engine whose faults are not known beforehand. Each character is tried when it is first met."""

    def __init__(self, engine: Engine, tried: Engine, reference: Engine) -> None:
        """`tried` is the same library as `engine`, and has the same tokenizer as `reference`."""
        self._engine, self._tried, self._reference = engine, tried, reference
        if differing(tried, reference, range(128)):
            raise ValueError("it splits ASCII text in another way than the reference")
        self._verdicts = np.zeros(0x110000, np.uint8)

    def encode(self, texts: list[str]) -> Flat:
        return self._engine.encode(texts)

    def risky(self, texts: list[str]) -> list[int]:
        numbers = [number for number, text in enumerate(texts) if not text.isascii()]
        wide = [texts[number] for number in numbers]
        codes = np.frombuffer("".join(wide).encode("utf-32-le", "surrogatepass"), "<u4")
        places = np.flatnonzero(codes > 127)
        places = places[self._verdicts[codes[places]] != _SAME]
        doubtful = codes[places]
        if len(new := np.unique(doubtful[self._verdicts[doubtful] == _UNKNOWN])):
            different = differing(self._tried, self._reference, new.tolist())
            self._verdicts[new] = _SAME
            self._verdicts[different] = _DIFFERENT
        starts = offsets_of(np.fromiter(map(len, wide), np.int64, len(wide)))
        holders = np.unique(starts.searchsorted(places[self._verdicts[doubtful] == _DIFFERENT], "right") - 1)
        return sorted({*self._engine.risky(texts), *(numbers[holder] for holder in holders)})
