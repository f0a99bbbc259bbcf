"""An engine inside its guards: routing, retries and the spot check."""

import os
import re
import zlib
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import offsets_of
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.engines.base import Engine, Flat, attempt, flatten
from tokenmill.tokenizer.engines.cuts import CutPoints

_CHECKED_SHARE = 0.0003  # The reference is some seventy times slower, so even this adds a fiftieth.
_LONGEST_CHECK = 16_384  # characters
_PART = 1 << 20  # characters. A text of more than twice this is encoded a part at a time.


class Encoded(NamedTuple):
    """Document i is ids[offsets[i]:offsets[i + 1]]. One in `failed` has a reason there, and no ids."""

    ids: NDArray[np.uint32]
    offsets: NDArray[np.int64]
    failed: dict[int, str]


class EngineMismatch(TokenmillError):
    """The engine and the reference disagree on document `index` of a call."""

    def __init__(self, engine: str, index: int) -> None:
        super().__init__(engine, index)  # What pickle needs to bring it back from a worker.
        self.engine, self.index = engine, index

    def __str__(self) -> str:
        return (
            f"The {self.engine} engine gave other ids than the reference tokenizer. "
            "Build again with --engine reference --overwrite."
        )


class Encoder:
    def __init__(
        self,
        engine: str,
        fast: Engine,
        reference: Engine,
        forbidden: Collection[int] = (),
        routed: Collection[str] = (),
    ) -> None:
        """A text that holds one of `routed`, or whose ids hold one of `forbidden`, goes to the reference."""
        self.engine = engine
        self.note: str | None = None
        self.cut_points: CutPoints | None = None
        self.unknown_id: int | None = None  # The tokenizer's, if it has one.
        self._fast, self._reference = fast, reference
        self._forbidden = np.array(sorted(forbidden), np.uint32)
        self._find_routed = re.compile("|".join(map(re.escape, routed))).search if routed else None
        self._checked_in = 0  # The process that has had its first spot check.

    def encode(self, texts: list[str]) -> Encoded:
        """The ids of each text, with no BOS or EOS."""
        if self.cut_points and max(map(len, texts), default=0) > 2 * _PART:
            return self._with_long_texts(texts, self.cut_points)
        return self._checked(texts)

    def _checked(self, texts: list[str]) -> Encoded:
        encoded = self.encode_unchecked(texts)
        if self._fast is not self._reference and (characters := sum(map(len, texts))):
            self._spot_check(texts, characters, encoded)
        return encoded

    def _with_long_texts(self, texts: list[str], cut_points: CutPoints) -> Encoded:
        long = {index for index, text in enumerate(texts) if len(text) > 2 * _PART}
        ids, offsets, failed = self._checked(["" if at in long else text for at, text in enumerate(texts)])
        # A bytearray grows in place, where joining arrays would hold every id twice.
        joined, lengths, done = bytearray(), np.diff(offsets), 0
        for index in sorted(long):
            joined += ids[done : offsets[index]].data
            done, start = offsets[index], len(joined)
            try:
                problem = self._append_parts(cut_points.parts(texts[index], _PART), joined)
            except EngineMismatch:
                raise EngineMismatch(self.engine, index) from None
            if problem:
                failed[index] = problem
                del joined[start:]
            lengths[index] = (len(joined) - start) // ids.itemsize
        joined += ids[done:].data
        return Encoded(np.frombuffer(joined, np.uint32), offsets_of(lengths), failed)

    def _append_parts(self, parts: Iterable[str], joined: bytearray) -> str | None:
        """Add the ids of one text, or return why it has none."""
        for number, part in enumerate(parts):
            ids, _, failed = self._checked([part])
            if failed:
                return failed[0]
            repeated = len(self.encode_unchecked([part[0]]).ids) if number else 0
            joined += ids[repeated:].data
        return None

    def encode_unchecked(self, texts: list[str]) -> Encoded:
        flat = attempt(self._routed, texts)
        if not isinstance(flat, BaseException):
            return Encoded(*flat, {})
        # Each document gets the engine again, so that its fate does not depend on its neighbours.
        documents, failed = [], {}
        for index, text in enumerate(texts):
            alone = attempt(self._routed, [text]) if len(texts) > 1 else flat
            if isinstance(alone, BaseException) and self._fast is not self._reference:
                alone = attempt(self._reference.encode, [text])
            if isinstance(alone, BaseException):
                failed[index] = f"{type(alone).__name__}: {alone}"
                alone = flatten([])
            documents.append(alone[0])
        return Encoded(*flatten(documents), failed)

    def _routed(self, texts: list[str]) -> Flat:
        risky = set(self._fast.risky(texts))
        if self._find_routed:
            risky.update(index for index, text in enumerate(texts) if self._find_routed(text))
        safe = ["" if index in risky else text for index, text in enumerate(texts)] if risky else texts
        ids, offsets = self._fast.encode(safe)
        redo = sorted(risky.union(self._leaks(ids, offsets)))
        if not redo:
            return ids, offsets
        parts, lengths, start = [], np.diff(offsets), 0
        for index in redo:
            right, _ = self._reference.encode([texts[index]])
            parts += [ids[start : offsets[index]], right]
            lengths[index], start = len(right), offsets[index + 1]
        return np.concatenate([*parts, ids[start:]]), np.concatenate([offsets[:1], np.cumsum(lengths)])

    def _leaks(self, ids: NDArray[np.uint32], offsets: NDArray[np.int64]) -> list[int]:
        """The documents in which plain text became a marker."""
        forbidden = self._forbidden
        # Markers usually lie at one end of the vocabulary, where one quick pass rules them out.
        if not len(forbidden) or not len(ids) or ids.max() < forbidden[0] or ids.min() > forbidden[-1]:
            return []
        places = np.flatnonzero(np.isin(ids, forbidden))
        return list((np.searchsorted(offsets, places, "right") - 1).tolist())

    def _spot_check(self, texts: list[str], characters: int, encoded: Encoded) -> None:
        """Compare a run of documents, chosen by a hash of the call, with the reference."""
        ids, offsets, _ = encoded
        draw = zlib.crc32(ids[:256].tobytes(), characters & 0xFFFFFFFF)
        chance = (draw >> 16) / 65536
        start = int(np.searchsorted(offsets, draw % len(ids), "right")) - 1 if len(ids) else 0
        budget = characters * _CHECKED_SHARE
        for index in range(start, len(texts)):
            text = texts[index]
            cost = min(len(text), _LONGEST_CHECK)
            # A document that costs more than is left is checked that much less often.
            if chance * cost >= budget and self._checked_in == os.getpid():
                return
            if not text or index in encoded.failed:
                continue
            budget, self._checked_in = budget - cost, os.getpid()
            given = ids[offsets[index] : offsets[index + 1]]
            if len(text) > cost:
                text = text[(cut := draw % (len(text) - cost)) : cut + cost]
                given = self.encode_unchecked([text]).ids
            right = attempt(self._reference.encode, [text])
            if not isinstance(right, BaseException) and not np.array_equal(given, right[0]):
                raise EngineMismatch(self.engine, index)
