"""A shard's tokens, a bounded number at a time, as the passages within which a match must lie."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Array, gather, offsets_of
from tokenmill.shards.manifest import Contents
from tokenmill.shards.reader import ShardReader

_BATCH_TOKENS = 1 << 17  # So many, with all that is made of them, stay in the processor's cache.


class Batch(NamedTuple):
    """Passages end to end. Passage i is ids[offsets[i]:offsets[i + 1]]."""

    ids: Array
    offsets: Array


class Passages(NamedTuple):
    """A passage is a document without its BOS and EOS, a chat, or one side of a pair. Places count within `ids`."""

    ids: Array
    first_token: int  # Where `ids` begins in the shard.
    starts: Array
    stops: Array
    documents: Array  # Each passage's document in the shard.
    document_starts: Array

    def holding(self, places: Array) -> Array:
        """The numbers of the passages in which some tokens lie."""
        numbers = self.stops.searchsorted(places, "right")
        inside = (numbers < len(self.starts)) & (self.starts.take(numbers, mode="clip") <= places)
        return np.unique(numbers[inside])

    def batches(self, numbers: Array) -> Iterator[tuple[Array, Batch]]:
        """Some passages, a few at a time, each time with their numbers."""
        groups = offsets_of(self.stops[numbers] - self.starts[numbers])[:-1] // _BATCH_TOKENS
        for own in np.split(numbers, np.flatnonzero(np.diff(groups)) + 1):
            if len(own):
                starts, stops = self.starts[own], self.stops[own]
                yield own, Batch(gather(self.ids, starts, stops), offsets_of(stops - starts))


def read_passages(
    shard: ShardReader, contents: Contents, start: int, stop: int, margin: int, continues: Array
) -> Passages:
    """The passages around a range of tokens. They are cut `margin` beyond it, since a document may be gigabytes.

    `continues` is true for each id that begins inside a character. No cut is made before one.
    """
    first, last = shard.documents_to(start), shard.documents_to(stop - 1) + 1
    offsets = shard.offsets(first, last)
    low, high = max(int(offsets[0]), start - margin), min(int(offsets[-1]), stop + margin)
    ids, offsets = shard.ids(low, high), offsets - low
    starts, stops, documents = offsets[:-1].copy(), offsets[1:].copy(), np.arange(first, last)
    if contents.kind == "preference":
        pivots = starts + shard.origins(first, last)["pivot"]
        starts, stops = np.column_stack([starts, pivots]).ravel(), np.column_stack([pivots, stops]).ravel()
        documents = documents.repeat(2)
    elif contents.kind == "text":
        if contents.bos is not None:
            starts += ids.take(starts, mode="clip") == contents.bos
        if contents.eos is not None:
            stops -= ids.take(stops - 1, mode="clip") == contents.eos
    begin = int(continues.take(ids[:margin], mode="clip").argmin()) if offsets[0] < 0 else 0
    end = len(ids)
    if offsets[-1] > end:
        end -= 1 + int(continues.take(ids[::-1][:margin], mode="clip").argmin())
    starts, stops = starts.clip(begin, end), stops.clip(begin, end)
    kept = starts < stops
    return Passages(ids, low, starts[kept], stops[kept], documents[kept], offsets[documents[kept] - first])
