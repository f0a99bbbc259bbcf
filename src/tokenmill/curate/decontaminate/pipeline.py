"""The `decontaminate` pipeline. Its plan holds the items, so a task on another machine reads no benchmark."""

import logging
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec import Struct

from tokenmill.columns.reader import AT_A_TIME
from tokenmill.core.arrays import Array
from tokenmill.core.tables import column_of, conformed, from_buffers
from tokenmill.curate.decontaminate.benchmarks import Benchmark
from tokenmill.curate.decontaminate.index import GRAM
from tokenmill.curate.decontaminate.leaks import COMMAND, SCHEMA, Leak, abridged, leaks_in
from tokenmill.curate.decontaminate.matching import MATCH
from tokenmill.curate.decontaminate.scanning import ScanStage, best_of_each
from tokenmill.curate.pipeline import Curation, CurationPlan, Report, home_of
from tokenmill.errors import TokenmillError
from tokenmill.storage import open_folder
from tokenmill.values import plural

log = logging.getLogger(__name__)


class LeakSettings(Struct, frozen=True):
    benchmarks: list[Benchmark]
    replace: bool  # Whether the marks of earlier runs go.


def _column(numbers: Array) -> Any:
    kind = pa.from_numpy_dtype(numbers.dtype)
    return from_buffers(kind, np.ascontiguousarray(numbers), valid=np.ones(len(numbers), bool))


class Decontaminate(Curation):
    name = COMMAND
    plan: CurationPlan[LeakSettings]
    plan_type = CurationPlan[LeakSettings]
    column_names = tuple(SCHEMA.names)

    @cached_property
    def stages(self) -> list[ScanStage]:
        return [ScanStage(self.workspace, self.corpus, self.plan.settings.benchmarks)]

    @cached_property
    def _checked(self) -> list[int]:
        """For each benchmark, how many items are long enough."""
        index = self.stages[0].index
        return index.totals(np.arange(len(index.places)))

    def check(self) -> None:
        for benchmark, checked in zip(self.plan.settings.benchmarks, self._checked):
            if not checked:
                raise TokenmillError(
                    f"{benchmark.name} has {plural(len(benchmark.texts), 'item')}, and none has the {GRAM} words "
                    f"that a check needs. The first is {abridged(benchmark.texts[0])!r}. "
                    "Check --key, or give a second one, such as the choices or the answer."
                )
        if self.plan.settings.replace:
            return
        for target in self.plan.targets:
            if (column := self._stored_columns(target).get("contaminated")) and column.stale:
                log.warning(
                    "%s has documents that earlier runs did not see. They are checked against only the "
                    "benchmarks that are given now, so give every one that matters.",
                    target.path,
                )

    def _found(self, split: int, first: int, last: int) -> Any:
        """The columns for what this run found."""
        scan, before = self.stages[0], int(self.corpus.firsts[split]) + first
        parts = [best_of_each(rows, rows["document"]) for rows in scan.matches(before, before + last - first)]
        matches = np.concatenate([np.empty(0, MATCH), *parts])
        items, which = np.unique(matches["item"], return_inverse=True)
        places = map(scan.index.places.__getitem__, items.tolist())
        named = [(self.plan.settings.benchmarks[owner], number) for owner, number in places]
        origins, names, texts = (
            column_of(strings, [pa.string()]).take(_column(which))
            for strings in (
                [benchmark.origins[number] for benchmark, number in named],
                [benchmark.name for benchmark, _ in named],
                [abridged(benchmark.texts[number]) for benchmark, number in named],
            )
        )
        numbers = [_column(matches[name]) for name in ("share", "start", "end")]
        details = pa.StructArray.from_arrays([names, texts, *numbers], fields=list(SCHEMA.types[2]))
        rows = np.full(last - first, -1)
        rows[matches["document"] - before] = np.arange(len(matches))
        marked = from_buffers(pa.int64(), rows, valid=rows >= 0)
        return pa.Table.from_arrays(
            [marked.is_valid(), origins.take(marked), details.take(marked)], schema=SCHEMA
        )

    def _stored(self, split: int, first: int, last: int) -> Any:
        """The columns as they are stored now, or None if no run has made them for these documents."""
        member, dataset = self.splits[split]
        if dataset.manifest:
            reader = dataset.column_reader()
            is_ours = all(
                name in reader.stored and reader.stored[name].made_by == COMMAND for name in SCHEMA.names
            )
            return conformed(reader.read(SCHEMA.names, first, last), SCHEMA) if is_ours else None
        data = open_folder(home_of(dataset, COMMAND)).find(f"{dataset.split}.parquet")
        if not data or first == last:
            return None
        marks = pq.ParquetFile(pa.BufferReader(data))
        is_ours = (marks.schema_arrow.metadata or {}).get(b"version") == member.version.encode()
        return marks.read_row_group(first // AT_A_TIME) if is_ours else None

    def values(self, split: int, first: int, last: int) -> Any:
        table = self._found(split, first, last)
        if not self.plan.settings.replace and (earlier := self._stored(split, first, last)) is not None:
            is_kept = pc.and_not(earlier["benchmark_item"].is_valid(), table["contaminated"])
            columns = [pc.if_else(is_kept, earlier[name], table[name]) for name in SCHEMA.names]
            table = pa.Table.from_arrays(columns, schema=SCHEMA)
        return table.replace_schema_metadata({"version": self.splits[split].member.version})

    def _chunks(self, split: int) -> Iterator[tuple[int, Any]]:
        count = len(self.splits[split].dataset)
        for first in range(0, count, AT_A_TIME):
            yield first, self._stored(split, first, min(first + AT_A_TIME, count))

    def leaks(self) -> Iterator[Leak]:
        """The published leaks of this plan's benchmarks, in order."""
        names = column_of([benchmark.name for benchmark in self.plan.settings.benchmarks])
        for number, split in enumerate(self.splits):
            for first, table in self._chunks(number):
                is_ours = pc.is_in(pc.struct_field(table["benchmark_match"], "benchmark"), names)
                yield from leaks_in(split.dataset, first, table.set_column(0, SCHEMA.field(0), is_ours))

    def _split_report(self, split: int, earlier: Counter[str]) -> Report:
        """Marks that only an earlier run made are added to `earlier`, by benchmark."""
        dataset, marked = self.splits[split].dataset, 0
        for first, table in self._chunks(split):
            marked += len(table) - table["benchmark_item"].null_count
            is_kept = pc.and_not(
                table["contaminated"], self._found(split, first, first + len(table))["contaminated"]
            )
            earlier.update(pc.struct_field(table["benchmark_match"].filter(is_kept), "benchmark").to_pylist())
        return {"path": dataset.path, "split": dataset.split, "documents": len(dataset), "marked": marked}

    def report(self) -> Report:
        scan, benchmarks, earlier = self.stages[0], self.plan.settings.benchmarks, Counter[str]()
        marked = np.zeros(len(benchmarks), np.int64)
        for rows in scan.matches(0, int(self.corpus.firsts[-1])):
            marked += np.bincount(scan.index.owners[rows["item"]], minlength=len(benchmarks))
        found = scan.index.totals(scan.items_found())
        splits = [self._split_report(split, earlier) for split in range(len(self.splits))]
        return {
            "benchmarks": [
                {
                    "name": benchmark.name,
                    "keys": benchmark.keys,
                    "items": len(benchmark.texts),
                    "found": found[number],
                    "marked": int(marked[number]),
                    "too_short": len(benchmark.texts) - self._checked[number],
                    "without_text": benchmark.without_text,
                }
                for number, benchmark in enumerate(benchmarks)
            ],
            "datasets": splits,
            "documents": sum(split["documents"] for split in splits),
            "marked": sum(split["marked"] for split in splits),
            "earlier_marks": dict(earlier),
            "where": "not contaminated",
        }
