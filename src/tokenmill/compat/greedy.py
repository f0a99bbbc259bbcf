"""The greedy blend of Megatron and MindSpeed-LLM: each step draws from the dataset furthest behind its share.

It is sequential, and its ties depend on floating-point rounding, so it cannot be computed by position. numba
compiles it; without numba the same code runs as plain Python.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.errors import install_advice

log = logging.getLogger(__name__)

_WORTH_COMPILING = 100_000  # steps times datasets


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
