"""Packing whole chats into rows, from their lengths alone. The result is part of the stored order.

Each row takes the longest chat that is left, and then whichever best fits the room that remains. Chats of one
length are alike, so a row's pattern is worked out once and repeated: time goes with the number of distinct
lengths, not of chats.
"""

from bisect import bisect_right

import numpy as np

from tokenmill.core.arrays import Array, offsets_of

_BLOCK = 1 << 18


def _pack_block(lengths: Array, capacity: int) -> tuple[Array, Array]:
    sizes, counts = (column.tolist() for column in np.unique(lengths, return_counts=True))
    slots: list[int] = []
    widths: list[int] = []
    while sizes:
        room, at, pattern = capacity, len(sizes), []
        while (at := bisect_right(sizes, room, 0, at) - 1) >= 0:
            copies = min(counts[at], room // sizes[at])
            pattern.append((at, copies))
            room -= copies * sizes[at]
        rows = min(counts[at] // copies for at, copies in pattern)
        row = [size for at, copies in pattern for size in [sizes[at]] * copies]
        slots += row * rows
        widths += [len(row)] * rows
        for at, copies in pattern:  # from the longest down, so no deletion moves a later one
            counts[at] -= copies * rows
            if not counts[at]:
                del sizes[at], counts[at]
    members = np.empty(len(lengths), np.int64)
    members[np.array(slots).argsort(kind="stable")] = lengths.argsort(kind="stable")
    return members, np.array(widths)


def pack(lengths: Array, capacity: int) -> tuple[Array, Array]:
    """Row r holds the chats members[offsets[r]:offsets[r + 1]]. Each length is from 1 to the capacity."""
    firsts = range(0, len(lengths), _BLOCK)
    members, widths = zip(*(_pack_block(lengths[first : first + _BLOCK], capacity) for first in firsts))
    numbered = [block + first for block, first in zip(members, firsts)]
    return np.concatenate(numbered), offsets_of(np.concatenate(widths))
