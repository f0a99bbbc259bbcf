"""A Mix in Megatron's training loop, for runs that need not keep Megatron's own order.

Of a tensor-parallel group, only the first rank reads samples. The others wait for the tensors that Megatron's
flags promise, so a sample with one key more or less hangs the run or makes the ranks attend differently.
"""

import logging
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from tokenmill.compat.megatron.config import Split
from tokenmill.compat.megatron.gpt import causal_mask
from tokenmill.errors import UsageError
from tokenmill.options import flag
from tokenmill.serve.layouts import Batch
from tokenmill.serve.mix import Mix, View, schedule_of
from tokenmill.serve.schedule import Schedule
from tokenmill.serve.steps import Ramp, parse_ramp
from tokenmill.values import PathLike

log = logging.getLogger(__name__)

Splits = tuple[View | None, ...]

_SENDS_BOUNDARIES = ("dataloader_inter_document_masking", "sft")
_NEEDS_BOUNDARIES = (*_SENDS_BOUNDARIES, "reset_position_ids", "reset_attention_mask", "eod_mask_loss")


class MegatronView(View):
    """Megatron's sampler reads `split` to choose between its training and evaluation batch sizes."""

    def __init__(self, mix: Mix, split: Split, with_mask: bool) -> None:
        super().__init__(mix, "megatron")
        self.split, self._with_mask = split, with_mask

    def _samples(self, positions: Sequence[int]) -> list[Batch]:
        return [self._adapt(sample) for sample in super()._samples(positions)]

    def _adapt(self, sample: Batch) -> Batch:
        # Megatron's own SFT dataset also counts the padding in cu_seqlens. Its loop needs that list to end at the
        # sequence length, and without context parallelism it sends no other list to the other ranks.
        if "cu_seqlens_padded" in sample:
            sample["cu_seqlens"] = sample.pop("cu_seqlens_padded")
        # Preference pairs have other keys, and need a training loop of their own.
        if not self._with_mask or "tokens" not in sample:
            return sample
        seq_len = len(sample["tokens"])
        hidden = causal_mask(seq_len)
        if self._schedule.boundaries:
            places = np.arange(seq_len)
            document_starts = places - sample["position_ids"]
            hidden = hidden | (places < document_starts[:, None])
        return sample | {"attention_mask": hidden}


def _running_args() -> Any:
    """The flags of the Megatron-LM that runs in this process, if one does."""
    if training := sys.modules.get("megatron.training"):
        with suppress(AssertionError):  # it is imported, but has not parsed its flags
            return training.get_args()
    return None


def _check_seq_len(schedule: Schedule, what: str, consumed: int, args: Any) -> None:
    """Megatron has one length from its start to its end, but may go on from a checkpoint with another."""
    position = min(consumed, len(schedule) - 1)
    seq_len, limit = schedule.seq_len_at(position), next(at for at in schedule.length_limits if at > position)
    if getattr(args, "seq_length", seq_len) != seq_len:
        where = f" at sample {position:,}" if len(schedule.length_limits) > 1 else ""
        raise UsageError(
            f"{what} has seq_len {seq_len}{where}, but --seq-length is {args.seq_length}. Change one of them."
        )
    if limit < len(schedule):
        later = schedule.seq_len_at(limit)
        raise UsageError(
            f"{what} goes from seq_len {seq_len} to {later} at sample {limit:,}, and Megatron keeps one length. Make "
            f"a step end there, stop with --train-samples {limit}, and resume with --seq-length {later}."
        )


def _changes(ramp: Ramp) -> Ramp:
    """A ramp without the steps that keep the size."""
    return dict(next(run) for _, run in groupby(ramp.items(), itemgetter(1)))


def _ramp_of(schedule: str, seq_length: int) -> Ramp:
    """Megatron's schedule counts tokens. A size holds from the first step that begins at its threshold or later."""
    ramp: Ramp = {}
    step = position = 0
    for tokens, size in parse_ramp(schedule, "--step-batch-size-schedule").items():
        if ramp:
            steps = max(-((position - tokens // seq_length) // ramp[step]), 0)
            step, position = step + steps, position + steps * ramp[step]
        ramp[step] = size
    return ramp


def _check_global_batch(ramp: Ramp, seq_length: int, args: Any) -> None:
    """Megatron makes the batches, so under another ramp its steps would not be those of `tokenmill mix`."""
    if schedule := getattr(args, "step_batch_size_schedule", None):
        theirs = _ramp_of(schedule, seq_length)
    elif size := getattr(args, "global_batch_size", None):
        theirs = {0: size}
    else:
        return
    ramp = _changes(ramp)
    if ramp == _changes(theirs) and not getattr(args, "rampup_batch_size", None):
        return
    starts = accumulate(((stop - start) * ramp[start] for start, stop in pairwise(ramp)), initial=0)
    wanted = " ".join(f"{start * seq_length}:{size}" for start, size in zip(starts, ramp.values()))
    advice = f'--step-batch-size-schedule "{wanted}"' if len(ramp) > 1 else f"--global-batch-size {ramp[0]}"
    raise UsageError(
        f"The train mix has global_batch {ramp}, and Megatron's flags give other batches. Give {advice} and no "
        "other flag for the global batch, or take global_batch out of the mix."
    )


def _check_flags(schedule: Schedule, split: Split, args: Any) -> None:
    """A flag that this version of Megatron lacks counts as not given."""
    what = f"The {split.name} mix"
    given = [name for name in _NEEDS_BOUNDARIES if getattr(args, name, False)]
    if schedule.has_pairs:
        raise UsageError(
            f"{what} holds preference pairs, which Megatron's loop cannot train on. Use a Loader."
        )
    is_train = split is Split.train
    _check_seq_len(schedule, what, getattr(args, "consumed_train_samples", 0) if is_train else 0, args)
    if is_train and schedule.global_batch:
        _check_global_batch(schedule.global_batch, getattr(args, "seq_length", schedule.seq_len), args)
    if schedule.boundaries and not set(given) & set(_SENDS_BOUNDARIES):
        raise UsageError(
            f"{what} keeps documents apart, but Megatron would not tell every rank where they begin. Give "
            "--dataloader-inter-document-masking, or give the mix boundaries=False (and pack=False for chats)."
        )
    if given and not schedule.boundaries:
        raise UsageError(
            f"{what} has no boundaries, which {flag(given[0])} needs. "
            "Give the mix boundaries=True, or leave out that flag."
        )
    # --sft cuts each document into this many chunks. The other flag cuts whole rows, and needs no padding.
    chunks = 2 * getattr(args, "context_parallel_size", 1)
    if "sft" in given and chunks > 2 and schedule.align % chunks:
        raise UsageError(
            f"With --context-parallel-size {chunks // 2}, --sft needs every document padded to a multiple of "
            f'{chunks}. Give the mix align={math.lcm(schedule.align, chunks)} (and pack="fit" for text), or give '
            "--dataloader-inter-document-masking in place of --sft."
        )
    if getattr(args, "hybrid_context_parallel", False):
        raise UsageError("A mix cannot serve --hybrid-context-parallel. Leave out that flag.")
    if len(schedule.stages) > 1 and getattr(args, "dataloader_type", None) == "cyclic":
        raise UsageError(f"{what} has stages, which Megatron would shuffle. Give --dataloader-type single.")


def _check_length(schedule: Schedule, size: int) -> None:
    """Epochs give a mix a length of its own, and Megatron's seldom meets it to the sample."""
    if size > len(schedule):
        raise UsageError(
            f"Megatron asks for {size:,} samples, but the mix's epochs end at {len(schedule):,}. Lower --train-iters "
            "or --train-samples, or raise the epochs."
        )
    if size < len(schedule):
        log.warning("Megatron asks for %d of the %d samples that the mix's epochs give.", size, len(schedule))


def _expects_mask(schedule: Schedule, args: Any) -> bool:
    if args is None:  # Megatron's default, which it turns off where it takes boundaries
        return not schedule.boundaries
    # A mask grows with the square of the length, and a lone rank does without it.
    alone = getattr(args, "tensor_model_parallel_size", None) == 1
    return not alone and getattr(args, "create_attention_mask_in_dataloader", True)


def mix_provider(
    train: Mix | PathLike,
    valid: Mix | PathLike | None = None,
    test: Mix | PathLike | None = None,
    *,
    args: Any = None,
) -> Callable[..., Splits]:
    """What `pretrain` takes as its dataset provider. Each split is a Mix or a mix file, and gets the length that
    Megatron asks for. Use `--dataloader-type single`, since a Mix is already shuffled.

    The samples follow Megatron-LM's flags, and a flag that a mix cannot honour is refused. In a loop of your own
    over Megatron-Core, `args` stands for those flags.
    """

    def view(given: Mix | PathLike, split: Split, size: int | None) -> View:
        # The training mix's own file, given again, can only mean its validation split.
        held_out = "val" if split is not Split.train and given == train else None
        mix = given if isinstance(given, Mix) else Mix.load(given, split=held_out)
        if size and split is Split.train and schedule_of(mix).stages[-1].epochs:
            _check_length(schedule_of(mix), size)
        mix = mix.with_length(size) if size else mix
        flags = _running_args() if args is None else args
        if flags is not None:
            _check_flags(schedule_of(mix), split, flags)
        return MegatronView(mix, split, _expects_mask(schedule_of(mix), flags))

    def provide(sizes: Sequence[int | None], vp_stage: int | None = None) -> Splits:
        return tuple(
            None if given is None else view(given, split, size)
            for given, split, size in zip((train, valid, test), Split, sizes)
        )

    provide.is_distributed = True  # type: ignore[attr-defined]  # every rank makes its own, with no barrier
    return provide
