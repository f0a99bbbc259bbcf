"""Run files, in which a shuffle keeps documents sorted into buckets.

A run has where each bucket starts, an entry for each document, and then the ids, any mask and any columns.
Buckets are numbered through all splits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import Struct

from tokenmill.core.arrays import ORIGIN, Array, Documents, offsets_of
from tokenmill.core.schema import File
from tokenmill.dataset.manifest import Contents
from tokenmill.mill.arrange.groups import in_batches
from tokenmill.storage.blob import Blob
from tokenmill.storage.output import Output

_ENTRY = [("key", "<u8"), ("start", "<i8"), ("length", "<i8"), ("origin", ORIGIN)]


def entry_type(val_groups: bool) -> np.dtype[Any]:
    return np.dtype([*_ENTRY, ("val_key", "<u8", 2)] if val_groups else _ENTRY)


class Scattered(Struct, frozen=True):
    """The receipt for one run."""

    file: File
    documents: int
    tokens: int


def write_run(
    output: Output, entries: Array, buckets: Array, count: int, documents: Documents | None, table: Any
) -> Scattered:
    """`buckets` has each entry's bucket. One of `count` or more leaves its document out."""
    order = buckets.argsort(kind="stable")[: np.count_nonzero(buckets < count)]
    entries, firsts = entries[order], offsets_of(np.bincount(buckets[order], minlength=count))
    output.write(np.column_stack([firsts, offsets_of(entries["length"])[firsts]]))
    output.write(entries)
    if documents is not None:
        for values in (documents.ids, documents.mask):
            if values is not None:
                for batch in in_batches(replace(documents, ids=values, mask=None, columns=None), order):
                    output.write(batch.ids)
    if table is not None:
        from tokenmill.mill.arrange.column_runs import scatter_columns

        scatter_columns(table.take(order), firsts, output)
    return Scattered(output.finish(), len(entries), int(entries["length"].sum()))


@dataclass
class RunBucket:
    """One bucket of several runs, which have `count` buckets each."""

    runs: Sequence[tuple[Scattered, Blob]]
    number: int
    count: int
    entry: np.dtype[Any]

    def __post_init__(self) -> None:
        self._entries_at = 16 * (self.count + 1)
        # For each run: the bucket's first document and token, and those of the next bucket.
        self.bounds = [blob.read("<i8", 16 * self.number, 4).tolist() for _, blob in self.runs]
        self.entries: Array = np.empty(sum(last - first for first, _, last, _ in self.bounds), self.entry)
        at = 0
        for (_, blob), (first, _, last, _) in zip(self.runs, self.bounds):
            if last > first:
                into = self.entries[at : at + last - first]
                blob.read_into(into, self._entries_at + first * self.entry.itemsize)
                at += last - first

    def table(self) -> Any:
        from tokenmill.mill.arrange.column_runs import gather_columns

        return gather_columns([blob for _, blob in self.runs], self.number, self.count)

    def documents(self, contents: Contents) -> Documents:
        offsets = offsets_of(self.entries["length"])
        ids = np.empty(offsets[-1], contents.dtype)
        mask = np.empty(len(ids), bool) if contents.masked else None
        at = 0
        for (run, blob), (_, start, _, stop) in zip(self.runs, self.bounds):
            if stop > start:
                ids_at, into = (
                    self._entries_at + run.documents * self.entry.itemsize,
                    slice(at, at + stop - start),
                )
                blob.read_into(ids[into], ids_at + start * ids.itemsize)
                if mask is not None:
                    blob.read_into(mask[into], ids_at + run.tokens * ids.itemsize + start)
                at = into.stop
        return Documents(ids, offsets, self.entries["origin"], mask)
