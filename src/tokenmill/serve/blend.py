"""Which source a position draws from, and how many times that source was drawn before.

Sources are the leaves of a Huffman tree. Of the first n positions that reach a node, round(n * share) go to
its left. Each level is out by at most half a sample, and a level's error shrinks by the shares below it, so
every source is within two samples of its share at every prefix. This order is a stored format.
"""

import heapq
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tokenmill.core.arrays import Array

_ONE, _HALF = 1 << 64, 1 << 63  # a share is a 64-bit binary fraction


def _high_product(a: Array, b: Array) -> Array:
    """The upper 64 bits of a product of uint64, by halves that cannot overflow."""
    low, shift = np.uint64(0xFFFFFFFF), np.uint64(32)
    a0, a1, b0, b1 = a & low, a >> shift, b & low, b >> shift
    middle = a1 * b0 + (a0 * b0 >> shift)
    return a1 * b1 + (middle >> shift) + (a0 * b1 + (middle & low) >> shift)


class Blend:
    """Nodes below len(weights) are the sources; the others have a left and a right."""

    def __init__(self, weights: Sequence[Fraction]) -> None:
        self._sources = len(weights)
        self._children: list[tuple[int, int]] = [(0, 0)] * len(weights)
        self._shares = [0] * len(weights)
        self._parents: dict[int, int] = {}
        heap = [(weight, source) for source, weight in enumerate(weights) if weight]
        heapq.heapify(heap)
        while len(heap) > 1:
            (light, left), (heavy, right) = heapq.heappop(heap), heapq.heappop(heap)
            node = self._parents[left] = self._parents[right] = len(self._shares)
            self._children.append((left, right))
            self._shares.append(light * _ONE // (light + heavy))
            heapq.heappush(heap, (light + heavy, node))
        self._root = heap[0][1]
        self._child_array, self._share_array = np.array(self._children), np.array(self._shares, np.uint64)

    def __call__(self, positions: Array) -> tuple[Array, Array]:
        nodes, counts = np.full(len(positions), self._root), positions.astype(np.uint64)
        while len(inner := np.flatnonzero(nodes >= self._sources)):
            count, share = counts[inner], self._share_array[nodes[inner]]
            product = count * share
            left = _high_product(count, share) + (product >> np.uint64(63))
            fraction = product + np.uint64(_HALF)
            right = fraction + share >= fraction  # it goes left when one more share carries
            counts[inner] = np.where(right, count - left, left)
            nodes[inner] = self._child_array[nodes[inner], right.astype(np.intp)]
        return nodes, counts.astype(np.int64)

    def draws(self, positions: int) -> list[int]:
        """How many of the first positions go to each source."""
        counts = [0] * len(self._shares)
        counts[self._root] = positions
        for node in reversed(range(self._sources, len(counts))):
            left, right = self._children[node]
            counts[left] = (counts[node] * self._shares[node] + _HALF) >> 64
            counts[right] = counts[node] - counts[left]
        return counts[: self._sources]

    def position(self, source: int, draw: int) -> int:
        """The position at which a source is drawn for the given time, from 0. The draw must take place."""
        node, count = source, draw + 1
        while node != self._root:
            parent = self._parents[node]
            share = self._shares[parent]
            if self._children[parent][0] == node:
                count = -((_HALF - count * _ONE) // share)
            else:
                count = ((count - 1) * _ONE + _HALF) // (_ONE - share) + 1
            node = parent
        return count - 1
