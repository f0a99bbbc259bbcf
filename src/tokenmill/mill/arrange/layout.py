"""Where shards end: each takes whole documents until the next would pass the limit."""

from collections.abc import Iterator
from itertools import islice, pairwise

from msgspec import Struct

from tokenmill.core.arrays import offsets_of
from tokenmill.errors import TokenmillError
from tokenmill.mill.arrange.groups import Groups

_MOST_SHARDS = 1_000_000


class Cut(Struct, array_like=True):
    """One item of the write stage: consecutive shards, from a document of a group on."""

    split: int
    group: int
    skip: int
    documents: list[int]  # The count in each shard.
    tokens: int


def _shards(groups: Groups, split: int, sizes: list[tuple[int, int]], limit: int) -> Iterator[Cut]:
    shard = None
    for group, (documents, tokens) in enumerate(sizes):
        if shard and shard.tokens + tokens <= limit:  # The whole group fits, so its lengths are not read.
            shard.documents[0] += documents
            shard.tokens += tokens
            continue
        offsets, at = offsets_of(groups.lengths(split, group) if documents else []), 0
        while at < documents:
            shard = shard or Cut(split, group, at, [0], 0)
            fit = int(offsets.searchsorted(offsets[at] + limit - shard.tokens, "right")) - 1
            # An oversized document gets a shard of its own, or shares one with empty documents.
            least = int(offsets.searchsorted(offsets[at], "right")) - 1 if shard.tokens else at + 1
            stop = max(fit, least)
            shard.documents[0] += stop - at
            shard.tokens += int(offsets[stop] - offsets[at])
            at = stop
            if at < documents and shard.tokens:
                yield shard
                shard = None
    if shard:
        yield shard


def _lengthen(
    shard: Cut, before: Cut, groups: Groups, sizes: list[tuple[int, int]], limit: int, least: int
) -> None:
    """Move documents from the end of the shard before, until this one has `least` tokens or no more fit."""
    while shard.tokens < least:
        while not shard.skip:
            shard.group -= 1
            shard.skip = sizes[shard.group][0]
        backwards = groups.lengths(shard.split, shard.group)[: shard.skip][::-1]
        totals = shard.tokens + offsets_of(backwards)
        moved = min(int(totals.searchsorted(least)), int(totals.searchsorted(limit, "right")) - 1)
        if not moved:
            return
        tokens = int(totals[moved]) - shard.tokens
        shard.skip -= moved
        shard.documents[0] += moved
        shard.tokens += tokens
        before.documents[0] -= moved
        before.tokens -= tokens


def lay_out(groups: Groups, limit: int, least: int = 0) -> list[Cut]:
    """A shard has at most `limit` tokens, and at least `least` where whole documents allow that.

    Shards that start in the same group are one item, so that no group is loaded many times.
    """
    cuts: list[Cut] = []
    count = 0
    for split, sizes in enumerate(groups.sizes):
        shards = list(islice(_shards(groups, split, sizes, limit), _MOST_SHARDS + 1))
        count += len(shards)
        if count > _MOST_SHARDS:
            raise TokenmillError(f"That would make over {_MOST_SHARDS:,} shards. Raise --shard-tokens.")
        # From the last to the first, since a shard that gives documents may then be short itself.
        for shard, before in pairwise(reversed(shards)):
            _lengthen(shard, before, groups, sizes, limit, least)
        for shard in shards:
            if cuts and (cuts[-1].split, cuts[-1].group) == (split, shard.group):
                cuts[-1].documents += shard.documents
                cuts[-1].tokens += shard.tokens
            else:
                cuts.append(shard)
    return cuts
