"""The `dedup` pipeline: its stages, the columns that it publishes, and its report."""

from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct

from tokenmill.columns.compared import name_from
from tokenmill.columns.reader import AT_A_TIME
from tokenmill.core.arrays import Array
from tokenmill.core.tables import from_buffers
from tokenmill.curate.dedup.stages import NONE, Comparison, ConfirmStage, MatchStage, ResolveStage, SignStage
from tokenmill.curate.pipeline import Curation, CurationPlan, Report
from tokenmill.curate.spelling import Strings
from tokenmill.pipeline.stage import Stage


class DedupSettings(Struct, frozen=True):
    threshold: float
    by: tuple[str, ...]
    groups: str  # A hash of the values of the columns `by`.
    method: int = 2  # Raise this when the marks or the staged files change, so that old work is not reused.


class Dedup(Curation):
    name, plan_type = "dedup", CurationPlan[DedupSettings]
    column_names = ("duplicate", "duplicate_of", "duplicate_in", "similarity", "copies")
    number_columns = ("duplicate_of", "duplicate_in")

    @cached_property
    def _sign(self) -> SignStage:
        protected = sum(len(split.dataset) for split in self.splits if not split.member.is_target)
        settings = self.plan.settings
        return SignStage(self.workspace, Comparison(self.corpus, settings.threshold, protected, settings.by))

    @cached_property
    def _resolve(self) -> ResolveStage:
        return ResolveStage(ConfirmStage(MatchStage(self._sign)))

    @property
    def stages(self) -> list[Stage]:
        confirm = self._resolve.confirm
        return [self._sign, confirm.match, confirm, self._resolve]

    def _verdicts(self, split: int, first: int, last: int) -> tuple[Array, Array]:
        before = int(self.corpus.firsts[split])
        return self._resolve.verdicts(before + first, before + last)

    def _split_of(self, numbers: Array) -> Array:
        return self.corpus.firsts.searchsorted(np.maximum(numbers, 0), "right") - 1

    def values(self, split: int, first: int, last: int) -> Any:
        verdicts, copies = self._verdicts(split, first, last)
        is_marked, everywhere = verdicts["partner"] != NONE, np.ones(last - first, bool)
        homes, path = self._split_of(verdicts["partner"]), self.splits[split].member.path
        names = [f"{name_from(path, each.member.path)}:{each.dataset.split}" for each in self.splits]
        spelled = Strings.of([b"", *(name.encode(errors="backslashreplace") for name in names)])
        places = spelled.take(np.where(is_marked, homes + 1, 0))
        columns = [
            from_buffers(pa.bool_(), np.packbits(is_marked, bitorder="little"), valid=everywhere),
            from_buffers(pa.int64(), verdicts["partner"] - self.corpus.firsts[homes], valid=is_marked),
            from_buffers(pa.string(), places.offsets.astype(np.int32), places.data, valid=is_marked),
            from_buffers(pa.float64(), np.ascontiguousarray(verdicts["similarity"]), valid=is_marked),
            from_buffers(pa.int64(), np.where(is_marked, 0, copies + 1), valid=everywhere),
        ]
        return pa.Table.from_arrays(columns, list(self.column_names))

    def _place(self, split: int) -> dict[str, str]:
        dataset = self.splits[split].dataset
        return {"path": dataset.path, "split": dataset.split}

    def _split_report(self, split: int) -> Report:
        dataset, homes = self.splits[split].dataset, Counter[int]()
        tokens = largest = 0
        for first in range(0, len(dataset), AT_A_TIME):
            last = min(first + AT_A_TIME, len(dataset))
            verdicts, copies = self._verdicts(split, first, last)
            is_marked = verdicts["partner"] != NONE
            tokens += int(np.diff(dataset.shards.offsets(first, last))[is_marked].sum())
            largest = max(largest, int(copies.max()) + 1)
            homes.update(
                dict(enumerate(np.bincount(self._split_of(verdicts["partner"][is_marked])).tolist()))
            )
        return self._place(split) | {
            "documents": len(dataset),
            "tokens": dataset.num_tokens,
            "duplicates": homes.total(),
            "duplicate_tokens": tokens,
            "largest_cluster": largest,
            "without_words": self._sign.without_words(split),
            "kept_in": [self._place(home) | {"duplicates": count} for home, count in homes.items() if count],
        }

    def report(self) -> Report:
        rows = [self._split_report(n) for n, split in enumerate(self.splits) if split.member.is_target]
        totals = ("documents", "tokens", "duplicates", "duplicate_tokens", "without_words")
        return {
            "threshold": self.plan.settings.threshold,
            "by": self.plan.settings.by,
            "against": [member.path for member in self.plan.members if not member.is_target],
            **{name: sum(row[name] for row in rows) for name in totals},
            "splits": rows,
            "where": "not duplicate",
        }
