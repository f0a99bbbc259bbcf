"""Passing rows between stages: each item writes its rows by partition, and each later item reads one partition."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import xxhash

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.core.schema import File
from tokenmill.storage.blob import Blob, CheckedTogether
from tokenmill.storage.output import Output

_GAP_READ = 1 << 14  # Bytes between two wanted rows that are cheaper to read than to skip.


def _checksum(rows: Array) -> int:
    return xxhash.xxh3_64_intdigest(rows.view(np.uint8).data)


def write_partitions(output: Output, rows: Array, partitions: Array, count: int) -> File:
    """The file holds each partition's start and checksum, and then the rows, in their order within each."""
    rows = rows.take(partitions.astype(np.min_scalar_type(count)).argsort(kind="stable"))
    firsts = offsets_of(np.bincount(partitions.astype(np.intp), minlength=count))
    index = np.zeros((count + 1, 2), "<u8")
    index[:, 0] = index.nbytes + rows.itemsize * firsts
    index[:-1, 1] = [_checksum(rows[first:last]) for first, last in pairwise(firsts.tolist())]
    return output.write_all([index, rows])


def read_partition(blobs: Sequence[Blob], dtype: np.dtype, number: int) -> Array:
    """No item reads a whole file, so each partition is compared with a checksum of its own."""
    parts = [np.empty(0, dtype)]
    for blob in blobs:
        start, expected, stop = blob.read("<u8", 16 * number, 3).tolist()
        rows = blob.read(dtype, start, (stop - start) // dtype.itemsize) if start < stop else parts[0]
        if _checksum(rows) != expected:
            raise blob.damaged("it does not match its checksum")
        parts.append(rows)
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
