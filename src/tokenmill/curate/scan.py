"""The scan: one pass over some datasets that ends by giving them columns. It runs on any executor, and resumes.

Its work lies in the first dataset, under `.tokenmill/COMMAND`, where no build looks. Each dataset takes its
columns all at once. The report is written last, so the same command finishes what a kill left between two.
"""

import posixpath
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
import numpy as np
import pyarrow.parquet as pq
import xxhash
from msgspec import Struct
from typing_extensions import Self

from tokenmill.columns.compared import name_from
from tokenmill.columns.reader import AT_A_TIME
from tokenmill.core.arrays import Array
from tokenmill.core.paths import JOURNAL, PENDING, curation_folder
from tokenmill.core.schema import File, digest, sealed
from tokenmill.curate.adding import add_columns
from tokenmill.curate.corpus import Block, Corpus, Member, MemberSplit, open_splits
from tokenmill.dataset.split import DatasetSplit, open_dataset
from tokenmill.errors import TokenmillError
from tokenmill.options import RunOptions
from tokenmill.pipeline.base import Pipeline
from tokenmill.pipeline.publishing import Publication
from tokenmill.pipeline.stage import Advance, Item, ListedStage
from tokenmill.pipeline.workspace import Pending, Workspace
from tokenmill.shards.manifest import COLUMNS, Column
from tokenmill.storage import open_folder
from tokenmill.storage.checksums import check_blob

Settings = TypeVar("Settings")
Report = dict[str, Any]
_REPORT = "report.json"
_TOKEN_BYTES = 2  # Progress is counted in bytes, and most datasets have so many for a token.


class ScanPlan(Struct, Generic[Settings], frozen=True):
    members: list[Member]
    settings: Settings  # A Struct of the command's own, with all else that decides the result.
    where: str | None = None  # It holds for the targets. The others are read whole.
    chosen: str = ""  # A hash of the documents that pass it, since the columns that it reads may change.

    @property
    def id(self) -> str:
        return digest([self.members, self.settings, self.where, self.chosen])

    @property
    def targets(self) -> list[Member]:
        return [member for member in self.members if member.is_target]


class _Finished(Struct):
    plan: str
    report: Report


class StretchStage(ListedStage[list[File]]):
    """An item's `detail` is a stretch of the corpus."""

    receipt_type = list[File]

    def __init__(self, workspace: Workspace, corpus: Corpus) -> None:
        super().__init__(workspace)
        self.corpus = corpus

    def items(self) -> list[Item]:
        items = []
        for number, stretch in enumerate(self.corpus.stretches):
            label = f"{self.corpus.splits[stretch.split].path}, from document {stretch.first:,}"
            items.append(Item(number, label, _TOKEN_BYTES * stretch.tokens + 1, stretch))
        return items

    def files(self, receipt: list[File]) -> list[File]:
        return receipt

    def needed(self, split: int, first: int, last: int) -> Array:
        """For each document in a range of a split, whether it must be read. A subclass may need fewer."""
        return self.corpus.chosen_in(split, first, last)

    def _check(self, item: Item, needed: Array) -> None:
        """Each shard is compared with its checksums once, by the first stretch that needs any of it."""
        stretch, at = item.detail, 0
        for shard, low, high in self.corpus.splits[stretch.split].shards.cut(stretch.first, stretch.last):
            if needed[at : at + high - low].any() and not self._needs_before(item, low):
                for blob in shard.files.values():
                    check_blob(blob)
            at += high - low

    def _needs_before(self, item: Item, count: int) -> bool:
        """Whether any of so many documents before a stretch is needed. The nearest usually settles it."""
        split, last = item.detail.split, item.detail.first
        firsts = range(last - count, last, AT_A_TIME)
        ranges = [(last - 1, last), *((first, min(first + AT_A_TIME, last)) for first in firsts)]
        return count > 0 and any(self.needed(split, *each).any() for each in ranges)

    def read(self, item: Item, advance: Advance, wanted: Array | None = None) -> Iterator[Block]:
        """The blocks of the documents that are needed, or else of those that are `wanted` and pass --where."""
        stretch, left = item.detail, item.size
        needed = self.needed(stretch.split, stretch.first, stretch.last)
        wanted = needed if wanted is None else wanted & self.corpus.chosen(stretch)
        self._check(item, needed & wanted)
        for block in self.corpus.blocks(stretch, wanted):
            yield block
            advance(done := min(_TOKEN_BYTES * block.tokens, left), block.tokens)
            left -= done
        advance(left, 0)


def _corpus_of(splits: Sequence[MemberSplit], where: str | None) -> Corpus:
    conditions = [where if split.member.is_target else None for split in splits]
    return Corpus([split.dataset for split in splits], conditions)


def _chosen_hash(corpus: Corpus) -> str:
    passing = map(corpus.passing, range(len(corpus.splits)))
    return digest(
        [xxhash.xxh3_128_hexdigest(np.ascontiguousarray(each).data) for each in passing if each is not None]
    )


def home_of(dataset: DatasetSplit, command: str) -> str:
    """Another tool's files get a hidden folder beside the first of them."""
    if dataset.manifest:
        return f"{dataset.path}/{curation_folder(command)}"
    directory, name = posixpath.split(dataset.all_shards[0].files["tokens"].url)
    return f"{directory}/.{name}.{command}"


class Scan(Pipeline[Report]):
    """A subclass gives its `name`, `plan_type` (`ScanPlan[ItsSettings]`), `stages` and what is abstract here."""

    plan: ScanPlan[Any]
    column_names: ClassVar[tuple[str, ...]]
    number_columns: ClassVar[tuple[str, ...]] = ()  # Those that say where a document lies.

    @classmethod
    def of(cls, members: list[Member], settings: Any, options: RunOptions, where: str | None = None) -> Self:
        chosen = "" if where is None else _chosen_hash(_corpus_of(open_splits(members), where))
        plan = ScanPlan(members, settings, where, chosen)
        first = open_dataset(plan.targets[0].path, **plan.targets[0].options)
        return cls(open_folder(home_of(first, cls.name)), plan, options)

    @abstractmethod
    def values(self, split: int, first: int, last: int) -> Any:
        """A `pyarrow.Table` of the columns for documents `first` to `last - 1` of one of `splits`."""

    @abstractmethod
    def report(self) -> Report:
        """What was found, as JSON can hold it. It is asked for once every stage is done."""

    @cached_property
    def splits(self) -> list[MemberSplit]:
        return open_splits(self.plan.members)

    @cached_property
    def corpus(self) -> Corpus:
        return _corpus_of(self.splits, self.plan.where)

    def _open(self, member: Member) -> DatasetSplit:
        return next(split.dataset for split in self.splits if split.member is member)

    def _stored_columns(self, member: Member) -> dict[str, Column]:
        """They are read anew, since this or another process may have published meanwhile."""
        manifest = open_dataset(member.path, **member.options).manifest
        return manifest.columns if manifest else {}

    def _stamp(self, target: Member) -> str:
        """It stands for the plan in a manifest, and so does not depend on where the datasets lie."""
        members = [
            ("" if each is target else name_from(target.path, each.path), each.version, each.is_target)
            for each in self.plan.members
        ]
        return digest([members, self.plan.settings, self.plan.chosen])

    def check_limits(self) -> None:
        for target in self.plan.targets:
            if not (dataset := self._open(target)).manifest:
                continue
            pending = dataset.folder.read_json(PENDING, Pending)
            if pending and pending.pipeline != "columns":
                raise TokenmillError(
                    f"{target.path} holds an unfinished {pending.pipeline}. Finish it by running its command "
                    f"again, or give it up by deleting .tokenmill/work there. Then run {self.name}."
                )
            for name, column in self._stored_columns(target).items():
                if name in self.column_names and column.made_by != self.name and not self.options.overwrite:
                    raise TokenmillError(
                        f"{target.path} already has a column {name!r}, which {column.made_by} made. "
                        "Give --overwrite to replace it."
                    )

    def _shard_values(self, target: Member, number: int) -> Any:
        shards = self._open(target).all_shards
        name = shards[number].split
        split = next(
            n for n, each in enumerate(self.splits) if (each.member, each.dataset.split) == (target, name)
        )
        first = sum(shard.documents for shard in shards[:number] if shard.split == name)
        return self.values(split, first, first + shards[number].documents)

    def _add_columns(self, target: Member) -> None:
        compared = {}
        if self.number_columns:
            for member in self.plan.members:
                dataset = self._open(member)
                compared[name_from(target.path, member.path)] = (
                    dataset.fingerprint if dataset.manifest else ""
                )
        add_columns(
            self._open(target),
            self.name,
            self.column_names,
            partial(self._shard_values, target),
            hold_numbers=self.number_columns,
            quiet=True,
            stamp=self._stamp(target),
            compared=compared,
        )

    def _write_marks(self, split: int) -> dict[str, str]:
        """Another tool's files have no place for columns, so theirs go in a Parquet file for `annotate`."""
        dataset = self.splits[split].dataset
        workspace, name = Workspace(open_folder(home_of(dataset, self.name)), ""), f"{dataset.split}.parquet"
        output = workspace.new_file()
        with pq.ParquetWriter(output, self.values(split, 0, 0).schema) as writer:
            for first in range(0, len(dataset), AT_A_TIME):
                writer.write_table(self.values(split, first, min(first + AT_A_TIME, len(dataset))))
        workspace.folder.move(output.finish().path, name)
        return {"path": dataset.path, "split": dataset.split, "file": workspace.folder.path(name)}

    def publication(self) -> Publication:
        self.check_limits()
        marks = []
        for target in self.plan.targets:
            if self._open(target).manifest:
                self._add_columns(target)
            else:
                marks += [
                    self._write_marks(n) for n, split in enumerate(self.splits) if split.member is target
                ]
        finished = _Finished(self.plan.id, msgspec.to_builtins(self.report()) | {"marks": marks})
        return Publication({}, [], markers={_REPORT: sealed(finished).decode()})

    def _is_published(self, target: Member) -> bool:
        dataset = open_dataset(target.path, **target.options)
        if dataset.manifest is None:
            home = open_folder(home_of(dataset, self.name))
            return all(f"{split}.parquet" in home.sizes("") for split in target.splits)
        columns = [dataset.manifest.columns.get(name, Column()) for name in self.column_names]
        is_current = all(column.stamp == self._stamp(target) and not column.stale for column in columns)
        has_files = all(COLUMNS in shard.files for shard in dataset.manifest.shards)
        return is_current and has_files and dataset.folder.find(JOURNAL) is None

    def result(self) -> Report | None:
        """The report. Its `marks` lists the Parquet files that were written for other tools' shards."""
        try:
            finished = self.output.read_json(_REPORT, _Finished)
        except TokenmillError:  # A damaged report is made again.
            return None
        if finished and finished.plan == self.plan.id and all(map(self._is_published, self.plan.targets)):
            return finished.report
        return None
