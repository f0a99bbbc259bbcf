"""A Mix in Megatron's training loop, for runs that need not keep Megatron's own order.

Of a tensor-parallel group, only the first rank reads samples. The others wait for the tensors that Megatron's
flags promise, so a sample with one key more or less hangs the run or makes the ranks attend differently.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tokenmill.compat.megatron.config import Split
from tokenmill.compat.megatron.gpt import causal_mask
from tokenmill.config.options import flag
from tokenmill.errors import UsageError
from tokenmill.serve.layouts import Batch, View
from tokenmill.serve.mix import Mix
from tokenmill.storage import PathLike

log = logging.getLogger(__name__)

Splits = tuple[View | None, ...]

_SENDS_BOUNDARIES = ("dataloader_inter_document_masking", "sft")
_NEEDS_BOUNDARIES = (*_SENDS_BOUNDARIES, "reset_position_ids", "reset_attention_mask", "eod_mask_loss")


class MegatronView(View):
    """Megatron's sampler reads `split` to choose between its training and evaluation batch sizes."""

    def __init__(self, mix: Mix, split: Split, with_mask: bool) -> None:
        super().__init__(mix, "megatron")
        self.split, self._with_mask = split, with_mask

    def __getitem__(self, position: int) -> Batch:
        return self._add_mask(super().__getitem__(position))

    def __getitems__(self, positions: Sequence[int]) -> list[Batch]:
        return [self._add_mask(sample) for sample in super().__getitems__(positions)]

    def _add_mask(self, sample: Batch) -> Batch:
        # Preference pairs have other keys, and need a training loop of their own.
        if not self._with_mask or "tokens" not in sample:
            return sample
        hidden = causal_mask(self.mix.seq_len)
        if self.mix.boundaries:
            places = np.arange(self.mix.seq_len)
            document_starts = places - sample["position_ids"]
            hidden = hidden | (places < document_starts[:, None])
        return sample | {"attention_mask": hidden}


def _running_args() -> Any:
    """The flags of the Megatron-LM that runs in this process, if one does."""
    if training := sys.modules.get("megatron.training"):
        with suppress(AssertionError):  # it is imported, but has not parsed its flags
            return training.get_args()
    return None


def _check_flags(mix: Mix, split: Split, args: Any) -> None:
    """A flag that this version of Megatron lacks counts as not given."""
    what = f"The {split.name} mix"
    given = [name for name in _NEEDS_BOUNDARIES if getattr(args, name, False)]
    if mix.has_pairs:
        raise UsageError(
            f"{what} holds preference pairs, which Megatron's loop cannot train on. Use a Loader."
        )
    if getattr(args, "seq_length", mix.seq_len) != mix.seq_len:
        raise UsageError(
            f"{what} has seq_len {mix.seq_len}, but --seq-length is {args.seq_length}. Change one of them."
        )
    if mix.boundaries and not set(given) & set(_SENDS_BOUNDARIES):
        raise UsageError(
            f"{what} keeps documents apart, but Megatron would not tell every rank where they begin. Give "
            "--dataloader-inter-document-masking, or give the mix boundaries=False (and pack=False for chats)."
        )
    if given and not mix.boundaries:
        raise UsageError(
            f"{what} has no boundaries, which {flag(given[0])} needs. "
            "Give the mix boundaries=True, or leave out that flag."
        )
    if "sft" in given and getattr(args, "context_parallel_size", 1) > 1:
        raise UsageError(
            "With --context-parallel-size, --sft needs every chat padded, and a mix does not do that. "
            "Give --dataloader-inter-document-masking in place of --sft."
        )
    if getattr(args, "hybrid_context_parallel", False):
        raise UsageError("A mix cannot serve --hybrid-context-parallel. Leave out that flag.")
    if len(mix.stages) > 1 and getattr(args, "dataloader_type", None) == "cyclic":
        raise UsageError(f"{what} has stages, which Megatron would shuffle. Give --dataloader-type single.")


def _check_length(mix: Mix, size: int) -> None:
    """Epochs give a mix a length of its own, and Megatron's seldom meets it to the sample."""
    if size > len(mix):
        raise UsageError(
            f"Megatron asks for {size:,} samples, but the mix's epochs end at {len(mix):,}. Lower --train-iters "
            "or --train-samples, or raise the epochs."
        )
    if size < len(mix):
        log.warning("Megatron asks for %d of the %d samples that the mix's epochs give.", size, len(mix))


def _expects_mask(mix: Mix, args: Any) -> bool:
    if args is None:  # Megatron's default, which it turns off where it takes boundaries
        return not mix.boundaries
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
        if size and split is Split.train and mix.stages[-1].epochs:
            _check_length(mix, size)
        mix = mix.with_length(size) if size else mix
        flags = _running_args() if args is None else args
        if flags is not None:
            _check_flags(mix, split, flags)
        return MegatronView(mix, split, _expects_mask(mix, flags))

    def provide(sizes: Sequence[int | None], vp_stage: int | None = None) -> Splits:
        return tuple(
            None if given is None else view(given, split, size)
            for given, split, size in zip((train, valid, test), Split, sizes)
        )

    provide.is_distributed = True  # type: ignore[attr-defined]  # every rank makes its own, with no barrier
    return provide
