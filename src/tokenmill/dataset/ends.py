"""Searching a shard's `.ends` file, with little of it in memory.

It is read and never mapped, because touching the map of a file that was cut short kills the process.
"""

from array import array
from bisect import bisect_right

import numpy as np

from tokenmill.core.caching import owned_cache
from tokenmill.storage.blob import Blob

_BLOCK = 512  # ends, which fill one page
_BLOCKS_KEPT = 4096  # over all shards


def _read_block(blob: Blob, number: int) -> "array[int]":
    first = number * _BLOCK
    ends = blob.read("<i8", 8 * first, min(_BLOCK, blob.size // 8 - first))
    blob.check()  # now, since other batches will trust what is kept
    return array("q", ends.tobytes())


_block = owned_cache(_BLOCKS_KEPT, _read_block)


class Ends:
    """Reads the file once, to check its order and to note the last end of each block."""

    def __init__(self, blob: Blob, tokens: int) -> None:
        self._blob, self._lasts, previous = blob, array("q"), 0
        for chunk in blob.chunks(8 * _BLOCK * 256):
            blob.check()
            ends = chunk.view("<i8")
            if ends[0] < previous or ends[-1] > tokens or (ends[1:] < ends[:-1]).any():
                raise blob.damaged("its document boundaries are out of order")
            self._lasts.frombytes(np.ascontiguousarray(ends[_BLOCK - 1 :: _BLOCK]).tobytes())
            previous = ends[-1]

    def count_to(self, token: int) -> int:
        """How many documents end at or before a token."""
        number = bisect_right(self._lasts, token)
        return number * _BLOCK + bisect_right(_block(self._blob, number), token)

    def between(self, low: int, high: int) -> list[int]:
        """The ends that are over `low` and at most `high`."""
        self._blob.check_soon()
        number = bisect_right(self._lasts, low)
        block = _block(self._blob, number)
        first = bisect_right(block, low)
        stop = bisect_right(block, high, first)
        found = block[first:stop].tolist()
        while stop == _BLOCK:
            number += 1
            block = _block(self._blob, number)
            stop = bisect_right(block, high)
            found += block[:stop]
        return found
