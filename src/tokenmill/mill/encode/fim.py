"""Fill in the middle: a share of the texts are cut in three, and the middle is moved to the end."""

from collections.abc import Callable

import numpy as np

from tokenmill.core.arrays import Array, gather, hashes_of, offsets_of
from tokenmill.engines import Encoder, EngineMismatch
from tokenmill.engines.encoder import Encoded
from tokenmill.mill.encode.batch import RecordBatch
from tokenmill.mill.encode.parts_of_text import PartEncoder
from tokenmill.mill.encode.text import TextKind
from tokenmill.mill.plan.model import Plan
from tokenmill.mill.ranks import ranks, threshold
from tokenmill.tokenizer import Tokenizer

_PREFIX, _MIDDLE, _SUFFIX, _PREFIX_MARKER, _SUFFIX_MARKER, _MIDDLE_MARKER = range(6)
# Both are as Megatron writes them. In the second, the middle follows the prefix with nothing between.
_PSM = (_PREFIX_MARKER, _PREFIX, _SUFFIX_MARKER, _SUFFIX, _MIDDLE_MARKER, _MIDDLE)
_SPM = (_PREFIX_MARKER, _SUFFIX_MARKER, _SUFFIX, _MIDDLE_MARKER, _PREFIX, _MIDDLE)


class FimKind(TextKind):
    """Every choice follows from a text's hash and the seed, so it does not depend on the text's place."""

    def __init__(self, plan: Plan, tokenizer: Tokenizer, encoder: Callable[[], Encoder]) -> None:
        super().__init__(plan, encoder)
        assert plan.recipe.fim and plan.contents.fim
        self._share, self._order, self._seed = plan.recipe.fim, plan.recipe.fim_order, plan.arrangement.seed
        self._markers = np.array(plan.contents.fim, np.uint32)
        self._parts = PartEncoder(tokenizer, plan.contents.fim, encoder)

    def check(self) -> None:
        self._parts.check()

    def tokenize(self, batch: RecordBatch) -> Encoded:
        keys = hashes_of(map(self.content, batch.rows)) if batch.keys is None else batch.keys
        chosen = np.flatnonzero(ranks(keys, self._seed, "fim") <= threshold(self._share))
        return self._tokenize(batch.rows, keys, chosen)

    def _cut(self, texts: list[str], keys: Array, chosen: Array) -> list[str]:
        """Every text or its prefix, then the middles, and then the suffixes."""
        rows = chosen.tolist()
        lengths = np.array([len(texts[row]) for row in rows], np.uint64)
        # No prefix is empty, so a document's ids tell its order.
        one, other = (ranks(keys[chosen], self._seed, f"fim cut {n}") % lengths + 1 for n in (1, 2))
        firsts, middles, suffixes = list(texts), [], []
        for row, start, stop in zip(rows, np.minimum(one, other).tolist(), np.maximum(one, other).tolist()):
            text = texts[row]
            firsts[row] = text[:start]
            middles.append(text[start:stop])
            suffixes.append(text[stop:])
        return firsts + middles + suffixes

    def _tokenize(self, texts: list[str], keys: Array, chosen: Array) -> Encoded:
        count = len(texts)
        row_of = np.concatenate([np.arange(count), chosen, chosen])
        middles = count + np.arange(len(chosen))
        suffixes = middles + len(chosen)
        cut_after = np.zeros(len(row_of), bool)
        cut_after[chosen] = cut_after[middles] = True
        try:
            parts = self._parts.encode(
                self._cut(texts, keys, chosen), np.arange(len(row_of)) >= count, cut_after
            )
        except EngineMismatch as error:
            raise EngineMismatch(error.engine, int(row_of[error.index])) from None
        if parts.fused.any():  # Such a text cannot be cut there without being changed, so it stays whole.
            return self._tokenize(texts, keys, np.setdiff1d(chosen, row_of[parts.fused]))

        # Each document is six ranges of the parts' ids and the markers. One that is whole uses only the first.
        ranges, of_part = np.zeros((count, 6, 2), np.int64), np.column_stack([parts.starts, parts.stops])
        ranges[:, _PREFIX] = of_part[:count]
        ranges[chosen, _MIDDLE], ranges[chosen, _SUFFIX] = of_part[middles], of_part[suffixes]
        ranges[chosen, _PREFIX_MARKER:] = len(parts.ids) + np.array([[0, 1], [1, 2], [2, 3]])
        orders = np.where(self._is_suffix_first(keys[chosen])[:, None], _SPM, _PSM)
        ranges[chosen] = ranges[chosen[:, None], orders]
        failed = {int(row_of[part]): why for part, why in parts.failed.items()}
        ranges[list(failed)] = 0
        starts, stops = ranges[..., 0], ranges[..., 1]
        filled = stops > starts
        ids = gather(np.concatenate([parts.ids, self._markers]), starts[filled], stops[filled])
        return Encoded(ids, offsets_of((stops - starts).sum(axis=1)), failed)

    def _is_suffix_first(self, keys: Array) -> Array:
        if self._order == "both":
            return ranks(keys, self._seed, "fim order") <= threshold(0.5)
        return np.full(len(keys), self._order == "spm")
