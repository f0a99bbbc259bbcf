"""Noticing that a DataLoader reads a mix's stages out of order.

A dataset cannot see its sampler, only the positions that it is asked for.
"""

import logging
from collections.abc import Sequence

log = logging.getLogger(__name__)


class ShuffleWatch:
    """Warns once. Positions that are read in order only rise, on any rank or worker, until the next epoch."""

    def __init__(self, stage_starts: Sequence[int]) -> None:
        self._stage_starts = stage_starts
        self._watching = len(stage_starts) > 1
        self._last = -1
        self._lowest: int | None = None

    def see(self, positions: Sequence[int]) -> None:
        if self._watching and not all(map(self._follows, positions)):
            self._watching = False
            log.warning(
                "The mix has %d stages, but its samples are being read out of order, which shuffles the stages "
                'together. Give the transformers Trainer train_sampling_strategy="sequential", or a DataLoader '
                "shuffle=False.",
                len(self._stage_starts),
            )

    def _follows(self, position: int) -> bool:
        lowest = position if self._lowest is None else self._lowest
        new_epoch = self._last >= self._stage_starts[-1] and position <= lowest
        follows = position >= self._last or new_epoch
        self._last, self._lowest = position, min(lowest, position)
        return follows
