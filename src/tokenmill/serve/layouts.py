"""Batches as each trainer takes them.

A dataset cannot see its sampler, only the positions that it is asked for.

None input_ids, targets (shifted) and source; with boundaries position_ids, cu_seqlens, max_seqlen "hf"
input_ids and unshifted labels; with boundaries, one flattened row, seq_idx and FlashAttention's arguments
"padded" input_ids, unshifted labels and attention_mask; one chat a row, padded to the longest in the batch
"megatron" tokens, shifted labels, loss_mask and position_ids; with boundaries cu_seqlens for each row

With align and boundaries, None and "megatron" follow Transformer Engine: cu_seqlens adds up the documents'
own lengths, and cu_seqlens_padded says where they begin. transformers has one form, so to it the padding is
untrained text.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.errors import UsageError, choices, install_advice
from tokenmill.serve import buffers
from tokenmill.serve.schedule import Schedule
from tokenmill.serve.fetching import Fetch
from tokenmill.serve.rows import SIDES, UNTRAINED
from tokenmill.values import switch

log = logging.getLogger(__name__)


class ShuffleWatch:
    """Warns once. Positions that are read in order only rise, on any rank or worker, until the next epoch."""

    def __init__(self, stage_starts: Sequence[int]) -> None:
        self._stage_starts = stage_starts
        self._watching = len(stage_starts) > 1
        self._last = -1
        self._lowest: int | None = None

    def see(self, positions: Sequence[int]) -> None:
        if self._watching and not all(map(self._follows, positions)):
            self._watching = False
            log.warning(
                "The mix has %d stages, but its samples are being read out of order, which shuffles the stages "
                'together. Give the transformers Trainer train_sampling_strategy="sequential", or a DataLoader '
                "shuffle=False.",
                len(self._stage_starts),
            )

    def _follows(self, position: int) -> bool:
        lowest = position if self._lowest is None else self._lowest
        new_epoch = self._last >= self._stage_starts[-1] and position <= lowest
        follows = position >= self._last or new_epoch
        self._last, self._lowest = position, min(lowest, position)
        return follows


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
    labels, mask = buffers.empty(inputs.shape, np.int64), buffers.empty(inputs.shape, np.float32)
    np.multiply(batch["targets"], trained, out=labels)
    mask[:] = trained
    laid = {"tokens": inputs, "labels": labels, "loss_mask": mask}
    if (positions := batch.get("position_ids")) is None:
        positions = buffers.empty(inputs.shape, np.int64)
        positions[:] = np.arange(length)
        return laid | {"position_ids": positions}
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


def join(batch: Batch) -> Batch:
    """Settle what belongs to a batch as a whole: its width, or where its documents begin over all rows."""
    if "tokens" in batch or "chosen_tokens" in batch:
        return batch
    if masks := [rows for key, rows in batch.items() if key.endswith("attention_mask")]:
        return _trimmed(batch, masks)
    if "position_ids" not in batch or "cu_seqlens" in batch:
        return batch
    positions = batch["position_ids"].reshape(-1)
    bounds = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
    longest = int(np.diff(bounds).max())
    if "targets" in batch:
        padding = batch["align_padding"].reshape(-1) if "align_padding" in batch else None
        return batch | _both_forms(bounds, padding) | {"max_seqlen": longest}
    flat = {key: rows if key == _SOURCE_IDS else rows.reshape(1, -1) for key, rows in batch.items()}
    return flat | {
        # Convolution and Mamba layers keep documents apart by this, and not by their positions.
        "seq_idx": np.repeat(np.arange(len(bounds) - 1, dtype=np.int32), np.diff(bounds))[None],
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


class View:
    """A mix in a layout. `mix` is the one that is served, which for "padded" does not pack its chats."""

    def __init__(self, mix: Schedule, layout: str | None, *, with_source: bool = False) -> None:
        if layout is not None and layout not in _LAYOUTS:
            raise UsageError(f"There is no layout {layout!r}. {choices(str(layout), _LAYOUTS)}")
        self._layout = layout
        self._with_source = switch(with_source, "with_source")
        self.mix = mix.unpacked() if self._layout == "padded" else mix
        self._watch = ShuffleWatch([stage.start for stage in self.mix.stages])

    def gather(
        self,
        sources: Sequence[int],
        samples: Sequence[int],
        seq_len: int | None = None,
        fetch: Fetch | None = None,
    ) -> Batch:
        """The rows of `Mix.gather` in this layout. `join` makes a batch of them."""
        batch = self.mix.gather(sources, samples, seq_len, fetch)
        if self._layout == "padded":
            sides = SIDES if self.mix.has_pairs else ("",)
            # A row of padding shows one token, because attention over none is not a number.
            lengths = [
                self.mix.filled(source, sample, seq_len) if source >= 0 else [1] * len(sides)
                for source, sample in zip(sources, samples)
            ]
            batch |= {side + "length": own for side, own in zip(sides, np.array(lengths).T)}
        laid = batch if self._layout is None else _by_side(_LAYOUTS[self._layout], batch)
        return laid | {_SOURCE_IDS: batch["source"]} if self._with_source else laid

    def __len__(self) -> int:
        return len(self.mix)

    def __getitem__(self, position: int) -> Batch:
        source, sample = self.mix.locate(position)
        return {
            key: rows[0]
            for key, rows in self.gather([source], [sample], self.mix.seq_len_at(position)).items()
        }

    def __getitems__(self, positions: Sequence[int]) -> list[Batch]:
        """torch's DataLoader fetches a whole batch through this."""
        self._watch.see(positions)
        batch = self.gather(*self.mix.locate_all(positions), self.mix.common_seq_len(positions))
        return [dict(zip(batch, values)) for values in zip(*batch.values())]
