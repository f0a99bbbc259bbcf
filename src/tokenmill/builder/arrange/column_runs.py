"""Columns on their way through a regrouping. A run file ends with a table for each bucket, and where each lies."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.arrays import Array
from tokenmill.core.tables import joined, packed, unpacked
from tokenmill.shards.reader import ShardReader
from tokenmill.storage.blob import Blob
from tokenmill.storage.output import Output


def read_columns(shard: ShardReader, first: int, last: int, names: Sequence[str]) -> Any:
    """A column that the shard lacks is null."""
    table = shard.columns(first, last, names)
    columns = [table[name] if name in table.column_names else pa.nulls(last - first) for name in names]
    return pa.Table.from_arrays(columns, list(names)).combine_chunks()


def scatter_columns(table: Any, firsts: Array, output: Output) -> None:
    """`firsts` has the row at which each bucket starts, and then the count of all."""
    places = [output.size]
    for first, last in pairwise(firsts.tolist()):
        if last > first:
            output.write(packed(table.slice(first, last - first)))
        places.append(output.size)
    output.write(np.array(places, "<i8"))


def gather_columns(runs: Sequence[Blob], bucket: int, buckets: int) -> Any:
    """One bucket's rows from every run. `buckets` counts those of all splits."""
    tables = []
    for run in runs:
        start, stop = run.read("<i8", run.size - 8 * (buckets + 1 - bucket), 2).tolist()
        if stop > start:
            tables.append(unpacked(run.read(np.uint8, start, stop - start)))
    return joined(tables)
