"""The Loader's quick way to read text: it plans many batches at once, and each then takes one call."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from tokenmill.core.arrays import Array, cut_ranges, offsets_of
from tokenmill.serve.cells import Samples
from tokenmill.serve.chats import Chats
from tokenmill.serve.windows import StoredRuns, Windows
from tokenmill.storage.mapped import MappedFiles, worth_mapping

# Copies a batch's stored ids into its array, and says whether it could.
Fetch = Callable[[Array], bool]


class Fetcher:
    """Numbers the tokens of all sources as one run, so that planning costs the same for any number of shards."""

    def __init__(self, sources: Mapping[int, Samples], seq_len: int, dtype: np.dtype) -> None:
        self._seq_len, self._id_bytes = seq_len, dtype.itemsize
        self._texts = {number: each for number, each in sources.items() if not isinstance(each, Chats)}
        readers = list(dict.fromkeys(each.reader for each in self._texts.values()))
        shards = [shard for reader in readers for shard in reader.local_shards(dtype)]
        blobs = [blob for blob, _, _ in shards]
        self._files = None
        is_whole = len(self._texts) == len(sources) and all(reader.local_shards(dtype) for reader in readers)
        if is_whole and worth_mapping(blobs):
            self._files = MappedFiles(blobs)
        self._headers = np.array([header for _, header, _ in shards], np.int64)
        self._shard_ends = offsets_of([tokens for _, _, tokens in shards])[1:]
        firsts = dict(zip(readers, offsets_of([reader.tokens for reader in readers]).tolist()))
        # By source. The last entry is for -1, a row of padding.
        self._firsts, self._is_plain = np.zeros(max(sources) + 2, np.int64), np.zeros(max(sources) + 2, bool)
        for number, each in self._texts.items():
            self._firsts[number] = firsts[each.reader]
            self._is_plain[number] = isinstance(each, Windows) and each.is_contiguous

    def _runs(self, sources: Array, samples: Array) -> StoredRuns:
        """Windows of whole datasets need no call for each source, and a mix may have thousands."""
        [rows] = self._is_plain[sources].nonzero()
        parts = [StoredRuns.of_windows(samples[rows], self._seq_len)._replace(rows=rows)]
        for source in np.unique(sources[~self._is_plain[sources] & (sources >= 0)]).tolist():
            [rows] = (sources == source).nonzero()
            own = self._texts[source].runs(samples[rows])
            parts.append(own._replace(rows=rows[own.rows]))
        if len(parts) == 1:
            return parts[0]
        joined = StoredRuns(*map(np.concatenate, zip(*parts)))
        order = joined.rows.argsort(kind="stable")
        return StoredRuns(*(column[order[joined.lengths[order] > 0]] for column in joined))

    def plan(self, sources: Array, samples: Array, batch_size: int) -> list[Fetch | None]:
        """A fetch for each `batch_size` rows. Chats, masks, and remote or huge data get None, and are read plainly."""
        batches = len(sources) // batch_size
        if self._files is None or sources.max() < 0:  # Rows of padding alone leave nothing to copy.
            return [None] * batches
        rows, offsets, starts, lengths = self._runs(sources, samples)
        starts = starts + self._firsts[sources[rows]]
        counts, shards, within, lengths = cut_ranges(self._shard_ends, starts, starts + lengths)
        before = offsets_of(lengths)[:-1]
        places = rows % batch_size * (self._seq_len + 1) + offsets - before[offsets_of(counts)[:-1]]
        copies = self._files.prepare(
            shards,
            self._headers[shards] + within * self._id_bytes,
            (places.repeat(counts) + before) * self._id_bytes,
            lengths * self._id_bytes,
            rows.repeat(counts).searchsorted(np.arange(batches + 1) * batch_size),
        )
        return [partial(self._files.copy, copy) for copy in copies]
