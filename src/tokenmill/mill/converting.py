"""`tokenmill.convert`: merge, reshard, shuffle, cut, hold out or change format, with no tokenizing."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
from msgspec.structs import replace as amend

from tokenmill.dataset.agreement import common_tokenizer
from tokenmill.dataset.manifest import INPUTS, REJECTED, TOKENIZER, Contents, merge_versions
from tokenmill.dataset.reading import Dataset, open_dataset
from tokenmill.dataset.shard import ShardReader
from tokenmill.errors import TokenmillError, UsageError, explain_os_errors
from tokenmill.executors.base import Advance, Item, Stage
from tokenmill.executors.fresh import call_in_fresh_process
from tokenmill.formats import find_format
from tokenmill.mill.arrange.fates import Source
from tokenmill.mill.arrange.stages import Tasks
from tokenmill.mill.job import Job
from tokenmill.mill.plan import Plan
from tokenmill.mill.preview import disk_needed
from tokenmill.mill.workspace import BUILT, Built
from tokenmill.options import Arrangement, Foreign, Recipe, Run, check_names, parse
from tokenmill.schema import File, Input, digest, dump
from tokenmill.storage import PathLike, open_folder
from tokenmill.storage.folder import Folder
from tokenmill.values import Sources, as_list, text

log = logging.getLogger(__name__)


class ConvertJob(Job):
    def __init__(self, folder: Folder, plan: Plan, datasets: Sequence[Dataset], run: Run) -> None:
        super().__init__(folder, plan, run)
        self._datasets = datasets
        self._inputs: list[Input] = []
        self._shards: list[ShardReader] = []
        for dataset in datasets:
            before = len(self._inputs)
            self._inputs += dataset.inputs
            self._shards += [
                shard.with_inputs_after(before) for shard in dataset.all_shards if shard.documents
            ]

    @cached_property
    def _hashing(self) -> Tasks[File]:
        def items() -> list[Item]:
            shards = enumerate(self._shards if self.plan.arrangement.compares else [])
            return [Item(n, shard.files["tokens"].url, shard.files["tokens"].size, n) for n, shard in shards]

        def work(number: int, advance: Advance) -> File:
            output, shard = self.workspace.output(), self._shards[number]
            for batch in shard.batches():
                output.write(batch.hashes())
                advance(batch.ids.nbytes, len(batch.ids))
            return output.finish()

        return Tasks("hash", self.workspace, self.plan, File, items, work, lambda file: [file])

    @property
    def stages(self) -> list[Stage]:
        return [self._hashing, *self.arranger.stages]

    def sources(self) -> Sequence[Source]:
        keys = [self.folder.blob(file.path) for file in self._hashing.results()]
        return [Source(shard, keys[n] if keys else None) for n, shard in enumerate(self._shards)]

    def check(self) -> None:
        documents, tokens = (
            sum(getattr(s, count) for s in self._shards) for count in ("documents", "tokens")
        )
        if self.plan.arrangement.shuffle:
            self.announce(disk_needed(self.plan, documents, tokens))

    def versions(self) -> dict[str, str]:
        """The ids are the inputs', so their versions are listed beside this run's."""
        inherited = [dataset.manifest.versions for dataset in self._datasets if dataset.manifest]
        return merge_versions([super().versions(), *inherited])

    def _rejected(self) -> Iterator[bytes]:
        for dataset in self._datasets:
            if dataset.manifest:
                yield from map(bytes, dataset.folder.blob(REJECTED).chunks())

    def publish(self) -> Dataset:
        staged, accounts = self.arranged(dataset.records for dataset in self._datasets)
        extras: dict[str, Iterable[bytes]] = {
            INPUTS: [dump(self._inputs)],
            REJECTED: self._rejected(),
            BUILT: [dump(Built(self.plan, []))],
            TOKENIZER: [],
        }
        if (info := self.plan.contents.tokenizer) and info.hash:
            extras[TOKENIZER] = [next(d for d in self._datasets if d.contents.tokenizer).tokenizer.dump()]
        manifest = self.manifest(staged, accounts)
        return self.put_in_place(manifest, zip(staged, manifest.shards), extras)


def _merged_contents(datasets: Sequence[Dataset], arrangement: Arrangement) -> Contents:
    tokenizer, first = common_tokenizer(datasets), datasets[0]
    for dataset in datasets:
        if dataset.contents.kind != first.contents.kind:
            raise TokenmillError(
                f"{first.path} is a {first.contents.kind} dataset and {dataset.path} a {dataset.contents.kind} "
                "one. Keep them apart, and blend them with a Mix."
            )
        if not dataset.knows_documents:
            log.warning(
                "%s has no index, so each file is one document. --eos-id finds the real ones.", dataset.path
            )
    format = find_format(arrangement.format or first.contents.format)
    format.check_tokenizer_name(tokenizer.name if tokenizer else "")
    # With no vocabulary, keep the stored width if the output allows it. Each id is checked as it is written.
    stored = max(np.iinfo(dataset.contents.dtype).max for dataset in datasets)
    widest = 0 if arrangement.dtype else min(stored, np.iinfo(format.dtypes[-1]).max)
    dtype = format.dtype_for(
        tokenizer.max_id if tokenizer and tokenizer.max_id else widest, arrangement.dtype
    )
    framings = {(d.contents.bos, d.contents.eos) for d in datasets}
    if len(framings - {(None, None)}) > 1:
        log.warning(
            "These datasets put different BOS and EOS ids around their documents. Each keeps its own."
        )
    bos, eos = framings.pop() if len(framings) == 1 else (None, None)
    masked = any(dataset.contents.masked for dataset in datasets)
    return amend(
        first.contents, format=format.name, dtype=dtype, tokenizer=tokenizer, bos=bos, eos=eos, masked=masked
    )


def _records_width(dataset: Dataset) -> bool:
    format = find_format(dataset.contents.format)
    return bool(dataset.manifest) or all(format.records_width(shard.files) for shard in dataset.all_shards)


def _version(dataset: Dataset) -> Input:
    files = [file for shard in dataset.all_shards for file in shard.files.values()]
    manifest = dataset.manifest and amend(dataset.manifest, versions={})
    version = manifest or [dataset.contents, [(file.url, file.version) for file in files]]
    return Input(dataset.path, sum(file.size for file in files), digest(version))


def convert(datasets: Sources, output: PathLike, **options: Any) -> Dataset:
    """Regroup one or more datasets, ours or other tools', into a new one, and return it open.

    The options are the command's: `format="npy", shuffle=True, val=0.001`. `dtype` is the width of any
    input that does not record its own; if all of them do, it is the width of the output.
    """
    check_names(options, Arrangement, Foreign, Run)
    return call_in_fresh_process(convert_here, as_list(datasets, "dataset"), text(output, "-o"), options)


def convert_here(datasets: Sources, output: PathLike, options: dict[str, Any]) -> Dataset:
    """`convert`, for a process that runs nothing else."""
    arrangement, run = parse(Arrangement, options | {"dtype": None}), parse(Run, options)
    if run.executor != "local" or run.task:
        raise UsageError("convert runs on one machine. Leave out `executor` and `task`.")
    if arrangement.format:
        find_format(arrangement.format)
    with explain_os_errors():
        folder = open_folder(text(output, "-o"))
        opened = [
            open_dataset(path, **vars(parse(Foreign, options))) for path in as_list(datasets, "dataset")
        ]
        if any(dataset.folder.url == folder.url for dataset in opened):
            raise UsageError(f"{folder.url} is an input, and nothing is rewritten in place. Give another -o.")
        if all(map(_records_width, opened)):
            arrangement = parse(Arrangement, options)
        contents = _merged_contents(opened, arrangement)
        plan = Plan(Recipe(), arrangement, contents, [_version(dataset) for dataset in opened], converts=True)
        return cast(Dataset, ConvertJob(folder, plan, opened, run).finish())
