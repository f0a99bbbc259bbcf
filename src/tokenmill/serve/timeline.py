"""A run's timeline: the stretches in which its length, its batch size and its shares all stay the same."""

from itertools import pairwise
from typing import Any

from tokenmill.serve.base import MixBase
from tokenmill.serve.cells import some
from tokenmill.serve.steps import Steps


def timeline(mix: MixBase, steps: Steps | None) -> list[dict[str, Any]]:
    """One row for each stretch. Without steps, its `step` and `global_batch` are None."""
    starts = {stage.start for stage in mix.stages}
    if steps:
        starts |= {stride.position for stride in steps.strides()}
    rows = []
    for start, end in pairwise([*sorted(starts), len(mix)]):
        step = steps.ended_by(start) if steps else None
        rows.append(
            {
                "step": step,
                "start": start,
                "end": end,
                "tokens_before": mix.tokens_before(start),
                "seq_len": mix.seq_len_at(start),
                "global_batch": steps.size_at(step or 0) if steps else None,
                "stage": mix.order.stage_at(start),
            }
        )
    return rows


def new_epoch_warnings(mix: MixBase, names: list[str]) -> list[str]:
    """Say where a change of length makes sources start over, since their tokens then repeat early."""
    warnings = []
    for number, stage in enumerate(mix.order.stages[1:], 1):
        before, after = mix.order.progress_before_stage(number), mix.order.at_start[number]
        restarted = [
            f"{names[source]} ({progress.draw / progress.cutting.size % 1:.0%} through its last)"
            for source, progress in before.items()
            if after[source].cutting != progress.cutting
            and not after[source].cutting.is_shared
            and progress.draw % progress.cutting.size
        ]
        if restarted:
            advice = (
                "" if mix.max_seq_len or mix.pack == "fit" else " Give max_seq_len to go on with the epoch."
            )
            warnings.append(
                f"At sample {stage.start:,} the length changes to {stage.seq_len:,}, which begins a new epoch of "
                f"{some(restarted)}, so tokens that were served come again.{advice}"
            )
    return warnings
