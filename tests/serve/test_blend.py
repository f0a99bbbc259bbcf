import random
from fractions import Fraction

import numpy as np
import pytest

from tokenmill.serve.order import Blend

NASTY = [
    [1],
    [0, 1, 0],
    [5000, 5049],
    [1, 10**9],
    [1, 10**25, 10**25],
    [1] * 129,
    [2**n for n in range(40)],
    [Fraction(1618, 1000) ** n for n in range(30)],
    [1000] + [1] * 200,
]
RANDOM = [
    [rng.randint(1, 10 ** rng.randint(1, 6)) for _ in range(rng.randint(2, 40))]
    for rng in map(random.Random, range(12))
]
pytestmark = pytest.mark.parametrize("weights", NASTY + RANDOM)


def twin(weights, count):
    """The source and draw of a position, by a tree of tuples and Python's own integers."""
    nodes = [(weight, n, n) for n, weight in enumerate(weights) if weight]
    for number in range(len(weights), len(weights) + len(nodes) - 1):
        (light, _, left), (heavy, _, right), *nodes = sorted(nodes)
        nodes.append((light + heavy, number, (light * 2**64 // (light + heavy), left, right)))
    tree = nodes[0][2]
    while isinstance(tree, tuple):
        before, after = ((n * tree[0] + 2**63) // 2**64 for n in (count, count + 1))
        tree, count = (tree[1], before) if after > before else (tree[2], count - before)
    return tree, count


def test_it_matches_a_plain_twin_and_inverts(weights):
    blend, rng = Blend([*map(Fraction, weights)]), random.Random(0)
    positions = [0, 2**32, 10**10, 2**62 - 1, *(rng.getrandbits(bits) for bits in range(1, 63))]
    for position, source, draw in zip(positions, *(part.tolist() for part in blend(np.array(positions)))):
        assert (source, draw) == twin(weights, position)
        assert blend.position(source, draw) == position
        drawn, total = blend.draws(position), sum(weights)
        assert drawn[source] == draw and sum(drawn) == position
        assert all(abs(n - Fraction(w) * position / total) < 2 for n, w in zip(drawn, weights))


def test_every_source_is_within_two_samples_at_every_prefix(weights):
    sources, draws = Blend([*map(Fraction, weights)])(np.arange(20_000))
    for source, weight in enumerate(weights):
        own = sources == source
        assert np.array_equal(draws[own], np.arange(own.sum()))
        assert np.abs(own.cumsum() - np.arange(1, 20_001) * float(weight / sum(weights))).max() < 2
