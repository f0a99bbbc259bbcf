"""Finding many strings of bytes in one pass."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tokenmill.core.arrays import Array

_FEW = 3  # So many are quicker to find one by one.
_BITS = 20
# Each is a gram's width and a stride. A needle of width + stride - 1 bytes always covers one whole gram.
_GRIDS = ((32, 32), (16, 16), (12, 8), (8, 4), (4, 1), (2, 1))
_ODD = np.uint64(0x9E3779B97F4A7C15)


def _slots(data: bytes, width: int, stride: int) -> Array:
    """A short hash of the `width` bytes at each multiple of the stride."""
    count, size = max((len(data) - width) // stride + 1, 0), min(width, 8)
    hashes = np.zeros(count, np.uint64)
    if count:
        for at in (*range(0, width - size, size), width - size):
            hashes += np.ndarray((count,), f"<u{size}", data, at, (stride,))
            hashes *= _ODD
    return (hashes >> np.uint64(64 - _BITS)).view(np.int64)


class _Grid:
    """Looks at one gram in each stride of the data, and at the needles only where one of them has that gram."""

    def __init__(self, needles: dict[int, bytes], width: int, stride: int) -> None:
        self._needles, self._width, self._stride = needles, width, stride
        self._holders: dict[bytes, list[tuple[int, int]]] = defaultdict(list)
        for number, needle in needles.items():
            for offset in range(stride):
                self._holders[needle[offset : offset + width]].append((number, offset))
        self._is_wanted = np.zeros(1 << _BITS, bool)
        self._is_wanted[_slots(b"".join(self._holders), width, width)] = True

    def find(self, data: bytes) -> Iterator[tuple[int, int]]:
        wanted = self._is_wanted.take(_slots(data, self._width, self._stride))
        for at in (np.flatnonzero(wanted) * self._stride).tolist():
            for number, offset in self._holders.get(data[at : at + self._width], ()):
                if offset <= at and data.startswith(self._needles[number], at - offset):
                    yield number, at - offset


class Needles:
    def __init__(self, needles: Sequence[bytes]) -> None:
        self._lengths = np.array([len(needle) for needle in needles])
        self._alone, self._grids = dict(enumerate(needles)), []
        for width, stride in _GRIDS:
            fitting = {n: needle for n, needle in self._alone.items() if len(needle) >= width + stride - 1}
            if len(fitting) > _FEW:
                self._grids.append(_Grid(fitting, width, stride))
                self._alone = {n: needle for n, needle in self._alone.items() if n not in fitting}

    def _occurrences(self, data: bytes) -> Iterator[tuple[int, int]]:
        for grid in self._grids:
            yield from grid.find(data)
        for number, needle in self._alone.items():
            at = -1
            while (at := data.find(needle, at + 1)) >= 0:
                yield number, at

    def find(self, data: bytes, bounds: Array) -> tuple[Array, Array, Array]:
        """The needle, start and stop of every occurrence that crosses none of the bounds. They may overlap."""
        numbers, starts = np.fromiter(self._occurrences(data), np.dtype((np.int64, 2))).T
        stops = starts + self._lengths[numbers]
        inside = stops <= bounds[bounds.searchsorted(starts, "right")]
        return numbers[inside], starts[inside], stops[inside]
