"""Packing chats or documents into rows, from their lengths alone. The result is part of the stored order.

Each row takes the longest item that is left, and then whichever best fits the room that remains. Items of one
length are alike, so a row's pattern is worked out once and repeated: time goes with the number of distinct
lengths, not of items.
"""

from bisect import bisect_right

import numpy as np

from tokenmill.core.arrays import Array, expand_ranges, offsets_of

_BLOCK = 1 << 18


def _patterns(lengths: Array, capacity: int) -> tuple[list[int], list[int], list[int], list[int]]:
    """An entry of a pattern takes some copies of one length, from a place in the sorted lengths on.

    Returns each entry's place and copies, and each pattern's first entry and count of rows.
    """
    bounds = np.r_[0, np.flatnonzero(lengths[1:] != lengths[:-1]) + 1, len(lengths)]
    sizes, counts, ends = lengths[bounds[:-1]].tolist(), np.diff(bounds).tolist(), bounds[1:].tolist()
    places: list[int] = []
    all_copies, entries, repeats = [], [], []
    while sizes:
        room, at, pattern, rows = capacity, len(sizes), [], counts[-1]
        while room and (at := bisect_right(sizes, room, 0, at) - 1) >= 0:
            size, count = sizes[at], counts[at]
            if (copies := room // size) > count:
                copies = count
            if count < rows * copies:
                rows = count // copies
            pattern.append((at, copies))
            room -= copies * size
        entries.append(len(places))
        repeats.append(rows)
        for at, copies in pattern:  # from the longest down, so no deletion moves a later one
            places.append(ends[at] - counts[at])
            all_copies.append(copies)
            counts[at] -= copies * rows
            if not counts[at]:
                del sizes[at], counts[at], ends[at]
    return places, all_copies, entries, repeats


class Packing:
    """The rows for some sorted lengths, each from 1 to the capacity. An item is known by its place among them."""

    def __init__(self, lengths: Array, capacity: int) -> None:
        places, copies, entries, repeats = map(np.array, _patterns(lengths, capacity))
        # A slot of a pattern has one item in its first row, and moves on by its stride with each further row.
        self._items, self._strides = expand_ranges(places, copies), copies.repeat(copies)
        self._first_slots, self._widths = offsets_of(copies)[entries], np.add.reduceat(copies, entries)
        self._patterns, self._first_rows = np.arange(len(repeats)).repeat(repeats), offsets_of(repeats)
        self.count = len(self._patterns)

    def leaders(self) -> Array:
        """The first item of each row."""
        repeats, strides = np.diff(self._first_rows), self._strides[self._first_slots]
        items: Array = np.arange(self.count)
        items *= strides.repeat(repeats)
        items += (self._items[self._first_slots] - self._first_rows[:-1] * strides).repeat(repeats)
        return items

    def members(self, rows: Array) -> tuple[Array, Array]:
        """The items of some rows, end to end, and how many each row has."""
        patterns = self._patterns[rows]
        widths, turns = self._widths[patterns], rows - self._first_rows[patterns]
        slots = expand_ranges(self._first_slots[patterns], widths)
        return self._items[slots] + turns.repeat(widths) * self._strides[slots], widths


def _pack_block(lengths: Array, capacity: int) -> tuple[Array, Array]:
    order = lengths.argsort(kind="stable")
    packing = Packing(lengths[order], capacity)
    members, widths = packing.members(np.arange(packing.count))
    return order[members], widths


def pack(lengths: Array, capacity: int) -> tuple[Array, Array]:
    """Row r holds the chats members[offsets[r]:offsets[r + 1]]. Each length is from 1 to the capacity."""
    firsts = range(0, len(lengths), _BLOCK)
    members, widths = zip(*(_pack_block(lengths[first : first + _BLOCK], capacity) for first in firsts))
    numbered = [block + first for block, first in zip(members, firsts)]
    return np.concatenate(numbered), offsets_of(np.concatenate(widths))
