"""The token budget, --max-tokens: how much input to read for it, and which documents lie past it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tokenmill.config.options import Arrangement
from tokenmill.errors import TokenmillError
from tokenmill.mill.arrange.fates import TRAIN, Fates
from tokenmill.mill.arrange.groups import Selected
from tokenmill.mill.arrange.reasons import FATES, PAST_BUDGET
from tokenmill.mill.plan.model import Plan


@dataclass(frozen=True)
class Budget:
    tokens: int  # The most that the training split may have.
    val: int | float  # What is held out on top of that: a number of tokens, or a share.

    @staticmethod
    def of(arrangement: Arrangement) -> "Budget | None":
        return Budget(arrangement.max_tokens, arrangement.val or 0) if arrangement.max_tokens else None

    @property
    def room(self) -> int:
        """Validation tokens are drawn after the cut, from what lies before it, so they need room too."""
        return self.tokens + self.val if isinstance(self.val, int) else self.tokens

    @property
    def with_validation(self) -> float:
        """About how many tokens both splits will have."""
        return self.room if isinstance(self.val, int) else self.tokens / max(1 - self.val, 1e-9)

    def shortfall(self, read: int, count_training: Callable[[], int]) -> int:
        """Roughly how many more tokens must be read after the first `read`. It is 0 exactly when none must."""
        if read <= self.tokens:
            return self.tokens - read + 1
        if (missing := self.room + 1 - count_training()) <= 0:
            return 0
        # Where much is dropped, much more must be read for each token that is missing.
        estimate = missing * read // max(self.tokens - missing, read // 8, 1) + 1
        # Each round decides on all that was read, so rounds must be few even if they bring nothing new.
        return max(estimate, int(read - self.with_validation) // 2)


def part_size(plan: Plan) -> int:
    """Work is saved, and can stop, after this many bytes of input. Under a small budget it should stop soon."""
    if budget := Budget.of(plan.arrangement):
        return min(plan.piece_size, 1 << max(budget.tokens >> 3, 1).bit_length())
    return plan.piece_size


def share_out(shortfall: int, sizes: Sequence[int], tokens_a_byte: float) -> Iterator[tuple[int, int]]:
    """For just enough pieces of these sizes: the bytes that each should need, and the tokens to stop at."""
    for size in sizes:
        if shortfall <= 0:
            return
        needed = min(size, int(shortfall / tokens_a_byte) + 1)
        yield needed, shortfall
        shortfall = int(shortfall - needed * tokens_a_byte)


def first_past(fates: Fates, room: int, used: int) -> int:
    """The number of the first document that does not fit, in the section where the room runs out."""
    lengths = np.concatenate([part.lengths() * training for part, training in fates.training()])
    fit = int(lengths.cumsum().searchsorted(room - used, "right"))
    if not used and not (fates.array[:fit] == TRAIN).any():
        raise TokenmillError("--max-tokens leaves no document for training. Raise it.")
    return fates.first + fit


def drop_past(fates: Fates, cut: int) -> None:
    """Drop the document with that number, and all that follow it."""
    for part in fates.slices:
        # Another dataset's validation split is kept whole. One that is drawn here ends where reading did.
        if part.source.shard.split == "train":
            fates.array[part.numbers[part.numbers >= cut - fates.first]] = PAST_BUDGET


def parts_read(shard_counts: Sequence[int], selected: Selected) -> int:
    """How many of a build's parts count as read, given the number of shards that each has."""
    if not selected.dropped[FATES[PAST_BUDGET]]:
        return len(shard_counts)
    return int(np.cumsum(shard_counts).searchsorted(selected.sources)) + 1
