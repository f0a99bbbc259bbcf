"""What a run will see, and where in it a record is served."""

import heapq
from itertools import groupby, islice
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.serve.base import MixBase
from tokenmill.serve.cells import some
from tokenmill.serve.rows import Extent
from tokenmill.serve.source import title
from tokenmill.storage import locate

_MANY_EPOCHS = 4
_MOST_WARNINGS = 8  # of one kind; more are said in one line


def name_of(mix: MixBase, number: int) -> str:
    return title(mix.sources[number])


def summary(mix: MixBase) -> dict[str, Any]:
    names = [name_of(mix, number) for number in range(len(mix.sources))]

    def seen(number: int, drawn: int) -> dict[str, Any]:
        epochs = drawn / mix.samples[number].count
        return {
            "source": number,
            "name": names[number],
            "samples": drawn,
            "tokens": drawn * mix.seq_len,
            "epochs": epochs,
        }

    stages, unseen, partial, repeated = [], {}, {}, {}
    counted = {number for stage in mix.stages for number in stage.epochs}
    for stage, end in zip(mix.order.stages, [*(stage.start for stage in mix.order.stages[1:]), len(mix)]):
        drawn = (mix.order.drawn(end) - mix.order.drawn(stage.start)).tolist()
        members = [
            seen(number, drawn[number]) | {"share": float(share)} for number, share in stage.shares.items()
        ]
        stages.append({"start": stage.start, "end": end, "sources": members})
    sources = []
    for number, (drawn, samples) in enumerate(zip(mix.order.drawn(len(mix)).tolist(), mix.samples)):
        about = {"path": samples.dataset.path, "share": drawn / len(mix), "samples_an_epoch": samples.count}
        if conditions := samples.dataset.conditions:
            about["where"] = list(conditions)
            about |= {"documents": len(samples.dataset), "tokens_an_epoch": samples.dataset.num_tokens}
        sources.append(seen(number, drawn) | about | samples.figures)
        limited = mix.max_epochs is not None or mix.sources[number].max_epochs is not None
        name, epochs = names[number], drawn / samples.count
        if not drawn:
            unseen[number] = f"{name} is never drawn. Raise its weight or the budget, or leave it out."
        elif drawn < samples.count and mix.sources[number].split == "val":
            partial[number] = (
                f"Validation covers only {drawn:,} of the {samples.count:,} samples of {name}. To cover "
                "every source whole, list them with no weights and no budget."
            )
        elif epochs > _MANY_EPOCHS and not limited and number not in counted:
            repeated[number] = f"{name} repeats: {epochs:,.1f} epochs. If that is meant, set max_epochs."
    warnings = list(mix.notes)
    for found, what in (
        (unseen, "are never drawn"),
        (partial, "have a validation split that is covered only in part"),
        (repeated, f"repeat over {_MANY_EPOCHS} times with no max_epochs"),
    ):
        if len(found) > _MOST_WARNINGS:
            worst = sorted(found, key=lambda number: -sources[number]["epochs"])
            warnings.append(f"{len(found):,} sources {what}: {some([names[number] for number in worst])}.")
        else:
            warnings += found.values()
    totals = {"samples": len(mix), "tokens": len(mix) * mix.seq_len, "seq_len": mix.seq_len, "seed": mix.seed}
    return totals | {"sources": sources, "stages": stages, "warnings": warnings}


def find(mix: MixBase, file: str, record: int, limit: int) -> list[int]:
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


def megatron_data_path(mix: MixBase) -> list[str]:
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
