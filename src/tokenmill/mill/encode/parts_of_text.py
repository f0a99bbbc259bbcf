"""Encoding the parts of a text apart, so that their ids still decode to that text when they are joined."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Array, gather
from tokenmill.engines import Encoder, EngineMismatch
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.base import as_list
from tokenmill.tokenizer.fim_markers import spelling

_GUARD = "\ue000"  # A character for private use, which vocabularies seldom join to its neighbours.
_PROBE = "in a list"


class EncodedParts(NamedTuple):
    """Part i is ids[starts[i]:stops[i]]."""

    ids: Array
    starts: Array
    stops: Array
    failed: dict[int, str]
    fused: Array  # True where a guard has become one token with the part, whose ids are then wrong.


class PartEncoder:
    """Some tokenizers put a space before a text, or drop one after it, and neither may happen at a cut.

    For those a guard stands in for the text beyond the cut, and its ids are left out.
    """

    def __init__(self, tokenizer: Tokenizer, markers: Sequence[int], encoder: Callable[[], Encoder]) -> None:
        self._tokenizer, self._markers, self._encoder = tokenizer, markers, encoder
        spellings = [spelling(tokenizer, marker) for marker in markers]
        self._inside_a_marker = re.compile(
            "|".join(f"(?<={re.escape(text[0])})(?={re.escape(text[1:])})" for text in spellings)
        )
        letter = self._reference("a")
        self._before = _GUARD if tokenizer.decode(letter * 2) != "aa" else ""
        self._after = _GUARD if self._reference("a ") == letter else ""
        self._ids_before = self._reference(self._before)
        self._ids_after = self._reference("a" + self._after)[len(letter) :]

    def _reference(self, text: str) -> list[int]:
        return as_list(self._tokenizer.reference(True)(text))

    def check(self) -> None:
        decode = self._tokenizer.decode
        for cut in range(1, len(_PROBE)):
            first = self._reference(_PROBE[:cut] + self._after)
            second = self._reference(self._before + _PROBE[cut:])
            joined = first[: len(first) - len(self._ids_after)] + second[len(self._ids_before) :]
            if decode(joined) != decode(self._reference(_PROBE)):
                raise TokenmillError(
                    f"--fim cannot work with {self._tokenizer.name}: the ids of a text's parts do not decode "
                    "to that text. Use a tokenizer that keeps white space, or leave --fim out."
                )

    def encode(self, texts: list[str], cut_before: Array, cut_after: Array) -> EncodedParts:
        """No part's ids hold a marker. The two masks say at which of its ends each part was cut."""
        parts = self._guarded(texts, cut_before, cut_after)
        pool, size = [parts.ids], len(parts.ids)
        for index in self._with_markers(parts):
            # Many tokenizers read their markers out of any text, so such a text is cut inside each.
            bits = self._inside_a_marker.split(texts[index])
            inner = np.ones(len(bits) - 1, bool)
            try:
                again = self._guarded(bits, np.r_[cut_before[index], inner], np.r_[inner, cut_after[index]])
            except EngineMismatch as error:
                raise EngineMismatch(error.engine, index) from None
            if again.failed or again.fused.any() or self._with_markers(again):
                parts.failed[index] = "it reads a marker of --fim out of this text"
            pool.append(gather(again.ids, again.starts, again.stops))
            parts.starts[index], parts.stops[index] = size, size + len(pool[-1])
            size += len(pool[-1])
        return parts._replace(ids=np.concatenate(pool)) if len(pool) > 1 else parts

    def _with_markers(self, parts: EncodedParts) -> list[int]:
        suspects = np.flatnonzero((parts.ids >= min(self._markers)) & (parts.ids <= max(self._markers)))
        places = suspects[np.isin(parts.ids[suspects], self._markers)]
        return sorted(set(parts.stops.searchsorted(places, "right").tolist()))

    def _guarded(self, texts: list[str], cut_before: Array, cut_after: Array) -> EncodedParts:
        if self._before or self._after:
            ends = zip(texts, cut_before.tolist(), cut_after.tolist())
            texts = [self._before * before + text + self._after * after for text, before, after in ends]
        ids, offsets, failed = self._encoder().encode(texts)
        starts = offsets[:-1] + len(self._ids_before) * cut_before
        stops = offsets[1:] - len(self._ids_after) * cut_after
        fused = starts > stops
        for guard, firsts, guarded in (
            (self._ids_before, offsets, cut_before),
            (self._ids_after, stops, cut_after),
        ):
            which = np.flatnonzero(guarded & ~fused)
            for place, expected in enumerate(guard):
                fused[which] |= ids[firsts[which] + place] != expected
        return EncodedParts(
            ids, np.where(fused, offsets[:-1], starts), np.where(fused, offsets[1:], stops), failed, fused
        )
