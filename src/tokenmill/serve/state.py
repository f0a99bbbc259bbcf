"""A loader's saved state: a position, and hashes of what shaped the order up to it.

It is flat, with the same keys whatever the mix, because `torch.distributed.checkpoint` loads into the keys of
a fresh state. Stages that have not begun and the budget are no part of it: they cannot change the past.
"""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import msgspec

from tokenmill.core.schema import Count, digest
from tokenmill.errors import TokenmillError
from tokenmill.serve import legacy
from tokenmill.serve.order import VERSION, MixStage
from tokenmill.serve.schedule import Schedule
from tokenmill.serve.steps import Skipped, StepStart

_DESCRIPTION = 400  # characters
_MOST_DESCRIBED = 20  # sources of a stage


class LoaderState(msgspec.Struct):
    version: int
    position: Count
    skipped: str  # Ranges of positions, and then the number of the step.
    seed: int
    seq_len: int
    shuffle: str
    stages: str
    sources: str
    weights: str
    description: str  # for messages alone


def _shares_in_words(schedule: Schedule, stage: MixStage) -> str:
    words = []
    for number, share in islice(stage.shares.items(), _MOST_DESCRIBED):
        folder = str(schedule.sources[number].path).rpartition("/")[2]
        words.append(f"{float(share):.4g} of {folder} ({schedule.samples[number].identity[:8]})")
    return ", ".join(words)


def describe(schedule: Schedule, reached: StepStart, skipped: Skipped) -> LoaderState:
    step, position = reached
    begun = [stage for stage in schedule.order.stages if stage.start < max(position, 1)]
    cut_from = f" with max_seq_len {schedule.max_seq_len:,}" if schedule.max_seq_len else ""
    padding = f" and align {schedule.align:,}" if schedule.align > 1 else ""
    packing = ' with pack="fit"' if schedule.pack == "fit" else ""
    words = "; ".join(
        f"from sample {stage.start:,}, of {stage.seq_len:,} tokens{packing}{cut_from}{padding}: "
        + _shares_in_words(schedule, stage)
        for stage in begun
    )
    starts, lengths = [stage.start for stage in begun], [stage.seq_len for stage in begun]
    return LoaderState(
        VERSION,
        position,
        legacy.with_step([f"{start}-{stop}" for start, stop in skipped], step),
        schedule.seed,
        schedule.seq_len,
        schedule.shuffle or "off",
        digest(legacy.hashed_stages(starts, lengths, schedule.max_seq_len, schedule.align)),
        digest([[(number, schedule.samples[number].identity) for number in stage.shares] for stage in begun]),
        digest([[str(share) for share in stage.shares.values()] for stage in begun]),
        words[:_DESCRIPTION],
    )


def restore(schedule: Schedule, saved: Mapping[str, Any]) -> tuple[int | None, int, list[tuple[int, int]]]:
    """The step if it was saved, the position and the skipped ranges, if this mix has the same past."""
    try:
        version = dict(saved).get("version", VERSION)
        if version != VERSION:
            raise TokenmillError(
                f"The loader's state has version {version!r}; this reads {VERSION}. Upgrade tokenmill."
            )
        old = msgspec.convert(dict(saved), LoaderState)
        listed, number = legacy.split_step(old.skipped)
        step = None if number is None else msgspec.convert(number, Count)
        ranges = (each.split("-") for each in listed)
        skipped = [(int(start), int(stop)) for start, stop in ranges]
        if any(start >= stop for start, stop in skipped):  # it would send the loader back
            raise ValueError("a skipped range ends before it starts")
    except (msgspec.ValidationError, TypeError, ValueError) as error:
        raise TokenmillError(
            f"This is not a loader's state ({error}). Pass what state_dict() gave."
        ) from None
    new = describe(schedule, StepStart(0, old.position), [])
    differences = [
        f"{name} was {getattr(old, name)} and is now {getattr(new, name)}"
        for name in ("seed", "seq_len", "shuffle")
        if getattr(old, name) != getattr(new, name)
    ]
    changed = [name for name in ("stages", "sources", "weights") if getattr(old, name) != getattr(new, name)]
    if changed:
        differences.append(
            f"the {changed[0]} differ: it had [{old.description}], and now has [{new.description}]"
        )
    if old.position > len(schedule):
        differences.append(f"it is at sample {old.position:,}, and this mix ends at {len(schedule):,}")
    if differences:
        length = "" if old.seq_len == new.seq_len else f", seq_len={new.seq_len}"
        raise TokenmillError(
            f"The loader's state is from another mix: {'; '.join(differences)}. To change the mix from here on, "
            f"keep the old one and add .then(..., at_sample={old.position}{length})."
        )
    return step, old.position, skipped
