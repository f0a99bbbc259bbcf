"""Pretraining text as both projects' `preprocess_data.py` treat it: a pair for each key, a document for each record."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from tokenmill.compat.megatron.indexed import IndexedDatasetBuilder
from tokenmill.compat.preprocess.handler import Handler, as_sequences, encode_all, string_together
from tokenmill.core.arrays import Array, Documents, gather, offsets_of
from tokenmill.core.dotted import MISSING
from tokenmill.dataset.shard import OwnShard
from tokenmill.mill.encode.batch import RecordBatch, RecordError
from tokenmill.tokenizer.framing import frame


@dataclass
class Texts(Handler):
    keys: Sequence[str]
    dtype: str
    wraps: tuple[Sequence[int], Sequence[int]]  # the ids that the tokenizer puts around each text
    eod: int | None
    partitions: int = 1  # Megatron's
    integers_below: int | None = None  # Megatron's NullTokenizer: the text is ids already
    keep_empty: bool = True  # whether an empty text leaves an empty document
    longest: int | None = None  # MindSpeed-LLM drops a record of this many tokens or more
    pad_to: int = 1
    pad_id: int = 0

    advice: ClassVar = {
        "empty": "no text, so left out.",
        "empty_document": "no text, so an empty document, as in the original.",
        "overlong": "dropped, as in the original, for reaching --seq-length. Leave that out to keep them.",
    }

    def __post_init__(self) -> None:
        self.names = [f"{key}_document" for key in self.keys]
        self.required = tuple(self.keys)
        self.fields: tuple[str, ...] | None = self.required

    def extract(self, batch: RecordBatch) -> None:
        verdicts = {}
        for number, row in enumerate(batch.rows):
            batch.rows[number] = values = [row.get(key, MISSING) for key in self.keys]
            for at, (key, value) in enumerate(zip(self.keys, values)):
                if type(value) is str:
                    values[at] = [value]
                elif value is MISSING:
                    problem = f"It has no field {key!r}. Name the text's field with --json-keys."
                    verdicts[number] = "missing_field", problem
                elif value is None or value == []:
                    values[at] = [None]
                elif not isinstance(value, list) or not all(type(each) is str for each in value):
                    problem = f"Its {key!r} is neither text nor a list of texts. Check --json-keys."
                    verdicts[number] = "not_text", problem
        batch.reject(verdicts)

    def _integers(self, texts: list[str], rows: list[int]) -> tuple[Array, Array]:
        assert self.integers_below
        parsed = []
        for text, row in zip(texts, rows):
            try:
                ids = np.array(text.split(), np.int64)
                if ids.min(initial=0) < 0 or ids.max(initial=0) > self.integers_below:
                    raise OverflowError
            except (ValueError, OverflowError):
                problem = "NullTokenizer needs ids from 0 to --vocab-size, with spaces between."
                raise RecordError(row, problem) from None
            parsed.append(ids.astype(np.uint32))
        return np.concatenate([np.empty(0, np.uint32), *parsed]), offsets_of([len(ids) for ids in parsed])

    def encode(self, batch: RecordBatch) -> Documents:
        width = len(self.keys)
        given = [text for row in batch.rows for value in row for text in value]
        # A cell is one key of one record, and may hold several texts. `cells` has each text's cell.
        counts = [len(value) for row in batch.rows for value in row]
        cells = np.repeat(np.arange(len(counts)), counts)
        texts, rows = [text or "" for text in given], (cells // width).tolist()
        tokenize = self._integers if self.integers_below else partial(encode_all, self.encoder())
        ids, offsets = tokenize(texts, rows)
        for before in reversed(self.wraps[0]):
            ids, offsets = frame(ids, offsets, before, None)
        for after in self.wraps[1]:
            ids, offsets = frame(ids, offsets, None, after)
        # Megatron gives an empty text its BOS. MindSpeed-LLM never tokenizes one.
        tokenized = [text is not None if self.keep_empty else bool(text) for text in given]
        lengths = np.diff(offsets) * np.array(tokenized, bool)
        ids = gather(ids, offsets[:-1], offsets[:-1] + lengths)
        # The end of a document goes on its last sequence that has any token.
        present = np.flatnonzero(lengths)
        last = present[np.diff(cells[present], append=-1) != 0]
        if self.eod is not None and len(last) == len(lengths):  # the usual case, and much the quickest
            ids, lengths = frame(ids, offsets_of(lengths), None, self.eod)[0], lengths + 1
        elif self.eod is not None:
            ids = np.insert(ids, lengths.cumsum()[last], self.eod)
            lengths[last] += 1
        if self.pad_to > 1:
            # The text grows by at least one id, which may be the eod. The padding goes before that.
            end = int(self.eod is not None)
            extra = self.pad_to - (lengths[last] - end) % self.pad_to - end
            ids = np.insert(ids, np.repeat(lengths.cumsum()[last] - end, extra), self.pad_id)
            lengths[last] += extra
        return self._kept(batch, ids, lengths, cells)

    def _kept(self, batch: RecordBatch, ids: Array, lengths: Array, cells: Array) -> Documents:
        rows, keys = np.divmod(cells, len(self.keys))
        starts = offsets_of(lengths)[:-1]
        totals = np.bincount(cells, lengths, len(batch.rows) * len(self.keys)).reshape(-1, len(self.keys))
        empty = (totals == 0).any(axis=1) if self.keep_empty else (totals == 0).all(axis=1)
        verdicts = {}
        if self.longest:
            overlong = np.unique(rows[lengths >= self.longest])
            verdicts = dict.fromkeys(overlong.tolist(), ("overlong", ""))
            lengths = np.where(np.isin(rows, overlong), 0, lengths)
        # A key with no text has no document in MindSpeed-LLM, even if another key of the record has one.
        listed = self.keep_empty | (totals.reshape(-1)[cells] > 0)
        rows, keys, starts, lengths = rows[listed], keys[listed], starts[listed], lengths[listed]
        ids = gather(ids, starts, starts + lengths)
        documents = as_sequences(batch, ids, offsets_of(lengths), rows, keys)
        if self.keep_empty:
            batch.repaired["empty_document"] += int(empty.sum())
        else:
            verdicts |= dict.fromkeys(np.flatnonzero(empty).tolist(), ("empty", ""))
        batch.reject(verdicts)
        return documents

    def export(self, shards: Sequence[OwnShard], builders: Sequence[IndexedDatasetBuilder]) -> None:
        string_together(shards, builders, self.partitions)
