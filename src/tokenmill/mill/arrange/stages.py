"""The stages of an arrangement, each a list of tasks with a receipt apiece."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

from tokenmill.errors import TokenmillError
from tokenmill.executors.base import Advance, Item, Spread
from tokenmill.formats import find_format
from tokenmill.mill.arrange.fates import SPLITS, Source
from tokenmill.mill.arrange.groups import Buckets, Groups, Run, Selected, Stretch, Stretches, in_batches
from tokenmill.mill.arrange.layout import Cut, lay_out
from tokenmill.mill.arrange.select import select
from tokenmill.mill.plan import Plan, power_of_two_for
from tokenmill.mill.staging import ShardWriter
from tokenmill.mill.workspace import Workspace
from tokenmill.schema import File, Shard, digest

R = TypeVar("R")
_SMALLEST_SHARD, _LARGEST_SHARD = 1 << 24, 1 << 30  # tokens, where --shard-tokens does not say


class Tasks(Generic[R]):
    """A stage whose tasks are known once the stages before it are done."""

    def __init__(
        self,
        name: str,
        workspace: Workspace,
        plan: Plan,
        shape: type[R],
        items: Callable[[], list[Item]],
        work: Callable[[Any, Advance], R],
        files: Callable[[R], list[File]],
    ) -> None:
        self.name, self._workspace, self._shape = name, workspace, shape
        self.items, self._work, self._files = items, work, files
        self._key = digest([plan.id, name])
        self._done: dict[int, R] | None = None

    def refresh(self) -> dict[int, R]:
        found = self._workspace.load([self._key], self._shape)
        intact = self._workspace.intact(map(self._files, found.values()))
        self._done = {int(name.split(".")[1]): r for (name, r), ok in zip(found.items(), intact) if ok}
        return self._done

    @property
    def done(self) -> dict[int, R]:
        return self.refresh() if self._done is None else self._done

    def pending(self) -> list[Item]:
        return [item for item in self.items() if item.number not in self.done]

    def progress(self) -> tuple[int, int]:
        return sum(item.size for item in self.items() if item.number in self.done), 0

    def results(self) -> list[R]:
        if self.pending():
            raise TokenmillError(f"The {self.name} stage is not finished. Run the same build command again.")
        return [self.done[item.number] for item in self.items()]

    def run(self, item: Item, advance: Advance, spread: Spread | None = None) -> tuple[int, R]:
        receipt = self._work(item.detail, advance)
        self._workspace.save(f"{self._key}.{item.number}", receipt)
        return item.number, receipt

    def step(self, chunk: Any) -> Any:
        raise NotImplementedError("No item of this stage is divisible.")

    def accept(self, result: tuple[int, R]) -> None:
        self.done[result[0]] = result[1]


class Arranger:
    def __init__(self, workspace: Workspace, plan: Plan, sources: Callable[[], Sequence[Source]]) -> None:
        self._workspace, self._folder, self._plan, self._find_sources = (
            workspace,
            workspace.folder,
            plan,
            sources,
        )
        self._width = 2 if plan.contents.dtype == "uint16" else 4

        def one(label: str) -> Callable[[], list[Item]]:
            return lambda: [Item(0, label, 1)]

        at = workspace, plan
        self._select = Tasks("select", *at, Selected, one("selecting"), self._do_select, lambda r: [r.fates])
        self._scatter = Tasks("scatter", *at, Run, self._stretch_items, self._do_scatter, lambda r: [r.file])
        self._layout = Tasks("layout", *at, list[Cut], one("the layout"), self._do_layout, lambda r: [])
        self._write = Tasks("write", *at, list[Shard], self._cut_items, self._do_write, files_of)
        scatter = [self._scatter] if plan.arrangement.shuffle else []
        self.stages: list[Tasks[Any]] = [self._select, *scatter, self._layout, self._write]

    @cached_property
    def _sources(self) -> Sequence[Source]:
        return self._find_sources()

    @cached_property
    def selected(self) -> Selected:
        return self._select.results()[0]

    @cached_property
    def _stretches(self) -> Stretches:
        fates = self._folder.blob(self.selected.fates.path)
        return Stretches(self._sources, self.selected, fates, self._plan.contents)

    @cached_property
    def _groups(self) -> Groups:
        if not self.selected.buckets:
            return self._stretches
        runs = [(run, self._folder.blob(run.file.path)) for run in self._scatter.results()]
        return Buckets(runs, self._sources, self.selected, self._plan.contents)

    def shards(self) -> list[Shard]:
        return [shard for shards in self._write.results() for shard in shards]

    def _do_select(self, _: None, advance: Advance) -> Selected:
        return select(self._sources, self._plan, self._workspace.scratch, self._workspace.output())

    def _stretch_items(self) -> list[Item]:
        return [
            Item(n, f"the shuffle of stretch {n}", stretch.tokens * self._width, stretch)
            for n, stretch in enumerate(self.selected.stretches)
        ]

    def _do_scatter(self, stretch: Stretch, advance: Advance) -> Run:
        output = self._workspace.output()
        documents, tokens = self._stretches.scatter(stretch, self._plan.arrangement.seed, output)
        advance(stretch.tokens * self._width, tokens)
        return Run(output.finish(), documents, tokens)

    def _do_layout(self, _: None, advance: Advance) -> list[Cut]:
        total = sum(tokens for sizes in self.selected.sizes for _, tokens in sizes)
        limit = self._plan.arrangement.shard_tokens or power_of_two_for(
            total, _SMALLEST_SHARD, _LARGEST_SHARD
        )
        format = find_format(self._plan.contents.format)
        limit = min(limit, format.shard_limit(self._plan.contents.dtype))
        least = math.ceil(limit / 4) if format.avoids_short_shards else 0
        return lay_out(self._groups, self.selected, limit, least)

    def _cut_items(self) -> list[Item]:
        return [
            Item(n, f"{SPLITS[cut.split]} shards, task {n}", cut.tokens * self._width, cut)
            for n, cut in enumerate(self._layout.results()[0])
        ]

    def _do_write(self, cut: Cut, advance: Advance) -> list[Shard]:
        def loaded() -> Iterator[Any]:
            for group, (count, _) in enumerate(self.selected.sizes[cut.split][cut.group :], cut.group):
                if count:
                    yield self._groups.load(cut.split, group)

        groups, writer = loaded(), ShardWriter(self._folder, self._plan.contents, SPLITS[cut.split])
        documents, order = next(groups)
        order = order[cut.skip :]
        for wanted in cut.documents:
            while wanted:
                if not len(order):
                    del documents  # before the next group is loaded
                    documents, order = next(groups)
                taken, order = order[:wanted], order[wanted:]
                for batch in in_batches(documents, taken):
                    writer.write(batch)
                    advance(len(batch.ids) * self._width, len(batch.ids))
                wanted -= len(taken)
            writer.finish()
        return writer.finish()


def files_of(shards: Sequence[Shard]) -> list[File]:
    return [file for shard in shards for file in shard.files.values()]
