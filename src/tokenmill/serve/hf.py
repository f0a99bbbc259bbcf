"""A mix for the `datasets` library. It is a stream, which stores nothing and which no trainer shuffles."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.dataset.hf import CHAT_COLUMNS, PAIR_COLUMNS, import_datasets, prompt_length, schema_of
from tokenmill.errors import UsageError
from tokenmill.serve.schedule import Schedule
from tokenmill.serve.layouts import View
from tokenmill.serve.batch import SIDES, UNTRAINED

Row = dict[str, list[int]]


def _pairs(schedule: Schedule) -> Iterator[Row]:
    view = View(schedule, "hf")
    for position in range(len(schedule)):
        sample = view[position]
        chosen, rejected = (
            (sample[side + "input_ids"][:length], sample[side + "labels"][:length] != UNTRAINED)
            for side, length in zip(
                SIDES, schedule.filled(*schedule.locate(position), schedule.seq_len_at(position))
            )
        )
        prompt = prompt_length(*chosen, *rejected)
        parts = chosen[0][:prompt], chosen[0][prompt:], rejected[0][prompt:]
        yield {name: ids.tolist() for name, ids in zip(PAIR_COLUMNS, parts)}


def _documents(schedule: Schedule) -> Iterator[Row]:
    """What a sample keeps apart by its boundaries becomes separate rows, and the padding at its end is left out."""
    view = View(schedule, "hf")
    for position in range(len(schedule)):
        sample = view[position]
        [length] = schedule.filled(*schedule.locate(position), schedule.seq_len_at(position))
        starts = np.flatnonzero(sample["position_ids"][:length] == 0).tolist() if schedule.boundaries else [0]
        for start, stop in pairwise([*starts, length]):
            yield {name: sample[name][start:stop].tolist() for name in CHAT_COLUMNS}


def to_hf(schedule: Schedule) -> Any:
    if schedule.has_pairs and schedule.align > 1:
        raise UsageError(
            "to_hf() gives pairs no labels, so the padding of align would be trained on. Leave out align, or use "
            'a Loader or mix.view("padded").'
        )
    datasets = import_datasets()
    rows, columns = (_pairs, PAIR_COLUMNS) if schedule.has_pairs else (_documents, CHAT_COLUMNS)
    features = datasets.Features.from_arrow_schema(schema_of(columns))
    return datasets.IterableDataset.from_generator(rows, features=features, gen_kwargs={"schedule": schedule})
