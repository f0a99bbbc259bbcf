"""Megatron's greedy blend of datasets, and the builder that makes a run's three splits from a configuration.

It is sequential, and its ties depend on floating-point rounding, so it cannot be computed by position. numba
compiles it; without numba the same code runs as plain Python.
"""

import logging
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from tokenmill.compat.megatron.config import Blend, GPTDatasetConfig, Split, normalize
from tokenmill.compat.megatron.gpt import Cached
from tokenmill.core.arrays import Array
from tokenmill.errors import TokenmillError, UsageError, install_advice

log = logging.getLogger(__name__)


_WORTH_COMPILING = 100_000  # steps times datasets

_MOST_DATASETS = 32766


def _draw(weights: Array, limits: Array, first_step: float, datasets: Array, samples: Array) -> None:
    """Ties go to the lowest dataset. One that reaches its limit leaves the contest."""
    counts = np.where(limits > 0, 0.0, np.inf)
    half = len(weights) // 2
    for step in range(len(datasets)):
        scale = float(step) if step else first_step
        best, largest, upper_best, upper_largest = 0, -np.inf, 0, -np.inf
        # The two halves are searched side by side, since each comparison must wait for the one before.
        for dataset in range(len(weights) - half):
            error = weights[dataset] * scale - counts[dataset]
            if error > largest:
                best, largest = dataset, error
            error = weights[dataset + half] * scale - counts[dataset + half]
            if error > upper_largest:
                upper_best, upper_largest = dataset + half, error
        if upper_largest > largest:
            best = upper_best
        datasets[step], samples[step] = best, counts[best]
        counts[best] = counts[best] + 1 if counts[best] + 1 < limits[best] else np.inf


@cache
def _compiled() -> Callable[..., None]:
    try:
        import numba
    except ImportError:
        log.warning("Blending is slow without numba. %s", install_advice("megatron"))
        return _draw
    try:
        return numba.njit(cache=True, nogil=True)(_draw)
    except RuntimeError:  # nowhere to keep the compiled code
        return numba.njit(nogil=True)(_draw)


def greedy(weights: Array, size: int, limits: Sequence[int] | None, first_step: float) -> tuple[Array, Array]:
    """For each step, the dataset and the number of its sample."""
    datasets, samples = np.empty(size, np.int16), np.empty(size, np.int64)
    bounds = np.full(len(weights), np.inf) if limits is None else np.array(limits, np.float64)
    draw = _compiled() if size * len(weights) > _WORTH_COMPILING else _draw
    draw(np.ascontiguousarray(weights, np.float64), bounds, first_step, datasets, samples)
    return datasets, samples


class _Overdrawn(TokenmillError, IndexError):
    """A blend needs more samples than a dataset has. It is an IndexError too, as in the original."""


class BlendedDataset:
    """Draws `size` samples from the datasets by weight.

    Without a size, `weights` are lengths, and each sample is drawn once.
    """

    def __init__(
        self, datasets: Sequence[Any], weights: Sequence[float], size: int | None, config: GPTDatasetConfig
    ) -> None:
        weighted = len(datasets) == len(weights) and all(weight > 0 for weight in weights)
        if not weighted or not 0 < len(datasets) <= _MOST_DATASETS:
            raise UsageError(
                f"A blend takes 1 to {_MOST_DATASETS:,} datasets, each with a weight above 0 and a sample."
            )
        self.datasets, self.size, self.config = datasets, size, config
        self.split = getattr(datasets[0], "index_split", None)
        shares, lengths = normalize(weights), [len(dataset) for dataset in datasets]
        self.weights = list(weights) if size is None else shares.tolist()
        limits = [int(weight) for weight in weights] if size is None else None

        def build() -> tuple[Array, Array]:
            chosen, samples = greedy(shares, sum(limits) if limits else size or 0, limits, first_step=1.0)
            for number, length in enumerate(lengths):
                # A dataset's last draw is near the end, so there is seldom a need to look further.
                tail = 1024
                while not len(own := samples[-tail:][chosen[-tail:] == number]) and tail < len(chosen):
                    tail *= 16
                if len(own) and own[-1] >= length:
                    raise _Overdrawn(
                        f"The blend draws {own[-1] + 1:,} samples from dataset {number}, which has {length:,}. "
                        "Raise mid_level_dataset_surplus."
                    )
            return chosen, samples

        key = shares.tolist(), size, limits, lengths
        self._cached = Cached(config.path_to_cache, key, ("dataset_index", "dataset_sample_index"), build)

    dataset_index = property(lambda self: self._cached.arrays[0])
    dataset_sample_index = property(lambda self: self._cached.arrays[1])

    def __len__(self) -> int:
        return len(self.dataset_index)

    def __getitem__(self, idx: int) -> dict[str, Any]:
        chosen, samples = self._cached.arrays
        return {"dataset_id": chosen[idx], **self.datasets[chosen[idx]][int(samples[idx])]}


class BlendedMegatronDatasetBuilder:
    """Builds the three splits of a run. It joins no barrier, so any subset of the ranks may call it."""

    def __init__(
        self,
        cls: type,
        sizes: Sequence[int | None],
        is_built_on_rank: Callable[[], bool],
        config: GPTDatasetConfig,
    ) -> None:
        self.cls: Any = cls
        self.sizes, self.is_built_on_rank, self.config = sizes, is_built_on_rank, config

    def build(self) -> list[Any]:
        """The train, valid and test datasets, with None for a split that is absent."""
        return [self.build_split(split.value) for split in Split]

    def build_split(self, number: int) -> Any:
        config, part = self.config, None
        blend: Any = ([None], None) if config.mock else config.blend
        if blend:
            part = (config.split_matrix or [])[number]
        elif blend := (config.blend_per_split or [])[number]:
            part, blend = (0.0, 1.0), (blend[0], blend[1] if len(blend[0]) > 1 else None)
        if not part or not self.is_built_on_rank():
            return None
        return self._split(Split(number), self.sizes[number], blend, part)

    def _dataset(self, split: Split, size: int | None, prefix: str, part: tuple[float, float]) -> Any:
        low = self.cls.build_low_level_dataset(prefix, self.config)
        first, last = (round(edge * self.cls.numel_low_level_dataset(low)) for edge in part)
        return self.cls(low, prefix, np.arange(first, last, dtype=np.int32), size, split, self.config)

    def _split(self, split: Split, size: int | None, blend: Blend, part: tuple[float, float]) -> Any:
        (prefixes, weights), config = blend, self.config
        if len(prefixes) == 1 and weights is None:
            return self._dataset(split, size, prefixes[0], part)
        if split is Split.valid and config.multiple_validation_sets and not config.blend:
            return [self._dataset(split, size, prefix, part) for prefix in prefixes]
        if weights is None:
            datasets = [self._dataset(split, None, prefix, part) for prefix in prefixes]
            lengths = [len(dataset) for dataset in datasets]
            if 0 in lengths:
                raise TokenmillError(
                    f"The {split.name} split of {prefixes[lengths.index(0)]} is too short for one sample. "
                    "Give it a larger share of the split, or none."
                )
            size = None if size is None else min(size, sum(lengths))
            return BlendedDataset(datasets, lengths, size, config)
        if size is None:
            raise UsageError(
                f"A weighted blend needs a size for its {split.name} split. Give one, or no weights."
            )
        shares = normalize(weights).tolist()
        targets = [math.ceil(size * share) for share in shares]
        sizes = [math.ceil(target * (1 + config.mid_level_dataset_surplus)) for target in targets]
        datasets = [self._dataset(split, own, prefix, part) for own, prefix in zip(sizes, prefixes)]
        return BlendedDataset(datasets, shares, sum(targets), config)
