"""The last two stages, layout and write, and the list of all."""

import math
from collections.abc import Iterator

from tokenmill.core.arrays import Array, Documents
from tokenmill.core.schema import File, Shard, files_of
from tokenmill.dataset.manifest import VAL_KEYS
from tokenmill.dataset.misreading import refuse_misreading
from tokenmill.dataset.shard import OwnShard
from tokenmill.executors.stage import Advance, Item, Stage
from tokenmill.formats import find_format
from tokenmill.mill.arrange.candidates import ArrangeStage, Candidates
from tokenmill.mill.arrange.check import CheckStage
from tokenmill.mill.arrange.fates import SPLITS
from tokenmill.mill.arrange.groups import Groups, in_batches
from tokenmill.mill.arrange.layout import Cut, lay_out
from tokenmill.mill.arrange.select import SelectStage
from tokenmill.mill.arrange.shuffle import OrderStage
from tokenmill.mill.plan.pieces import power_of_two_for
from tokenmill.mill.shard_writer import ShardWriter
from tokenmill.storage.blob import Blob

_SMALLEST_SHARD, _LARGEST_SHARD = 1 << 24, 1 << 30  # In tokens, where --shard-tokens does not say.


class LayoutStage(ArrangeStage[list[Cut]]):
    name, single, receipt_type = "layout", True, list[Cut]

    def __init__(self, select: SelectStage) -> None:
        super().__init__(select.candidates)
        self._select = select
        self._order = OrderStage(select) if self.plan.arrangement.shuffle else None
        shuffling = self._order.with_earlier if self._order else []
        self.with_earlier: list[Stage] = [*select.with_earlier, *shuffling, self]

    @property
    def groups(self) -> Groups:
        return self._order or self._select.stretches

    def files(self, receipt: list[Cut]) -> list[File]:
        return []

    def work(self, item: Item, advance: Advance) -> list[Cut]:
        format = find_format(self.plan.contents.format)
        total = sum(tokens for sizes in self.groups.sizes for _, tokens in sizes)
        usual = power_of_two_for(total, _SMALLEST_SHARD, _LARGEST_SHARD)
        limit = min(self.plan.arrangement.shard_tokens or usual, format.shard_limit(self.plan.contents.dtype))
        least = math.ceil(limit / 4) if format.avoids_short_shards else 0
        return lay_out(self.groups, limit, least)


class WriteStage(ArrangeStage[list[Shard]]):
    name, title, receipt_type = "write", "Writing", list[Shard]

    def __init__(self, candidates: Candidates) -> None:
        super().__init__(candidates)
        self.select = SelectStage(candidates)
        self._layout = LayoutStage(self.select)
        check = CheckStage("check", self.workspace, self._source_files)
        # Every stage of the arrangement, in order.
        self.with_earlier: list[Stage] = [check, *self._layout.with_earlier, self]

    @property
    def keeps_fingerprint(self) -> bool:
        """Whether the result must have its sources' fingerprint. That checks their ids at no cost."""
        own = all(isinstance(shard, OwnShard) for shard, *_ in self.candidates.sections.sources)
        return self.plan.converts and own and not self.plan.renumbers

    def _source_files(self) -> list[list[Blob]]:
        covered, held = self.keeps_fingerprint, self.candidates.held
        groups = [[blob] for blob in held.keys] + [shard.all_files() for shard in held.unkeyed]
        groups += [[shard.files[VAL_KEYS]] for shard in held.validation]
        for shard, keys, val_keys in self.candidates.sections.sources:
            files = [blob for blob in shard.all_files() if not (covered and blob is shard.files["tokens"])]
            groups.append([*files, *(blob for blob in (keys, val_keys) if blob and blob not in files)])
        return [[blob for blob in group if blob.checksum] for group in groups]

    def items(self) -> list[Item]:
        return [
            Item(number, f"{SPLITS[cut.split]} shards, item {number}", cut.tokens * self.id_bytes, cut)
            for number, cut in enumerate(self._layout.results()[0])
        ]

    def files(self, receipt: list[Shard]) -> list[File]:
        return files_of(receipt)

    def _groups_from(self, cut: Cut) -> Iterator[tuple[Documents, Array]]:
        groups = self._layout.groups
        for group in range(cut.group, len(groups.sizes[cut.split])):
            if groups.sizes[cut.split][group][0]:
                yield groups.load(cut.split, group)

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
                    if self.plan.converts:  # A build has checked its documents as it encoded them.
                        refuse_misreading(self.plan.contents, batch)
                    writer.write(batch)
                    advance(len(batch.ids) * self.id_bytes, len(batch.ids))
                wanted -= len(taken)
            writer.finish()
        return writer.finish()
