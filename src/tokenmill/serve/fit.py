"""Text as samples under pack="fit": rows of whole documents, of which only those longer than a row are cut."""

from collections.abc import Mapping
from itertools import islice

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.core.schema import digest
from tokenmill.dataset.reading import Dataset
from tokenmill.dataset.view_shard import ViewShard
from tokenmill.errors import UsageError
from tokenmill.serve.fit_index import FitIndex, FitRecipe
from tokenmill.serve.order import Cutting
from tokenmill.serve.ranges import RangeReader, StoredRuns
from tokenmill.serve.rows import Extent, NoSamplesError, Rows
from tokenmill.serve.windows import identity_of

_VERSION = 2  # Raise this when the layout of an index changes.


class FittedRows:
    """Every token is an input once, and every token but a document's first is a target once."""

    def __init__(self, dataset: Dataset, seq_len: int, reader: RangeReader, align: int = 1) -> None:
        if not dataset.knows_documents:
            raise UsageError(f'{dataset.path} has no index, so pack="fit" needs its Source\'s eos_id.')
        if not dataset.num_tokens:
            raise NoSamplesError(f"{dataset.path} has no tokens in its {dataset.split} split. Leave it out.")
        self.dataset, self._seq_len, self.reader, self._align = dataset, seq_len, reader, align
        self._view = view if isinstance(view := dataset.shards[0], ViewShard) else None
        self.identity = digest([identity_of(dataset), len(dataset), "fit", align])
        self._index = FitIndex(FitRecipe(self._key(), dataset.shards, seq_len, align))
        self.count = self._index.count
        self.cutting = Cutting(self.count, seq_len)
        self.figures = {
            "unused_tokens": 0,
            "fitted_documents": len(dataset),
            "cut_documents": self._index.cut_documents,
            "fill": dataset.num_tokens / (self.count * seq_len),
        }

    def _key(self) -> str:
        """The identity only samples another tool's files, so their versions and their separators count too."""
        files = (blob for shard in self.dataset.stored for blob in shard.files.values())
        versions = [blob.checksum or (blob.url, blob.version) for blob in files]
        return digest([_VERSION, self.identity, self._seq_len, self.dataset.contents, versions])

    def runs(self, samples: Array) -> StoredRuns:
        counts, starts, lengths = self._index.stretches(samples)
        stored = starts if self._view is None else self._view.stored_starts(starts)
        return StoredRuns.end_to_end(counts, stored, lengths, self._align)

    def fill(self, samples: Mapping[int, int], rows: Rows) -> None:
        """Copy samples into the batch. `samples` maps the number of a row to the number of its sample."""
        numbers, seq_len, marks = np.array(list(samples.values())), self._seq_len, []
        if not rows.is_fetched:
            self.reader.fill(self.runs(numbers).ranges(samples, seq_len + 1), rows)
        counts, _, lengths = self._index.stretches(numbers)
        remaining = iter(lengths.tolist())
        for row, count in zip(samples, counts.tolist()):
            at = 0
            for length in islice(remaining, count):
                if at:
                    marks.append(row * seq_len + at)
                at += length
                if rows.align > 1 and at < seq_len:
                    at = rows.pad_to_align(row, at)
            if at <= seq_len:
                rows.pad(row, at)
        if rows.starts is not None:
            rows.starts += marks

    def extents(self, sample: int) -> list[Extent]:
        """The stretches of documents that a sample holds, in order."""
        _, starts, lengths = self._index.stretches(np.array([sample]))
        shards, extents = self.dataset.shards, []
        for start, length in zip(starts.tolist(), lengths.tolist()):
            number = int(shards.first_tokens.searchsorted(start, "right")) - 1
            shard, within = shards[number], start - int(shards.first_tokens[number])
            document = shard.documents_to(within)
            first = within - int(shard.offsets(document, document + 1)[0])
            extents.append(Extent(int(shards.first_documents[number]) + document, first, first + length))
        return extents

    def containing(self, extent: Extent) -> list[int]:
        """The samples that hold any token of an extent."""
        if extent.start >= extent.stop:
            return []
        base = int(self.dataset.shards.offsets(extent.document, extent.document + 1)[0])
        return self._index.rows_holding(base + extent.start, base + extent.stop)
