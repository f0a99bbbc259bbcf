"""MindSpeed-LLM's blend of instruction datasets. Weights set only the order: every sample is served."""

import logging
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tokenmill.compat.greedy import greedy
from tokenmill.compat.megatron.config import Split, get_blend_from_list, special_ids
from tokenmill.compat.mindspeed.mtf import DecoderPackedMTFDataset, get_packed_indexed_dataset
from tokenmill.errors import UsageError

log = logging.getLogger(__name__)


class IndexMap(Sequence[Any]):
    """(dataset, sample) for each position, from two arrays."""

    def __init__(self, datasets: Any, samples: Any) -> None:
        self.datasets, self.samples = datasets, samples

    def __len__(self) -> int:
        return len(self.datasets)

    def __getitem__(self, idx: Any) -> Any:
        if isinstance(idx, slice):
            return list(zip(self.datasets[idx].tolist(), self.samples[idx].tolist()))
        return int(self.datasets[idx]), int(self.samples[idx])


class BlendedMTFDataset:
    """Blends instruction datasets by weight. A dataset may be None, and one with a weight of 0 is left out."""

    def __init__(self, weights: Sequence[float] | None, datasets: Sequence[Any]) -> None:
        self.datasets, self.num_datasets = datasets, len(datasets)
        given = [] if weights is None else list(weights)
        self.weights = given or [len(dataset.mtf_dataset) if dataset else 1 for dataset in datasets]
        in_range = all(0 <= weight < math.inf for weight in self.weights)
        if len(self.weights) != len(datasets) or not in_range or not any(self.weights):
            raise UsageError(
                f"The {len(datasets)} datasets need a weight each, from 0 up and not all 0: {self.weights}."
            )
        lengths = [
            len(dataset) if dataset and weight else 0 for dataset, weight in zip(datasets, self.weights)
        ]
        self.num_samples = sum(lengths)
        # Added one by one, since sum() rounds differently from Python 3.12 on. Reversed, so ties go to the last.
        shares = np.array(self.weights, np.float64)[::-1] / [*accumulate(self.weights)][-1]
        chosen, samples = greedy(shares, self.num_samples, lengths[::-1], first_step=0.0)
        self.dataset_index_map = IndexMap(len(datasets) - 1 - chosen, samples)

    def __len__(self) -> int:
        return self.num_samples

    def __getitem__(self, idx: int) -> dict[str, Any]:
        dataset, sample = self.dataset_index_map[idx]
        return {"dataset_id": dataset, **self.datasets[dataset][sample]}


def split_edges(splits_string: str, count: int) -> list[int]:
    """Megatron's older rule, except that a split with no share never gets a record."""
    try:
        shares = [*map(float, splits_string.split("," if "," in splits_string else "/")), 0.0, 0.0][:3]
    except ValueError:
        shares = [0.0]
    if not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise UsageError(f"A split is up to three numbers, such as 98,2,0, not {splits_string!r}.")
    total = [*accumulate(shares)][-1]
    edges = list(accumulate(round(share / total * count) for share in shares))
    moved = [0]
    for share, edge in zip(shares, edges):
        moved.append(max(edge - (edges[-1] - count), moved[-1]) if share else moved[-1])
    return moved


def build_blended_mtf_dataset(
    data_prefix: Sequence[str] | str,
    splits_string: str,
    seq_length: int,
    train_valid_test_num_samples: Sequence[int],
    seed: int,
    *,
    args: Any = None,
    tokenizer: Any = None,
) -> tuple[BlendedMTFDataset | None, ...]:
    """The train, valid and test blends, with None for a split that no dataset has.

    `tokenizer` is a name, or an object with `pad` and `eos`. By default it is `args.tokenizer_name_or_path`.
    """
    words = [data_prefix] if isinstance(data_prefix, str) else [str(word) for word in data_prefix]
    paths, weights = get_blend_from_list(words[0].split(",") if len(words) == 1 else words) or ([], None)
    ids = special_ids(getattr(args, "tokenizer_name_or_path", None) if tokenizer is None else tokenizer)
    pad, eos = getattr(ids, "pad", None), getattr(ids, "eos", None)
    splits: list[list[Any]] = [[], [], []]
    for path in paths:
        count = len(next(iter(get_packed_indexed_dataset(path).values())))
        ranges = pairwise(split_edges(splits_string, count))
        for split, size, (first, last) in zip(Split, train_valid_test_num_samples, ranges):
            own = (split.name, path, np.arange(first, last), size, seq_length, pad, eos, seed)
            splits[split.value].append(DecoderPackedMTFDataset(*own, args=args) if last > first else None)
    for split, datasets in zip(Split, splits):
        if None in datasets and any(datasets):
            log.warning("%s is too small to have a %s split.", paths[datasets.index(None)], split.name)
    return tuple(
        BlendedMTFDataset(weights, each) if any(d is not None for d in each) else None for each in splits
    )
