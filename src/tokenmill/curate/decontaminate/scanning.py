"""The one stage, which reads every document once."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from tokenmill.core.arrays import Array, Documents
from tokenmill.core.schema import File
from tokenmill.curate.corpus import Corpus
from tokenmill.curate.decontaminate.benchmarks import Benchmark
from tokenmill.curate.decontaminate.index import ItemIndex
from tokenmill.curate.decontaminate.lookups import run_starts
from tokenmill.curate.decontaminate.matching import MATCH, find_matches
from tokenmill.curate.pipeline import StretchStage
from tokenmill.dataset.fim import text_order
from tokenmill.pipeline.stage import Advance, Item
from tokenmill.pipeline.workspace import Workspace


def best_of_each(matches: Array, groups: Array) -> Array:
    """In the order of the groups, the match that covers most of its item, or of those the earliest item's."""
    order = np.lexsort((matches["item"], -matches["share"], groups))
    return matches[order[run_starts(groups[order])]]


class ScanStage(StretchStage):
    """A stretch leaves two files: each document's best match in each benchmark, and the items that were found."""

    name, title = "scan", "Scanning"

    def __init__(self, workspace: Workspace, corpus: Corpus, benchmarks: Sequence[Benchmark]) -> None:
        super().__init__(workspace, corpus)
        self._benchmarks = benchmarks

    @cached_property
    def index(self) -> ItemIndex:
        return ItemIndex(self._benchmarks)

    def prepare(self) -> None:
        assert self.index.places
        for split in range(len(self.corpus.splits)):
            self.corpus.finder(split)

    def _find(self, split: int, documents: Documents) -> Array:
        finder, dataset = self.corpus.finder(split), self.corpus.splits[split]
        if not dataset.contents.fim:
            return find_matches(self.index, finder(documents.ids, documents.offsets), documents.offsets)
        places, offsets = text_order(dataset, documents)
        matches = find_matches(self.index, finder(documents.ids[places], offsets), offsets)
        # A match that crosses a cut is bounded by the first and the last of its tokens as they are stored.
        for match in matches:
            own = places[offsets[match["document"]] :][match["start"] : match["end"]]
            first = documents.offsets[match["document"]]
            match["start"], match["end"] = own.min() - first, own.max() + 1 - first
        return matches

    def work(self, item: Item, advance: Advance) -> list[File]:
        stretch, index = item.detail, self.index
        kept, is_found = [np.empty(0, MATCH)], np.zeros(len(index.places), bool)
        for first, documents in self.corpus.checked_blocks(stretch):
            if len(matches := self._find(stretch.split, documents)):
                is_found[matches["item"]] = True
                matches["document"] += stretch.number + first
                groups = matches["document"] * len(self._benchmarks) + index.owners[matches["item"]]
                kept.append(best_of_each(matches, groups))
            advance(2 * len(documents.ids), len(documents.ids))
        contents = np.concatenate(kept), np.flatnonzero(is_found).astype("<i8")
        return [self.workspace.new_file().write_all([rows]) for rows in contents]

    @cached_property
    def _files(self) -> list[list[File]]:
        return self.results()

    def _rows(self, file: File, dtype: np.dtype) -> Array:
        return self.workspace.folder.recorded(file).read(dtype, 0, file.size // dtype.itemsize)

    def matches(self, first: int, last: int) -> Iterator[Array]:
        """Those in a range of the corpus, a stretch at a time."""
        low, high = self.corpus.stretch_of(np.array([first, last - 1])).tolist()
        for files in self._files[low : high + 1]:
            rows = self._rows(files[0], MATCH)
            yield rows[(rows["document"] >= first) & (rows["document"] < last)]

    def items_found(self) -> Array:
        is_found = np.zeros(len(self.index.places), bool)
        for files in self._files:
            is_found[self._rows(files[1], np.dtype("<i8"))] = True
        return np.flatnonzero(is_found)
