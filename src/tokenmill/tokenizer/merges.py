"""Finds the merges of a BPE vocabulary that can ever be applied.

A vocabulary that was made from ranks lists every way to join each token, but only one of them is used. When two
tokens in a text are joined, no merge has crossed their outer ends, so the merges between those ends were the
ones that the joined token gets when it stands alone. Only the last of these can make it. Leaving out the merges
that never apply changes no id, and halves the time and memory that loading takes.
"""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike, NDArray

Pair = tuple[str, str]


def ways_to_join(tokens: Sequence[str], vocabulary: Mapping[str, int]) -> list[Pair]:
    """Each way to make one of the tokens of two in the vocabulary, in the order of the tokens."""
    return [
        (left, right)
        for token in tokens
        for cut in range(1, len(token))
        if (left := token[:cut]) in vocabulary and (right := token[cut:]) in vocabulary
    ]


def applied(vocabulary: Mapping[str, int], merges: Sequence[Pair], priorities: ArrayLike) -> list[Pair]:
    """The merges that can apply, in their order. The lowest priority goes first, and of equals the leftmost."""
    if not merges:
        return []

    def ids_of(tokens: Sequence[str]) -> NDArray[np.int64]:
        return np.fromiter(map(vocabulary.__getitem__, tokens), np.int64, len(tokens))

    joined = list(map("".join, merges))
    keys = ids_of([left for left, _ in merges]) << 32 | ids_of([right for _, right in merges])
    order = keys.argsort()
    keys, results, urgency = keys[order], ids_of(joined)[order], np.asarray(priorities, np.float64)[order]

    letters = [token for token in vocabulary if len(token) == 1]
    id_of_code = np.full(0x110000, -1, np.int64)
    id_of_code[list(map(ord, letters))] = ids_of(letters)
    tokens = list(dict.fromkeys(joined))
    spelled = id_of_code[np.frombuffer("".join(tokens).encode("utf-32-le"), "<u4")]
    lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
    starts = lengths.cumsum() - lengths

    # Each row is a token that is being merged. A step makes all rows one shorter, and tokens of that length join.
    rows = np.empty((0, lengths.max()), np.int64)
    chosen = np.empty(0, np.intp)
    for width in range(lengths.max(), 1, -1):
        rows = np.concatenate([rows, spelled[starts[lengths == width, None] + np.arange(width)]])
        pairs = rows[:, :-1] << 32 | rows[:, 1:]
        found = keys.searchsorted(pairs).clip(max=len(keys) - 1)
        best = np.where(keys[found] == pairs, urgency[found], np.inf).argmin(axis=1)
        each = np.arange(len(rows))
        chosen = found[each, best]
        can_merge = keys[chosen] == pairs[each, best]
        rows[each, best] = results[chosen]
        rows = np.where(np.arange(width - 1) <= best[:, None], rows[:, :-1], rows[:, 1:])[can_merge]
        chosen = chosen[can_merge]
    return [merges[number] for number in np.sort(order[chosen]).tolist()]


def without_needless(
    vocabulary: Mapping[str, int], written: Sequence[Pair | str], unknown: str | None
) -> Sequence[Pair | str]:
    """The merges of a tokenizer.json that can apply, or all of them where the argument above does not hold."""
    merges = [merge.partition(" ")[::2] if isinstance(merge, str) else merge for merge in written]
    # These can stand in a text without being merged from their own letters.
    stand_ins = {unknown, *(f"<0x{byte:02X}>" for byte in range(256))}
    parts = set(chain.from_iterable(merges))
    is_plain = parts <= vocabulary.keys() and parts.isdisjoint(stand_ins) and len(set(merges)) == len(merges)
    return as_written(applied(vocabulary, merges, np.arange(len(merges)))) if is_plain else written


def as_written(merges: Sequence[Pair]) -> Sequence[Pair] | list[str]:
    """The merges for a tokenizer.json: as strings, which load faster, unless one would be misread."""
    if any(" " in left or " " in right or left.startswith("#version") for left, right in merges):
        return merges
    return list(map(" ".join, merges))
