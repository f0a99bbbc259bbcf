"""A reason to drop a document: with --dedup, an earlier one says exactly the same."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from tokenmill.config.options import Arrangement
from tokenmill.core.arrays import Array
from tokenmill.mill.arrange.fates import AT_A_TIME, SPLITS, Fates
from tokenmill.mill.arrange.held_copies import find_held_copies

_MOST_BUCKETS = 256  # Each is an open file.


def find_duplicates(fates: Fates, arrangement: Arrangement) -> Iterator[Array]:
    """Equal keys meet in one bucket on disk, in input order. A stable sort then puts the earliest first."""
    if not arrangement.dedup:
        return
    if fates.held:
        yield from find_held_copies(fates, fates.held)
    count = min(len(fates.array) // AT_A_TIME + 1, _MOST_BUCKETS)
    with ExitStack() as stack:
        buckets = [stack.enter_context(tempfile.TemporaryFile(dir=fates.scratch)) for _ in range(count)]
        for part in fates.slices():
            rows = np.column_stack([part.keys(), part.numbers.astype(np.uint64)])
            rows = rows[fates.array[part.numbers] < len(SPLITS)]  # A dropped copy must not cost a wanted one.
            which = (rows[:, 1] % np.uint64(count)).astype(np.uint8)
            by_bucket = np.split(rows[which.argsort(kind="stable")], np.bincount(which).cumsum())
            for bucket, own in zip(buckets, by_bucket):
                bucket.write(own.tobytes())
        for bucket in buckets:
            bucket.seek(0)
            rows = np.frombuffer(bucket.read(), np.uint64).reshape(-1, 3)
            rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]
            yield rows[1:, 2][(rows[1:, :2] == rows[:-1, :2]).all(axis=1)]
