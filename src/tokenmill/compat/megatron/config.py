"""Megatron's dataset configuration: splits, blends, and which id is padding."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.errors import TokenmillError, UsageError

Blend = tuple[list[str], list[float] | None]


class Split(Enum):
    """The three splits of a run."""

    train = 0
    valid = 1
    test = 2

    def __eq__(self, other: object) -> bool:
        """Equal to Megatron's own member too, since that is what its samplers compare a dataset's split with."""
        return isinstance(other, Enum) and type(other).__name__ == "Split" and other.name == self.name

    __hash__ = Enum.__hash__


class SpecialIds(NamedTuple):
    vocab_size: int
    eod: int
    eos: int
    pad: int | None


def special_ids(tokenizer: Any) -> Any:
    """For a name, what the datasets need to know of that tokenizer. Any other object is used as it is."""
    if not isinstance(tokenizer, str):
        return tokenizer
    from tokenmill.tokenizer import resolve

    found = resolve(tokenizer)
    if found.eos_id is None:
        raise TokenmillError(
            f"Tokenizer {tokenizer} does not say what its EOS is. Pass an object with `eos` and `eod`."
        )
    return SpecialIds(found.max_id + 1, found.eos_id, found.eos_id, found.pad_id)


def normalize(weights: Sequence[float] | Array) -> Array:
    """Weights that add up to 1. It uses NumPy's sum, whose rounding decides ties in the blend."""
    array = np.array(weights, np.float64)
    return array / np.sum(array)


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def get_blend_from_list(blend: Sequence[str] | None) -> Blend | None:
    """Prefixes, or weights and prefixes in turn, as --data-path has them."""
    if blend is None:
        return None
    weights = [_number(word) for word in blend[::2]] if len(blend) % 2 == 0 else [None]
    if None not in weights:
        return [prefix.strip() for prefix in blend[1::2]], [weight or 0.0 for weight in weights]
    if any(weight is not None for weight in weights[weights.index(None) :]):
        raise UsageError(f"{list(blend)} has weights for only some prefixes. Give one to each, or to none.")
    return [str(prefix).strip() for prefix in blend], None


def split_matrix(split: str) -> list[tuple[float, float] | None]:
    shares = [_number(word) for word in re.findall(r"[.0-9]+", split)]
    if len(shares) > len(Split) or None in shares or not any(shares):
        raise UsageError(f"A split is up to three numbers, such as 98,2,0, not {split!r}.")
    edges = [0.0, *accumulate(normalize([share or 0.0 for share in [*shares, 0, 0][:3]]).tolist())]
    return [(low, high) if high > low else None for low, high in pairwise(edges)]


@dataclass
class GPTDatasetConfig:
    """What to build, in the original's fields. `tokenizer` may also be a name."""

    random_seed: int
    sequence_length: int
    blend: Blend | None = None
    blend_per_split: list[Blend | None] | None = None
    multiple_validation_sets: bool | None = None
    full_validation: bool | None = None
    split: str | None = None
    split_matrix: list[tuple[float, float] | None] | None = field(init=False, default=None)
    num_dataset_builder_threads: int = 1
    path_to_cache: str | None = None
    mmap_bin_files: bool = True
    mock: bool = field(init=False, default=False)
    tokenizer: Any = None
    mid_level_dataset_surplus: float = 0.005
    allow_ambiguous_pad_tokens: bool | None = False
    reset_position_ids: bool | None = None
    reset_attention_mask: bool | None = None
    eod_mask_loss: bool | None = None
    create_attention_mask: bool = True
    drop_last_partial_validation_sequence: bool = True
    add_extra_token_to_sequence: bool = True
    inter_document_masking: bool = False
    hybrid_context_parallel: bool = False
    # Accepted so that a launcher's call needs no change.
    fast_cache_load: bool = False
    defer_npy_index_mmap: bool = False
    object_storage_cache_path: str | None = None
    s3_cache_path: str | None = None
    data_parallel_size: int = 1
    sequence_parallel_size: int = 0
    context_parallel_size: int | None = None
    sequences_per_dataset: dict[str, int] | None = None

    def __post_init__(self) -> None:
        for name in ("tokenizer", "reset_position_ids", "reset_attention_mask", "eod_mask_loss"):
            if getattr(self, name) is None:
                raise UsageError(f"GPTDatasetConfig needs {name}, which has no default.")
        if self.hybrid_context_parallel or self.sequence_length < 1:
            raise UsageError(
                "sequence_length must be at least 1, and hybrid_context_parallel is not supported."
            )
        self.tokenizer = special_ids(self.tokenizer)
        per_split = self.blend_per_split or []
        if any(per_split):
            if self.blend is not None or self.split is not None or len(per_split) != len(Split):
                raise UsageError("blend_per_split takes three blends, and rules out blend and split.")
        else:
            self.mock = self.blend is None
            self.split = "1,1,1" if self.mock else self.split
            if self.split is None:
                raise UsageError("A blend needs a split, such as 98,2,0.")
            self.split_matrix = split_matrix(self.split)
        for prefixes, weights in filter(None, [self.blend, *per_split]):
            if weights is None:
                continue
            if len(weights) != len(prefixes) or not all(0 < weight < np.inf for weight in weights):
                raise UsageError(f"Each of the prefixes {prefixes} needs a weight above 0, not {weights}.")


def pad_id(config: GPTDatasetConfig) -> int:
    """The padding id. It is -1 if there is none, or if it is also a special token that must be trained."""

    def own(name: str) -> Any:
        try:
            return getattr(config.tokenizer, name)
        except Exception:  # Megatron's tokenizers raise all sorts for a token that they lack
            return None

    named = own("special_tokens_dict") or {"eos_token": own("eos"), "eod_token": own("eod")}
    others = [value for key, value in named.items() if key != "pad_token"]
    pad = own("pad")
    return -1 if pad is None or (pad in others and not config.allow_ambiguous_pad_tokens) else int(pad)
