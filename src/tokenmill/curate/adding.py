"""The one way to add columns to a dataset, or to replace some: each shard's columns file is written again."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace as amend

from tokenmill.core.schema import File
from tokenmill.dataset.split import DatasetSplit, without_columns
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.options import RunOptions
from tokenmill.pipeline.base import Pipeline
from tokenmill.pipeline.column_staging import stage_columns, with_published
from tokenmill.pipeline.executors.base import Executor, Job
from tokenmill.pipeline.publishing import Publication
from tokenmill.pipeline.runner import run
from tokenmill.pipeline.stage import Advance, Item, ListedStage, Stage
from tokenmill.pipeline.states import Finding, State
from tokenmill.pipeline.workspace import Workspace
from tokenmill.shards.files import check_bookkeeping
from tokenmill.shards.manifest import BUILT_IN_COLUMNS, Column, Manifest, read_manifest
from tokenmill.storage import open_folder
from tokenmill.storage.folder import Folder, unique

# From a shard's number in `Dataset.all_shards` to a table with a row for each of its documents.
# None leaves that shard as it is.
ShardValues = Callable[[int], Any]


class ColumnsPlan(Struct, frozen=True):
    id: str  # It is random. The values exist only in one process, so no other can resume the work.
    columns: dict[str, Column]
    replace: bool
    sizes: list[int]  # For each shard, the bytes of its tokens.


class _Given(NamedTuple):
    opened: Manifest  # As it was when the values were worked out.
    values: ShardValues


class _ColumnsStage(ListedStage[dict[str, File]]):
    name = title = "columns"
    receipt_type = dict[str, File]

    def __init__(
        self, workspace: Workspace, sizes: list[int], stage: Callable[[int], dict[str, File]]
    ) -> None:
        super().__init__(workspace)
        self._sizes, self._stage = sizes, stage

    def items(self) -> list[Item]:
        return [Item(number, f"shard {number}", size) for number, size in enumerate(self._sizes)]

    def work(self, item: Item, advance: Advance) -> dict[str, File]:
        staged = self._stage(item.number)
        advance(item.size, 0)
        return staged

    def files(self, receipt: dict[str, File]) -> list[File]:
        return list(receipt.values())


class AddColumns(Pipeline[Manifest]):
    name = "columns"
    plan: ColumnsPlan
    plan_type = ColumnsPlan
    resumable = False
    given: _Given  # `add_columns` sets this. `status` does without it.

    def __init__(self, folder: Folder, plan: ColumnsPlan, options: RunOptions) -> None:
        super().__init__(folder, plan, options)
        self._stage = _ColumnsStage(self.workspace, plan.sizes, self._stage_shard)
        self._made: Manifest | None = None

    @property
    def stages(self) -> list[Stage]:
        return [self._stage]

    @cached_property
    def _current(self) -> Manifest:
        """It is first read under the lease, so columns that another process has just added are kept."""
        check_bookkeeping(self.output)
        manifest = read_manifest(self.output)
        if manifest is None or without_columns(manifest) != without_columns(self.given.opened):
            raise TokenmillError(f"{self.output.url} has changed since it was opened. Open it again.")
        return manifest

    def obstacle(self, unfinished: Pipeline[Any] | None) -> Finding | None:
        where = self.output.url
        if unfinished:
            return Finding(
                State.OTHER_BEGUN,
                f"{where} holds an unfinished {unfinished.name}, whose work would be lost. Finish it by running "
                "its command again, or give it up by deleting .tokenmill/work there. Then add the columns.",
            )
        taken = [name for name in self.plan.columns if name in self._current.columns]
        if taken and not self.plan.replace:
            return Finding(
                State.OTHER_RESULT,
                f"{where} already has a column {taken[0]!r}. "
                "Give --replace to replace it, rename the new one, or name it in --on if it is a key.",
            )
        return None

    def _stage_shard(self, number: int) -> dict[str, File]:
        if (table := self.given.values(number)) is None:
            return {}
        manifest = self._current
        return stage_columns(
            self.workspace, manifest.shards[number], manifest.contents, table.select(list(self.plan.columns))
        )

    def publication(self) -> Publication:
        old, shards, moves = self._current, [], dict[str, File]()
        for shard, staged in zip(old.shards, self._stage.results()):
            shards.append(new := with_published(shard, staged))
            # A file with the same bytes stays, since a reader could not tell from the manifest that it had gone.
            moves |= {
                file.path: new.files[role]
                for role, file in staged.items()
                if new.files[role] != shard.files.get(role)
            }
        self._made = amend(old, shards=shards, columns=old.columns | self.plan.columns)
        return Publication(moves, [], self._made)

    def result(self) -> Manifest | None:
        return self._made


class _ThisProcess(Executor):
    """Arrow has started threads by now, which a fork would lose."""

    remote = False

    def run_items(self, job: Job, stage: Stage, items: Sequence[Item], advance: Advance) -> None:
        for item in items:
            stage.accept(stage.run(item, advance))


def writable_manifest(dataset: DatasetSplit) -> Manifest:
    """Refuse a dataset that cannot take columns. Call this before any costly work on their values."""
    if dataset.conditions:
        raise UsageError(
            f"A view of {dataset.path} has no columns of its own. Add them to the whole dataset, by key: "
            "the view's `file` and `record` columns together name its documents."
        )
    if dataset.manifest is None:
        raise UsageError(
            f"{dataset.path} holds another tool's files, which have no place for columns. "
            "Make a dataset of them with `tokenmill convert`, and add the columns to that."
        )
    if dataset.missing:
        raise TokenmillError(
            f"{dataset.path} has lost its hidden .tokenmill folder, where columns are kept. Copy that folder "
            "from the original, or make a new dataset with `tokenmill convert`."
        )
    return dataset.manifest


def add_columns(
    dataset: DatasetSplit,
    made_by: str,
    names: Sequence[str],
    values: ShardValues,
    *,
    hold_numbers: Sequence[str] = (),
    replace: bool = True,
    quiet: bool = False,
    stamp: str = "",
    compared: dict[str, str] | None = None,
) -> None:
    """Publish the named columns for every split, all at once or not at all. `made_by` is the command's name.

    `hold_numbers` names those whose values are documents' numbers, which regrouping makes wrong.
    """
    manifest = writable_manifest(dataset)
    if built_in := [name for name in names if name.lower() in BUILT_IN_COLUMNS]:
        raise UsageError(
            f"Every dataset has its own column {built_in[0].lower()!r}, which cannot be replaced. "
            "Rename the new one, leave it out, or name it in --on if it is a key."
        )
    sizes = [shard.files["tokens"].size for shard in manifest.shards]
    columns = {
        name: Column(made_by, holds_numbers=name in hold_numbers, stamp=stamp, compared=compared or {})
        for name in names
    }
    plan, options = ColumnsPlan(unique(), columns, replace, sizes), RunOptions(quiet=quiet)
    pipeline = AddColumns(open_folder(dataset.folder.url), plan, options)
    pipeline.given = _Given(manifest, values)
    run(pipeline, _ThisProcess(options))
