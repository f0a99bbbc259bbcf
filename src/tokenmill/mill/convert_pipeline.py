"""The convert pipeline: arrange the shards of datasets that exist, and publish. Nothing is tokenized."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from tokenmill.config.options import Arrangement, Foreign, Recipe, RunOptions, Selection, parse
from tokenmill.config.values import each_of
from tokenmill.core.paths import INPUTS, NOTES, RECEIPTS, REJECTED, TOKENIZER
from tokenmill.core.schema import Accounts, File, Shard, dump
from tokenmill.dataset.agreement import merged_templates
from tokenmill.dataset.bookkeeping import check_bookkeeping
from tokenmill.dataset.journal import find_dataset
from tokenmill.dataset.kinds import stored_kinds, warn_of_kinds
from tokenmill.dataset.manifest import VAL_KEYS, Column, fingerprint
from tokenmill.dataset.noted import stored_notes
from tokenmill.dataset.reading import Dataset, open_dataset
from tokenmill.dataset.shard import ShardReader, ShardRun
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.executors.stage import Advance, Item, Stage
from tokenmill.mill.arrange.candidates import Candidates
from tokenmill.mill.arrange.check import check_blob
from tokenmill.mill.arrange.fates import KeyedShard, Wanted
from tokenmill.mill.arrange.prompt_groups import PromptGroupStage, refuse_lost_groups
from tokenmill.mill.arrange.stages import WriteStage
from tokenmill.mill.dataset_pipeline import DatasetPipeline, arranged
from tokenmill.mill.encode.estimates import announce, disk_needed
from tokenmill.mill.existing import find_existing
from tokenmill.mill.plan.grouping import with_val_groups
from tokenmill.mill.plan.merging import apply_options, as_input, merged_contents, records_width
from tokenmill.mill.plan.model import Built, Plan
from tokenmill.mill.stored_columns import after_convert, in_any
from tokenmill.pipeline.publishing import Publication
from tokenmill.pipeline.stage import ListedStage
from tokenmill.pipeline.workspace import Workspace
from tokenmill.storage import open_folder
from tokenmill.storage.folder import Folder

_BYTES_FOR_A_TASK = 32 << 20


class HashStage(ListedStage[File]):
    """Hashes each document of the inputs, if an option compares or samples documents."""

    name, title, receipt_type = "hash", "Hashing", File

    def __init__(self, workspace: Workspace, plan: Plan) -> None:
        super().__init__(workspace)
        self._plan = plan

    @cached_property
    def datasets(self) -> Sequence[Dataset]:
        """`Convert.requested` sets this. A task opens them again."""
        datasets = [open_dataset(each.url, **vars(self._plan.foreign)) for each in self._plan.inputs]
        apply_options(datasets, self._plan.foreign)
        for dataset, planned in zip(datasets, self._plan.inputs):
            if as_input(dataset) != planned:
                raise TokenmillError(f"{dataset.path} changed during the conversion. Run the command again.")
        return datasets

    @cached_property
    def shards(self) -> list[ShardReader]:
        shards, inputs_before = [], 0
        for dataset in self.datasets:
            filled = [shard for shard in dataset.all_shards if shard.documents]
            shards += [shard.with_inputs_after(inputs_before) for shard in filled]
            inputs_before += len(dataset.inputs)
        return shards

    def items(self) -> list[Item]:
        if not (self._plan.arrangement.compares or self._plan.recipe.sample):
            return []
        files = [shard.files["tokens"] for shard in self.shards]
        return [Item(number, file.url, file.size) for number, file in enumerate(files)]

    def files(self, receipt: File) -> list[File]:
        return [receipt]

    def work(self, item: Item, advance: Advance) -> File:
        for blob in self.shards[item.number].files.values():
            check_blob(blob)
        output = self.workspace.new_file()
        for batch in self.shards[item.number].batches():
            output.write(batch.hashes())
            advance(batch.ids.nbytes, len(batch.ids))
        return output.finish()

    def sources(self) -> Sequence[KeyedShard]:
        keys = [self.workspace.folder.recorded(file) for file in self.results()]
        return [KeyedShard(shard, keys[n] if keys else None) for n, shard in enumerate(self.shards)]


def _stored_columns(datasets: Sequence[Dataset]) -> list[dict[str, Column]]:
    return [d.manifest.columns if d.manifest and not d.missing else {} for d in datasets]


def _open_checked(path: str, foreign: Foreign) -> Dataset:
    # The check comes first, since a damaged manifest would put the blame on the files that it lists.
    folder, manifest = find_dataset(open_folder(path))
    if manifest:
        check_bookkeeping(folder)
    return open_dataset(path, **vars(foreign))


def _with_groups_of(datasets: Sequence[Dataset], plan: Plan, folder: Folder, overwrite: bool) -> Plan:
    """The inputs' group hashes are kept. Chats that have none are grouped as soon as --val needs it."""
    stored = any(VAL_KEYS in shard.files for dataset in datasets for shard in dataset.all_shards)
    plan, existing = replace(plan, val_groups=stored), None
    if not plan.arrangement.val:
        return plan
    with suppress(TokenmillError):  # The runner names the damage, or mends it.
        existing = None if overwrite else find_existing(folder)
    return with_val_groups(plan, existing.built.plan if existing else None, folder, overwrite)


class Convert(DatasetPipeline):
    name = "convert"

    def __init__(self, folder: Folder, plan: Plan, options: RunOptions) -> None:
        super().__init__(folder, plan, options)
        self.hash = HashStage(self.workspace, plan)
        self._group = None
        if plan.val_groups and plan.arrangement.val and plan.contents.kind != "text":
            self._group = PromptGroupStage(self.workspace, lambda: self.hash.shards)
        self._write = WriteStage(Candidates(self.workspace, plan, self._sources, find_wanted=self._wanted))

    @classmethod
    def requested(cls, paths: Sequence[str], output: str, given: Mapping[str, Any]) -> "Convert":
        folder, foreign = open_folder(output), parse(Foreign, given)
        arrangement = parse(Arrangement, {**given, "dtype": None})
        if given.get("append"):
            raise UsageError(
                "convert cannot append. Name the old dataset and the new ones together, with a new -o."
            )
        datasets = [_open_checked(path, foreign) for path in paths]
        if any(dataset.folder.url == folder.url for dataset in datasets):
            raise UsageError(f"{folder.url} is an input, and nothing is rewritten in place. Give another -o.")
        apply_options(datasets, foreign)
        if all(map(records_width, datasets)):  # Then --dtype can only mean the output's.
            arrangement = parse(Arrangement, given)
        contents, inputs = merged_contents(datasets, arrangement), list(map(as_input, datasets))
        recipe = Recipe(**vars(parse(Selection, given)))
        plan = Plan(recipe, arrangement, contents, inputs, converts=True, foreign=foreign)
        plan = replace(plan, carried=after_convert(_stored_columns(datasets), plan.renumbers))
        options = parse(RunOptions, given)
        pipeline = cls(folder, _with_groups_of(datasets, plan, folder, options.overwrite), options)
        pipeline.hash.datasets = datasets
        return pipeline

    @property
    def stages(self) -> list[Stage]:
        return [self.hash, *([self._group] if self._group else []), *self._write.with_earlier]

    def input_files(self) -> list[str]:
        shards = (shard for dataset in self.hash.datasets for shard in dataset.all_shards)
        return [blob.url for shard in shards for blob in shard.files.values()]

    def _sources(self) -> Sequence[KeyedShard]:
        sources = self.hash.sources()
        if self._group and (files := self._group.results()[0]):
            recorded = self.workspace.folder.recorded
            return [source._replace(val_keys=recorded(file)) for source, file in zip(sources, files)]
        return sources

    @property
    def width(self) -> int:
        return max(sum(each.size for each in self.plan.inputs) // _BYTES_FOR_A_TASK, len(self.hash.shards))

    def _wanted(self) -> Wanted | None:
        recipe, datasets = self.plan.recipe, self.hash.datasets
        if not (recipe.where or recipe.sample):
            return None
        from tokenmill.dataset.columns import Columns

        name, files = " + ".join(d.path for d in datasets), [file.url for d in datasets for file in d.inputs]
        columns = Columns(name, ShardRun(self.hash.shards), in_any(_stored_columns(datasets)), files)
        return Wanted(each_of(recipe.where), recipe.sample, columns)

    def check(self) -> None:
        if self.plan.arrangement.val:
            for dataset in self.hash.datasets:
                refuse_lost_groups(dataset)
        if (wanted := self._wanted()) and wanted.conditions:
            from tokenmill.dataset.choosing import check_fresh
            from tokenmill.query import Where

            check_fresh(wanted.columns, Where(*wanted.conditions).fields)
        if self.plan.arrangement.shuffle and not self.options.quiet:
            shards = self.hash.shards
            announce(disk_needed(self.plan, sum(s.documents for s in shards), sum(s.tokens for s in shards)))

    def _rejected(self) -> Iterator[bytes]:
        for dataset in self.hash.datasets:
            if dataset.manifest and not dataset.missing:
                yield from map(bytes, dataset.folder.blob(REJECTED).chunks())

    def _check_fingerprint(self, staged: Sequence[Shard]) -> None:
        sources = [shard for d in self.hash.datasets if d.manifest for shard in d.manifest.shards]
        if fingerprint(staged) != fingerprint(sources):
            self.workspace.folder.remove(RECEIPTS)  # What was written is wrong, and must not be resumed.
            for shard in self.hash.shards:
                check_blob(shard.files["tokens"])
            raise TokenmillError(
                "The documents that were read are not those of the inputs' manifests. Verify each input."
            )

    def publication(self) -> Publication:
        datasets = self.hash.datasets
        staged, accounts = arranged(self._write, Accounts.total(dataset.records for dataset in datasets))
        self._write.select.warn_of_lost_validation()
        if self._write.keeps_fingerprint:
            self._check_fingerprint(staged)
        if self.plan.columns and len(datasets) > 1:
            warn_of_kinds(stored_kinds(self.hash.shards))
        extras: dict[str, Iterable[bytes]] = {
            INPUTS: [dump([file for dataset in datasets for file in dataset.inputs])],
            REJECTED: self._rejected(),
            NOTES: (chunk for d in datasets if d.manifest for chunk in stored_notes(d.folder)),
            TOKENIZER: [],
        }
        if (info := self.plan.contents.tokenizer) and info.hash:
            extras[TOKENIZER] = [next(d for d in datasets if d.contents.tokenizer).tokenizer.dump()]
        # The ids are the inputs', so the versions that made them are listed too.
        manifest = self.manifest(staged, accounts, [d.manifest.versions for d in datasets if d.manifest])
        manifest = replace(manifest, recipe=manifest.recipe | merged_templates(datasets))
        return self.dataset_publication(manifest, zip(staged, manifest.shards), extras, Built(self.plan, []))
