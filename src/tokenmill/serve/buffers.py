"""Large arrays whose memory is used again, once nothing refers to it.

The C allocator gives a large block back to the system when it is freed, so every batch would pay a page
fault for each of its pages. Its settings belong to the trainer's process, and are not ours to change.
"""

import math
import weakref
from collections import deque
from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike

from tokenmill.arrays import Array

_SMALLEST, _LARGEST = 1 << 16, 1 << 25  # bytes; the allocator keeps smaller blocks itself
_SIZES = 8
_SPARE_BLOCKS, _SPARE_BYTES = 16, 1 << 26  # of each size


@lru_cache(_SIZES)
def _spare(size: int) -> deque[bytearray]:
    # A deque needs no lock, which a finalizer could not safely take.
    return deque(maxlen=min(_SPARE_BLOCKS, _SPARE_BYTES // size))


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """As `np.empty`. The array is the caller's for as long as it, or any view or tensor of it, is alive."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not _SMALLEST <= size <= _LARGEST:
        return np.empty(shape, dtype)
    spare = _spare(size)
    try:
        memory = spare.pop()
    except IndexError:
        memory = bytearray(size)
    # The memory is not itself an array, so NumPy makes every view refer to this one, which dies last.
    array: Array = np.ndarray(shape, dtype, memory)
    weakref.finalize(array, spare.append, memory)
    return array
