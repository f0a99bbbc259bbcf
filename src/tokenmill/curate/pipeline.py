"""What `dedup` and `decontaminate` share: a pipeline that reads some datasets and ends by giving them columns.

Its work lies in the first dataset, under `.tokenmill/COMMAND`, where no build looks. Each dataset takes its
columns all at once. The report is written last, so the same command finishes what a kill left between two.
"""

import posixpath
from abc import abstractmethod
from functools import cached_property, partial
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
import pyarrow.parquet as pq
from msgspec import Struct
from typing_extensions import Self

from tokenmill.columns.compared import name_from
from tokenmill.columns.reader import AT_A_TIME
from tokenmill.core.paths import JOURNAL, PENDING, curation_folder
from tokenmill.core.schema import File, digest, sealed
from tokenmill.curate.adding import add_columns
from tokenmill.curate.corpus import Corpus
from tokenmill.curate.members import Member, MemberSplit, open_splits
from tokenmill.dataset.split import DatasetSplit, open_dataset
from tokenmill.errors import TokenmillError
from tokenmill.options import RunOptions
from tokenmill.pipeline.base import Pipeline
from tokenmill.pipeline.publishing import Publication
from tokenmill.pipeline.stage import Item, ListedStage
from tokenmill.pipeline.workspace import Pending, Workspace
from tokenmill.shards.manifest import COLUMNS, Column
from tokenmill.storage import open_folder

Settings = TypeVar("Settings")
Report = dict[str, Any]
_REPORT = "report.json"


class CurationPlan(Struct, Generic[Settings], frozen=True):
    members: list[Member]
    settings: Settings  # A Struct of the command's own, with all else that decides the result.

    @property
    def id(self) -> str:
        return digest([self.members, self.settings])

    @property
    def targets(self) -> list[Member]:
        return [member for member in self.members if member.is_target]


class _Finished(Struct):
    plan: str
    report: Report


class StretchStage(ListedStage[list[File]]):
    """An item's `detail` is a stretch of the corpus. The first stage reads it with `Corpus.checked_blocks`."""

    receipt_type = list[File]

    def __init__(self, workspace: Workspace, corpus: Corpus) -> None:
        super().__init__(workspace)
        self.corpus = corpus

    def items(self) -> list[Item]:
        items = []
        for number, stretch in enumerate(self.corpus.stretches):
            label = f"{self.corpus.splits[stretch.split].path}, from document {stretch.first:,}"
            items.append(Item(number, label, 2 * stretch.tokens + 1, stretch))
        return items

    def files(self, receipt: list[File]) -> list[File]:
        return receipt


def home_of(dataset: DatasetSplit, command: str) -> str:
    """Another tool's files get a hidden folder beside the first of them."""
    if dataset.manifest:
        return f"{dataset.path}/{curation_folder(command)}"
    directory, name = posixpath.split(dataset.all_shards[0].files["tokens"].url)
    return f"{directory}/.{name}.{command}"


class Curation(Pipeline[Report]):
    """A subclass gives its `name`, `plan_type` (`CurationPlan[ItsSettings]`), `stages` and what is abstract here."""

    plan: CurationPlan[Any]
    column_names: ClassVar[tuple[str, ...]]
    number_columns: ClassVar[tuple[str, ...]] = ()  # Those that say where a document lies.

    @classmethod
    def of(cls, members: list[Member], settings: Any, options: RunOptions) -> Self:
        plan = CurationPlan(members, settings)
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
        return Corpus([split.dataset for split in self.splits])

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
        return digest([members, self.plan.settings])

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
