"""A mix's summary: what the run will see, by source and by stage, and what to warn of."""

from collections import Counter, defaultdict
from fractions import Fraction
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from tokenmill.core.display import html_table
from tokenmill.serve.schedule import Schedule
from tokenmill.serve.source import some
from tokenmill.serve.steps import GivenRamp, Steps
from tokenmill.values import plural

MANY_EPOCHS = 4
_MOST_WARNINGS = 8  # of one kind; more are said in one line
_MOST_ROWS = 10  # of a table in a notebook

WarningKind = Literal["note", "unseen", "partial", "repeats", "new_epoch"]


class MixWarning(NamedTuple):
    kind: WarningKind  # A note was logged when the mix was made.
    text: str


def _timeline(schedule: Schedule, steps: Steps | None) -> list[dict[str, Any]]:
    """One row for each stretch. Without steps, its `step` and `global_batch` are None."""
    starts = {stage.start for stage in schedule.stages}
    if steps:
        starts |= {stride.position for stride in steps.strides()}
    rows = []
    for start, end in pairwise([*sorted(starts), len(schedule)]):
        step = steps.ended_by(start) if steps else None
        rows.append(
            {
                "step": step,
                "start": start,
                "end": end,
                "tokens_before": schedule.tokens_before(start),
                "seq_len": schedule.seq_len_at(start),
                "global_batch": steps.size_at(step or 0) if steps else None,
                "stage": schedule.order.stage_at(start),
            }
        )
    return rows


def _new_epoch_warnings(schedule: Schedule) -> list[MixWarning]:
    """Say where a change of length makes sources start over, since their tokens then repeat early."""
    warnings = []
    for number, stage in enumerate(schedule.order.stages[1:], 1):
        before, after = schedule.order.progress_before_stage(number), schedule.order.at_start[number]
        restarted = [
            f"{schedule.name_of(source)} ({progress.draw / progress.cutting.size % 1:.0%} through its last)"
            for source, progress in before.items()
            if after[source].cutting != progress.cutting
            and not after[source].cutting.is_shared
            and progress.draw % progress.cutting.size
        ]
        if restarted:
            advice = (
                ""
                if schedule.max_seq_len or schedule.pack == "fit"
                else " Give max_seq_len to go on with the epoch."
            )
            warnings.append(
                f"At sample {stage.start:,} the length changes to {stage.seq_len:,}, which begins a new epoch of "
                f"{some(restarted)}, so tokens that were served come again.{advice}"
            )
    return [MixWarning("new_epoch", warning) for warning in warnings]


def _seen(schedule: Schedule, number: int, samples: int, tokens: int, epochs: float) -> dict[str, Any]:
    return {
        "source": number,
        "name": schedule.name_of(number),
        "samples": samples,
        "tokens": tokens,
        "epochs": epochs,
    }


def _stages(schedule: Schedule) -> list[dict[str, Any]]:
    stages = []
    for stage, end in zip(
        schedule.order.stages, [*(stage.start for stage in schedule.order.stages[1:]), len(schedule)]
    ):
        drawn = (schedule.order.drawn(end) - schedule.order.drawn(stage.start)).tolist()
        members = [
            _seen(schedule, n, drawn[n], drawn[n] * stage.seq_len, drawn[n] / stage.cuttings[n].size)
            | {"share": float(share)}
            for n, share in stage.shares.items()
        ]
        stages.append({"start": stage.start, "end": end, "seq_len": stage.seq_len, "sources": members})
    return stages


def _sources(schedule: Schedule, stages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each source over the whole run. Its share is one of tokens, since samples may differ in length."""
    tokens: Counter[int] = Counter()
    part_epochs: dict[int, Fraction] = defaultdict(Fraction)
    for stage, order_stage in zip(stages, schedule.order.stages):
        for row in stage["sources"]:
            tokens[row["source"]] += row["tokens"]
            part_epochs[row["source"]] += Fraction(row["samples"], order_stage.cuttings[row["source"]].size)
    total, progress, sources = tokens.total(), schedule.order.progress(len(schedule)), []
    for number, (drawn, samples) in enumerate(
        zip(schedule.order.drawn(len(schedule)).tolist(), schedule.samples)
    ):
        about = {
            "path": samples.dataset.path,
            "share": tokens[number] / total,
            "samples_an_epoch": samples.count,
        }
        if conditions := samples.dataset.conditions:
            about["where"] = list(conditions)
            about |= {"documents": len(samples.dataset), "tokens_an_epoch": samples.dataset.num_tokens}
        if number in progress and progress[number].skipped:
            about["skipped_tokens"] = progress[number].skipped
        seen = _seen(schedule, number, drawn, tokens[number], float(part_epochs[number]))
        sources.append(seen | about | dict(samples.figures))
    return sources


def _source_warnings(schedule: Schedule, sources: list[dict[str, Any]]) -> list[MixWarning]:
    unseen, partial, repeated = {}, {}, {}
    counted = {number for stage in schedule.stages for number in stage.epochs}
    for number, row in enumerate(sources):
        limited = schedule.max_epochs is not None or schedule.sources[number].max_epochs is not None
        name, epochs = row["name"], row["epochs"]
        if not row["samples"]:
            unseen[number] = f"{name} is never drawn. Raise its weight or the budget, or leave it out."
        elif epochs < 1 and schedule.sources[number].split == "val":
            partial[number] = (
                f"Validation covers only {row['samples']:,} of the {row['samples_an_epoch']:,} samples of {name}. "
                "To cover every source whole, list them with no weights and no budget."
            )
        elif epochs > MANY_EPOCHS and not limited and number not in counted:
            repeated[number] = f"{name} repeats: {epochs:,.1f} epochs. If that is meant, set max_epochs."
    kinds: list[tuple[WarningKind, dict[int, str], str]] = [
        ("unseen", unseen, "are never drawn"),
        ("partial", partial, "have a validation split that is covered only in part"),
        ("repeats", repeated, f"repeat over {MANY_EPOCHS} times with no max_epochs"),
    ]
    warnings = []
    for kind, found, what in kinds:
        texts = list(found.values())
        if len(found) > _MOST_WARNINGS:
            worst = sorted(found, key=lambda number: -sources[number]["epochs"])
            texts = [f"{len(found):,} sources {what}: {some([sources[n]['name'] for n in worst])}."]
        warnings += [MixWarning(kind, text) for text in texts]
    return warnings


def _warnings(schedule: Schedule, sources: list[dict[str, Any]]) -> list[MixWarning]:
    notes = [MixWarning("note", note) for note in schedule.notes]
    return [*notes, *_source_warnings(schedule, sources), *_new_epoch_warnings(schedule)]


def warnings_of(schedule: Schedule) -> list[MixWarning]:
    return _warnings(schedule, _sources(schedule, _stages(schedule)))


def summarize(schedule: Schedule, global_batch: GivenRamp | None = None) -> dict[str, Any]:
    stages, steps = _stages(schedule), schedule.steps(global_batch)
    sources = _sources(schedule, stages)
    return {
        "samples": len(schedule),
        "tokens": schedule.tokens_before(len(schedule)),
        "seq_len": schedule.seq_len,
        "seed": schedule.seed,
        "steps": steps.ended_by(len(schedule)) if steps else None,
        "samples_in_no_step": sum(steps.dropped().values()) if steps else None,
        "sources": sources,
        "stages": stages,
        "timeline": _timeline(schedule, steps),
        "warnings": [warning.text for warning in _warnings(schedule, sources)],
    }


def _short_table(title: str, rows: list[list[object]], header: tuple[str, ...] = ()) -> str:
    if len(rows) > _MOST_ROWS:
        rows = [*rows[:_MOST_ROWS], [f"and {len(rows) - _MOST_ROWS:,} more"]]
    return html_table(title, rows, header) if rows else ""


def summary_html(summary: dict[str, Any]) -> str:
    sources = [
        [row["name"], f"{row['share']:.1%}", row["tokens"], f"{row['epochs']:,.2f}"]
        for row in sorted(summary["sources"], key=lambda row: -row["share"])
    ]
    stages = [
        [stage["start"], stage["end"] - stage["start"], stage["seq_len"], len(stage["sources"])]
        for stage in summary["stages"]
    ]
    title = f"Mix of {plural(summary['samples'], 'sample')} and {plural(summary['tokens'], 'token')}"
    return (
        _short_table(title, sources, ("Source", "Share", "Tokens", "Epochs"))
        + _short_table("Stages", stages, ("From sample", "Samples", "Length", "Sources"))
        + _short_table("Warnings", [[warning] for warning in summary["warnings"]])
    )
