"""The stages that find near-duplicates. Documents are numbered in the order in which they are to be kept.

Documents with the very same words are set aside first and share the fate of the earliest, so a million copies
cost no comparison. In each bucket of equal bands, a document is paired with only the first few and the few just
before it, so boilerplate costs linear time too.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Array, Documents, scramble
from tokenmill.core.schema import File
from tokenmill.curate.corpus import Corpus, CorpusStretch
from tokenmill.curate.dedup import sketches
from tokenmill.curate.dedup.shingles import MOST_SETS, Shingles, as_sets, shingles_of, similarities
from tokenmill.curate.pipeline import StretchStage
from tokenmill.dataset.fim import text_order
from tokenmill.pipeline.spill import read_partition, read_rows_at, write_partitions
from tokenmill.pipeline.stage import Advance, Item
from tokenmill.pipeline.workspace import Workspace
from tokenmill.storage.blob import Blob

NONE = -1
_NEIGHBOURS = 2  # From each end of a bucket.
_MOST_PARTNERS = 6  # The candidates of one document that are compared in full.
_TOKENS_COMPARED = 1 << 21  # At a time.

# `same` is an earlier document with the very same words. The sketch has the lowest byte of each bin.
SIGNED = np.dtype([("digest", "<u8"), ("same", "<i8"), ("tokens", "<i8"), ("sketch", "u1", sketches.BINS)])
BANDED = np.dtype([("key", "<u8"), ("digest", "<u8"), ("document", "<i8")])
PAIR = np.dtype([("document", "<i8"), ("partner", "<i8")])
CONFIRMED = np.dtype(
    [("same", "<i8"), ("partners", "<i8", _MOST_PARTNERS), ("similarities", "<f8", _MOST_PARTNERS)]
)
VERDICT = np.dtype([("partner", "<i8"), ("similarity", "<f8")])
COUNT = np.dtype([("document", "<i8"), ("copies", "<i8")])

Mark = tuple[int, float]  # A partner and its similarity.


class Comparison(NamedTuple):
    corpus: Corpus
    threshold: float
    protected: int  # So many documents come first and are never marked: those of --against.
    by: tuple[str, ...]  # Only documents with the same values in these columns are compared.

    def shingles(self, split: int, documents: Documents) -> Shingles:
        if (dataset := self.corpus.splits[split]).contents.fim:
            places, offsets = text_order(dataset, documents)
            documents = Documents(documents.ids[places], offsets, documents.origins)
        return shingles_of(documents, self.corpus.finder(split, strict=True), self.corpus.role_finder(split))


class _ByStretch(StretchStage):
    def __init__(self, workspace: Workspace, comparison: Comparison) -> None:
        super().__init__(workspace, comparison.corpus)
        self.comparison, self.count = comparison, len(comparison.corpus.stretches)

    @cached_property
    def blobs(self) -> list[tuple[Blob, ...]]:
        """For each of the files that an item writes, those of all items."""
        return list(
            zip(*([self.workspace.folder.recorded(file) for file in files] for files in self.results()))
        )

    def rows_of(self, dtype: np.dtype, documents: Array) -> Array:
        """Where an item's first file has a row for each document: the rows of some, by their sorted numbers."""
        firsts = self.corpus.stretch_firsts
        cuts = documents.searchsorted(firsts).tolist()
        parts = [np.empty(0, dtype)]
        for blob, first, (low, high) in zip(self.blobs[0], firsts.tolist(), pairwise(cuts)):
            if low < high:
                parts.append(read_rows_at(blob, dtype, documents[low:high] - first))
        return np.concatenate(parts)


def _numbers(stretch: CorpusStretch) -> Array:
    return np.arange(stretch.last - stretch.first) + stretch.number


class SignStage(_ByStretch):
    name, title = "sign", "Signing"

    def prepare(self) -> None:
        for split in range(len(self.corpus.splits)):
            self.corpus.finder(split, strict=True)
            self.corpus.role_finder(split)

    def _groups(self, stretch: CorpusStretch) -> Array:
        if not self.comparison.by:
            return np.zeros(stretch.last - stretch.first, np.uint64)
        from tokenmill.curate.dedup.groups import group_hashes

        return group_hashes(
            self.corpus.splits[stretch.split], self.comparison.by, stretch.first, stretch.last
        )

    def _sign(self, stretch: CorpusStretch, advance: Advance) -> tuple[Array, Array, Array]:
        """For each document: its row, the keys of its bands, and whether it has any words."""
        count, rows = stretch.last - stretch.first, sketches.band_rows(self.comparison.threshold)
        signed, has_words = np.zeros(count, SIGNED), np.zeros(count, bool)
        keys = np.empty((count, sketches.BINS // rows), np.uint64)
        for first, documents in self.corpus.checked_blocks(stretch):
            own = slice(first, first + len(documents))
            shingles = self.comparison.shingles(stretch.split, documents)
            sketch = sketches.sketches_of(shingles if documents.mask is None else shingles.without_history())
            has_words[own] = np.diff(shingles.offsets) > 0
            signed["digest"][own] = shingles.sums()
            signed["sketch"][own] = sketch.astype(np.uint8)
            signed["tokens"][own] = documents.lengths
            keys[own] = sketches.band_keys(sketch, rows)
            advance(2 * len(documents.ids), len(documents.ids))
        keys += self._groups(stretch)[:, None]
        signed["digest"] = scramble(signed["digest"] + keys[:, 0])
        return signed, keys, has_words

    def work(self, item: Item, advance: Advance) -> list[File]:
        numbers = _numbers(item.detail)
        signed, keys, has_words = self._sign(item.detail, advance)
        _, earliest, which = np.unique(signed["digest"], return_index=True, return_inverse=True)
        originals = numbers[earliest[which]]
        is_copy = originals < numbers
        signed["same"] = np.where(is_copy & has_words, originals, NONE)
        distinct = np.flatnonzero(has_words & ~is_copy)
        banded = np.empty((len(distinct), keys.shape[1]), BANDED)
        banded["key"] = keys[distinct]
        banded["digest"] = signed["digest"][distinct, None]
        banded["document"] = numbers[distinct, None]
        partitions = banded["key"].reshape(-1) % np.uint64(self.count)
        new_file = self.workspace.new_file
        return [
            new_file().write_all([signed]),
            write_partitions(new_file(), banded.reshape(-1), partitions, self.count),
            new_file().write_all([np.array([np.count_nonzero(~has_words)], "<i8")]),
        ]

    def without_words(self, split: int) -> int:
        """Such documents are compared with nothing."""
        counts = zip(self.corpus.stretches, self.blobs[2])
        return sum(int(blob.read("<i8", 0, 1)[0]) for stretch, blob in counts if stretch.split == split)


def _run_starts(*columns: Array) -> Array:
    """For each of some sorted rows, the place of the first that has the same values."""
    is_first = np.zeros(len(columns[0]), bool)
    for column in columns:
        is_first[1:] |= column[1:] != column[:-1]
    return np.maximum.accumulate(np.arange(len(is_first)) * is_first)


def _ranks(*columns: Array) -> Array:
    """For each of some sorted rows, how many before it have the same values."""
    return np.arange(len(columns[0])) - _run_starts(*columns)


def _candidates(rows: Array) -> Iterator[tuple[Array, Array]]:
    """Documents, each with an earlier one that shares a band. `rows` are in the order of their documents."""
    keys = np.sort(rows["key"])
    if not len(shared := keys[1:][keys[1:] == keys[:-1]]):
        return
    rows = rows[shared.take(shared.searchsorted(rows["key"]), mode="clip") == rows["key"]]
    rows = rows[np.lexsort((rows["digest"], rows["key"]))]
    firsts = _run_starts(rows["key"], rows["digest"])
    is_copy = firsts < np.arange(len(rows))
    yield rows["document"][is_copy], rows["document"][firsts[is_copy]]
    rows = rows[~is_copy]
    rows = rows[np.lexsort((rows["document"], rows["key"]))]
    documents, places, firsts = rows["document"], np.arange(len(rows)), _run_starts(rows["key"])
    for step in range(_NEIGHBOURS):
        later = places - firsts > step
        yield documents[later], documents[firsts[later] + step]
        far = places - firsts - step > _NEIGHBOURS
        yield documents[far], documents[places[far] - step - 1]


def _distinct_pairs(documents: Array, partners: Array) -> Array:
    order = np.lexsort((partners, documents))
    pairs = np.empty(len(order), PAIR)
    pairs["document"], pairs["partner"] = documents[order], partners[order]
    return pairs[_ranks(pairs["document"], pairs["partner"]) == 0]


class MatchStage(_ByStretch):
    """There are as many partitions of the band keys as there are stretches."""

    name, title = "match", "Matching"

    def __init__(self, sign: SignStage) -> None:
        super().__init__(sign.workspace, sign.comparison)
        self.sign = sign

    def work(self, item: Item, advance: Advance) -> list[File]:
        found = [
            (np.empty(0, np.int64),) * 2,
            *_candidates(read_partition(self.sign.blobs[1], BANDED, item.number)),
        ]
        pairs = _distinct_pairs(*map(np.concatenate, zip(*found)))
        pairs = pairs[pairs["document"] >= self.comparison.protected]
        advance(item.size, 0)
        return [
            write_partitions(
                self.workspace.new_file(), pairs, self.corpus.stretch_of(pairs["document"]), self.count
            )
        ]


class ConfirmStage(_ByStretch):
    name, title = "confirm", "Confirming"

    def __init__(self, match: MatchStage) -> None:
        super().__init__(match.workspace, match.comparison)
        self.match = match

    def prepare(self) -> None:
        self.match.sign.prepare()

    def _true_similarities(self, pairs: Array, tokens: Array) -> Array:
        found = np.empty(len(pairs))
        batch = (tokens + 2 * _TOKENS_COMPARED // MOST_SETS + 1).cumsum() // _TOKENS_COMPARED
        for low, high in pairwise([*np.flatnonzero(np.diff(batch, prepend=-1)).tolist(), len(pairs)]):
            wanted, places = np.unique(
                np.r_[pairs["document"][low:high], pairs["partner"][low:high]], return_inverse=True
            )
            fetched = self.corpus.fetch(wanted)
            sets = Shingles.joined(
                [as_sets(self.comparison.shingles(split, block)) for split, block in fetched]
            )
            found[low:high] = similarities(sets, *places.reshape(2, -1))
        return found

    def _likeliest(self, pairs: Array, own: Array, before: int, confirmed: Array) -> tuple[Array, Array]:
        """The pairs that are worth reading, with their sizes in tokens. Exact copies are entered as such instead."""
        partners, which = np.unique(pairs["partner"], return_inverse=True)
        theirs = self.match.sign.rows_of(SIGNED, partners).take(which)
        ours = own.take(pairs["document"] - before)
        is_copy = ours["digest"] == theirs["digest"]
        confirmed["same"][pairs["document"][is_copy] - before] = pairs["partner"][is_copy]
        estimates = np.count_nonzero(ours["sketch"] == theirs["sketch"], axis=1) / sketches.BINS
        likely = np.flatnonzero(~is_copy & (estimates >= sketches.least_estimate(self.comparison.threshold)))
        # The earliest are the likeliest to have been kept, so they come before those that look more alike.
        is_early = _ranks(pairs["document"][likely]) < _NEIGHBOURS
        likely = likely[np.lexsort((-estimates[likely] - is_early, pairs["document"][likely]))]
        chosen = np.sort(likely[_ranks(pairs["document"][likely]) < _MOST_PARTNERS])
        return pairs[chosen], ours["tokens"][chosen] + theirs["tokens"][chosen]

    def work(self, item: Item, advance: Advance) -> list[File]:
        stretch = item.detail
        own = self.match.sign.rows_of(SIGNED, _numbers(stretch))
        confirmed = np.zeros(len(own), CONFIRMED)
        confirmed["partners"] = NONE
        confirmed["same"] = own["same"] if stretch.number >= self.comparison.protected else NONE
        proposed = read_partition(self.match.blobs[0], PAIR, item.number)
        proposed = _distinct_pairs(proposed["document"], proposed["partner"])
        # A document's pairs stay together, and memory stays bounded.
        cuts = np.unique(proposed["document"].searchsorted(proposed["document"][:: 1 << 16]))
        for candidates in np.split(proposed, cuts[1:]):
            pairs, tokens = self._likeliest(candidates, own, stretch.number, confirmed)
            found = self._true_similarities(pairs, tokens)
            pairs, found = (
                pairs[found >= self.comparison.threshold],
                found[found >= self.comparison.threshold],
            )
            places = pairs["document"] - stretch.number, _ranks(pairs["document"])
            confirmed["partners"][places], confirmed["similarities"][places] = pairs["partner"], found
        advance(item.size, 0)
        return [self.workspace.new_file().write_all([confirmed])]


def _mark(same: int, partners: list[Mark], marks: dict[int, Mark | None]) -> tuple[Mark | None, int]:
    """A document's mark and NONE, or else the earlier document whose fate must be known first."""
    if same != NONE:
        return (marks[same] or (same, 1.0), NONE) if same in marks else (None, same)
    for partner, similarity in partners:
        if partner not in marks:
            return None, partner
        if marks[partner] is None:
            return (partner, similarity), NONE
    return None, NONE


class ResolveStage(_ByStretch):
    """A document is marked as a copy of its earliest confirmed partner that is kept.

    That can depend on earlier stretches, so each item also works out the fates that it needs from them. It asks
    about a later partner only if the earlier ones are marked, and so does not walk back through a whole cluster.
    """

    name, title = "resolve", "Resolving"

    def __init__(self, confirm: ConfirmStage) -> None:
        super().__init__(confirm.workspace, confirm.comparison)
        self.confirm = confirm

    def _marks(self, documents: Array) -> dict[int, Mark | None]:
        """The fates of some documents, and of the earlier ones that they depend on. None means kept."""
        marks: dict[int, Mark | None] = {}
        links: dict[int, tuple[int, list[Mark]]] = {}
        waiting = defaultdict[int, list[int]](list)
        while len(documents):
            rows, ready, unread = self.confirm.rows_of(CONFIRMED, documents), documents.tolist(), set[int]()
            columns = (rows[name].tolist() for name in ("same", "partners", "similarities"))
            for number, same, partners, alike in zip(ready, *columns):
                links[number] = same, [pair for pair in zip(partners, alike) if pair[0] != NONE]
            ready.reverse()
            while ready:
                mark, undecided = _mark(*links[number := ready.pop()], marks)
                if undecided == NONE:
                    marks[number] = mark
                    ready += waiting.pop(number, ())
                    continue
                waiting[undecided].append(number)
                if undecided not in links:
                    unread.add(undecided)
            documents = np.array(sorted(unread), np.int64)
        return marks

    def work(self, item: Item, advance: Advance) -> list[File]:
        own = _numbers(item.detail)
        rows = self.confirm.rows_of(CONFIRMED, own)
        is_linked = (rows["same"] != NONE) | (rows["partners"][:, 0] != NONE)
        marks, verdicts = self._marks(own[is_linked]), np.zeros(len(own), VERDICT)
        verdicts["partner"] = NONE
        verdicts[is_linked] = [marks[number] or (NONE, 0.0) for number in own[is_linked].tolist()]
        partners, copies = np.unique(verdicts["partner"][verdicts["partner"] != NONE], return_counts=True)
        counts = np.empty(len(partners), COUNT)
        counts["document"], counts["copies"] = partners, copies
        advance(item.size, 0)
        new_file = self.workspace.new_file
        return [
            new_file().write_all([verdicts]),
            write_partitions(new_file(), counts, self.corpus.stretch_of(partners), self.count),
        ]

    def verdicts(self, first: int, last: int) -> tuple[Array, Array]:
        """For a range of the corpus: each document's verdict, and how many documents are marked as its copies."""
        copies = np.zeros(last - first, np.int64)
        low, high = self.corpus.stretch_of(np.array([first, last - 1])).tolist()
        for stretch in range(low, high + 1):
            counts = read_partition(self.blobs[1], COUNT, stretch)
            counts = counts[(counts["document"] >= first) & (counts["document"] < last)]
            np.add.at(copies, counts["document"] - first, counts["copies"])
        return self.rows_of(VERDICT, np.arange(first, last)), copies
