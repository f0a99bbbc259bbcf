"""Run a stage on a Ray cluster: the caller's, RAY_ADDRESS's, the last `ray start` here, or a new local one."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tokenmill.errors import TokenmillError, UsageError, install_advice
from tokenmill.executors.base import Advance, Item, Stage
from tokenmill.executors.child import portable

_RETRIES = 3  # of an item whose worker or node is lost


@contextmanager
def _environment_restored() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def connection() -> Iterator[None]:
    try:
        import ray
    except ImportError:
        raise UsageError(f"--executor ray needs Ray. {install_advice('ray')}") from None
    if ray.is_initialized():
        yield
        return
    with _environment_restored():  # Ray sets variables of its own, too.
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            ray.init(include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise TokenmillError(f"Cannot reach Ray: {error} Check RAY_ADDRESS.") from None
        try:
            yield
        finally:
            ray.shutdown()


def _attempt(work: Callable[[Item], Any], item: Item) -> Any:
    try:
        return work(item)
    except TokenmillError as error:  # as a value, so that Ray does not bury it in a traceback
        return portable(error)


def run(
    stage: Stage, items: Sequence[Item], work: Callable[[Item], Any], running: int | None, advance: Advance
) -> None:
    """`work` does in a Ray worker what `stage.run` would do here, and also returns its tokens."""
    import ray

    remote, waiting = ray.remote(num_cpus=1, max_retries=_RETRIES)(_attempt), list(reversed(items))
    begun: dict[Any, Item] = {}
    try:
        while waiting or begun:
            while waiting and len(begun) < (running or 10_000):
                begun[remote.remote(work, waiting[-1])] = waiting[-1]
                waiting.pop()
            (ended,), _ = ray.wait(list(begun))
            item = begun.pop(ended)
            try:
                outcome = ray.get(ended)
            except ray.exceptions.RayError as error:
                raise TokenmillError(
                    f"Ray could not finish {item.label}: {error}\nRun the same command again: finished work is kept."
                ) from None
            if isinstance(outcome, TokenmillError):
                raise outcome
            stage.accept(outcome[0])
            advance(item.size, outcome[1])
    finally:
        for reference in begun:
            ray.cancel(reference, force=True)
