"""Running on a Ray cluster: the caller's, RAY_ADDRESS's, the last `ray start` here, or a new local one."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tokenmill.errors import TokenmillError, UsageError, install_advice
from tokenmill.pipeline.executors.base import Executor, Job
from tokenmill.pipeline.executors.process import portable
from tokenmill.pipeline.stage import Advance, Item, Stage
from tokenmill.storage import secrets

_RETRIES = 3  # For an item whose worker or node is lost.
_MOST_RUNNING = 10_000


@contextmanager
def _process_restored() -> Iterator[None]:
    """Put the working directory and the environment back, since the process is not ours."""
    directory, variables = os.getcwd(), dict(os.environ)
    try:
        yield
    finally:
        os.chdir(directory)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)


def _attempt(
    run_item: Callable[[str, Item], Any], stage: str, item: Item, directory: str, variables: dict[str, str]
) -> Any:
    """The body of one task. An expected error is returned, so that Ray does not bury it in a traceback."""
    with _process_restored():
        os.environ.update(variables)
        with suppress(OSError):  # A --filter may lie there, but not every node has the caller's folder.
            os.chdir(directory)
        try:
            return run_item(stage, item)
        except TokenmillError as error:
            return portable(error)


class RayExecutor(Executor):
    def start(self, job: Job) -> bool:
        try:
            import ray
        except ImportError:
            raise UsageError(f"--executor ray needs Ray. {install_advice('ray')}") from None
        if ray.is_initialized():
            return super().start(job)
        with _process_restored():
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            try:
                ray.init(include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise TokenmillError(f"Cannot reach Ray: {error} Check RAY_ADDRESS.") from None
            try:
                return super().start(job)
            finally:
                ray.shutdown()

    def _most_running(self, stage: Stage) -> int:
        import ray

        if chosen := self.options.workers or self.options.max_running:
            return chosen
        if not stage.most_running:
            return _MOST_RUNNING
        # The stage's cap counts tasks that fill a node, as Slurm's do. Here a task is one core.
        cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        return stage.most_running * max([1, *cores])

    def run_items(self, job: Job, stage: Stage, items: Sequence[Item], advance: Advance) -> None:
        import ray

        task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_attempt)
        waiting, surroundings = list(reversed(items)), (os.getcwd(), secrets.environment())
        running: dict[Any, Item] = {}
        try:
            while waiting or running:
                most_running = self._most_running(stage)  # It follows a cluster that grows.
                while waiting and len(running) < most_running:
                    item = waiting.pop()
                    running[task.remote(job.run_item, stage.name, item, *surroundings)] = item
                (ended,), _ = ray.wait(list(running))
                item = running.pop(ended)
                try:
                    outcome = ray.get(ended)
                except ray.exceptions.RayError as error:
                    raise TokenmillError(
                        f"Ray could not finish {item.label}: {error}\n"
                        "Run the same command again: finished work is kept."
                    ) from None
                if isinstance(outcome, TokenmillError):
                    raise outcome
                result, tokens = outcome
                stage.accept(result)
                advance(item.size, tokens)
        finally:
            for reference in running:
                ray.cancel(reference, force=True)
