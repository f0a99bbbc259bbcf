"""MindSpeed-LLM's instruction and pairwise handlers: ids, unshifted labels, truncation and packing."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tokenmill.builder.encode.batch import RecordBatch
from tokenmill.chat.messages import BadChat
from tokenmill.compat.megatron.indexed import IndexedDatasetBuilder
from tokenmill.compat.mindspeed.datasets import fit, fit_in_proportion, knapsacks
from tokenmill.compat.mindspeed.records import ExampleReader
from tokenmill.compat.mindspeed.templates import Fragment, PromptTemplate, Renderer
from tokenmill.compat.preprocess import Handler, as_sequences, encode_all, string_together
from tokenmill.core.arrays import Array, Documents, offsets_of
from tokenmill.errors import UsageError
from tokenmill.serve.batch import UNTRAINED
from tokenmill.shards.reader import OwnShard

_NO_LIMIT = 100_000
_NEWER_CUT = ("qwen3", "qwen_lf", "deepseek4")
_KEYS = ("input_ids", "attention_mask", "labels")
_PAIR_KEYS = ("chosen_input_ids", "chosen_labels", "rejected_input_ids", "rejected_labels")


class InstructionFlags(NamedTuple):
    pairwise: bool
    seq_length: int | None
    pack: bool
    neat_pack: bool
    n_subs: int
    append_eod: bool
    eos: int
    pad: int


def _joined(parts: Sequence[Any]) -> Array:
    return np.concatenate([np.empty(0, np.int32), *parts], dtype=np.int32, casting="unsafe")


class Instructions(Handler):
    dtype = "int32"
    advice: ClassVar = {
        "no_answer": "no answer, so left out, as in the original.",
        "out_of_turn": "left out, as in the original: turns must alternate, user first, and end with an answer.",
        "field_absent": "a field named in --map-keys is absent, so taken as empty. Check its spelling.",
        "overlong": "dropped, as in the original, for reaching --seq-length. Raise it to keep them.",
        "truncated": "cut short, as in the original. Raise --seq-length to keep them whole.",
        "call_lost": "a function call comes out empty, as in the original. Write it as one JSON object, or use qwen3.",
        "tools_lost": "the tools are left out, as in the original. Each needs a name and parameters.properties.",
        "idx_replaced": "{{idx}} in a message becomes a number, as in the original. `tokenmill build` keeps it.",
    }

    def __init__(
        self, records: ExampleReader, template: PromptTemplate, renderer: Renderer, settings: InstructionFlags
    ) -> None:
        self._records, self._template, self._renderer, self._settings = records, template, renderer, settings
        keys = _PAIR_KEYS if settings.pairwise else _KEYS
        self.names = [f"packed_{key}_document" for key in keys]
        self.fields: tuple[str, ...] | None = None
        self.required = records.fields

    def extract(self, batch: RecordBatch) -> None:
        verdicts = {}
        for number, row in enumerate(batch.rows):
            damage: Counter[str] = Counter()
            try:
                example = self._records.read(row)
                damage["field_absent"] = any(name not in row for name in self._records.optional)
                sides = [self._renderer.render(example, answer, damage) for answer in example.answers]
                batch.rows[number] = sides
                batch.repaired.update(damage)
            except BadChat as error:
                verdicts[number] = error.reason, error.problem
        batch.reject(verdicts)

    def _pair(self, chosen: list[Array], rejected: list[Array]) -> list[Array]:
        prompt = _joined(chosen[:-1])
        end = [self._settings.eos] if self._template.efficient_eos else []
        starts = prompt, np.full(len(prompt), UNTRAINED)
        return [_joined([start, side[-1], end]) for side in (chosen, rejected) for start in starts]

    def _instruction(self, messages: list[Array], batch: RecordBatch) -> list[Array]:
        settings, newer = self._settings, self._template.name in _NEWER_CUT
        limit = settings.seq_length or _NO_LIMIT
        budget, ids, labels = limit - 1 if newer else limit, [], []  # type: ignore[var-annotated]
        for source, target in zip(messages[::2], messages[1::2]):
            if budget <= 0:
                break
            kept = (fit if newer else fit_in_proportion)(len(source), len(target), budget)
            budget -= sum(kept)
            if settings.neat_pack:
                kept = fit(*kept, limit - 1)
            hidden = np.full(kept[0], UNTRAINED)
            if ids and self._template.efficient_eos:  # the turn before ends where this one begins
                hidden[:1] = settings.eos
            ids += [source[: kept[0]], target[: kept[1]]]
            labels += [hidden, target[: kept[1]]]
        cut = sum(map(len, ids)) < sum(map(len, messages))
        end = [settings.eos for wanted in (self._template.efficient_eos, settings.append_eod) if wanted]
        joined, labelled = _joined([*ids, end]), _joined([*labels, end])
        if settings.neat_pack and len(joined) >= limit:
            joined, labelled, cut = joined[: limit - 1], labelled[: limit - 1], True
        batch.repaired["truncated"] += cut and len(joined) < (settings.seq_length or len(joined) + 1)
        return [joined, np.ones(len(joined), np.int32), labelled]

    def encode(self, batch: RecordBatch) -> Documents:
        # Most fragments are the template's own, so each distinct text is encoded once.
        texts: dict[str, int] = {}
        for number, row in enumerate(batch.rows):
            for message in chain.from_iterable(row):
                texts.update({fragment: number for fragment in message if isinstance(fragment, str)})
        ids, offsets = encode_all(self.encoder(), list(texts), list(texts.values()))
        encoded: dict[Any, Any] = dict(zip(texts, np.split(ids, offsets[1:-1])))

        def message_ids(message: list[Fragment]) -> Array:
            return _joined([encoded.get(fragment, [fragment]) for fragment in message])

        sequences: list[Array] = []
        overlong = {}
        for number, row in enumerate(batch.rows):
            sides = [[message_ids(message) for message in side] for side in row]
            arrays = self._pair(*sides) if self._settings.pairwise else self._instruction(sides[0], batch)
            if self._settings.seq_length and max(map(len, arrays)) >= self._settings.seq_length:
                overlong[number] = "overlong", ""
                arrays = [array[:0] for array in arrays]
            sequences += arrays
        rows, keys = np.divmod(np.arange(len(sequences)), len(self.names))
        offsets = offsets_of([len(each) for each in sequences])
        documents = as_sequences(batch, _joined(sequences), offsets, rows, keys)
        batch.reject(overlong)  # Each still leaves an empty document, as in the original.
        return documents

    def export(self, shards: Sequence[OwnShard], builders: Sequence[IndexedDatasetBuilder]) -> None:
        settings = self._settings
        if not settings.pack:
            return string_together(shards, builders)
        assert settings.seq_length
        # A record is three sequences of one length, side by side in one shard.
        places = [(shard, shard.offsets(0, shard.documents)[:: len(_KEYS)].tolist()) for shard in shards]
        records = [(shard, start, stop) for shard, bounds in places for start, stop in pairwise(bounds)]
        run = len(records) // settings.n_subs
        if not run:
            raise UsageError(
                f"--n-subs is {settings.n_subs}, but there are only {len(records)} records. Lower it."
            )
        padding = np.array([[settings.pad], [not settings.neat_pack], [UNTRAINED]], np.int32)
        for first in range(0, len(records), run):
            own = records[first : first + run]
            sizes = [(stop - start) // len(_KEYS) for _, start, stop in own]
            lengths = {number: size for number, size in enumerate(sizes) if size}
            for members in knapsacks(lengths, settings.seq_length - 1):
                row, at = np.tile(padding, settings.seq_length), 0
                for place, member in enumerate(members, 1):
                    shard, start, stop = own[member]
                    into = row[:, at : at + lengths[member]]
                    into[:] = shard.ids(start, stop).reshape(len(_KEYS), -1)
                    into[1] = place if settings.neat_pack else 1
                    at += lengths[member]
                for builder, values in zip(builders, row):
                    builder.add_document(values, [len(values)])
