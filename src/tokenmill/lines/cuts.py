"""Where a file is cut and what its shards are called, as in GNU `split -C SIZE -d`.

Unlike GNU's, it never cuts an overlong line. Only the bytes around each cut are read.
"""

import os
from collections.abc import Iterator

_WINDOW = 1 << 16


def suffix(number: int) -> str:
    """GNU's numbering, in which text order is number order: 00 to 89, 9000 to 9899, 990000..."""
    nines, width = "", 2
    while number >= 9 * 10 ** (width - 1):
        number, nines, width = number - 9 * 10 ** (width - 1), nines + "9", width + 1
    return f"{nines}{number:0{width}}"


def _shard_end(source: int, start: int, size: int, total: int) -> int:
    """After the last line that fits or, if none does, after the first."""
    if total - start < size:
        return total
    for stop in range(start + size, start, -_WINDOW):
        begin = max(stop - _WINDOW, start)
        if after := os.pread(source, stop - begin, begin).rfind(b"\n") + 1:
            return begin + after
    for begin in range(start + size, total, _WINDOW):
        if after := os.pread(source, _WINDOW, begin).find(b"\n") + 1:
            return begin + after
    return total


def shard_ends(source: int, size: int, total: int) -> Iterator[int]:
    """`source` is an open file of `total` bytes."""
    end = 0
    while end < total:
        end = _shard_end(source, end, size, total)
        yield end
