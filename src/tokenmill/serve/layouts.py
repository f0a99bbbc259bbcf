"""Batches as each trainer takes them.

- With no layout: input_ids, shifted targets and source. Boundaries add position_ids, cu_seqlens and max_seqlen.
- "hf": input_ids and unshifted labels. With boundaries, one flat row, seq_idx and FlashAttention's arguments.
- "padded": input_ids, unshifted labels and attention_mask. A row is one chat, padded to the longest in the batch.
- "megatron": tokens, shifted labels, loss_mask and position_ids. Boundaries add cu_seqlens for each row.

With align and boundaries, the first and the last follow Transformer Engine: cu_seqlens adds up the documents'
own lengths, and cu_seqlens_padded says where they begin. transformers has one form, so to it the padding is
untrained text.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.errors import UsageError, choices, install_advice
from tokenmill.serve.batch import NO_SOURCE, SIDES, UNTRAINED, BatchPlan
from tokenmill.serve.schedule import Schedule
from tokenmill.values import switch

Batch = dict[str, Any]
_SOURCE_IDS = "source_ids"  # a key named "source" would clash with an argument of the loss in transformers


def _hf(batch: Batch) -> Batch:
    inputs, targets = batch["input_ids"], batch["targets"]
    labels = np.empty_like(inputs)
    labels[..., 1:] = targets[..., :-1]
    if "position_ids" in batch:  # flattened, a row's first id would be a target for the row before
        labels[..., 0] = UNTRAINED
        return {"input_ids": inputs, "labels": labels, "position_ids": batch["position_ids"]}
    labels[..., 0] = np.where(targets[..., 0] == UNTRAINED, UNTRAINED, inputs[..., 0])
    return {"input_ids": inputs, "labels": labels}


def _padded(batch: Batch) -> Batch:
    real = np.arange(batch["input_ids"].shape[-1]) < batch["length"][..., None]
    return _hf(batch) | {"attention_mask": real.astype(np.int64)}


def _both_forms(bounds: Array, padding: Array | None) -> Batch:
    """`bounds` are places along the last axis of `padding`, which is true where a document was padded to align it."""
    if padding is None:
        return {"cu_seqlens": bounds}
    before = np.zeros((*padding.shape[:-1], padding.shape[-1] + 1), np.int32)
    padding.cumsum(-1, out=before[..., 1:])
    return {"cu_seqlens": bounds - np.take_along_axis(before, bounds, -1), "cu_seqlens_padded": bounds}


def _megatron(batch: Batch) -> Batch:
    inputs, trained = batch["input_ids"], batch["targets"] != UNTRAINED
    length = inputs.shape[-1]
    laid = {"tokens": inputs, "labels": batch["targets"], "loss_mask": trained.astype(np.float32)}
    laid["labels"] *= trained
    if (positions := batch.get("position_ids")) is None:
        return laid | {"position_ids": np.broadcast_to(np.arange(length), inputs.shape).copy()}
    # Megatron fills the list out with the sequence length, so that samples stack.
    bounds = np.full((*inputs.shape[:-1], length + 1), length, np.int32)
    for row, into in zip(positions.reshape(-1, length), bounds.reshape(-1, length + 1)):
        starts = np.flatnonzero(row == 0)
        into[: len(starts)] = starts
    return laid | {
        "position_ids": positions,
        **_both_forms(bounds, batch.get("align_padding")),
        "max_seqlen": (positions.max(-1) + 1).astype(np.int32),
    }


_LAYOUTS: dict[str, Callable[[Batch], Batch]] = {"hf": _hf, "padded": _padded, "megatron": _megatron}


def _by_side(lay_out: Callable[[Batch], Batch], batch: Batch) -> Batch:
    """Apply a layout to a batch, or to each side of a batch of pairs."""
    if "input_ids" in batch:
        return lay_out(batch)
    halves = (
        {key.removeprefix(side): rows for key, rows in batch.items() if key.startswith(side)}
        for side in SIDES
    )
    return {side + key: rows for side, half in zip(SIDES, halves) for key, rows in lay_out(half).items()}


def _trimmed(batch: Batch, masks: list[Array]) -> Batch:
    """Cut off the padding that every row has. Both sides of pairs get one width, so that they stack."""
    longest = max(int(mask.sum(-1).max()) for mask in masks)
    return {key: rows if key == _SOURCE_IDS else rows[:, :longest].copy() for key, rows in batch.items()}


def join(batch: Batch, known_bounds: list[int] | None = None) -> Batch:
    """Settle what belongs to a batch as a whole: its width, or where its documents begin over all rows."""
    if "tokens" in batch or "chosen_tokens" in batch:
        return batch
    if masks := [rows for key, rows in batch.items() if key.endswith("attention_mask")]:
        return _trimmed(batch, masks)
    if "position_ids" not in batch or "cu_seqlens" in batch:
        return batch
    if known_bounds is None:
        positions = batch["position_ids"].reshape(-1)
        bounds = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
    else:
        bounds = np.array(known_bounds, np.int32)
    lengths = bounds[1:] - bounds[:-1]
    longest = int(lengths.max())
    if "targets" in batch:
        padding = batch["align_padding"].reshape(-1) if "align_padding" in batch else None
        return batch | _both_forms(bounds, padding) | {"max_seqlen": longest}
    flat = {key: rows if key == _SOURCE_IDS else rows.reshape(1, -1) for key, rows in batch.items()}
    return flat | {
        # Convolution and Mamba layers keep documents apart by this, and not by their positions.
        "seq_idx": np.repeat(np.arange(len(bounds) - 1, dtype=np.int32), lengths)[None],
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,  # with its cache on, as by default, a model attends across the boundaries
    }


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise UsageError(f"Tensors need PyTorch. {install_advice('torch')}") from None
    return torch


def as_tensors(batch: Batch, convert: Callable[[Any], Any] = lambda tensor: tensor) -> Batch:
    wrap = import_torch().from_numpy
    return {
        key: convert(wrap(value)) if isinstance(value, np.ndarray) else value for key, value in batch.items()
    }


def collate(samples: Sequence[Mapping[str, Any]]) -> Batch:
    """Samples of a Mix, or of a view of one, as the batch of torch tensors that a Loader would give."""
    return as_tensors(join({key: np.stack([sample[key] for sample in samples]) for key in samples[0]}))


class Layout:
    """Reads batches in a layout. `schedule` is the one that is served, which for "padded" does not pack its chats."""

    def __init__(self, schedule: Schedule, name: str | None, with_source: bool = False) -> None:
        if name is not None and name not in _LAYOUTS:
            raise UsageError(f"There is no layout {name!r}. {choices(str(name), _LAYOUTS)}")
        self._name, self._with_source = name, switch(with_source, "with_source")
        self.schedule = schedule.unpacked() if name == "padded" else schedule

    def read(self, plan: BatchPlan) -> Batch:
        """A row for each sample. `join` makes a batch of them."""
        batch, _ = self.schedule.read(plan)
        return self._lay_out(plan, batch)

    def read_joined(self, plan: BatchPlan) -> Batch:
        """As `join` of `read`, but it need not search for the documents' starts."""
        batch, bounds = self.schedule.read(plan)
        return join(self._lay_out(plan, batch), bounds)

    def _lay_out(self, plan: BatchPlan, batch: Batch) -> Batch:
        if self._name == "padded":
            sides = self.schedule.sides
            # A row of padding shows one token, because attention over none is not a number.
            lengths = [
                [1] * len(sides)
                if source == NO_SOURCE
                else self.schedule.filled(source, sample, plan.seq_len)
                for source, sample in zip(plan.sources, plan.samples)
            ]
            batch |= {side + "length": own for side, own in zip(sides, np.array(lengths).T)}
        laid = batch if self._name is None else _by_side(_LAYOUTS[self._name], batch)
        return laid | {_SOURCE_IDS: batch["source"]} if self._with_source else laid


def _hf_samples(schedule: Schedule) -> Iterator[tuple[Batch, list[int]]]:
    """Each sample in the "hf" layout, and how much of each of its rows is filled."""
    layout = Layout(schedule, "hf")
    for position in range(len(schedule)):
        plan = schedule.plan([position])
        sample = {key: rows[0] for key, rows in layout.read(plan).items()}
        yield sample, schedule.filled(plan.sources[0], plan.samples[0], plan.seq_len)


def _pair_rows(schedule: Schedule) -> Iterator[dict[str, list[int]]]:
    from tokenmill.dataset.hf import PAIR_COLUMNS, prompt_length

    for sample, lengths in _hf_samples(schedule):
        chosen, rejected = (
            (sample[side + "input_ids"][:length], sample[side + "labels"][:length] != UNTRAINED)
            for side, length in zip(SIDES, lengths)
        )
        prompt = prompt_length(*chosen, *rejected)
        parts = chosen[0][:prompt], chosen[0][prompt:], rejected[0][prompt:]
        yield {name: ids.tolist() for name, ids in zip(PAIR_COLUMNS, parts)}


def _document_rows(schedule: Schedule) -> Iterator[dict[str, list[int]]]:
    """What a sample keeps apart by its boundaries becomes separate rows, and the padding at its end is left out."""
    for sample, [length] in _hf_samples(schedule):
        starts = np.flatnonzero(sample["position_ids"][:length] == 0).tolist() if schedule.boundaries else [0]
        for start, stop in pairwise([*starts, length]):
            yield {name: sample[name][start:stop].tolist() for name in ("input_ids", "labels")}


def to_hf(schedule: Schedule) -> Any:
    """A stream for the `datasets` library, which stores nothing and which no trainer shuffles."""
    # This imports pyarrow, which serving does not otherwise need.
    from tokenmill.dataset.hf import CHAT_COLUMNS, PAIR_COLUMNS, import_datasets, schema_of

    if schedule.has_pairs and schedule.align > 1:
        raise UsageError(
            "to_hf() gives pairs no labels, so the padding of align would be trained on. Leave out align, or use "
            'a Loader or mix.view("padded").'
        )
    datasets = import_datasets()
    rows, columns = (_pair_rows, PAIR_COLUMNS) if schedule.has_pairs else (_document_rows, CHAT_COLUMNS)
    features = datasets.Features.from_arrow_schema(schema_of(columns))
    return datasets.IterableDataset.from_generator(rows, features=features, gen_kwargs={"schedule": schedule})
