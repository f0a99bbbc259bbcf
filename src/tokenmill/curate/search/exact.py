"""Finding the exact text of phrases, however it was tokenized."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.curate.search.anchors import choose_anchor
from tokenmill.curate.search.needles import Needles
from tokenmill.curate.search.passages import Batch, Passages
from tokenmill.curate.spelling import Strings, token_bytes
from tokenmill.tokenizer import Tokenizer

_MOST_ANCHORS = 4  # With more phrases, it is quicker to spell everything out once.
_PROBE = "All the letters, too: it's  naïve 12.\n"
_SPACE = ord(" ")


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


class ExactScanner:
    """The text of a byte-level tokenizer is its tokens' bytes, end to end. Other decoders also add and drop spaces,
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
            self._anchors = [choose_anchor(self._rough, phrase, counts) for phrase in wanted]

    def candidates(self, passages: Passages) -> Array:
        if not self._anchors:
            return np.arange(len(passages.starts))
        return passages.holding(np.concatenate([anchor.places(passages.ids) for anchor in self._anchors]))

    def find(self, batch: Batch) -> Array:
        """A row for each match: its phrase, its first token and its last."""
        spans = list(pairwise(batch.offsets.tolist()))
        if self._rough_needles:
            text = self._rough.take(batch.ids)
            bounds = text.offsets[batch.offsets]
            phrases, starts, stops = self._rough_needles.find(text.data.tobytes(), bounds)
            if self._is_literal:
                tokens = text.offsets.searchsorted([starts, stops - 1], "right") - 1
                return np.column_stack([phrases, *tokens])
            spans = [spans[number] for number in np.unique(bounds.searchsorted(starts, "right") - 1).tolist()]
        found = [
            self._find_decoded(batch.ids[start:stop]) + np.array([0, start, start]) for start, stop in spans
        ]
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
