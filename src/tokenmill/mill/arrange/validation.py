"""Holding documents out for validation: those whose ranks are lowest."""

from collections.abc import Iterator

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.mill.arrange.fates import VAL, Fates, Slice
from tokenmill.mill.ranks import ranks


def _ranked(fates: Fates, seed: int) -> Iterator[tuple[Slice, Array, Array]]:
    for part, training in fates.training():
        yield part, training, ranks(part.val_keys(), seed, "val")


def hold_out(fates: Fates, seed: int, highest_rank: np.uint64) -> None:
    for part, training, rank in _ranked(fates, seed):
        fates.array[part.numbers[training & (rank <= highest_rank)]] = VAL


def rank_that_holds(fates: Fates, seed: int, tokens: int) -> np.uint64:
    """The least rank up to which documents have that many tokens. It is found 16 bits at a time."""
    found = 0
    for shift in (48, 32, 16, 0):
        histogram = np.zeros(1 << 16, np.int64)
        for part, training, rank in _ranked(fates, seed):
            digits = (rank >> np.uint64(shift)) ^ np.uint64(found << 16)
            inside = training & (digits < 1 << 16)
            np.add.at(histogram, digits[inside].astype(np.intp), part.lengths()[inside])
        digit = min(int(histogram.cumsum().searchsorted(tokens)), 0xFFFF)
        found, tokens = found << 16 | digit, tokens - int(histogram[:digit].sum())
    return np.uint64(found)
