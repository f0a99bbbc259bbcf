"""The model that `learn` fits, and its file.

Each token has two features: its id, and a hash of that id with the one before. A document's outputs are the mean
of its features' weights, plus a bias. The weights are whole numbers, so a sum is exact however it is cut up.
"""

import io
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct

from tokenmill.core.arrays import Array, gather, offsets_of
from tokenmill.curate.corpus import Block
from tokenmill.dataset.decoding import unframed
from tokenmill.dataset.split import DatasetSplit
from tokenmill.errors import TokenmillError

PAIR_BITS = 18
PAIRS = 1 << PAIR_BITS
LARGEST_WEIGHT = (1 << 14) - 1  # A token's two weights add up within 16 bits.
_PIECE = 1 << 15  # Tokens. Their weights stay in the processor's cache, and add up within 32 bits.
_TABLE_WIDTH = 4  # NumPy takes rows of 1, 2 or 4 weights several times as fast as rows of 3 or 5.
_MULTIPLIERS = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)
_NO_ID = 0xFFFFFFFF  # What comes before a document's first token.

Target = Literal["numbers", "labels", "truth values"]


def vocabulary_of(dataset: DatasetSplit) -> str:
    info = dataset.contents.tokenizer
    return (info and info.vocabulary) or dataset.tokenizer.vocabulary_hash


def text_ids(block: Block) -> tuple[Array, Array]:
    """The ids and offsets of the texts alone, so that --bos, --eos and --fim change no score."""
    documents = block.in_text_order
    ids, offsets = documents.ids, documents.offsets
    starts, stops = unframed(block.dataset.contents, ids, offsets)
    return gather(ids, starts, stops), offsets_of(stops - starts)


def check_ids(ids: Array, count: int) -> None:
    if len(ids) and (ids.min() < 0 or ids.max() >= count):
        raise TokenmillError(
            "A document holds an id that is not in its vocabulary. Run `tokenmill verify`; "
            "for another tool's files, check --tokenizer and --dtype."
        )


def pieces(ids: Array, offsets: Array) -> Iterator[tuple[int, Array, Array]]:
    """Bounded runs of tokens: where each starts, its ids, and the hashes of its pairs."""
    for low in range(0, len(ids), _PIECE):
        own = ids[low : low + _PIECE]
        pairs = np.empty(len(own), np.uint32)
        pairs[0], pairs[1:] = ids[low - 1], own[:-1]
        pairs[offsets[offsets.searchsorted(low) : offsets.searchsorted(low + len(own))] - low] = _NO_ID
        pairs *= _MULTIPLIERS[0]
        pairs += own.astype(np.uint32)
        pairs *= _MULTIPLIERS[1]
        pairs >>= np.uint32(32 - PAIR_BITS)
        yield low, own, pairs


def _sums(table: Array, ids: Array, pairs: Array, starts: Array) -> Array:
    """The sum of the weights of each run of tokens."""
    # The ids have been checked, and `take` is quicker when it need not raise.
    weights = table[PAIRS:].take(ids, axis=0, mode="clip")
    weights += table.take(pairs, axis=0, mode="clip")
    return np.add.reduceat(weights.astype(np.int32), starts, axis=0, dtype=np.int32)


def softmax(outputs: Array) -> Array:
    powers = np.exp(outputs - outputs.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


class ModelHeader(Struct, frozen=True):
    format: Literal["tokenmill linear model 1"]
    target: Target
    labels: list[str]  # Numbers have none.
    tokenizer: str
    vocabulary: str
    scale: float  # What a weight of 1 stands for.
    bias: list[float]


@dataclass(frozen=True)
class LinearModel:
    header: ModelHeader
    # A row for each hash of a pair, and then for each id. There is one column for a number. Only the differences
    # between labels matter, so the first label's output is 0, and each of the others has a column.
    weights: Array

    @cached_property
    def _tables(self) -> list[Array]:
        """The weights, a few columns at a time. The last table may end with a column of zeros."""
        columns = self.weights.shape[1]
        padded = np.pad(self.weights, [(0, 0), (0, int(columns % _TABLE_WIDTH == 3))])
        return [padded[:, first : first + _TABLE_WIDTH].copy() for first in range(0, columns, _TABLE_WIDTH)]

    def _outputs(self, ids: Array, offsets: Array) -> Array:
        check_ids(ids, len(self.weights) - PAIRS)
        lengths, columns = np.diff(offsets), self.weights.shape[1]
        filled = np.flatnonzero(lengths)
        starts = offsets[filled]
        sums = np.zeros((len(lengths), columns), np.int64)
        for low, own, pairs in pieces(ids, offsets):
            inside = slice(starts.searchsorted(low, "right") - 1, starts.searchsorted(low + len(own)))
            cuts = np.maximum(starts[inside] - low, 0)
            own, pairs = own.astype(np.intp), pairs.astype(np.intp)
            parts = [_sums(table, own, pairs, cuts) for table in self._tables]
            sums[filled[inside]] += np.hstack(parts)[:, :columns]
        return sums / np.maximum(lengths, 1)[:, None] * self.header.scale + np.array(self.header.bias)

    def predict(self, ids: Array, offsets: Array) -> Array:
        """A row for each document, with its number or with the probability of each label."""
        outputs = self._outputs(ids, offsets)
        if self.header.target == "numbers":
            return outputs
        return softmax(np.column_stack([np.zeros(len(outputs)), outputs]))

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        header = np.frombuffer(msgspec.json.encode(self.header), np.uint8)
        np.savez_compressed(file, header=header, weights=self.weights)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes, path: str) -> "LinearModel":
        refusal = f"{path} is not a model that this version of `tokenmill learn` wrote, or it is damaged."
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as arrays:
                header = msgspec.json.decode(arrays["header"].tobytes(), type=ModelHeader)
                weights = arrays["weights"]
        except (zipfile.BadZipFile, zlib.error, msgspec.MsgspecError, KeyError, ValueError, EOFError):
            raise TokenmillError(refusal) from None
        columns = 1 if header.target == "numbers" else len(header.labels) - 1
        fits = weights.shape[1:] == (columns,) and len(weights) > PAIRS and len(header.bias) == columns
        if weights.dtype != np.int16 or not fits:
            raise TokenmillError(refusal)
        return cls(header, weights)
