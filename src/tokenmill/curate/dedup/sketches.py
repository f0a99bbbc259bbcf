"""MinHash sketches, which propose the pairs that are worth comparing.

Each shingle is thrown into one of 128 bins, and a bin keeps its least. That takes one pass, where 128 separate
hash functions take 128. A short document throws its shingles again in later rounds, and a later round never
displaces an earlier one, so documents of any lengths compare. This is the "fast similarity sketching" of
Dahlgaard, Knudsen and Thorup.
"""

import math

import numpy as np

from tokenmill.core.arrays import Array, offsets_of, scramble
from tokenmill.curate.dedup.shingles import Shingles

BINS = 128
_THROWS = 640  # After so many, fewer than one bin in a hundred is empty.
_ROUND_SHIFT = np.uint32(22)
_ODD = np.uint64(0x94D049BB133111EB)
_LEAST_CHANCE = 0.9  # That a pair at the very threshold is proposed.


def _throw(sketches: Array, values: Array, firsts: Array, rounds: Array | None = None) -> None:
    kept = values.astype(np.uint32)
    kept >>= np.uint32(8)
    kept &= (np.uint32(1) << _ROUND_SHIFT) - np.uint32(1)
    if rounds is not None:
        kept |= rounds.astype(np.uint32) << _ROUND_SHIFT
    bins = (values >> np.uint64(57)).view(np.int64)
    bins += firsts
    np.minimum.at(sketches, bins, kept)


def sketches_of(shingles: Shingles) -> Array:
    counts = np.diff(shingles.offsets)
    sketches = np.full(len(counts) * BINS, np.iinfo(np.uint32).max, np.uint32)
    firsts = np.repeat(np.arange(len(counts)) * BINS, counts)
    _throw(sketches, shingles.values, firsts)
    is_short = counts < _THROWS
    if len(short := np.flatnonzero(np.repeat(is_short, counts))):
        again = np.repeat((_THROWS - 1) // np.maximum(counts[is_short], 1), counts[is_short])
        before = offsets_of(again)
        rounds = np.arange(1, before[-1] + 1) - np.repeat(before[:-1], again)
        values = np.repeat(shingles.values[short], again) * (
            rounds.view(np.uint64) * np.uint64(2) + np.uint64(1)
        )
        values ^= values >> np.uint64(32)
        _throw(sketches, values * _ODD, np.repeat(firsts[short], again), rounds)
    return sketches.reshape(-1, BINS)


def chance_of_proposal(similarity: float, rows: int) -> float:
    return 1 - (1 - similarity**rows) ** (BINS // rows)


def band_rows(threshold: float) -> int:
    """The more bins a band has, the fewer unlike pairs it proposes."""
    return max(
        (rows for rows in range(1, 17) if chance_of_proposal(threshold, rows) >= _LEAST_CHANCE), default=1
    )


def band_keys(sketches: Array, rows: int) -> Array:
    """For each document, a hash of each band. Different bands never give the same."""
    bands = BINS // rows
    factors = scramble(np.arange(1, bands * rows + 1, dtype=np.uint64)) | np.uint64(1)
    weighted = (sketches[:, : bands * rows] + np.uint64(1)) * factors
    return scramble(weighted.reshape(-1, bands, rows).sum(axis=2))


def least_estimate(threshold: float) -> float:
    """The share of equal bins under which a pair is too unlikely to reach the threshold to be read."""
    return threshold - 3 * math.sqrt(threshold * (1 - threshold) / BINS) - 2 / BINS
