"""Work on another machine, which knows nothing but the output folder and the plan's id."""

import os
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tokenmill.dataset.manifest import WORK
from tokenmill.errors import TokenmillError, explain_os_errors
from tokenmill.executors.base import Item
from tokenmill.mill.build_job import BuildJob
from tokenmill.mill.selection import filter_version
from tokenmill.mill.workspace import PENDING, Pending, read_json
from tokenmill.options import Run
from tokenmill.schema import dump, load
from tokenmill.storage import open_folder, secrets
from tokenmill.storage.folder import unique
from tokenmill.tokenizer import Tokenizer

_TOKENIZER, _RUN = f"{WORK}/tokenizer", f"{WORK}/run.json"


def hand_over(job: BuildJob) -> None:
    """Store what tasks need besides the plan, so that none of them asks the Hub."""
    job.folder.write(_TOKENIZER, job.tokenizer.dump())
    job.folder.write(_RUN, dump(job.run))


def load_job(output: str, plan_id: str) -> BuildJob:
    folder = open_folder(output)
    pending = read_json(folder, PENDING, Pending)
    if pending is None or pending.plan.id != plan_id:
        raise TokenmillError(
            f"This task's build is not in {folder.url}. Either it has ended or been replaced, or this machine "
            f"({os.uname().nodename}) does not share that folder: put -o on a shared disk or in S3."
        )
    plan = pending.plan
    if plan.recipe.filter and filter_version(plan.recipe.filter) != plan.versions["filter"]:
        raise TokenmillError(f"--filter {plan.recipe.filter} is not the code that the build began with.")
    assert plan.contents.tokenizer
    tokenizer = Tokenizer.load(folder.read(_TOKENIZER), plan.contents.tokenizer.name)
    return BuildJob(folder, plan, tokenizer, load(folder.read(_RUN), Run, folder.path(_RUN)))


@lru_cache(1)
def _job_of(output: str, plan_id: str, call: str) -> BuildJob:
    return load_job(output, plan_id)


class RemoteWork:
    """One stage's `run`, as a small value that can be sent to a long-lived worker."""

    def __init__(self, job: BuildJob, stage: str) -> None:
        self._job = (
            job.folder.url,
            job.plan.id,
            unique(),
        )  # so that no worker goes by an earlier call's receipts
        self._stage, self._directory = stage, os.getcwd()
        self._urls = secrets.environment().get(secrets.VARIABLE, "{}")

    def __call__(self, item: Item) -> tuple[Any, int]:
        os.environ[secrets.VARIABLE] = self._urls
        with suppress(OSError):  # for a --filter that lies there
            os.chdir(self._directory)
        tokens: list[int] = []
        with explain_os_errors():
            stage = _job_of(*self._job).stage(self._stage)
            return stage.run(item, lambda _, count: tokens.append(count)), sum(tokens)
