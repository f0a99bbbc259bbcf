"""The inside of a mix: its stages, its sources cut into samples, and which sample each position serves.

From a position to its documents, `locate` gives a source and a sample, and that source's `Samples.extents` the rest.
"""

import heapq
import logging
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from inspect import signature
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from typing_extensions import Self

from tokenmill.core.arrays import Array, salt
from tokenmill.dataset.compatibility import common_tokenizer, template_warnings
from tokenmill.dataset.split import DatasetSplit
from tokenmill.errors import TokenmillError, UsageError, explain_os_errors
from tokenmill.serve.batch import (
    SIDES,
    BatchPlan,
    BatchReader,
    BatchRows,
    Extent,
    Samples,
    aligned,
    prepare_shards,
)
from tokenmill.serve.chats import Chats
from tokenmill.serve.fit import FittedRows
from tokenmill.serve.order import Order
from tokenmill.serve.source import Source, Sources, exact, listed, members_of, open_source, some, title
from tokenmill.serve.stages import (
    StageRequest,
    check_ends,
    number_members,
    position_after,
    tokens_before,
    until_a_repeat,
)
from tokenmill.serve.steps import GivenRamp, Steps, parse_ramp
from tokenmill.serve.windows import Windows
from tokenmill.values import one_of, parse_count, switch, text

log = logging.getLogger(__name__)

CHAT_DEFAULTS = (True, "refuse")  # of pack and overlong
_LONGEST_SEQUENCE = 1 << 26
_NEARBY = 128  # When one position is asked for, this many around it are computed and kept.


def chat_options(pack: object, overlong: object) -> tuple[bool | str, str]:
    if not isinstance(pack, bool) and pack != "fit":
        raise UsageError(f'pack is either true or false, or "fit" for whole documents of text, not {pack!r}.')
    policy = one_of("refuse", "drop", "truncate")(overlong, "overlong")
    return pack if isinstance(pack, bool) else "fit", policy


class Schedule:
    """Decides which sample is served at each position of a run, and reads it.

    `Mix` explains the arguments, and those of `then`.
    """

    def __init__(
        self,
        sources: Sources,
        seq_len: int,
        *,
        tokens: int | float | str | None = None,
        samples: int | float | str | None = None,
        seed: int = 0,
        shuffle: str | bool = "full",
        boundaries: bool | None = None,
        split: str = "train",
        max_epochs: float | None = None,
        pack: bool | str = True,
        overlong: str = "refuse",
        epochs: float | None = None,
        max_seq_len: int | None = None,
        global_batch: GivenRamp | None = None,
        align: int = 1,
    ) -> None:
        self.align = parse_count(align, "align")
        self.global_batch = None if global_batch is None else parse_ramp(global_batch, "global_batch")
        self.pack, self.overlong = chat_options(pack, overlong)
        self.max_seq_len = None if max_seq_len is None else parse_count(max_seq_len, "max_seq_len")
        self.seq_len, self.seed = self._checked_length(seq_len), parse_count(seed, "seed", least=0)
        shuffle = "full" if shuffle is True else shuffle
        self.shuffle = shuffle is not False and one_of("full", "block")(shuffle, "shuffle")
        self.wants_boundaries = None if boundaries is None else switch(boundaries, "boundaries")
        self.split, self.max_epochs = text(split, "split"), max_epochs
        # At most one is set. A budget in tokens stays one, since a later stage may change the length of a sample.
        self.token_budget, self._sample_budget = self._amount(tokens, samples, "tokens", "samples")
        self.sources: list[Source] = []  # in order of first mention
        self.samples: list[Samples] = []  # as the first stage that has each source cuts it
        self.stages: list[StageRequest] = []
        self.notes: list[str] = []  # on what views leave out, and on sources that sit ill together
        self._add_stage(0, listed(sources, self.split, epochs), self.seq_len)

    def _checked_length(self, given: object) -> int:
        seq_len = parse_count(given, "seq_len")
        if max(seq_len, self.max_seq_len or 0) > _LONGEST_SEQUENCE:
            raise UsageError(f"seq_len can be at most {_LONGEST_SEQUENCE:,}.")
        if self.max_seq_len and self.max_seq_len % seq_len:
            raise UsageError(f"seq_len {seq_len:,} must divide max_seq_len, which is {self.max_seq_len:,}.")
        if seq_len % self.align:
            raise UsageError(f"align {self.align:,} must divide every seq_len, and one is {seq_len:,}.")
        return seq_len

    @property
    def budget(self) -> int | None:
        """The length of the run in samples, if it was given."""
        return position_after(self.stages, self.token_budget) if self.token_budget else self._sample_budget

    @budget.setter
    def budget(self, samples: int | None) -> None:
        self.token_budget, self._sample_budget = None, samples

    @property
    def _kinds(self) -> set[str]:
        return {samples.dataset.contents.kind for samples in self.samples}

    @property
    def _fits_text(self) -> bool:
        return self.pack == "fit" and "text" in self._kinds

    def _amount(
        self, tokens: object, samples: object, tokens_name: str, samples_name: str
    ) -> tuple[int | None, int | None]:
        if tokens is not None and samples is not None:
            raise UsageError(f"Give {tokens_name} or {samples_name}, not both.")
        if tokens is not None:
            return parse_count(tokens, tokens_name, least=self.seq_len), None
        return None, None if samples is None else parse_count(samples, samples_name)

    def then(
        self,
        sources: Sources,
        *,
        at_sample: int | float | str | None = None,
        at_tokens: int | float | str | None = None,
        tokens: int | float | str | None = None,
        samples: int | float | str | None = None,
        pack: bool | str | None = None,
        overlong: str | None = None,
        epochs: float | None = None,
        seq_len: int | None = None,
    ) -> Self:
        tokens_at, start = self._amount(at_tokens, at_sample, "at_tokens", "at_sample")
        start = position_after(self.stages, tokens_at) if tokens_at else start or self.stages[-1].end()
        if start is None or start <= self.stages[-1].start:
            raise UsageError(f"A stage needs at_sample or at_tokens, after sample {self.stages[-1].start:,}.")
        later = copy(self)
        later.sources, later.samples, later.stages = [*self.sources], [*self.samples], [*self.stages]
        if any(budget := self._amount(tokens, samples, "tokens", "samples")):
            later.token_budget, later._sample_budget = budget
        later.pack, later.overlong = chat_options(
            self.pack if pack is None else pack, self.overlong if overlong is None else overlong
        )
        if later.pack != self.pack and (
            self.pack == "fit" or (later.pack == "fit" and "text" in self._kinds)
        ):
            raise UsageError(
                'pack="fit" holds for a whole run. Give it to the Mix itself, and to no later stage.'
            )
        if self._kinds != {"text"} and (bool(later.pack), later.overlong) != (bool(self.pack), self.overlong):
            raise UsageError("pack and overlong hold for a whole run. Give them along with its first chats.")
        length = self.stages[-1].seq_len if seq_len is None else self._checked_length(seq_len)
        later._add_stage(start, listed(sources, self.split, epochs), length)
        return later

    def with_length(self, samples: int) -> Self:
        other = copy(self)
        length = parse_count(samples, "samples")
        other.budget = length
        other.stages = [stage for stage in self.stages if stage.start < length]
        if (last := other.stages[-1]).end() not in (None, length):
            # The shares stay, and the epochs no longer hold.
            weights: list[tuple[int, Any]] = list(last.amounts().items())
            written = [replace(self.sources[number], weight=weight) for number, weight in weights]
            other.stages[-1] = last._replace(weights=weights, epochs={}, written=written)
        other._arrange()
        return other

    def unpacked(self) -> Self:
        """The mix that the "padded" layout serves: a row is one chat, or one window of text."""
        if self._fits_text:
            raise UsageError(
                'The "padded" layout cannot keep documents apart. Use layout="hf", or leave out pack="fit".'
            )
        if self.wants_boundaries and "text" in self._kinds:
            raise UsageError(
                'The "padded" layout cannot keep the documents in a window of text apart. Use layout="hf", or '
                "leave out boundaries=True."
            )
        other = copy(self)
        other.wants_boundaries = False
        if self.pack and "chat" in self._kinds:
            other.pack = False
            other.stages = []
            for stage in self.stages:
                cut = {
                    n: other._cut(each.dataset, stage.seq_len, set()) if isinstance(each, Chats) else each
                    for n, each in stage.samples.items()
                }
                other.stages.append(stage._replace(samples=cut))
            firsts = {n: each for stage in reversed(other.stages) for n, each in stage.samples.items()}
            other.samples = [firsts.get(n, each) for n, each in enumerate(self.samples)]
            weighted = len(self.sources) > 1 and any(w is not None for _, w in self.stages[0].weights)
            if weighted or self.budget or len(self.stages) > 1:
                log.warning(
                    'The "padded" layout does not pack, so the weights, budget and stages of this mix count each '
                    "chat as a whole sample of %d tokens. If that is meant, give the mix pack=False.",
                    self.seq_len,
                )
        other._arrange()
        return other

    def _cut(self, dataset: DatasetSplit, seq_len: int, prepared: set[int]) -> Samples:
        """`prepared` spares the many views of one dataset a pass each over the same shards."""
        if id(dataset.stored) not in prepared:
            prepare_shards(dataset)
            prepared.add(id(dataset.stored))
        if dataset.contents.kind == "text":
            if self.pack == "fit":
                return FittedRows(dataset, seq_len, self.align)
            if self.align > 1:
                raise UsageError(
                    f"{dataset.path} is text, which is cut into windows, so align cannot pad its documents. Give "
                    'pack="fit", or leave out align.'
                )
            return Windows(dataset, seq_len, self.max_seq_len)
        chats = Chats(dataset, seq_len, bool(self.pack), self.overlong, self.align)
        if chats.figures["dropped"] or chats.figures["truncated"]:
            losses = "{dropped} dropped, {truncated} truncated".format(**chats.figures)
            log.warning("%s has chats over %d tokens: %s.", dataset.path, seq_len, losses)
        return chats

    def _add_stage(self, start: int, written: list[Source], seq_len: int) -> None:
        prepared: set[int] = set()
        with explain_os_errors():
            members, notes = members_of(written, lambda view: self._cut(view, seq_len, prepared))
        stage = StageRequest(start, [], {}, written, seq_len, {})
        known = {
            n: each
            for earlier in self.stages
            if earlier.seq_len == seq_len
            for n, each in earlier.samples.items()
        }
        for number, (source, _, samples) in zip(number_members(members, self.sources, self.samples), members):
            is_new = number == len(self.sources)
            with explain_os_errors():
                stage.samples[number] = (
                    known.get(number)
                    or samples
                    or self._cut(
                        open_source(source) if is_new else self.samples[number].dataset, seq_len, prepared
                    )
                )
            if is_new:
                self.samples.append(stage.samples[number])
                self.sources.append(replace(source, weight=None, epochs=None))
            elif source.max_epochs is not None:
                self.sources[number] = replace(self.sources[number], max_epochs=source.max_epochs)
            stage.weights.append((number, source.weight))
            if source.epochs is not None:
                stage.epochs[number] = source.epochs
        self.stages.append(stage)
        if self.budget is not None and start >= self.budget:
            raise UsageError(
                f"A stage at sample {start:,} would never begin in a run of {self.budget:,}. Raise the budget."
            )
        if self._fits_text and self.max_seq_len:
            notes.append(
                "Fitted rows are packed anew for each seq_len, so max_seq_len cannot carry their epoch over: a "
                "stage with another length begins a new one."
            )
        notes += template_warnings([samples.dataset for samples in self.samples])
        for note in notes:
            if note not in self.notes:
                log.warning("%s", note)
                self.notes = [*self.notes, note]
        self._arrange()
        if self._kinds == {"text"} and (bool(self.pack), self.overlong) != CHAT_DEFAULTS:
            raise UsageError(
                f"{'overlong' if self.pack else 'pack'}= applies to chats, and this mix has only text, which is cut "
                "into windows. Leave it out, or give it to the .then() that adds the first chats."
            )

    def _arrange(self) -> None:
        """Check that the sources go together, and work out the order and the length of the run."""
        datasets = [samples.dataset for samples in self.samples]
        tokenizer = common_tokenizer(datasets)
        kinds = self._kinds
        self.has_pairs = "preference" in kinds
        if self.has_pairs and len(kinds) > 1:
            raise UsageError("Preference pairs have a loss of their own. Mix them only with other pairs.")
        if "chat" in kinds and self.pack and self.wants_boundaries is False:
            raise UsageError(
                "Packed chats would attend to one another. Leave out boundaries=False, or give pack=False."
            )
        if self._fits_text and self.wants_boundaries is False:
            raise UsageError(
                'With pack="fit", documents would attend to one another. Leave out boundaries=False.'
            )
        packs = "chat" in kinds or self._fits_text
        self.boundaries = packs if self.wants_boundaries is None else self.wants_boundaries
        for dataset in datasets:
            if self.boundaries and not dataset.knows_documents:
                raise UsageError(f"{dataset.path} has no index, so boundaries need its Source's eos_id.")
        ids = (tokenizer.pad_id, tokenizer.eos_id) if tokenizer else ()
        self.pad_id = next((number for number in ids if number is not None), 0)
        widths = {dataset.contents.dtype for dataset in datasets}
        self._dtype = np.dtype(widths.pop() if len(widths) == 1 else np.int64)
        stages, keys = [stage.resolved() for stage in self.stages], []
        check_ends(self.stages, self.budget)
        self._by_length: dict[int, dict[int, Samples]] = {}
        for stage in self.stages:
            self._by_length.setdefault(stage.seq_len, {}).update(stage.samples)
        self._readers: dict[int, BatchReader] = {}  # by length, made when first needed
        # A source's order depends on its content, so that data can move. Each copy still gets its own order.
        copies: Counter[str] = Counter()
        for samples in self.samples:
            keys.append(salt("order", self.seed, samples.identity, copies[samples.identity]))
            copies[samples.identity] += 1
        self.order = Order(stages, keys, self.shuffle)
        self._length = self.budget or self.stages[-1].end() or until_a_repeat(self.order)
        self._nearby: tuple[int, Array, Array] | None = None
        self._check_epochs()

    def _check_epochs(self) -> None:
        for number, progress in self.order.progress(len(self)).items():
            source, drawn, count = self.sources[number], progress.draw, progress.cutting.size
            limit = self.max_epochs if source.max_epochs is None else source.max_epochs
            if limit is not None and drawn > exact(limit, "max_epochs") * count:
                name = title(source) if source.where else source.name or source.path
                raise TokenmillError(
                    f"{name} would be read {drawn / count:,.4g} times ({drawn:,} samples "
                    f"of its {count:,}), over its max_epochs of {limit}. Lower its weight or the budget."
                )

    def __len__(self) -> int:
        return self._length

    @property
    def is_validation(self) -> bool:
        return all(source.split == "val" for source in self.sources)

    def _checked_position(self, position: int) -> int:
        if not -len(self) <= (number := operator.index(position)) < len(self):
            raise IndexError(f"There is no sample {number}: the mix has 0 to {len(self) - 1}.")
        return number % len(self)

    def seq_len_at(self, position: int) -> int:
        return self.stages[self.order.stage_at(self._checked_position(position))].seq_len

    @property
    def length_limits(self) -> list[int]:
        """The positions at which the length of a sample changes, and then the end of the run."""
        return [
            *(later.start for stage, later in pairwise(self.stages) if later.seq_len != stage.seq_len),
            len(self),
        ]

    def steps(self, global_batch: GivenRamp | None = None) -> Steps | None:
        """The run's steps under a global batch, or under the mix's own. Without either there are none."""
        ramp = self.global_batch if global_batch is None else parse_ramp(global_batch, "--global-batch")
        return None if ramp is None else Steps(ramp, self.length_limits, drop_last=not self.is_validation)

    def name_of(self, source: int) -> str:
        return title(self.sources[source])

    def tokens_before(self, position: int) -> int:
        return tokens_before(self.stages, position)

    def samples_of(self, source: int, seq_len: int) -> Samples:
        return self._by_length[seq_len][source]

    @property
    def sides(self) -> tuple[str, ...]:
        """The prefix of the keys for each of a sample's rows."""
        return SIDES if self.has_pairs else ("",)

    def reader(self, seq_len: int) -> BatchReader:
        if seq_len not in self._readers:
            self._readers[seq_len] = BatchReader(
                self._by_length[seq_len], seq_len, self._dtype, len(self.sides)
            )
        return self._readers[seq_len]

    def plan(self, positions: Sequence[int]) -> BatchPlan:
        """The batch of some positions. A Loader asks the `reader` itself, to plan many batches at once."""
        if len(positions) == 1:
            sources, samples = np.array([self.locate(positions[0])]).T
        else:
            sources, samples = self.order(
                np.array([self._checked_position(at) for at in positions], np.int64)
            )
        [plan] = self.reader(self._common_seq_len(positions)).plan(sources, samples, len(positions))
        return plan

    def read(self, plan: BatchPlan) -> tuple[dict[str, Array], list[int] | None]:
        """A row for each sample, and with boundaries, where the documents begin over all rows."""
        sides = self.sides
        count = len(plan.sources) * len(sides)
        rows = BatchRows(count, plan.seq_len, self._dtype, self.boundaries, self.pad_id, self.align)
        self.reader(plan.seq_len).fill(plan, rows)
        batch = rows.finish()
        if self.has_pairs:
            batch = {
                side + key: both[number :: len(sides)].copy()
                for number, side in enumerate(sides)
                for key, both in batch.items()
            }
        return batch | {"source": np.array(plan.sources, np.int64)}, rows.bounds

    def filled(self, source: int, sample: int, seq_len: int) -> list[int]:
        """The places that a sample's aligned documents take: one count, or one for each side of a pair."""
        samples = self.samples_of(source, seq_len)
        if isinstance(samples, Windows):
            return [seq_len]
        lengths = [aligned(extent.stop - extent.start, self.align) for extent in samples.extents(sample)]
        return lengths if self.has_pairs else [min(sum(lengths), seq_len)]

    def _common_seq_len(self, positions: Sequence[int]) -> int:
        if len(self._by_length) == 1:
            return self.seq_len
        if len(lengths := set(map(self.seq_len_at, positions))) > 1:
            raise UsageError(
                f"One batch would have samples of {min(lengths):,} and of {max(lengths):,} tokens. Use a Loader, or "
                "begin each stage with another seq_len at a multiple of the batch size."
            )
        return max(lengths, default=self.seq_len)

    def locate(self, position: int) -> tuple[int, int]:
        first, place = divmod(self._checked_position(position), _NEARBY)
        if (nearby := self._nearby) is None or nearby[0] != first:
            nearby = self._nearby = first, *self.order(np.arange(_NEARBY) + first * _NEARBY)
        return int(nearby[1][place]), int(nearby[2][place])

    def positions_holding(self, source: int, extent: tuple[int, int, int]) -> Iterator[int]:
        """In order, the positions whose samples hold any token of an extent of a source's document."""
        streams = []
        for seq_len, cut in self._by_length.items():
            if source in cut:
                streams += [
                    self.order.positions(source, n, len(self), seq_len)
                    for n in cut[source].containing(Extent(*extent))
                ]
        return (position for position, _ in groupby(heapq.merge(*streams)))


# These would repeat one source and cut another short. Every other setting shapes the rows, and is passed on.
_OF_TRAINING = ("sources", "tokens", "samples", "epochs", "max_epochs", "max_seq_len", "global_batch")


def _check_held_out(schedule: Schedule) -> None:
    # A view does not know of the other splits, so each dataset is opened anew.
    by_path = {str(source.path): source for source in schedule.sources}
    lacking = [
        path
        for path, source in by_path.items()
        if all(shard.split != "val" for shard in open_source(source).all_shards)
    ]
    if lacking:
        raise TokenmillError(
            f"There is no validation split in {some(lacking)}. Hold one out with --val when building, or list "
            'the other sources in a Mix with split="val".'
        )


def _held_out(schedule: Schedule) -> list[Source]:
    """A dataset or a view that the run lists under several names or splits is listed once."""
    found: dict[object, Source] = {}
    for source in schedule.sources:
        found.setdefault((source.path, source.where), replace(source, split="val", max_epochs=None))
    return list(found.values())


def _usual_length(schedule: Schedule) -> int:
    """The first stage's length, so that a later stage leaves the loss comparable, unless its chats need more."""
    of_chats = [
        stage.seq_len
        for stage in schedule.stages
        if any(samples.dataset.contents.kind != "text" for samples in stage.samples.values())
    ]
    return max([schedule.seq_len, *of_chats])


def validation_of(schedule: Schedule, seq_len: int | None) -> Schedule:
    """The validation pass of a training run: each of its sources' held-out documents, once."""
    _check_held_out(schedule)
    settings = {
        name: getattr(schedule, name) for name in signature(Schedule).parameters if name not in _OF_TRAINING
    }
    settings |= {
        "seq_len": _usual_length(schedule) if seq_len is None else seq_len,
        "boundaries": schedule.wants_boundaries,
        "split": "val",
    }
    return Schedule(_held_out(schedule), epochs=1, **settings)
