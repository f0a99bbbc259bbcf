"""The validation pass of a training run: each of its sources' held-out documents, once."""

from dataclasses import replace
from inspect import signature
from typing import TypeVar

from tokenmill.errors import TokenmillError
from tokenmill.serve.schedule import Schedule
from tokenmill.serve.cells import some
from tokenmill.serve.source import Source

AnyMix = TypeVar("AnyMix", bound=Schedule)

# These would repeat one source and cut another short. Every other setting shapes the rows, and is passed on.
_OF_SCHEDULE = ("sources", "tokens", "samples", "epochs", "max_epochs", "max_seq_len", "global_batch")


def _check_held_out(mix: Schedule) -> None:
    by_path = {
        str(source.path): source for source in mix.sources
    }  # A view does not know of the other splits.
    lacking = [
        path
        for path, source in by_path.items()
        if all(shard.split != "val" for shard in source.open().all_shards)
    ]
    if lacking:
        raise TokenmillError(
            f"There is no validation split in {some(lacking)}. Hold one out with --val when building, or list "
            'the other sources in a Mix with split="val".'
        )


def _held_out(mix: Schedule) -> list[Source]:
    """A dataset or a view that the run lists under several names or splits is listed once."""
    found: dict[object, Source] = {}
    for source in mix.sources:
        found.setdefault((source.path, source.where), replace(source, split="val", max_epochs=None))
    return list(found.values())


def _usual_length(mix: Schedule) -> int:
    """The first stage's length, so that a later stage leaves the loss comparable, unless its chats need more."""
    of_chats = [
        stage.seq_len
        for stage in mix.stages
        if any(samples.dataset.contents.kind != "text" for samples in stage.samples.values())
    ]
    return max([mix.seq_len, *of_chats])


def validation_of(mix: AnyMix, seq_len: int | None) -> AnyMix:
    _check_held_out(mix)
    settings = {
        name: getattr(mix, name) for name in signature(Schedule).parameters if name not in _OF_SCHEDULE
    }
    settings |= {
        "seq_len": _usual_length(mix) if seq_len is None else seq_len,
        "boundaries": mix.wants_boundaries,
        "split": "val",
    }
    return type(mix)(_held_out(mix), epochs=1, **settings)
