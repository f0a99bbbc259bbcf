"""A handler turns records into staged sequences, each as one document, and then strings those into pairs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tokenmill.compat.megatron.indexed import IndexedDatasetBuilder
from tokenmill.config.options import Recipe
from tokenmill.core.arrays import ORIGIN, Array, Documents, offsets_of
from tokenmill.dataset.shard import OwnShard
from tokenmill.engines import Encoder, EngineMismatch
from tokenmill.errors import UsageError
from tokenmill.mill.encode.batch import RecordBatch, RecordError
from tokenmill.tokenizer import Tokenizer

# A staged sequence's `pivot` is the number of its key, plus this if it is the last of its record.
ENDS_DOCUMENT = 1 << 31


class Handler(ABC):
    """Reads and encodes one kind of record for the encode stage, and then writes the sequences as pairs."""

    fields: tuple[str, ...] | None
    required: tuple[str, ...]
    dtype: str
    encoder: Callable[[], Encoder]
    names: list[str]  # Each pair's name, which follows the prefix and an underscore.
    # What to tell the user of each kind of loss or damage that the original passes over in silence.
    advice: ClassVar[dict[str, str]]

    def check(self) -> None:
        return None

    def content(self, row: Any) -> bytes:
        raise UsageError("preprocess has no option that compares records.")

    @abstractmethod
    def extract(self, batch: RecordBatch) -> None: ...

    @abstractmethod
    def encode(self, batch: RecordBatch) -> Documents: ...

    @abstractmethod
    def export(self, shards: Sequence[OwnShard], builders: Sequence[IndexedDatasetBuilder]) -> None: ...


class Conversion(NamedTuple):
    """What one project's flags ask for."""

    tokenizer: Tokenizer
    handler: Handler
    recipe: Recipe
    settings: object  # Whatever else decides the bytes, in a form that can be hashed as JSON.


def encode_all(encoder: Encoder, texts: list[str], rows: Sequence[int]) -> tuple[Array, Array]:
    """`rows` says which row of the batch each text is from."""
    try:
        ids, offsets, failed = encoder.encode(texts)
    except EngineMismatch as error:
        raise RecordError(rows[error.index], str(error)) from None
    for text, why in failed.items():
        raise RecordError(rows[text], f"The tokenizer fails on it: {why}. Remove the record.")
    return ids, offsets


def as_sequences(batch: RecordBatch, ids: Array, offsets: Array, rows: Array, keys: Array) -> Documents:
    """Every row must have at least one sequence for every key. One of no tokens only marks the document."""
    origins = batch.origins[rows] if len(rows) else np.empty(0, ORIGIN)
    last = np.r_[(rows[1:] != rows[:-1]) | (keys[1:] != keys[:-1]), True][: len(rows)]
    origins["pivot"] = keys + last * ENDS_DOCUMENT
    return Documents(ids, offsets, origins)


def _read_ahead(shards: Sequence[OwnShard]) -> Iterator[Documents]:
    """The next batch is read while this one is written, since the other cores are idle by now."""
    batches = (batch for shard in shards for batch in shard.batches())
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = thread.submit(next, batches, None)
            yield batch


def string_together(
    shards: Sequence[OwnShard], builders: Sequence[IndexedDatasetBuilder], deal: int = 1
) -> None:
    """With `deal`, records are dealt to that many partitions, which then follow one another."""
    for partition in range(deal):
        seen = [0] * len(builders)
        for batch in _read_ahead(shards):
            ends, keys = np.divmod(batch.origins["pivot"], ENDS_DOCUMENT)
            for key, builder in enumerate(builders):
                own = np.flatnonzero(keys == key)
                records = seen[key] + offsets_of(ends[own])
                own, seen[key] = own[records[:-1] % deal == partition], int(records[-1])
                chosen = batch[own]
                present = chosen.lengths > 0
                builder.add_sequences(chosen.ids, chosen.lengths[present], present.cumsum()[ends[own] > 0])
