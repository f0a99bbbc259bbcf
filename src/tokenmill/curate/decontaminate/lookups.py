"""Looking up many hashes at once, with a few array operations."""

import numpy as np

from tokenmill.core.arrays import Array, offsets_of, scramble

_BASE = 0x9E3779B97F4A7C15


def ranges(starts: Array, counts: Array) -> Array:
    """The numbers of some ranges, end to end."""
    offsets = offsets_of(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


def run_starts(values: Array) -> Array:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.concatenate([np.ones(min(len(values), 1), bool), values[1:] != values[:-1]]))


class ItemTexts:
    """Hashes runs of some words, at a cost that does not depend on their lengths."""

    def __init__(self, words: Array) -> None:
        powers = np.cumprod(np.full(len(words), _BASE, np.uint64))
        self._inverses = np.cumprod(np.full(len(words), pow(_BASE, -1, 1 << 64), np.uint64))
        self._sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(words * powers)])

    def hashes(self, starts: Array, lengths: Array) -> Array:
        return (self._sums[starts + lengths] - self._sums[starts]) * self._inverses[starts]


class Lookup:
    """Some numbers for each of some keys."""

    def __init__(self, keys: Array, numbers: Array) -> None:
        order = keys.argsort()
        self._keys, self._numbers = keys[order], numbers[order]

    def look_up(self, keys: Array) -> tuple[Array, Array]:
        """For each number that is found, the place of its key among those given; and the numbers."""
        starts = self._keys.searchsorted(keys)
        counts = self._keys.searchsorted(keys, "right") - starts
        return np.repeat(np.arange(len(keys)), counts), self._numbers[ranges(starts, counts)]


class _Bitmap:
    """Lets some keys by, and at most one in 2 ** `rarity` of all others."""

    def __init__(self, keys: Array, rarity: int) -> None:
        bits = min(max(len(keys).bit_length() + rarity, 16), 31)
        self._shift, self._bytes = np.uint64(67 - bits), np.zeros(1 << bits - 3, np.uint8)
        np.bitwise_or.at(self._bytes, self._places(keys), np.uint8(1) << (keys.astype(np.uint8) & 7))

    def _places(self, keys: Array) -> Array:
        return (keys >> self._shift).view(np.int64)

    def passing(self, keys: Array) -> Array:
        """The places of the keys that get by."""
        bits = self._bytes.take(self._places(keys)) >> (keys.astype(np.uint8) & 7)
        return np.flatnonzero((bits & 1).view(bool))


class Sieve:
    """Picks out some wanted keys from a great many."""

    def __init__(self, wanted: Array) -> None:
        self._wanted = np.sort(wanted)
        # The first is small enough for the processor's cache, and few keys reach the second.
        self._coarse, self._fine = _Bitmap(wanted, 4), _Bitmap(scramble(wanted), 6)

    def known(self, keys: Array) -> Array:
        """The places of the keys that are wanted."""
        places = self._coarse.passing(keys)
        places = places.take(self._fine.passing(scramble(keys.take(places))))
        likely = keys[places]
        return places[self._wanted.take(self._wanted.searchsorted(likely), mode="clip") == likely]
