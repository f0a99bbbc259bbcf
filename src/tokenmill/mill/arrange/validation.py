"""Holding documents out for validation: those whose ranks are lowest."""

from collections.abc import Iterable, Iterator

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.mill.arrange.fates import VAL, Fates, Slice
from tokenmill.mill.ranks import ranks

RANKED = np.dtype([("rank", "<u8"), ("tokens", "<i8")])


def _ranked(fates: Fates, seed: int) -> Iterator[tuple[Slice, Array, Array]]:
    for part, training in fates.training():
        yield part, training, ranks(part.val_keys(), seed, "val")


def hold_out(fates: Fates, seed: int, highest_rank: np.uint64) -> None:
    for part, training, rank in _ranked(fates, seed):
        fates.array[part.numbers[training & (rank <= highest_rank)]] = VAL


def join_held_out(fates: Fates, groups: Array) -> None:
    """Hold out the documents of some groups. `groups` has the first half of each one's hash, sorted."""
    for part, training in fates.training():
        own = part.val_keys()[:, 0]
        is_held = groups.take(groups.searchsorted(own), mode="clip") == own
        fates.array[part.numbers[training & is_held]] = VAL


def tokens_by_rank(fates: Fates, seed: int) -> Array:
    """A row for each rank that a training document has. Copies share a row, so they take no more room."""
    own = [(rank[training], part.lengths()[training]) for part, training, rank in _ranked(fates, seed)]
    all_ranks, lengths = map(np.concatenate, zip(*own))
    distinct, which = np.unique(all_ranks, return_inverse=True)
    rows = np.zeros(len(distinct), RANKED)
    rows["rank"] = distinct
    np.add.at(rows["tokens"], which, lengths)
    return rows


def rank_that_holds(ranges: Iterable[Array], tokens: int) -> int:
    """The least rank up to which documents have that many tokens, given the rows of each range of ranks."""
    for rows in ranges:
        rows = rows[rows["rank"].argsort()]
        if (last := int(rows["tokens"].cumsum().searchsorted(tokens))) < len(rows):
            return int(rows["rank"][last])
        tokens -= int(rows["tokens"].sum())
    return 2**64 - 1
