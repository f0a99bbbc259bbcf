"""With --append and --dedup: the new documents that the dataset already has."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.mill.arrange.fates import AT_A_TIME, Fates, HeldDocuments, Slice

_COMPARED_AT_ONCE = 8 * AT_A_TIME  # The old keys are read once for this many new documents.


def _id_keys(part: Slice) -> Array:
    shard = part.source.shard
    return np.concatenate([shard.read(*each).hashes() for each in shard.ranges(part.first, part.last)])


def _groups(fates: Fates) -> Iterator[list[Slice]]:
    group: list[Slice] = []
    for part in fates.slices():
        group.append(part)
        if part.numbers[-1] - group[0].numbers[0] >= _COMPARED_AT_ONCE:
            yield group
            group = []
    if group:
        yield group


def _copies(
    fates: Fates, keys_of: Callable[[Slice], Array], old: Callable[[], Iterable[Array]]
) -> Iterator[Array]:
    for group in _groups(fates):
        # As 16 bytes each, keys can be sorted and searched whole.
        new = np.concatenate([keys_of(part) for part in group]).view("S16").reshape(-1)
        distinct, which = np.unique(new, return_inverse=True)
        held = np.zeros(len(distinct), bool)
        for keys in old():
            wanted = np.ascontiguousarray(keys).view("S16").reshape(-1)
            places = np.minimum(distinct.searchsorted(wanted), len(distinct) - 1)
            held[places[distinct[places] == wanted]] = True
        yield np.flatnonzero(held[which]) + group[0].numbers[0]


def find_held_copies(fates: Fates, held: HeldDocuments) -> Iterator[Array]:
    if held.keys:
        yield from _copies(fates, Slice.keys, held.text_keys)
    if held.unkeyed:
        yield from _copies(fates, _id_keys, held.id_keys)
