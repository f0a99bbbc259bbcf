"""Where shards end: each takes whole documents until the next would pass the limit."""

from collections.abc import Iterator

from msgspec import Struct

from tokenmill.arrays import offsets_of
from tokenmill.errors import TokenmillError
from tokenmill.mill.arrange.groups import Groups, Selected

_MOST_SHARDS = 1_000_000


class Cut(Struct, array_like=True):
    """One task of the write stage: consecutive shards, from a document of a group on."""

    split: int
    group: int
    skip: int
    documents: list[int]  # in each shard
    tokens: int


def _shards(groups: Groups, split: int, sizes: list[tuple[int, int]], limit: int) -> Iterator[Cut]:
    shard = None
    for group, (documents, tokens) in enumerate(sizes):
        if shard and shard.tokens + tokens <= limit:  # most groups need no looking into
            shard.documents[0] += documents
            shard.tokens += tokens
            continue
        offsets, at = offsets_of(groups.lengths(split, group) if documents else []), 0
        while at < documents:
            shard = shard or Cut(split, group, at, [0], 0)
            fit = int(offsets.searchsorted(offsets[at] + limit - shard.tokens, "right")) - 1
            # An oversized document gets a shard of its own, or shares one with empty documents.
            stop = max(
                fit, at + 1 if not shard.tokens else int(offsets.searchsorted(offsets[at], "right")) - 1
            )
            shard.documents[0] += stop - at
            shard.tokens += int(offsets[stop] - offsets[at])
            if (at := stop) < documents and shard.tokens:
                yield shard
                shard = None
    if shard:
        yield shard


def lay_out(groups: Groups, selected: Selected, limit: int) -> list[Cut]:
    """Shards that start in the same group are one task, so that no group is loaded many times."""
    cuts: list[Cut] = []
    count = 0
    for split, sizes in enumerate(selected.sizes):
        for shard in _shards(groups, split, sizes, limit):
            if cuts and (cuts[-1].split, cuts[-1].group) == (split, shard.group):
                cuts[-1].documents += shard.documents
                cuts[-1].tokens += shard.tokens
            else:
                cuts.append(shard)
            if (count := count + 1) > _MOST_SHARDS:
                raise TokenmillError(f"That would make over {_MOST_SHARDS:,} shards. Raise --shard-tokens.")
    return cuts
