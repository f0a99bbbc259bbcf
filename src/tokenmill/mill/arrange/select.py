"""The select stage: decide every document's fate, and measure the groups that the kept ones make."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from tokenmill.config.options import Arrangement
from tokenmill.core.arrays import Array
from tokenmill.core.schema import File
from tokenmill.errors import TokenmillError
from tokenmill.executors.stage import Advance, Item
from tokenmill.mill.arrange import budget
from tokenmill.mill.arrange.check import check_blob
from tokenmill.mill.arrange.fates import SPLITS, TRAIN, VAL, Fates, HeldDocuments, KeyedShard, Wanted
from tokenmill.mill.arrange.groups import (
    Selected,
    Stretch,
    Stretches,
    bucket_of,
    can_read_in_place,
    cost,
    group_size,
    shuffle_keys,
)
from tokenmill.mill.arrange.reasons import REASONS, apply_reasons
from tokenmill.mill.arrange.validation import hold_out, rank_that_holds
from tokenmill.mill.plan.model import Plan
from tokenmill.pipeline.stage import ListedStage
from tokenmill.pipeline.workspace import Workspace

log = logging.getLogger(__name__)


class Tokenized(Protocol):
    """The stage before this one."""

    def sources(self) -> Sequence[KeyedShard]:
        """The shards to arrange, once that stage is done."""


class SelectStage(ListedStage[Selected]):
    name, single, receipt_type = "select", True, Selected

    def __init__(
        self,
        workspace: Workspace,
        plan: Plan,
        tokenized: Tokenized,
        held: Callable[[], HeldDocuments | None] = lambda: None,
        wanted: Callable[[], Wanted | None] = lambda: None,
    ) -> None:
        self._held, self._wanted = held, wanted
        super().__init__(workspace)
        self.plan, self._tokenized = plan, tokenized

    @cached_property
    def sources(self) -> Sequence[KeyedShard]:
        return self._tokenized.sources()

    @cached_property
    def selected(self) -> Selected:
        return self.results()[0]

    @cached_property
    def stretches(self) -> Stretches:
        fates = self.workspace.folder.blob(self.selected.fates.path)
        return Stretches(self.sources, self.selected, fates, self.plan.contents, list(self.plan.columns))

    def files(self, receipt: Selected) -> list[File]:
        return [receipt.fates, receipt.keys] if receipt.keys else [receipt.fates]

    def work(self, item: Item, advance: Advance) -> Selected:
        arrangement, wanted = self.plan.arrangement, self._wanted()
        for shard, keys in self.sources:  # These are all that this stage reads.
            for blob in filter(None, [shard.files.get("ends"), shard.files.get("val_keys"), keys]):
                check_blob(blob)
            if wanted and wanted.conditions:
                for blob in shard.all_files():
                    if blob not in (shard.files["tokens"], shard.files.get("mask")):
                        check_blob(blob)
        fates = apply_reasons(self.sources, arrangement, self.workspace.scratch, self._held(), wanted)
        if isinstance(arrangement.val, int):
            hold_out(fates, arrangement.seed, rank_that_holds(fates, arrangement.seed, arrangement.val))
        selected = self._measure(fates, self.sources if self.plan.converts else budget.sources_read(fates))
        if not arrangement.dedup or self.plan.converts:
            return selected
        kept_keys = (part.keys()[fates.array[part.numbers] < len(SPLITS)] for part in fates.slices())
        return replace(selected, keys=self.workspace.new_file().write_all(kept_keys))

    def _measure(self, fates: Fates, sources: Sequence[KeyedShard]) -> Selected:
        arrangement, output = self.plan.arrangement, self.workspace.new_file()
        total = sum(int(cost(shard.documents, shard.tokens)) for shard, _ in sources)
        size = group_size(total)
        buckets = total // size + 1 if arrangement.shuffle else 0
        stretches, counts = [], np.zeros(len(SPLITS) + len(REASONS), np.int64)
        by_bucket, by_stretch = np.zeros((len(SPLITS), buckets, 2), np.int64), []
        for stretch in _stretches(sources, size):
            fate = fates.array[stretch.number : stretch.number + stretch.last - stretch.first]
            output.write(fate)
            counts += np.bincount(fate, minlength=len(counts))
            kept = np.flatnonzero(fate < len(SPLITS))
            if not len(kept):
                continue
            stretches.append(stretch)
            lengths = np.diff(sources[stretch.source].shard.offsets(stretch.first, stretch.last))[kept]
            if buckets:
                bucket = bucket_of(shuffle_keys(kept + stretch.number, arrangement.seed), buckets)
                np.add.at(by_bucket[..., 0], (fate[kept], bucket), 1)
                np.add.at(by_bucket[..., 1], (fate[kept], bucket), lengths)
            else:
                own = [lengths[fate[kept] == split] for split in (TRAIN, VAL)]
                by_stretch.append([(len(part), part.sum()) for part in own])
        had_val = any(shard.split == "val" and shard.documents for shard, _ in sources)
        if not self.plan.grows:  # A dataset that grows has its splits already.
            _refuse_empty_splits(counts.tolist(), arrangement, had_val, fates.wanted is not None)
        dropped = dict(zip(REASONS, counts[len(SPLITS) :].tolist()))
        in_place = bool(buckets) and can_read_in_place(sources, self.plan.contents)
        sizes: Array = (
            by_bucket
            if buckets
            else np.array(by_stretch, np.int64).reshape(-1, len(SPLITS), 2).swapaxes(0, 1)
        )
        return Selected(len(sources), output.finish(), dropped, stretches, buckets, sizes.tolist(), in_place)


def _stretches(sources: Sequence[KeyedShard], size: int) -> Iterator[Stretch]:
    before = 0
    for number, (shard, _) in enumerate(sources):
        first = 0
        while first < shard.documents:
            offsets = shard.offsets(first, min(first + size // int(cost(1, 0)) + 1, shard.documents))
            costs = np.asarray(cost(np.arange(len(offsets)), offsets - offsets[0]))
            count = max(int(costs.searchsorted(size, "right")) - 1, 1)
            yield Stretch(number, first, first + count, before + first, int(offsets[count] - offsets[0]))
            first += count
        before += shard.documents


def _refuse_empty_splits(counts: list[int], arrangement: Arrangement, had_val: bool, chooses: bool) -> None:
    if not counts[TRAIN]:
        advice = "--val holds out every document. Lower it." if counts[VAL] else "Check the inputs."
        if chooses and not (counts[VAL] and arrangement.val):
            advice = "Check --where and --sample."
        raise TokenmillError(f"No document is left for training. {advice}")
    if arrangement.val and not counts[VAL]:
        raise TokenmillError(
            f"--val {arrangement.val} holds out none of the {counts[TRAIN]:,} documents. Raise it, or give "
            "a number of tokens, which always holds out at least one."
        )
    if had_val and not counts[VAL] and chooses:
        log.warning("No validation document is among those that were chosen. --val draws new ones.")
    elif had_val and not counts[VAL]:
        raise TokenmillError(
            "--dedup leaves no validation document: each has an earlier copy in a training split. "
            "Give --val to draw new ones."
        )
