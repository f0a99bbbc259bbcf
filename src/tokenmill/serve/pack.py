"""Packing chats or documents into rows, from their lengths alone. The result is part of the stored order.

Each row takes the longest item that is left, and then whichever best fits the room that remains. Items of one
length are alike, so a row's pattern is worked out once and repeated: time goes with the number of distinct
lengths, not of items.
"""

from bisect import bisect_right

import numpy as np

from tokenmill.core.arrays import Array, offsets_of

_BLOCK = 1 << 18


def runs(firsts: Array, counts: Array) -> Array:
    """`counts[i]` numbers from `firsts[i]` on, for each i, end to end."""
    before = offsets_of(counts)
    numbers: Array = np.repeat(firsts - before[:-1], counts) + np.arange(before[-1])
    return numbers


def _patterns(lengths: Array, capacity: int) -> tuple[list[int], list[int], list[int]]:
    """The lengths in every pattern, end to end; how many each pattern has; and how many rows follow it."""
    sizes, counts = (column.tolist() for column in np.unique(lengths, return_counts=True))
    slots: list[int] = []
    widths, repeats = [], []
    while sizes:
        room, at, pattern, rows, before = capacity, len(sizes), [], counts[-1], len(slots)
        while (at := bisect_right(sizes, room, 0, at) - 1) >= 0:
            size, count = sizes[at], counts[at]
            if (copies := room // size) > count:
                copies = count
            if count < rows * copies:
                rows = count // copies
            pattern.append((at, copies))
            slots += [size] * copies
            room -= copies * size
        widths.append(len(slots) - before)
        repeats.append(rows)
        for at, copies in pattern:  # from the longest down, so no deletion moves a later one
            counts[at] -= copies * rows
            if not counts[at]:
                del sizes[at], counts[at]
    return slots, widths, repeats


def pack_block(lengths: Array, capacity: int) -> tuple[Array, Array]:
    """The items in the order of their rows, and how many each row has. Lengths are from 1 to the capacity."""
    slots, pattern_widths, repeats = _patterns(lengths, capacity)
    widths = np.repeat(pattern_widths, repeats)
    narrow = np.min_scalar_type(capacity)  # NumPy sorts small integers many times faster.
    sizes = np.array(slots, narrow)[runs(offsets_of(pattern_widths)[:-1].repeat(repeats), widths)]
    members = np.empty(len(lengths), np.int64)
    members[sizes.argsort(kind="stable")] = lengths.astype(narrow).argsort(kind="stable")
    return members, widths


def pack(lengths: Array, capacity: int) -> tuple[Array, Array]:
    """Row r holds the chats members[offsets[r]:offsets[r + 1]]. Each length is from 1 to the capacity."""
    firsts = range(0, len(lengths), _BLOCK)
    members, widths = zip(*(pack_block(lengths[first : first + _BLOCK], capacity) for first in firsts))
    numbered = [block + first for block, first in zip(members, firsts)]
    return np.concatenate(numbered), offsets_of(np.concatenate(widths))
