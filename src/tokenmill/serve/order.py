"""The order of a run: from a position to a source and one of its samples, across stages and epochs."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.serve.blend import Blend
from tokenmill.serve.permute import permute, permute_blocks, subkey

VERSION = 1


class MixStage(NamedTuple):
    """A stretch of a run in which each source has a fixed share. It lasts until the next one starts."""

    start: int
    shares: dict[int, Fraction]  # by source, in the order listed


class Order:
    """Called with positions, it returns the source of each and the number of its sample in that source."""

    def __init__(
        self,
        stages: Sequence[MixStage],
        sizes: Sequence[int],
        keys: Sequence[np.uint64],
        shuffle: str | bool,
        block: int,
    ) -> None:
        self.stages, self._shuffle, self._block = stages, shuffle, block
        self._sizes, self._keys = np.array(sizes, np.int64), np.array(keys, np.uint64)
        self._starts = np.array([stage.start for stage in stages])
        self._members = [np.array(list(stage.shares)) for stage in stages]
        self._blends = [Blend(list(stage.shares.values())) for stage in stages]
        self._drawn_before = [np.zeros(len(sizes), np.int64)]
        for number, later in enumerate(stages[1:]):
            self._drawn_before.append(self._drawn(number, later.start))

    def _drawn(self, stage: int, position: int) -> Array:
        drawn = self._drawn_before[stage].copy()
        drawn[self._members[stage]] += self._blends[stage].draws(position - self.stages[stage].start)
        return drawn

    def drawn(self, position: int) -> Array:
        """How many samples each source has given before a position."""
        return self._drawn(int(self._starts.searchsorted(position, "right")) - 1, position)

    def _shuffled(self, sources: Array, epochs: Array, values: Array, inverse: bool) -> Array:
        if not self._shuffle:
            return values
        sizes, keys = self._sizes[sources], subkey(self._keys[sources], epochs)
        if self._shuffle == "block":
            return permute_blocks(values, sizes, keys, self._block, inverse)
        return permute(values, sizes, keys, inverse)

    def __call__(self, positions: Array) -> tuple[Array, Array]:
        sources, draws = np.empty((2, len(positions)), np.int64)
        stages = self._starts.searchsorted(positions, "right") - 1
        for stage in set(stages.tolist()):
            inside = stages == stage
            member, draw = self._blends[stage](positions[inside] - self._starts[stage])
            sources[inside] = source = self._members[stage][member]
            draws[inside] = draw + self._drawn_before[stage][source]
        epochs, places = np.divmod(draws, self._sizes[sources])
        return sources, self._shuffled(sources, epochs, places, inverse=False)

    def positions(self, source: int, sample: int, length: int) -> Iterator[int]:
        """Where, in a run of that length, a sample is served: once in each epoch that reaches it."""
        total, size = int(self.drawn(length)[source]), int(self._sizes[source])
        for epoch in range(-(-total // size)):
            place = self._shuffled(np.array([source]), np.array([epoch]), np.array([sample]), inverse=True)
            if (draw := epoch * size + int(place[0])) < total:
                stage = max(n for n, before in enumerate(self._drawn_before) if before[source] <= draw)
                member = list(self.stages[stage].shares).index(source)
                within = self._blends[stage].position(member, draw - int(self._drawn_before[stage][source]))
                yield self.stages[stage].start + within
