"""MindSpeed-LLM's rules for cutting a turn to length and for packing records into rows."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping


def fit(source: int, target: int, budget: int) -> tuple[int, int]:
    """The lengths to keep. A side that takes under half of the budget is kept whole."""
    if 2 * target < budget:
        cap = budget
    elif 2 * source < budget:
        cap = budget - source
    else:
        cap = int(budget * (target / (source + target))) if source + target else 0
    kept = min(cap, target)
    return min(max(budget - kept, 0), source), kept


def fit_in_proportion(source: int, target: int, budget: int) -> tuple[int, int]:
    """The older rule, which most templates still use."""
    kept = min(max(int(budget * (target / (source + target or 1))), 1), target)
    return min(budget - kept, source), kept


def knapsacks(lengths: Mapping[int, int], capacity: int) -> Iterator[list[int]]:
    """Each row keeps taking the longest record that fits, and the latest of those that are equally long."""
    by_length: dict[int, list[int]] = {}
    for record, length in lengths.items():
        by_length.setdefault(length, []).append(record)
    sizes = sorted(by_length)
    while sizes:
        row, room = [], capacity
        while (at := bisect_right(sizes, room) - 1) >= 0:
            row.append(by_length[sizes[at]].pop())
            room -= sizes[at]
            if not by_length[sizes[at]]:
                del sizes[at]
        yield row
