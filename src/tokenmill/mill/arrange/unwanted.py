"""Two reasons to drop a document: convert's --where and --sample. A build applies its own to records."""

from collections.abc import Iterator

import numpy as np

from tokenmill.config.options import Arrangement
from tokenmill.core.arrays import Array
from tokenmill.mill.arrange.fates import SPLITS, Fates
from tokenmill.mill.ranks import ranks, threshold


def find_unmatched(fates: Fates, arrangement: Arrangement) -> Iterator[Array]:
    if not (wanted := fates.wanted) or not wanted.conditions:
        return
    from tokenmill.query import Where

    where = Where(*wanted.conditions)
    for first, table in wanted.columns.chunks(where.fields or ["tokens"]):
        yield first + np.flatnonzero(~np.asarray(where.on_columns(table), bool))


def find_unsampled(fates: Fates, arrangement: Arrangement) -> Iterator[Array]:
    if not (wanted := fates.wanted) or not wanted.sample:
        return
    for part in fates.slices():
        outside = ranks(part.keys(), arrangement.seed, "sample") > threshold(wanted.sample)
        yield part.numbers[outside & (fates.array[part.numbers] < len(SPLITS))]
