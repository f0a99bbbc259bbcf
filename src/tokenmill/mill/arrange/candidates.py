"""What every stage of arranging starts from: the tokenized documents, before any is dropped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.core.schema import digest
from tokenmill.mill.arrange.fates import Fates, HeldDocuments, KeyedShard, Sections, Wanted
from tokenmill.mill.arrange.reasons import apply_reasons
from tokenmill.mill.arrange.validation import join_held_out
from tokenmill.mill.plan.model import Plan
from tokenmill.pipeline.stage import ListedStage, Receipt
from tokenmill.pipeline.workspace import Workspace


@dataclass
class Candidates:
    """Each function is called on first use, since making a pipeline must be cheap."""

    workspace: Workspace
    plan: Plan
    find_sources: Callable[[], Sequence[KeyedShard]]  # It raises until the stages before are done.
    find_held: Callable[[], HeldDocuments | None] = lambda: None
    find_wanted: Callable[[], Wanted | None] = lambda: None

    @cached_property
    def sections(self) -> Sections:
        return Sections(self.find_sources())

    @cached_property
    def held(self) -> HeldDocuments:
        return self.find_held() or HeldDocuments([], [])

    @cached_property
    def wanted(self) -> Wanted | None:
        return self.find_wanted()

    @cached_property
    def _held_out(self) -> Array:
        """The groups that are in a validation split already. --val sends the rest of each there too."""
        groups = [np.empty(0, np.uint64)]
        if self.plan.val_groups and self.plan.arrangement.val:
            sources = [*self.sections.sources, *(KeyedShard(shard, None) for shard in self.held.validation)]
            held_out = (source for source in sources if source.shard.split == "val")
            groups += [source.group_hashes(0, source.shard.documents)[:, 0] for source in held_out]
        return np.unique(np.concatenate(groups))

    def fates(self, section: int) -> Fates:
        fates = Fates(self.sections, section, self.wanted)
        if len(self._held_out):
            join_held_out(fates, self._held_out)
        return apply_reasons(fates, self.plan.arrangement)


class ArrangeStage(ListedStage[Receipt]):
    def __init__(self, candidates: Candidates) -> None:
        super().__init__(candidates.workspace)
        self.candidates, self.plan = candidates, candidates.plan

    @property
    def id_bytes(self) -> int:
        return np.dtype(self.plan.contents.dtype).itemsize

    @cached_property
    def _key(self) -> str:
        """Under a budget, how much is tokenized depends on timing, and the sections depend on that."""
        return digest([self.workspace.plan_id, self.name, self.candidates.sections.documents])
