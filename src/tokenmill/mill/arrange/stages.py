"""The stages that follow select: scatter, layout and write."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from tokenmill.core.arrays import Array, Documents
from tokenmill.core.schema import File, Shard, files_of
from tokenmill.dataset.shard import OwnShard
from tokenmill.executors.stage import Advance, Item, Stage
from tokenmill.formats import find_format
from tokenmill.mill.arrange.check import CheckStage
from tokenmill.mill.arrange.fates import SPLITS
from tokenmill.mill.arrange.groups import Buckets, Groups, Scattered, in_batches
from tokenmill.mill.arrange.layout import Cut, lay_out
from tokenmill.mill.arrange.select import SelectStage
from tokenmill.mill.plan.pieces import power_of_two_for
from tokenmill.mill.shard_writer import ShardWriter
from tokenmill.pipeline.stage import ListedStage, Receipt
from tokenmill.storage.blob import Blob

_SMALLEST_SHARD, _LARGEST_SHARD = 1 << 24, 1 << 30  # In tokens, where --shard-tokens does not say.


class _AfterSelect(ListedStage[Receipt]):
    def __init__(self, select: SelectStage) -> None:
        super().__init__(select.workspace)
        self.select, self.plan = select, select.plan
        self.id_bytes = np.dtype(self.plan.contents.dtype).itemsize


class ScatterStage(_AfterSelect[Scattered]):
    name, title, receipt_type = "scatter", "Shuffling", Scattered

    def items(self) -> list[Item]:
        return [
            Item(number, f"the shuffle of stretch {number}", stretch.tokens * self.id_bytes, stretch)
            for number, stretch in enumerate(self.select.selected.stretches)
        ]

    def files(self, receipt: Scattered) -> list[File]:
        return [receipt.file]

    def work(self, item: Item, advance: Advance) -> Scattered:
        output = self.workspace.new_file()
        documents, tokens = self.select.stretches.scatter(item.detail, self.plan.arrangement.seed, output)
        advance(item.size, tokens)
        return Scattered(output.finish(), documents, tokens)

    def written(self) -> list[list[Blob]]:
        return [[self.workspace.folder.recorded(each.file)] for each in self.results()]


class LayoutStage(_AfterSelect[list[Cut]]):
    name, single, receipt_type = "layout", True, list[Cut]

    def __init__(self, select: SelectStage) -> None:
        super().__init__(select)
        self.scatter = ScatterStage(select) if self.plan.arrangement.shuffle else None

    @cached_property
    def groups(self) -> Groups:
        if self.scatter is None:
            return self.select.stretches
        scattered = [(each, self.workspace.folder.blob(each.file.path)) for each in self.scatter.results()]
        return Buckets(
            scattered, self.select.sources, self.select.selected, self.plan.contents, bool(self.plan.columns)
        )

    def files(self, receipt: list[Cut]) -> list[File]:
        return []

    def work(self, item: Item, advance: Advance) -> list[Cut]:
        selected, format = self.select.selected, find_format(self.plan.contents.format)
        total = sum(tokens for sizes in selected.sizes for _, tokens in sizes)
        usual = power_of_two_for(total, _SMALLEST_SHARD, _LARGEST_SHARD)
        limit = min(self.plan.arrangement.shard_tokens or usual, format.shard_limit(self.plan.contents.dtype))
        least = math.ceil(limit / 4) if format.avoids_short_shards else 0
        return lay_out(self.groups, selected, limit, least)


class WriteStage(_AfterSelect[list[Shard]]):
    name, title, receipt_type = "write", "Writing", list[Shard]

    def __init__(self, select: SelectStage) -> None:
        super().__init__(select)
        self._layout = LayoutStage(select)
        # Every stage of the arrangement, in order.
        self.with_earlier: list[Stage] = [select, CheckStage("check", self.workspace, self._source_files)]
        if scatter := self._layout.scatter:
            self.with_earlier += [scatter, CheckStage("recheck", self.workspace, scatter.written)]
        self.with_earlier += [self._layout, self]

    @property
    def keeps_fingerprint(self) -> bool:
        """Whether the result must have its sources' fingerprint. That checks their ids at no cost."""
        own = all(isinstance(shard, OwnShard) for shard, _ in self.select.sources)
        return self.plan.converts and own and not self.plan.renumbers

    def _source_files(self) -> list[list[Blob]]:
        selected, covered = self.select.selected, self.keeps_fingerprint
        shards = [shard for shard, _ in self.select.sources[: selected.sources]]
        groups = [
            [
                blob
                for blob in shard.all_files()
                if blob.checksum and not (covered and blob is shard.files["tokens"])
            ]
            for shard in shards
        ]
        return [*groups, [self.workspace.folder.recorded(selected.fates)]]

    def items(self) -> list[Item]:
        return [
            Item(number, f"{SPLITS[cut.split]} shards, item {number}", cut.tokens * self.id_bytes, cut)
            for number, cut in enumerate(self._layout.results()[0])
        ]

    def files(self, receipt: list[Shard]) -> list[File]:
        return files_of(receipt)

    def _groups_from(self, cut: Cut) -> Iterator[tuple[Documents, Array]]:
        for group, (count, _) in enumerate(self.select.selected.sizes[cut.split][cut.group :], cut.group):
            if count:
                yield self._layout.groups.load(cut.split, group)

    def work(self, item: Item, advance: Advance) -> list[Shard]:
        cut: Cut = item.detail
        groups = self._groups_from(cut)
        writer = ShardWriter(self.workspace.folder, self.plan.contents, SPLITS[cut.split])
        documents, order = next(groups)
        order = order[cut.skip :]
        for wanted in cut.documents:
            while wanted:
                if not len(order):
                    del documents  # This frees one group before the next is loaded.
                    documents, order = next(groups)
                taken, order = order[:wanted], order[wanted:]
                for batch in in_batches(documents, taken):
                    writer.write(batch)
                    advance(len(batch.ids) * self.id_bytes, len(batch.ids))
                wanted -= len(taken)
            writer.finish()
        return writer.finish()
