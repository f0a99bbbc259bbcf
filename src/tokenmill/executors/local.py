"""Run a stage on this machine's cores.

A worker takes an item whole, which costs no copying. Where that would leave cores idle, as with one big
compressed file, this process reads the item and deals its chunks to all the workers instead.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from tokenmill.executors.base import Advance, Item, Stage
from tokenmill.executors.child import Tell
from tokenmill.executors.pool import Pool, usable_cores

_WORKERS_ONE_READER_FEEDS = 8
_DEALING_COST = 1.15
_DEALT_ITEM_MIN = 2 << 20


def items_to_deal(items: Sequence[Item], workers: int) -> list[Item]:
    """None, the few largest or the few smallest: whichever should finish soonest."""
    by_size = sorted((i for i in items if i.divisible and i.size >= _DEALT_ITEM_MIN), key=lambda i: i.size)

    def duration(dealt: list[Item]) -> float:
        loads, numbers = [0] * workers, {item.number for item in dealt}
        for item in items:
            if item.number not in numbers:
                heapq.heapreplace(loads, loads[0] + item.size)
        dealing = sum(item.size for item in dealt) * _DEALING_COST
        fed = loads[0] + dealing / min(workers, _WORKERS_ONE_READER_FEEDS)
        return max(*loads, fed, (sum(loads) + dealing) / workers)

    counts = range(1, _WORKERS_ONE_READER_FEEDS)
    return min([[], *(by_size[:n] for n in counts), *(by_size[-n:] for n in counts)], key=duration)


def run(stage: Stage, items: Sequence[Item], workers: int | None, advance: Advance) -> None:
    def work(request: tuple[str, Any], tell: Tell) -> Any:
        what, argument = request
        return stage.run(argument, tell) if what == "item" else stage.step(argument)

    def spread(label: str, chunks: Iterable[Any]) -> Iterator[Any]:
        return pool.imap(label, (("chunk", chunk) for chunk in chunks))

    workers = workers or usable_cores()
    dealt = items_to_deal(items, workers)
    with Pool(workers if dealt else min(workers, len(items)), work) as pool:
        pool.tell = advance
        whole = [pool.submit(i.label, ("item", i), stage.accept) for i in items if i not in dealt]
        for item in dealt:
            stage.accept(stage.run(item, advance, partial(spread, item.label)))
        for future in whole:
            pool.result(future)
