"""Keyed bijections of range(size), element by element: each element may have its own size and key.

It is a Feistel network over a grid that just covers the range, so few elements land outside and have to go
round again. It uses integer arithmetic and a correctly rounded square root alone: the order is a stored
format, the same on any machine and any NumPy.
"""

import numpy as np

from tokenmill.core.arrays import Array, scramble

_ROUNDS = 8
_SMALLEST_SIDE = 4  # a smaller grid has too few states to mix well
_GOLDEN = 0x9E3779B97F4A7C15
BLOCKS_AT_ONCE = 32


def subkey(keys: Array, numbers: Array | int) -> Array:
    """Hashed, not added, so that no two seeds give the same orders an epoch apart."""
    return scramble(keys ^ scramble(np.atleast_1d(numbers).astype(np.uint64) + np.uint64(_GOLDEN)))


def _once(values: Array, sides: tuple[Array, Array], keys: Array, inverse: bool) -> Array:
    halves = list(np.divmod(values, sides[1]))
    for number in sorted(range(_ROUNDS), reverse=inverse):
        own, side = number % 2, sides[number % 2]
        noise = scramble(scramble(halves[1 - own] + np.uint64(_GOLDEN * (number + 1) % 2**64)) ^ keys)
        step = (noise >> np.uint64(32)) * side >> np.uint64(32)
        moved = halves[own] + (side - step if inverse else step)
        halves[own] = np.minimum(moved, moved - side)  # modulo: going below 0 wraps to something huge
    return halves[0] * sides[1] + halves[1]


def permute(values: Array, sizes: Array, keys: Array, inverse: bool = False) -> Array:
    values, sizes = values.astype(np.uint64), sizes.astype(np.uint64)
    rows = np.maximum(np.sqrt(sizes.astype(np.float64)).astype(np.uint64), _SMALLEST_SIDE)
    columns = np.maximum((sizes + rows - np.uint64(1)) // rows, _SMALLEST_SIDE)
    outside = np.flatnonzero(sizes > 1)
    while len(outside):
        values[outside] = _once(values[outside], (rows[outside], columns[outside]), keys[outside], inverse)
        outside = outside[values[outside] >= sizes[outside]]
    return values.astype(np.int64)


def permute_blocks(values: Array, sizes: Array, keys: Array, block: int, inverse: bool = False) -> Array:
    """Shuffle blocks, and then the elements of a few blocks at a time, so that reads stay local."""
    window = block * BLOCKS_AT_ONCE

    def within_windows(values: Array) -> Array:
        number, place = np.divmod(values, window)
        start = number * window
        return start + permute(place, np.minimum(sizes - start, window), subkey(keys, number + 2), inverse)

    def whole_blocks(values: Array) -> Array:
        number, place = np.divmod(values, block)
        whole = number < sizes // block
        number[whole] = permute(number[whole], sizes[whole] // block, subkey(keys[whole], 1), inverse)
        return number * block + place

    # The last, short block stays last, so everything is turned to give it other elements each epoch.
    turn = (subkey(keys, 0) % sizes.astype(np.uint64)).astype(np.int64)
    if inverse:
        return within_windows(whole_blocks((values - turn) % sizes))
    return (whole_blocks(within_windows(values)) + turn) % sizes
