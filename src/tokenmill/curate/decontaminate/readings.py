"""The ways in which an item is looked for: under all its keys together, and under each choice of fewer.

So whatever some keys find is still found when another is added.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from tokenmill.curate.decontaminate.benchmarks import Benchmark

MANY = 5  # Text that so many items of a benchmark share does not count.
FEW = 3  # Nor does text that so many share, if they are most of the benchmark.
_MOST_COMBINED = 4  # Keys. Each one doubles the size of the index.
_OWN_LABEL = re.compile(r"^[ \t]*[(\[]?(?:[A-Za-z]|\d{1,2}|[ivx]{2,4})[.):\]][ \t]", re.MULTILINE)


class KeyChoice(NamedTuple):
    """A benchmark's items under some of its keys."""

    numbers: list[int]  # The items' numbers in the benchmark.
    strings: list[list[str]]


def pieces_of(strings: list[str]) -> list[str]:
    """The parts of an item that a document may put labels between. The benchmark's own labels are left out."""
    return [piece for string in strings for piece in _OWN_LABEL.split(string) if piece.strip()]


def _fewer_keys(count: int) -> Iterator[tuple[int, ...]]:
    if count > _MOST_COMBINED:
        yield from (tuple(range(size)) for size in range(count - 1, 1, -1))
    for size in range(count - 1 if count <= _MOST_COMBINED else 1, 0, -1):
        yield from combinations(range(count), size)


def readings_of(benchmark: Benchmark) -> Iterator[KeyChoice]:
    """The first has all the keys."""
    texts = benchmark.texts
    fields = [own or [[text]] for own, text in zip(benchmark.fields or [[]] * len(texts), texts)]
    yield KeyChoice(list(range(len(texts))), [[each for key in own for each in key] for own in fields])
    distinct = {text: number for number, text in enumerate(texts)}.values()
    for keys in _fewer_keys(max(map(len, fields), default=1)):
        strings = [tuple(each for key in keys if key < len(own) for each in own[key]) for own in fields]
        # Stock choices, such as "true, false, neither", and an instruction tell of no item in particular.
        stock = {
            said
            for said, count in Counter(strings[number] for number in distinct).items()
            if (count >= MANY and 0 not in keys) or (count >= FEW and 2 * count > len(distinct))
        }
        numbers = [number for number, said in enumerate(strings) if said and said not in stock]
        yield KeyChoice(numbers, [list(strings[number]) for number in numbers])
