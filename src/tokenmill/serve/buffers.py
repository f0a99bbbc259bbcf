"""Large arrays whose memory is used again, once nothing refers to it.

The C allocator gives a large block back to the system when it is freed, so every batch would pay a page
fault for each of its pages. Its settings belong to the trainer's process, and are not ours to change.
"""

import sys
from functools import lru_cache

import numpy as np

from tokenmill.core.arrays import Array

_SMALLEST, _LARGEST = 1 << 16, 1 << 25  # bytes; the allocator keeps smaller blocks itself
_SHAPES = 8
_ARRAYS, _BYTES = 64, 1 << 26  # kept of each shape, at most


def _references_when_unused() -> int:
    """What the loop in `empty` counts for an array that only its list holds. It depends on the interpreter."""
    for array in [np.empty(1)]:
        count = sys.getrefcount(array)
    return count


_UNUSED = _references_when_unused()


@lru_cache(_SHAPES)
def _kept(shape: tuple[int, ...], dtype: type | np.dtype) -> list[Array]:
    return []


def empty(shape: tuple[int, ...], dtype: type | np.dtype) -> Array:
    """As `np.empty`. The array is the caller's for as long as it, or any view or tensor of it, is alive."""
    kept = _kept(shape, dtype)
    for array in kept:
        # Every view refers to the array that owns the memory. So does another thread that is in this loop,
        # which is why no lock is needed. A finalizer for each array would cost an eighth of a batch's time.
        if sys.getrefcount(array) == _UNUSED:
            return array[:]
    array = np.empty(shape, dtype)
    if _SMALLEST <= array.nbytes <= _LARGEST:
        kept.append(array)
        del kept[: -min(_ARRAYS, _BYTES // array.nbytes)]
    return array[:]
