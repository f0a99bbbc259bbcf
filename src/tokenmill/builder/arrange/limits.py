"""Limits that are counts of tokens: the budget of --max-tokens, and --val where it is not a share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec import Struct

from tokenmill.builder.arrange.candidates import (
    FATES,
    PAST_BUDGET,
    TRAIN,
    ArrangeStage,
    Candidates,
    Fates,
    KeyedShard,
    hold_out,
    ranked,
)
from tokenmill.builder.arrange.duplicates import CopiesStage, DealStage
from tokenmill.builder.arrange.groups import Selected, bucket_of
from tokenmill.builder.plan import Plan
from tokenmill.core.arrays import Array
from tokenmill.core.schema import File
from tokenmill.errors import TokenmillError
from tokenmill.options import Arrangement
from tokenmill.pipeline.spill import read_partition, write_partitions
from tokenmill.pipeline.stage import Advance, Item, ListedStage, Stage
from tokenmill.pipeline.workspace import Workspace
from tokenmill.shards.manifest import VAL_KEYS
from tokenmill.storage.checksums import check_blob

_RANKED = np.dtype([("rank", "<u8"), ("tokens", "<i8")])


@dataclass(frozen=True)
class Budget:
    tokens: int  # The most that the training split may have.
    val: int | float  # What is held out on top of that: a number of tokens, or a share.

    @staticmethod
    def of(arrangement: Arrangement) -> "Budget | None":
        return Budget(arrangement.max_tokens, arrangement.val or 0) if arrangement.max_tokens else None

    @property
    def room(self) -> int:
        """Validation tokens are drawn after the cut, from what lies before it, so they need room too."""
        return self.tokens + self.val if isinstance(self.val, int) else self.tokens

    @property
    def with_validation(self) -> float:
        """About how many tokens both splits will have."""
        return self.room if isinstance(self.val, int) else self.tokens / max(1 - self.val, 1e-9)

    def shortfall(self, read: int, count_training: Callable[[], int]) -> int:
        """Roughly how many more tokens must be read after the first `read`. It is 0 exactly when none must."""
        if read <= self.tokens:
            return self.tokens - read + 1
        if (missing := self.room + 1 - count_training()) <= 0:
            return 0
        # Where much is dropped, much more must be read for each token that is missing.
        estimate = missing * read // max(self.tokens - missing, read // 8, 1) + 1
        # Each round decides on all that was read, so rounds must be few even if they bring nothing new.
        return max(estimate, int(read - self.with_validation) // 2)


def part_size(plan: Plan) -> int:
    """Work is saved, and can stop, after this many bytes of input. Under a small budget it should stop soon."""
    if budget := Budget.of(plan.arrangement):
        an_eighth = max(budget.tokens // 8, 1)
        return min(plan.piece_size, 1 << an_eighth.bit_length())
    return plan.piece_size


def share_out(shortfall: int, sizes: Sequence[int], tokens_a_byte: float) -> Iterator[tuple[int, int]]:
    """For just enough pieces of these sizes: the bytes that each should need, and the tokens to stop at."""
    for size in sizes:
        if shortfall <= 0:
            return
        needed = min(size, int(shortfall / tokens_a_byte) + 1)
        yield needed, shortfall
        shortfall = int(shortfall - needed * tokens_a_byte)


def _first_past(fates: Fates, room: int, used: int) -> int:
    """The number of the first document that does not fit, in the section where the room runs out."""
    lengths = np.concatenate([part.lengths() * training for part, training in fates.training()])
    fit = int(lengths.cumsum().searchsorted(room - used, "right"))
    if not used and not (fates.array[:fit] == TRAIN).any():
        raise TokenmillError("--max-tokens leaves no document for training. Raise it.")
    return fates.first + fit


def _drop_past(fates: Fates, cut: int) -> None:
    """Drop the document with that number, and all that follow it."""
    for part in fates.slices:
        # Another dataset's validation split is kept whole. One that is drawn here ends where reading did.
        if part.source.shard.split == "train":
            fates.array[part.numbers[part.numbers >= cut - fates.first]] = PAST_BUDGET


def _tokens_by_rank(fates: Fates, seed: int) -> Array:
    """A row for each rank that a training document has. Copies share a row, so they take no more room."""
    own = [(rank[training], part.lengths()[training]) for part, training, rank in ranked(fates, seed)]
    all_ranks, lengths = map(np.concatenate, zip(*own))
    distinct, which = np.unique(all_ranks, return_inverse=True)
    rows = np.zeros(len(distinct), _RANKED)
    rows["rank"] = distinct
    np.add.at(rows["tokens"], which, lengths)
    return rows


def _rank_that_holds(ranges: Iterable[Array], tokens: int) -> int:
    """The least rank up to which documents have that many tokens, given the rows of each range of ranks."""
    for rows in ranges:
        rows = rows[rows["rank"].argsort()]
        if (last := int(rows["tokens"].cumsum().searchsorted(tokens))) < len(rows):
            return int(rows["rank"][last])
        tokens -= int(rows["tokens"].sum())
    return 2**64 - 1


def parts_read(shard_counts: Sequence[int], selected: Selected) -> int:
    """How many of a build's parts count as read, given the number of shards that each has."""
    if not selected.dropped[FATES[PAST_BUDGET]]:
        return len(shard_counts)
    return int(np.cumsum(shard_counts).searchsorted(selected.sources)) + 1


class SettleStage(ListedStage[int]):
    """Under a budget, it fixes how many shards are arranged, however many more a late task tokenizes.

    It is one item, so on Slurm its task can first tokenize whatever the budget still lacks.
    """

    name, single, receipt_type = "settle", True, int

    def __init__(self, workspace: Workspace, tokenized: Callable[[], Sequence[KeyedShard]]) -> None:
        super().__init__(workspace)
        self._tokenized = tokenized

    def files(self, receipt: int) -> list[File]:
        return []

    def work(self, item: Item, advance: Advance) -> int:
        return len(self._tokenized())

    def sources(self) -> Sequence[KeyedShard]:
        (count,) = self.results()
        return self._tokenized()[:count]


class Weighed(Struct, frozen=True):
    """The receipt of one section."""

    tokens: int  # Those that are meant for training.
    ranked: File | None  # For a --val of tokens: its rows of tokens by rank, partitioned by range of ranks.


class WeighStage(ArrangeStage[Weighed]):
    name, title, receipt_type = "weigh", "Counting tokens", Weighed

    def __init__(self, candidates: Candidates) -> None:
        super().__init__(candidates)
        self.earlier: list[Stage] = []
        self.fates: Callable[[int], Fates] = candidates.fates  # A section's, before any limit applies.
        if self.plan.arrangement.dedup:
            copies = CopiesStage(DealStage(candidates))
            self.earlier, self.fates = [copies.deal, copies], copies.fates

    def items(self) -> list[Item]:
        return self.candidates.sections.items("the tokens")

    def files(self, receipt: Weighed) -> list[File]:
        return [receipt.ranked] if receipt.ranked else []

    def work(self, item: Item, advance: Advance) -> Weighed:
        fates, arrangement, file = self.fates(item.number), self.plan.arrangement, None
        if self.plan.val_tokens:
            rows, count = _tokens_by_rank(fates, arrangement.seed), len(self.candidates.sections)
            file = write_partitions(self.workspace.new_file(), rows, bucket_of(rows["rank"], count), count)
        advance(item.size, 0)
        return Weighed(sum(int(part.lengths()[own].sum()) for part, own in fates.training()), file)


def training_tokens(candidates: Candidates) -> int:
    """How many of the tokens that were read so far count toward the budget.

    This process does the stages itself. Their receipts serve whoever asks next, and the pipeline too.
    """
    weigh = WeighStage(candidates)
    if weigh.pending():
        for shard, keys, *_ in candidates.sections.sources:  # The check stage has not run yet.
            for blob in filter(None, [shard.files.get("ends"), shard.files.get(VAL_KEYS), keys]):
                check_blob(blob)
        for stage in [*weigh.earlier, weigh]:
            stage.run_here(stage.pending())
    return sum(each.tokens for each in weigh.results())


class Limits(Struct, frozen=True):
    cut: int | None = None  # The number of the first document that does not fit in the budget.
    highest_rank: int | None = None  # Of the documents that a --val of tokens holds out.


class LimitStage(ArrangeStage[Limits]):
    """It reads the one section in which the budget ends, and only as many ranks as validation takes."""

    name, single, receipt_type = "limit", True, Limits

    def __init__(self, candidates: Candidates) -> None:
        super().__init__(candidates)
        self._weigh = WeighStage(candidates)
        self._needed = bool(self.plan.arrangement.max_tokens or self.plan.val_tokens)
        own: list[Stage] = [self._weigh, self] if self._needed else []
        self.with_earlier = [*self._weigh.earlier, *own]

    @cached_property
    def limits(self) -> Limits:
        return self.results()[0] if self._needed else Limits()

    def files(self, receipt: Limits) -> list[File]:
        return []

    def work(self, item: Item, advance: Advance) -> Limits:
        weighed, arrangement = self._weigh.results(), self.plan.arrangement
        cut, in_last_section = None, np.empty(0, _RANKED)
        totals = np.cumsum([0, *(each.tokens for each in weighed)])
        if (budget := Budget.of(arrangement)) and totals[-1] > budget.room:
            whole = int(totals.searchsorted(budget.room, "right")) - 1
            fates, weighed = self._weigh.fates(whole), weighed[:whole]
            cut = _first_past(fates, budget.room, int(totals[whole]))
            if self.plan.val_tokens:
                _drop_past(fates, cut)
                in_last_section = _tokens_by_rank(fates, arrangement.seed)
        if not self.plan.val_tokens:
            return Limits(cut)
        return Limits(cut, _rank_that_holds(self._ranges(weighed, in_last_section), self.plan.val_tokens))

    def _ranges(self, weighed: Sequence[Weighed], more: Array) -> Iterator[Array]:
        blobs = [self.workspace.folder.blob(each.ranked.path) for each in weighed if each.ranked]
        count = len(self.candidates.sections)
        for number in range(count):
            own = more[bucket_of(more["rank"], count) == number]
            yield np.concatenate([read_partition(blobs, _RANKED, number), own])

    def fates(self, section: int) -> Fates:
        """A section's final fates."""
        fates = self._weigh.fates(section)
        if self.limits.cut is not None:
            _drop_past(fates, self.limits.cut)
        if self.limits.highest_rank is not None:
            hold_out(fates, self.plan.arrangement.seed, np.uint64(self.limits.highest_rank))
        return fates
