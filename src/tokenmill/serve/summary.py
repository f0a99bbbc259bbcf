"""What a run will see, stage by stage, and where in it a record is served."""

import heapq
from collections import Counter, defaultdict
from fractions import Fraction
from itertools import groupby, islice, pairwise
from typing import Any

import numpy as np

from tokenmill.core.display import html_table
from tokenmill.errors import TokenmillError
from tokenmill.serve.schedule import Schedule
from tokenmill.serve.cells import some
from tokenmill.serve.rows import Extent
from tokenmill.serve.source import title
from tokenmill.serve.steps import GivenRamp, Steps
from tokenmill.storage import locate
from tokenmill.values import plural


def timeline(mix: Schedule, steps: Steps | None) -> list[dict[str, Any]]:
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


def new_epoch_warnings(mix: Schedule, names: list[str]) -> list[str]:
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


MANY_EPOCHS = 4
_MOST_WARNINGS = 8  # of one kind; more are said in one line


def name_of(mix: Schedule, number: int) -> str:
    return title(mix.sources[number])


def _seen(mix: Schedule, number: int, samples: int, tokens: int, epochs: float) -> dict[str, Any]:
    return {
        "source": number,
        "name": name_of(mix, number),
        "samples": samples,
        "tokens": tokens,
        "epochs": epochs,
    }


def _stages(mix: Schedule) -> list[dict[str, Any]]:
    stages = []
    for stage, end in zip(mix.order.stages, [*(stage.start for stage in mix.order.stages[1:]), len(mix)]):
        drawn = (mix.order.drawn(end) - mix.order.drawn(stage.start)).tolist()
        members = [
            _seen(mix, n, drawn[n], drawn[n] * stage.seq_len, drawn[n] / stage.cuttings[n].size)
            | {"share": float(share)}
            for n, share in stage.shares.items()
        ]
        stages.append({"start": stage.start, "end": end, "seq_len": stage.seq_len, "sources": members})
    return stages


def _sources(mix: Schedule, stages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each source over the whole run. Its share is one of tokens, since samples may differ in length."""
    tokens: Counter[int] = Counter()
    part_epochs: dict[int, Fraction] = defaultdict(Fraction)
    for stage, order_stage in zip(stages, mix.order.stages):
        for row in stage["sources"]:
            tokens[row["source"]] += row["tokens"]
            part_epochs[row["source"]] += Fraction(row["samples"], order_stage.cuttings[row["source"]].size)
    total, progress, sources = tokens.total(), mix.order.progress(len(mix)), []
    for number, (drawn, samples) in enumerate(zip(mix.order.drawn(len(mix)).tolist(), mix.samples)):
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
        seen = _seen(mix, number, drawn, tokens[number], float(part_epochs[number]))
        sources.append(seen | about | samples.figures)
    return sources


def _source_warnings(mix: Schedule, sources: list[dict[str, Any]]) -> list[str]:
    unseen, partial, repeated = {}, {}, {}
    counted = {number for stage in mix.stages for number in stage.epochs}
    for number, row in enumerate(sources):
        limited = mix.max_epochs is not None or mix.sources[number].max_epochs is not None
        name, epochs = row["name"], row["epochs"]
        if not row["samples"]:
            unseen[number] = f"{name} is never drawn. Raise its weight or the budget, or leave it out."
        elif epochs < 1 and mix.sources[number].split == "val":
            partial[number] = (
                f"Validation covers only {row['samples']:,} of the {row['samples_an_epoch']:,} samples of {name}. "
                "To cover every source whole, list them with no weights and no budget."
            )
        elif epochs > MANY_EPOCHS and not limited and number not in counted:
            repeated[number] = f"{name} repeats: {epochs:,.1f} epochs. If that is meant, set max_epochs."
    warnings = []
    for found, what in (
        (unseen, "are never drawn"),
        (partial, "have a validation split that is covered only in part"),
        (repeated, f"repeat over {MANY_EPOCHS} times with no max_epochs"),
    ):
        if len(found) > _MOST_WARNINGS:
            worst = sorted(found, key=lambda number: -sources[number]["epochs"])
            warnings.append(f"{len(found):,} sources {what}: {some([sources[n]['name'] for n in worst])}.")
        else:
            warnings += found.values()
    return warnings


def summary(mix: Schedule, global_batch: GivenRamp | None = None) -> dict[str, Any]:
    stages, steps = _stages(mix), mix.steps(global_batch)
    sources = _sources(mix, stages)
    names = [row["name"] for row in sources]
    return {
        "samples": len(mix),
        "tokens": mix.tokens_before(len(mix)),
        "seq_len": mix.seq_len,
        "seed": mix.seed,
        "steps": steps.ended_by(len(mix)) if steps else None,
        "samples_in_no_step": sum(steps.dropped().values()) if steps else None,
        "sources": sources,
        "stages": stages,
        "timeline": timeline(mix, steps),
        "warnings": [*mix.notes, *_source_warnings(mix, sources), *new_epoch_warnings(mix, names)],
    }


def find(mix: Schedule, file: str, record: int, limit: int) -> list[int]:
    urls = {each.url for samples in mix.samples for each in samples.dataset.inputs}
    matches = urls & {locate(file)} or {url for url in urls if url.endswith("/" + file.removeprefix("./"))}
    if len(matches) != 1:
        found = "is not an input of any source"
        if matches:
            found = f"could be any of {', '.join(sorted(matches)[:5])}"
        raise TokenmillError(f"{file} {found}. Name the file as `tokenmill mix --step` shows it.")
    streams = []
    for number, samples in enumerate(mix.samples):
        dataset = samples.dataset
        inputs = [n for n, each in enumerate(dataset.inputs) if each.url in matches]
        if not inputs:
            continue
        for shard, before in zip(dataset.shards, dataset.first_documents.tolist()):
            for first, last in shard.ranges():
                origins = shard.origins(first, last)
                is_wanted = (origins["record"] == record) & np.isin(origins["input"], inputs)
                for place in np.flatnonzero(is_wanted).tolist():
                    start, stop = shard.offsets(first + place, first + place + 1).tolist()
                    streams.append(
                        mix.positions_holding(number, Extent(before + first + place, 0, stop - start))
                    )
    return [position for position, _ in islice(groupby(heapq.merge(*streams)), limit)]


def megatron_data_path(mix: Schedule) -> list[str]:
    """The first stage as Megatron's --data-path: a weight and a prefix for each shard."""
    words = []
    for number, share in mix.order.stages[0].shares.items():
        dataset = mix.samples[number].dataset
        if dataset.conditions:
            raise TokenmillError(
                f"Megatron's own loader reads whole shards, and {name_of(mix, number)} is a view. Write its documents "
                "out with `tokenmill convert --where`, or serve the mix through mix_provider."
            )
        if dataset.contents.format != "megatron" or dataset.contents.kind != "text":
            raise TokenmillError(
                f"Megatron's own loader reads only text in the megatron format, and {dataset.path} is "
                f"{dataset.contents.kind} in {dataset.contents.format}. `tokenmill convert --format` changes a format."
            )
        for shard in dataset.shards:
            if weight := float(share * shard.tokens / dataset.num_tokens):  # Megatron refuses a weight of 0
                words += [f"{weight:.12g}", shard.files["tokens"].url.removesuffix(".bin")]
    return words


_MOST_ROWS = 10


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
