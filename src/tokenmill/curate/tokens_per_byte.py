"""How many tokens a byte of text takes, in each row of a breakdown.

Counting bytes means reading tokens, which a breakdown otherwise never does. So a large dataset is cut into
patches of neighbouring documents, and each row is measured in a fixed number of those that it has documents
in. All rows prefer the same patches, which keeps the reads few.
"""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from tokenmill.core.arrays import Array, scramble
from tokenmill.core.tables import numbers_of
from tokenmill.curate.corpus import Corpus
from tokenmill.dataset.decoding import decode_all
from tokenmill.dataset.split import DatasetSplit, read_span

_WHOLE_TOKENS = 1 << 24  # A dataset of up to so many is read whole.
_PATCH_TOKENS, _PATCHES = 1 << 14, 100
_DOCUMENT_COST = 32  # In tokens. It bounds the count of tiny documents in a patch.
_LONGEST = 1 << 20  # In a sample, the start of a longer document stands for all of it.
_ROW_SHIFT = 48  # A key has a row in its upper bits, and the hash of a patch in the others.
_MOST_ROWS = 256
_CHOSEN = np.dtype([("document", "i8"), ("tokens", "i8"), ("key", "i8")])
UNMEASURED = {"tokens_per_byte": None, "tokens_per_byte_sampled": False}


def _sizes(texts: Any) -> Array:
    return numbers_of(pc.binary_length(texts), "i8")


class ByteSample:
    """Give `watch` to `breakdown`, and then ask for the `figures`."""

    def __init__(self, dataset: DatasetSplit) -> None:
        self._dataset = dataset
        self._is_whole = dataset.num_tokens + _DOCUMENT_COST * len(dataset) <= _WHOLE_TOKENS
        self._chosen = np.empty(0, _CHOSEN)
        self._last_keys = np.full(_MOST_ROWS, np.iinfo(np.int64).max)  # By row, the largest that may stay.
        self._tokens = np.zeros(_MOST_ROWS)
        self._position = 0

    def watch(self, first: int, rows: Array, tokens: Array) -> None:
        """The row and the length of each document, from number `first` on."""
        self._tokens += np.bincount(rows, tokens, _MOST_ROWS)
        costs = tokens.astype(np.int64) + _DOCUMENT_COST
        patches = (self._position + np.cumsum(costs) - costs) // _PATCH_TOKENS
        self._position += int(costs.sum())
        hashes = scramble(patches.astype(np.uint64) + np.uint64(1)) >> np.uint64(64 - _ROW_SHIFT)
        keys = rows.astype(np.int64) << _ROW_SHIFT | hashes.astype(np.int64)
        places = np.flatnonzero(keys <= self._last_keys[rows])
        added = np.empty(len(places), _CHOSEN)
        added["document"], added["tokens"], added["key"] = first + places, tokens[places], keys[places]
        self._chosen = np.concatenate([self._chosen, added])
        if len(added) and not self._is_whole:
            self._trim()

    def _trim(self) -> None:
        """Keep each row's patches with the smallest hashes."""
        keys = np.unique(self._chosen["key"])
        rows = keys >> _ROW_SHIFT
        is_last = np.arange(len(keys)) - rows.searchsorted(rows) == _PATCHES - 1
        self._last_keys[rows[is_last]] = keys[is_last]
        self._chosen = self._chosen[self._chosen["key"] <= self._last_keys[self._chosen["key"] >> _ROW_SHIFT]]

    def _bytes(self, is_long: Array) -> Array:
        """The size of each chosen document's text."""
        dataset, documents, tokens = self._dataset, self._chosen["document"], self._chosen["tokens"]
        sizes = np.zeros(len(documents))
        for block in Corpus([dataset]).fetch(documents[~is_long]):
            sizes[documents.searchsorted(block.numbers)] = _sizes(block.text_array)
        for place in np.flatnonzero(is_long).tolist():
            ids = read_span(dataset, int(documents[place]), 0, _PATCH_TOKENS).ids
            (size,) = _sizes(decode_all(dataset, ids, np.array([0, len(ids)])))
            sizes[place] = size * tokens[place] / len(ids)
        return sizes

    def figures(self) -> list[dict[str, Any]]:
        """For each row that has documents, `tokens_per_byte`, and whether that is from a sample."""
        rows, tokens = self._chosen["key"] >> _ROW_SHIFT, self._chosen["tokens"]
        is_long = (tokens > _LONGEST) & (not self._is_whole)
        sizes, counted, read = (
            np.bincount(rows, each, _MOST_ROWS).tolist()
            for each in (self._bytes(is_long), tokens, tokens * ~is_long)
        )
        return [
            {
                "tokens_per_byte": counted[row] / sizes[row] if sizes[row] else None,
                "tokens_per_byte_sampled": bool(read[row] < self._tokens[row]),
            }
            for row in np.unique(rows).tolist()
        ]
