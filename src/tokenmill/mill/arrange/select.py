"""The select stage: decide every document's fate, and measure the groups that the kept ones make."""

from collections.abc import Iterator, Sequence

import numpy as np

from tokenmill.arrays import Array
from tokenmill.errors import TokenmillError
from tokenmill.mill.arrange.fates import DUPLICATE, OVER_BUDGET, SPLITS, TRAIN, VAL, Fates, Source
from tokenmill.mill.arrange.groups import (
    Selected,
    Stretch,
    bucket_of,
    can_read_in_place,
    cost,
    group_size,
    shuffle_keys,
)
from tokenmill.mill.plan import Plan
from tokenmill.options import Arrangement
from tokenmill.storage.output import Output


def _stretches(sources: Sequence[Source], size: int) -> Iterator[Stretch]:
    before = 0
    for number, (shard, _) in enumerate(sources):
        first = 0
        while first < shard.documents:
            offsets = shard.offsets(first, min(first + size // int(cost(1, 0)) + 1, shard.documents))
            costs = np.asarray(cost(np.arange(len(offsets)), offsets - offsets[0]))
            count = max(int(costs.searchsorted(size, "right")) - 1, 1)
            yield Stretch(number, first, first + count, before + first, int(offsets[count] - offsets[0]))
            first += count
        before += shard.documents


def select(sources: Sequence[Source], plan: Plan, scratch: str, output: Output) -> Selected:
    arrangement = plan.arrangement
    fates = Fates(sources, arrangement, scratch)
    # How many sources past the budget a build happened to tokenize depends on timing, and the result must not.
    if not plan.converts and fates.cut is not None:
        ends = np.cumsum([source.shard.documents for source in sources])
        sources = sources[: int(ends.searchsorted(fates.cut, "right")) + 1]
    total = sum(int(cost(shard.documents, shard.tokens)) for shard, _ in sources)
    size = group_size(total)
    buckets = total // size + 1 if arrangement.shuffle else 0
    stretches, counts = [], np.zeros(OVER_BUDGET + 1, np.int64)
    sizes = np.zeros((len(SPLITS), buckets, 2), np.int64)
    by_stretch = []
    for stretch in _stretches(sources, size):
        fate = fates.array[stretch.number : stretch.number + stretch.last - stretch.first]
        output.write(fate)
        counts += np.bincount(fate, minlength=len(counts))
        if not len(kept := np.flatnonzero(fate < len(SPLITS))):
            continue
        stretches.append(stretch)
        lengths = np.diff(sources[stretch.source].shard.offsets(stretch.first, stretch.last))[kept]
        if buckets:
            bucket = bucket_of(shuffle_keys(kept + stretch.number, arrangement.seed), buckets)
            np.add.at(sizes[..., 0], (fate[kept], bucket), 1)
            np.add.at(sizes[..., 1], (fate[kept], bucket), lengths)
        else:
            own = [lengths[fate[kept] == split] for split in (TRAIN, VAL)]
            by_stretch.append([(len(part), part.sum()) for part in own])
    had_val = any(shard.split == "val" and shard.documents for shard, _ in sources)
    _check(counts.tolist(), arrangement, had_val)
    dropped = {"duplicate": int(counts[DUPLICATE]), "max_tokens": int(counts[OVER_BUDGET])}
    in_place = bool(buckets) and can_read_in_place(sources, plan.contents)
    measured: Array = sizes if buckets else np.array(by_stretch).swapaxes(0, 1)
    return Selected(len(sources), output.finish(), dropped, stretches, buckets, measured.tolist(), in_place)


def _check(counts: list[int], arrangement: Arrangement, had_val: bool) -> None:
    if not counts[TRAIN] and counts[OVER_BUDGET]:
        raise TokenmillError("--max-tokens leaves no document for training. Raise it.")
    if not counts[TRAIN]:
        advice = "--val holds out every document. Lower it." if counts[VAL] else "Check the inputs."
        raise TokenmillError(f"No document is left for training. {advice}")
    if arrangement.val and not counts[VAL]:
        raise TokenmillError(
            f"--val {arrangement.val} holds out none of the {counts[TRAIN]:,} documents. Raise it, or give "
            "a number of tokens, which always holds out at least one."
        )
    if had_val and not counts[VAL]:
        raise TokenmillError(
            "--dedup leaves no validation document: each has an earlier copy in a training split. "
            "Give --val to draw new ones."
        )
