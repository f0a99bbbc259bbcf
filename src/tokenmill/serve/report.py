"""What a run will see, and where in it a record is served."""

import heapq
import os
from itertools import groupby, islice
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.serve.base import MixBase
from tokenmill.storage import locate

_MANY_EPOCHS = 4


def name_of(mix: MixBase, number: int) -> str:
    source = mix.sources[number]
    path = str(source.path).removeprefix(os.getcwd() + os.sep)
    return source.name or (path if source.split == "train" else f"{path} [{source.split}]")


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

    stages, warnings = [], []
    for stage, end in zip(mix.order.stages, [*(stage.start for stage in mix.order.stages[1:]), len(mix)]):
        drawn = (mix.order.drawn(end) - mix.order.drawn(stage.start)).tolist()
        members = [
            seen(number, drawn[number]) | {"share": float(share)} for number, share in stage.shares.items()
        ]
        stages.append({"start": stage.start, "end": end, "sources": members})
    sources = []
    for number, (drawn, samples) in enumerate(zip(mix.order.drawn(len(mix)).tolist(), mix.samples)):
        about = {"path": samples.dataset.path, "share": drawn / len(mix), "samples_an_epoch": samples.count}
        sources.append(seen(number, drawn) | about | samples.figures)
        limited = mix.max_epochs is not None or mix.sources[number].max_epochs is not None
        if not drawn:
            warnings.append(
                f"{names[number]} is never drawn. Raise its weight or the budget, or leave it out."
            )
        elif drawn < samples.count and mix.sources[number].split == "val":
            warnings.append(
                f"Validation covers only {drawn:,} of the {samples.count:,} samples of {names[number]}. To cover "
                "every source whole, list them with no weights and no budget."
            )
        elif drawn > _MANY_EPOCHS * samples.count and not limited:
            warnings.append(
                f"{names[number]} repeats: {drawn / samples.count:,.1f} epochs. If that is meant, set max_epochs."
            )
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
                    containing = samples.containing(before + first + place)
                    streams += [mix.order.positions(number, sample, len(mix)) for sample in containing]
    return [position for position, _ in islice(groupby(heapq.merge(*streams)), limit)]


def megatron_data_path(mix: MixBase) -> list[str]:
    """The first stage as Megatron's --data-path: a weight and a prefix for each shard."""
    words = []
    for number, share in mix.order.stages[0].shares.items():
        dataset = mix.samples[number].dataset
        if dataset.contents.format != "megatron" or dataset.contents.kind != "text":
            raise TokenmillError(
                f"Megatron's own loader reads only text in the megatron format, and {dataset.path} is "
                f"{dataset.contents.kind} in {dataset.contents.format}. `tokenmill convert --format` changes a format."
            )
        for shard in dataset.shards:
            if weight := float(share * shard.tokens / dataset.num_tokens):  # Megatron refuses a weight of 0
                words += [f"{weight:.12g}", shard.files["tokens"].url.removesuffix(".bin")]
    return words
