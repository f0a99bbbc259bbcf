"""Two reasons to drop a document: convert's --where and --sample. A build applies its own to records."""

from collections.abc import Iterator

import numpy as np

from tokenmill.config.options import Arrangement
from tokenmill.core.arrays import Array
from tokenmill.mill.arrange.fates import Fates
from tokenmill.mill.ranks import ranks, threshold


def find_unmatched(fates: Fates, arrangement: Arrangement) -> Iterator[Array]:
    if not (wanted := fates.wanted) or not wanted.conditions:
        return
    from tokenmill.dataset.columns import AT_A_TIME
    from tokenmill.query import Where

    where = Where(*wanted.conditions)
    for first in range(0, len(fates.array), AT_A_TIME):
        last = min(first + AT_A_TIME, len(fates.array))
        table = wanted.columns.read(where.fields or ["tokens"], fates.first + first, fates.first + last)
        yield first + np.flatnonzero(~np.asarray(where.on_columns(table), bool))


def find_unsampled(fates: Fates, arrangement: Arrangement) -> Iterator[Array]:
    if not (wanted := fates.wanted) or not wanted.sample:
        return
    for part in fates.slices:
        outside = ranks(part.keys(), arrangement.seed, "sample") > threshold(wanted.sample)
        yield part.numbers[outside & fates.kept(part)]
