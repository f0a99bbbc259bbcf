"""Reading only a stretch of a document, since another tool's file may be one document of gigabytes."""

import numpy as np

from tokenmill.dataset.reading import Dataset, Side


def length_of(dataset: Dataset, document: int) -> int:
    shard, number = dataset.locate(document)
    return int(np.diff(shard.offsets(number, number + 1))[0])


def read_span(dataset: Dataset, document: int, start: int, stop: int) -> Side:
    """Tokens `start` to `stop` of a document, or up to its end if that comes first."""
    shard, number = dataset.locate(document)
    first, end = shard.offsets(number, number + 1).tolist()
    bounds = first + start, min(first + stop, end)
    ids, mask = shard.ids(*bounds), shard.mask(*bounds)
    return Side(ids, np.ones(len(ids), bool) if mask is None else mask)
