"""Passing rows between stages: each item writes its rows by partition, and each later item reads one partition."""

from collections.abc import Sequence

import numpy as np

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.core.schema import File
from tokenmill.storage.blob import Blob, CheckedTogether
from tokenmill.storage.output import Output

_GAP_READ = 1 << 14  # Bytes between two wanted rows that are cheaper to read than to skip.


def write_partitions(output: Output, rows: Array, partitions: Array, count: int) -> File:
    """The file holds where each partition starts, and then the rows. Their order within a partition is kept."""
    order = partitions.astype(np.min_scalar_type(count)).argsort(kind="stable")
    starts = 8 * (count + 1) + rows.itemsize * offsets_of(
        np.bincount(partitions.astype(np.intp), minlength=count)
    )
    return output.write_all([starts, rows.take(order)])


def read_partition(blobs: Sequence[Blob], dtype: np.dtype, number: int) -> Array:
    parts = [np.empty(0, dtype)]
    for blob in blobs:
        start, stop = blob.read("<i8", 8 * number, 2).tolist()
        if start < stop:
            parts.append(blob.read(dtype, start, (stop - start) // dtype.itemsize))
    return np.concatenate(parts)


def read_rows_at(blob: Blob, dtype: np.dtype, places: Array) -> Array:
    """Some rows of a file of rows, by their sorted places. Those that lie near one another are read together."""
    parts = [np.empty(0, dtype)]
    with CheckedTogether():
        for run in np.split(places, np.flatnonzero(np.diff(places) * dtype.itemsize > _GAP_READ) + 1):
            if len(run):
                first, last = int(run[0]), int(run[-1])
                parts.append(blob.read(dtype, first * dtype.itemsize, last - first + 1).take(run - first))
    return np.concatenate(parts)
