"""The order of a run: from a position to a source and one of its samples, across stages and epochs."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.serve.blend import Blend
from tokenmill.serve.shuffle import permute, permute_blocks, subkey

VERSION = 1
_BLOCK_TOKENS = 1 << 21
_LARGEST_GROUP, _FEWEST_GROUPS = 4096, 256


class Cutting(NamedTuple):
    """How a stage cuts a source into samples. The shuffle moves windows, and each window gives some samples."""

    windows: int
    window_len: int
    per_window: int = 1
    # Whether every stage has these same windows, so that one with another length can go on with the epoch.
    is_shared: bool = False

    @property
    def size(self) -> int:
        return self.windows * self.per_window


class MixStage(NamedTuple):
    """A stretch of a run in which each source has a fixed share. It lasts until the next one starts."""

    start: int
    shares: dict[int, Fraction]  # by source, in the order listed
    seq_len: int
    cuttings: dict[int, Cutting]  # by source


class SourceProgress(NamedTuple):
    """How far a source has come. `draw` counts samples of its present cutting, from the first epoch on."""

    cutting: Cutting
    draw: int = 0
    base: int = 0  # The draw at which this cutting took over.
    last_new_epoch: int = 0  # The epoch that a change of length last began.
    skipped: int = 0  # Tokens in windows that a change of length left unfinished.


def _group_size(windows: Array, shuffle: str | bool) -> Array:
    """The samples of so many windows are interleaved. A change of length skips the rest of one such group."""
    return np.clip(windows // _FEWEST_GROUPS, 2, _LARGEST_GROUP) if shuffle else np.ones_like(windows)


def _groups(
    cuttings: Array, bases: Array, epochs: Array, windows: Array, shuffle: str | bool
) -> tuple[Array, Array]:
    """The first window and the size of the group that holds each of some windows, in the order of an epoch."""
    count, per_window = cuttings[..., 0], cuttings[..., 2]
    base_epochs, base_windows = np.divmod(bases // per_window, count)
    origins, size = np.where(epochs == base_epochs, base_windows, 0), _group_size(count, shuffle)
    firsts = windows - (windows - origins) % size
    return firsts, np.minimum(size, count - firsts)


def _taken_over(before: SourceProgress, cutting: Cutting, shuffle: str | bool) -> SourceProgress:
    old = before.cutting
    if cutting == old:
        return before
    epoch, place = divmod(before.draw, old.size)
    if not cutting.is_shared:
        epoch += place > 0
        return before._replace(
            cutting=cutting, draw=epoch * cutting.size, base=epoch * cutting.size, last_new_epoch=epoch
        )
    window = np.array(place // old.per_window)
    first, size = map(int, _groups(np.array(old), np.array(before.base), np.array(epoch), window, shuffle))
    begun = first + min(place - first * old.per_window, size)
    draw = (epoch * cutting.windows + begun) * cutting.per_window
    skipped = (begun * old.per_window - place) * (old.window_len // old.per_window)
    return before._replace(cutting=cutting, draw=draw, base=draw, skipped=before.skipped + skipped)


class Order:
    """Called with positions, it returns the source of each and the number of its sample in that source."""

    def __init__(self, stages: Sequence[MixStage], keys: Sequence[np.uint64], shuffle: str | bool) -> None:
        self.stages, self._shuffle, self._keys = stages, shuffle, np.array(keys, np.uint64)
        self._starts = np.array([stage.start for stage in stages])
        self._members = [np.array(list(stage.shares)) for stage in stages]
        self._blends = [Blend(list(stage.shares.values())) for stage in stages]
        self._drawn_before = [np.zeros(len(keys), np.int64)]
        # For each stage, of every source that has been listed.
        self.at_start: list[dict[int, SourceProgress]] = []
        for number, stage in enumerate(stages):
            progress = self.progress_before_stage(number) if number else {}
            for source, cutting in stage.cuttings.items():
                progress[source] = _taken_over(
                    progress.get(source, SourceProgress(cutting)), cutting, shuffle
                )
            self.at_start.append(progress)
            if number:
                self._drawn_before.append(self._drawn(number - 1, stage.start))
        # By stage and member: the cutting's four numbers, the first draw and the base.
        self._tables = [
            np.array([(*own[n].cutting, own[n].draw, own[n].base) for n in stage.shares], np.int64)
            for stage, own in zip(stages, self.at_start)
        ]

    def stage_at(self, position: int) -> int:
        return int(self._starts.searchsorted(position, "right")) - 1

    def _draws(self, stage: int, position: int) -> list[int]:
        return self._blends[stage].draws(position - self.stages[stage].start)

    def _drawn(self, stage: int, position: int) -> Array:
        drawn = self._drawn_before[stage].copy()
        drawn[self._members[stage]] += self._draws(stage, position)
        return drawn

    def drawn(self, position: int) -> Array:
        """How many samples each source has given before a position."""
        return self._drawn(self.stage_at(position), position)

    def _progress(self, stage: int, position: int) -> dict[int, SourceProgress]:
        progress = dict(self.at_start[stage])
        for source, draws in zip(self.stages[stage].shares, self._draws(stage, position)):
            progress[source] = progress[source]._replace(draw=progress[source].draw + draws)
        return progress

    def progress_before_stage(self, stage: int) -> dict[int, SourceProgress]:
        """How far each source had come when the stage before ended, in that stage's cutting."""
        return self._progress(stage - 1, self.stages[stage].start)

    def progress(self, position: int) -> dict[int, SourceProgress]:
        """How far each source that has been listed has come before a position."""
        return self._progress(self.stage_at(position), position)

    def _shuffled(self, sources: Array, rows: Array, epochs: Array, windows: Array, inverse: bool) -> Array:
        if not self._shuffle:
            return windows
        counts, keys = rows[:, 0], subkey(self._keys[sources], epochs)
        if self._shuffle == "full":
            return permute(windows, counts, keys, inverse)
        shuffled = np.empty_like(windows)
        for length in set(rows[:, 1].tolist()):
            own = rows[:, 1] == length
            shuffled[own] = permute_blocks(
                windows[own], counts[own], keys[own], max(_BLOCK_TOKENS // length, 1), inverse
            )
        return shuffled

    def __call__(self, positions: Array) -> tuple[Array, Array]:
        sources, draws = np.empty((2, len(positions)), np.int64)
        rows = np.empty((len(positions), self._tables[0].shape[1]), np.int64)
        stages = self._starts.searchsorted(positions, "right") - 1
        for stage in set(stages.tolist()):
            inside = stages == stage
            member, draws[inside] = self._blends[stage](positions[inside] - self._starts[stage])
            sources[inside], rows[inside] = (
                self._members[stage][member],
                self._tables[stage].take(member, axis=0),
            )
        per_window = rows[:, 2]
        epochs, places = np.divmod(draws + rows[:, 4], rows[:, 0] * per_window)
        if per_window.max(initial=1) == 1:
            return sources, self._shuffled(sources, rows, epochs, places, inverse=False)
        firsts, sizes = _groups(rows, rows[:, 5], epochs, places // per_window, self._shuffle)
        parts, within = np.divmod(places - firsts * per_window, sizes)
        return sources, self._shuffled(
            sources, rows, epochs, firsts + within, inverse=False
        ) * per_window + parts

    def positions(self, source: int, sample: int, length: int, seq_len: int | None = None) -> Iterator[int]:
        """Where, in a run of that length, a sample is served: once in each epoch that reaches it.

        `seq_len` is the sample's length, if that is not the first stage's.
        """
        ends = [*self._starts[1:].tolist(), length]
        for number, (stage, end) in enumerate(zip(self.stages, ends)):
            if (
                source not in stage.shares
                or stage.seq_len != (seq_len or self.stages[0].seq_len)
                or stage.start >= length
            ):
                continue
            member = list(stage.shares).index(source)
            row, (cutting, first, base, *_) = (
                self._tables[number][member][None],
                self.at_start[number][source],
            )
            last = first + self._draws(number, min(end, length))[member]
            window, part = divmod(sample, cutting.per_window)
            for epoch in range(first // cutting.size, -(-last // cutting.size)):
                place = self._shuffled(
                    np.array([source]), row, np.array([epoch]), np.array([window]), inverse=True
                )
                if (epoch * cutting.windows + int(place[0])) * cutting.per_window < base:
                    continue  # A stage of another length served this window.
                [[group], [size]] = _groups(row, row[:, 5], np.array([epoch]), place, self._shuffle)
                draw = epoch * cutting.size + int(group * cutting.per_window + part * size + place[0] - group)
                if first <= draw < last:
                    yield stage.start + self._blends[number].position(member, draw - first)
