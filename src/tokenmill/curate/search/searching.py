"""`tm.search`: where some phrases occur in a dataset, and where a mix serves them."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokenmill import values
from tokenmill.columns.views import ViewShard
from tokenmill.core.arrays import Array
from tokenmill.core.display import Progress
from tokenmill.curate.search.scanning import Scan
from tokenmill.dataset.dataset import Dataset, unwrapped
from tokenmill.dataset.fim import warn_of_cuts
from tokenmill.dataset.split import DatasetSplit, open_dataset
from tokenmill.errors import UsageError, explain_os_errors
from tokenmill.serve.mix import Mix
from tokenmill.serve.rows import Extent
from tokenmill.serve.summary import name_of
from tokenmill.values import PathLike

_CONTEXT_TOKENS = 12


@dataclass(frozen=True)
class Match:
    """One occurrence of a phrase, in tokens `start` to `stop` of a document."""

    phrase: str  # The text that was searched for.
    split: str  # "train" or "val".
    source: int | None  # Its number in the mix.
    document: int  # Its number in the split, the view or the source.
    file: str  # The input that the document came from.
    record: int  # The line or row in that file, from 1.
    start: int  # The first token, counted within the document.
    stop: int  # The token after the last.
    context: str  # The match, with a few tokens on each side.
    positions: list[int] | None  # For a mix, the samples of the run that hold any part of the match.


class Searched(NamedTuple):
    """A split, a view or a mix's source."""

    name: str
    dataset: DatasetSplit
    source: int | None = None


def _phrases(text: str | Iterable[str]) -> list[str]:
    given = list(text) if isinstance(text, Iterable) and not isinstance(text, str | bytes) else [text]
    if not given:
        raise UsageError("Give at least one phrase to search for.")
    phrases = []
    for phrase in given:
        if not isinstance(phrase, str):
            raise UsageError(f"A phrase must be text, not {phrase!r}.")
        if not phrase:
            raise UsageError("A phrase is empty, so it would match everywhere. Give some text to search for.")
        if phrase.encode(errors="replace").decode() != phrase:
            raise UsageError(f"The phrase {phrase!a} is not valid Unicode. Give it as UTF-8.")
        phrases.append(phrase)
    return list(dict.fromkeys(phrases))


def _open(target: PathLike | DatasetSplit | Mix, options: dict[str, Any]) -> Mix | list[DatasetSplit]:
    if not isinstance(target, DatasetSplit | Mix):
        path = values.text(target, "A dataset's path")
        if not path.lower().endswith(".toml") or os.path.isdir(path):
            train = open_dataset(path, **options)
            others = sorted({shard.split for shard in train.all_shards} - {train.split})
            return [train, *(open_dataset(path, split, **options) for split in others)]
    if options:
        raise UsageError(
            f"The option {min(options)} goes with the path of another tool's files. Give it to tm.open or to the "
            "mix's source instead."
        )
    if isinstance(target, DatasetSplit):
        return [target]
    return target if isinstance(target, Mix) else Mix.load(target)


def _in_view(hits: Array, view: ViewShard) -> Array:
    """Of hits in a whole dataset, those in a view's documents, numbered as the view numbers them."""
    places = view.numbers.searchsorted(hits["document"].astype(view.numbers.dtype))
    chosen = view.numbers.take(places, mode="clip") == hits["document"]
    own: Array = hits[chosen]
    own["document"] = places[chosen]
    return own


class PhraseSearch:
    """Hits are cheap and come as arrays. A caller makes a `Match` of as many as it wants."""

    def __init__(
        self,
        target: PathLike | DatasetSplit | Mix,
        text: str | Iterable[str],
        loose: bool,
        options: dict[str, Any],
    ) -> None:
        self.phrases, loose = _phrases(text), values.switch(loose, "loose")
        opened = _open(target, options)
        self.mix = opened if isinstance(opened, Mix) else None
        if isinstance(opened, Mix):
            self.searched = [
                Searched(name_of(opened, n), each.dataset, n) for n, each in enumerate(opened.samples)
            ]
        else:
            self.searched = [Searched(dataset.split, dataset) for dataset in opened]
        # A mix has one vocabulary, though some of its sources may not say which.
        datasets = [each.dataset for each in self.searched]
        warn_of_cuts(datasets)
        named = next((dataset for dataset in datasets if dataset.contents.tokenizer), datasets[0])
        self._scan = Scan(named, self.phrases, loose)

    def hits(self, quiet: bool) -> Iterator[tuple[Searched, Array]]:
        """Views of one dataset share a pass over it. A view that is alone reads only its own documents."""
        groups: dict[object, list[Searched]] = {}
        for each in self.searched:
            groups.setdefault((each.dataset.path, each.dataset.split, each.dataset.contents), []).append(each)
        passes = [
            (group, group[0].dataset, group[0].dataset.stored if len(group) > 1 else group[0].dataset.shards)
            for group in groups.values()
        ]
        total = sum(
            int(shards.first_tokens[-1]) * np.dtype(dataset.contents.dtype).itemsize
            for _, dataset, shards in passes
        )
        with Progress("Searching", total, quiet=quiet) as progress:
            for group, dataset, shards in passes:
                for hits in filter(len, self._scan.hits(dataset, shards, progress)):
                    for each in group:
                        view = each.dataset.shards[0]
                        yield (
                            each,
                            _in_view(hits, view) if len(group) > 1 and isinstance(view, ViewShard) else hits,
                        )

    def positions(self, searched: Searched, hit: Any) -> Iterator[int]:
        assert self.mix is not None
        assert searched.source is not None
        extent = Extent(int(hit["document"]), int(hit["start"]), int(hit["stop"]))
        return self.mix.positions_holding(searched.source, extent)

    def match(self, searched: Searched, hit: Any) -> Match:
        document, start, stop, phrase, low, high = hit.tolist()
        shard, number = searched.dataset.locate(document)
        base = int(shard.offsets(number, number + 1)[0])
        around = shard.ids(base + max(start - _CONTEXT_TOKENS, low), base + min(stop + _CONTEXT_TOKENS, high))
        context = self._scan.tokenizer.decode(around)
        if "\ufffd" not in self.phrases[phrase]:
            context = context.strip("\ufffd")  # The context may begin or end inside a character.
        file, record = searched.dataset.origin(document)
        positions = None if self.mix is None else list(self.positions(searched, hit))
        split, source = searched.dataset.split, searched.source
        return Match(
            self.phrases[phrase], split, source, document, file, record, start, stop, context, positions
        )


def search(
    dataset_or_mix: PathLike | Dataset | Mix,
    text: str | Iterable[str],
    *,
    loose: bool = False,
    quiet: bool = False,
    **options: Any,
) -> list[Match]:
    """Every occurrence of a phrase, or of many, however it was tokenized. With `loose`, words are compared.

    A dataset's path stands for all its splits. An open dataset, a view or a mix is searched in its own documents
    alone. Another tool's files take the options of `tm.open`, and need `tokenizer=`.
    """
    with explain_os_errors():
        run = PhraseSearch(unwrapped(dataset_or_mix), text, loose, options)
        matches = [run.match(searched, hit) for searched, hits in run.hits(quiet) for hit in hits]
    return sorted(matches, key=lambda match: match.source or 0)
