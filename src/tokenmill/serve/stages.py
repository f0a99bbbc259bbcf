"""A mix's stages as they were asked for: which sources each has, and what share and length that comes to."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

from tokenmill.errors import UsageError
from tokenmill.serve.batch import Samples
from tokenmill.serve.order import MixStage, Order
from tokenmill.serve.source import Source, StageSource, exact, title

_MOST_SAMPLES = 2**62


class StageRequest(NamedTuple):
    start: int
    weights: list[tuple[int, Any]]  # by the number of the source; None stands for its size
    epochs: dict[int, Any]  # of every source, or of none
    written: list[Source]  # as a mix file has them, with `by` not spelled out
    seq_len: int
    samples: dict[int, Samples]  # Each of its sources, cut to its length.

    def amounts(self) -> dict[int, Fraction]:
        """Each source's weight. With epochs it is a count of samples, which the blend meets exactly at the end."""
        sizes = {number: samples.count for number, samples in self.samples.items()}
        if self.epochs:
            return {n: Fraction(math.floor(exact(e, "epochs") * sizes[n])) for n, e in self.epochs.items()}
        return {n: Fraction(sizes[n]) if w is None else exact(w, "A weight") for n, w in self.weights}

    def end(self) -> int | None:
        """The position at which its epochs are done, if it has any."""
        return self.start + int(sum(self.amounts().values())) if self.epochs else None

    def resolved(self) -> MixStage:
        amounts = self.amounts()
        if not (total := sum(amounts.values())):
            what = "epochs" if self.epochs else "weights"
            raise UsageError(f"The {what} of the stage at sample {self.start:,} give no sample. Raise one.")
        if self.epochs and self.start + total > _MOST_SAMPLES:
            raise UsageError(
                f"The epochs of the stage at sample {self.start:,} come to too many samples: a run can have at "
                "most 2^62. Lower them."
            )
        shares = {number: amount / total for number, amount in amounts.items()}
        return MixStage(
            self.start, shares, self.seq_len, {n: each.cutting for n, each in self.samples.items()}
        )


def tokens_before(stages: Sequence[StageRequest], position: int) -> int:
    ends = [*(stage.start for stage in stages[1:]), position]
    return sum(max(min(end, position) - stage.start, 0) * stage.seq_len for stage, end in zip(stages, ends))


def position_after(stages: Sequence[StageRequest], tokens: int) -> int:
    """How many whole samples a run has within so many tokens."""
    stage = next(each for each in reversed(stages) if tokens_before(stages, each.start) <= tokens)
    return stage.start + (tokens - tokens_before(stages, stage.start)) // stage.seq_len


def _key(source: Source) -> tuple[Any, ...]:
    return source.path, source.split, source.where, source.name


def _content(source: Source, samples: Samples | None) -> tuple[Any, ...]:
    return source.path, source.split, samples.identity if samples and source.where else None


def number_members(
    members: Sequence[StageSource], sources: Sequence[Source], samples: Sequence[Samples]
) -> list[int]:
    """Each member's number among a mix's sources. New ones are numbered on from the last.

    A later stage may leave a name out, or choose the same documents in other words, and still means the same source.
    """
    numbers = {_key(source): n for n, source in enumerate(sources)}
    alike: dict[object, list[int]] = {}
    for n, source in enumerate(sources):
        alike.setdefault(_content(source, samples[n]), []).append(n)
    spoken_for = {numbers.get(_key(member.source)) for member in members}
    found: dict[int, None] = {}
    count = len(sources)
    for source, is_named, own in members:
        earlier = [
            n
            for n in alike.get(_content(source, own), ())
            if (not is_named or sources[n].name == source.name)
            and not (source.where and (n in spoken_for or n in found))
        ]
        number = numbers.setdefault(_key(source), earlier[0] if earlier else count)
        if number in found:
            raise UsageError(f"{title(source)} is listed twice in one stage. List it once, or name each.")
        found[number] = None
        count = max(count, number + 1)
    return list(found)


def check_ends(stages: Sequence[StageRequest], budget: int | None) -> None:
    """A stage with epochs has a length of its own, which neither the next stage nor a budget may contradict."""
    for stage, later in pairwise(stages):
        if (end := stage.end()) not in (None, later.start):
            raise UsageError(
                f"A stage begins at sample {later.start:,}, but the epochs before it end at {end:,}. Leave out "
                "at_sample and at_tokens, or give weights in place of epochs."
            )
    if budget is not None and (end := stages[-1].end()) not in (None, budget):
        raise UsageError(
            f"The epochs end the run at sample {end:,}, but its budget is {budget:,} samples. Leave out tokens "
            "and samples, or give weights in place of epochs, with max_epochs as a cap."
        )


def until_a_repeat(order: Order) -> int:
    """The length of the longest run in which the last mix stage repeats none of its sources."""
    stage, at_start = order.stages[-1], order.at_start[-1]
    shares = {number: share for number, share in stage.shares.items() if share}
    left = {n: (at_start[n].last_new_epoch + 1) * at_start[n].cutting.size - at_start[n].draw for n in shares}
    before = order.drawn(stage.start)

    def repeats(position: int) -> bool:
        drawn = (order.drawn(position) - before).tolist()
        return any(drawn[n] > left[n] for n in shares)

    longest = min(math.ceil((max(left[n], 0) + 2) / share) for n, share in shares.items())
    length = bisect_left(range(stage.start + 1, stage.start + longest + 1), True, key=repeats)
    if not length:
        raise UsageError(
            f"The stage at sample {stage.start:,} would repeat a source at once. Give tokens or samples."
        )
    return stage.start + length
