import math
import random

import numpy as np
import pytest

from tokenmill.core.arrays import scramble
from tokenmill.serve.order import permute, permute_blocks, subkey


def shuffled(values, size, key=7, block=None, inverse=False):
    arguments = np.array(values), np.full(len(values), size), np.full(len(values), key, np.uint64)
    return permute_blocks(*arguments, block, inverse) if block else permute(*arguments, inverse)


def hashed(number):
    return int(scramble(np.array([number % 2**64], np.uint64))[0])


def twin(value, size, key):
    rows = max(int(math.sqrt(size)), 4)
    sides = rows, max(-(-size // rows), 4)
    while size > 1:
        halves = list(divmod(value, sides[1]))
        for number in range(8):
            own = number % 2
            noise = hashed(hashed(halves[1 - own] + 0x9E3779B97F4A7C15 * (number + 1)) ^ key)
            halves[own] = (halves[own] + (noise >> 32) * sides[own] // 2**32) % sides[own]
        if (value := halves[0] * sides[1] + halves[1]) < size:
            break
    return value


def block_twin(value, size, key, block):
    turn, blocks, inner = subkey(
        np.full(3, key, np.uint64), np.array([0, 1, value // (32 * block) + 2])
    ).tolist()
    start = value - value % (32 * block)
    number, place = divmod(start + twin(value - start, min(size - start, 32 * block), inner), block)
    number = twin(number, size // block, blocks) if number < size // block else number
    return (number * block + place + turn) % size


@pytest.mark.parametrize("block", [None, 1, 5])
def test_each_element_matches_a_plain_twin_and_inverts(block):
    rng = random.Random(0)
    sizes = [rng.randint(1, 2**bits) for bits in [*range(63)] * 3]
    values, keys = [rng.randrange(size) for size in sizes], [rng.getrandbits(64) for _ in sizes]
    fast, slow, more = (permute_blocks, block_twin, [block]) if block else (permute, twin, [])
    given = np.array(sizes), np.array(keys, np.uint64), *more
    moved = fast(np.array(values), *given)
    assert moved.tolist() == [slow(*each, *more) for each in zip(values, sizes, keys)]
    assert fast(moved, *given, inverse=True).tolist() == values


@pytest.mark.parametrize("block", [None, 3, 1024])
def test_it_is_a_bijection_on_both_sides_of_every_power_of_two(block):
    rng = random.Random(0)
    for size in {2**power + step for power in range(1, 63) for step in (-1, 0, 1)}:
        sampled = [0, size - 1, *(rng.randrange(size) for _ in range(100))]
        values = list(range(size)) if size < 20_000 else sampled
        moved = shuffled(values, size, block=block)
        assert moved.min() >= 0 and moved.max() < size
        assert shuffled(moved, size, block=block, inverse=True).tolist() == values


@pytest.mark.parametrize("size", [2**16, 50_001])
def test_it_mixes_well(size):
    places, moved = np.arange(size), shuffled(range(size), size)
    others = [places, np.roll(moved, 1), np.roll(moved, 256), shuffled(places, size, key=8)]
    assert np.abs(np.corrcoef([moved, *others])[0, 1:]).max() < 0.02
    assert np.abs((moved[: 48 * 1024] % 2).reshape(48, -1).mean(1) - 0.5).max() < 0.07
    assert len(set(np.diff(moved) % size)) > 0.6 * size  # 1 - 1/e by chance


@pytest.mark.parametrize("size", [2, 3, 5, 17])
def test_a_small_range_is_shuffled_evenly(size):
    keys = subkey(np.zeros(20_000, np.uint64), np.arange(20_000))
    counts = np.bincount(permute(np.zeros(20_000), np.full(20_000, size), keys))
    assert np.abs(counts * size / 20_000 - 1).max() < 0.12


def test_a_block_shuffle_reads_few_blocks_at_a_time():
    windows = shuffled(range(64_000), 64_000, block=100).reshape(-1, 3200) // 100
    assert all(len(set(window)) <= 64 and np.ptp(window) > 300 for window in windows)
