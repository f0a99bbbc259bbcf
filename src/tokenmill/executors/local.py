"""Running on this machine's cores.

A worker takes an item whole, which costs no copying. Where that would leave cores idle, as with one big
compressed file, this process reads the item and deals its chunks to all the workers instead.
"""

import heapq
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from tokenmill.executors.base import Executor, Job
from tokenmill.executors.child import Tell
from tokenmill.executors.pool import start_pool, usable_cores
from tokenmill.executors.stage import Advance, Item, Stage

_WORKERS_ONE_READER_FEEDS = 8
_DEALING_COST = 1.15  # Dealing an item takes this much longer than doing it whole.
_DEALT_ITEM_MIN = 2 << 20
_SECONDS_BETWEEN_REPORTS = 0.5


def _run_reporting(stage: Stage, item: Item, tell: Tell) -> Any:
    """Do an item in a worker. Its progress is passed on seldom, since one process hears from all workers."""
    size = tokens = 0
    told_at = time.monotonic()

    def advance(more_size: int, more_tokens: int) -> None:
        nonlocal size, tokens, told_at
        size, tokens = size + more_size, tokens + more_tokens
        if time.monotonic() - told_at >= _SECONDS_BETWEEN_REPORTS:
            tell(size, tokens)
            size, tokens, told_at = 0, 0, time.monotonic()

    result = stage.run(item, advance)
    tell(size, tokens)
    return result


def items_to_deal(items: Sequence[Item], workers: int) -> list[Item]:
    """Choose no item, the few largest or the few smallest, whichever should finish soonest."""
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


class LocalExecutor(Executor):
    """With `--task`, it does only one share of the first stage, beside the processes that do the others."""

    remote = False

    def start(self, job: Job) -> bool:
        return False if self.options.task else super().start(job)

    def finish(self, job: Job) -> None:
        assert self.options.task
        self.run_share(job, job.stages[0], *self.options.task)

    def run_items(self, job: Job, stage: Stage, items: Sequence[Item], advance: Advance) -> None:
        def work(request: Any, tell: Tell) -> Any:
            if isinstance(request, Item):
                return _run_reporting(stage, request, tell)
            return stage.run_chunk(request)

        workers = self.options.workers or usable_cores()
        dealt = items_to_deal(items, workers)
        with start_pool(workers if dealt else min(workers, len(items)), work) as pool:
            pool.tell = advance
            whole = [pool.submit(item.label, item, stage.accept) for item in items if item not in dealt]
            for item in dealt:
                stage.accept(stage.run(item, advance, partial(pool.imap, item.label)))
            for future in whole:
                pool.result(future)
