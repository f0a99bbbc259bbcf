"""Finding phrases by their words, without letter case, accents, punctuation or spacing."""

from collections.abc import Sequence

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.curate.search.needles import Needles
from tokenmill.curate.search.passages import Batch, Passages
from tokenmill.curate.words import WordFinder, words_of_texts
from tokenmill.errors import UsageError
from tokenmill.tokenizer import Tokenizer

_HASH_BYTES = 8


class LooseScanner:
    def __init__(self, tokenizer: Tokenizer, phrases: Sequence[str]) -> None:
        words = words_of_texts(phrases)
        wanted = [hashes.tobytes() for hashes in np.split(words.hashes, words.offsets[1:-1])]
        if b"" in wanted:
            raise UsageError(
                f"A loose search compares words, and {phrases[wanted.index(b'')]!r} has none. Search for it exactly."
            )
        self._needles, self._finder = Needles(wanted), WordFinder(tokenizer)
        self.continues = self._finder.continues

    def candidates(self, passages: Passages) -> Array:
        return np.arange(len(passages.starts))

    def find(self, batch: Batch) -> Array:
        """A row for each match: its phrase, its first token and its last."""
        words = self._finder(batch.ids, batch.offsets)
        phrases, starts, stops = self._needles.find(words.hashes.tobytes(), words.offsets * _HASH_BYTES)
        firsts, lasts = words.token_of(starts // _HASH_BYTES), words.last_token_of(stops // _HASH_BYTES - 1)
        # A character that is cut between tokens counts with the first, so the others are added here.
        ends = batch.offsets[batch.offsets.searchsorted(lasts, "right")]
        for _ in range(3):
            lasts += (lasts + 1 < ends) & self.continues[batch.ids.take(lasts + 1, mode="clip")]
        return np.column_stack([phrases, firsts, lasts])[starts % _HASH_BYTES == 0]
