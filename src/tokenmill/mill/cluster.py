"""Builds that other machines carry out: on Ray, on Slurm, or one share at a time under any scheduler."""

import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tokenmill.dataset.reading import Dataset
from tokenmill.errors import TokenmillError, explain_os_errors
from tokenmill.executors import ray, slurm
from tokenmill.executors.base import Advance, Item, Stage
from tokenmill.executors.pool import usable_cores
from tokenmill.mill import queued
from tokenmill.mill.build_job import BuildJob
from tokenmill.mill.rerun import already_built, begin
from tokenmill.mill.status import status
from tokenmill.mill.tasks import RemoteWork, hand_over, load_job
from tokenmill.progress import Progress
from tokenmill.storage import is_url, open_folder
from tokenmill.storage.lease import Lease
from tokenmill.values import parse_task

log = logging.getLogger(__name__)

PUBLISH = "publish"
_JOBS = 32
_RUNNING_AGAINST_THE_HUB = 16
_ONE_TASK = ("select", "layout", PUBLISH)
_LONGEST_PAUSE = 30


def _cap(job: BuildJob, stage: str) -> int | None:
    from_hub = stage == "encode" and any(file.url.startswith("hf://") for file in job.plan.inputs)
    return job.run.max_running or (_RUNNING_AGAINST_THE_HUB if from_hub else None)


class RayJob(BuildJob):
    def complete(self, lease: Lease) -> Dataset:
        hand_over(self)
        with ray.connection():
            return super().complete(lease)

    def map(self, stage: Stage, items: Sequence[Item], advance: Advance) -> None:
        running = self.run.workers or _cap(self, stage.name)
        ray.run(stage, items, RemoteWork(self, stage.name), running, advance)


def _do_share(job: BuildJob, stage: Stage, share: int, of: int) -> None:
    while items := [item for item in stage.pending() if item.number % of == share]:
        if stage is job.encode:
            job.load_engine()
        job.execute(stage, items)
        if job.plan.arrangement.max_tokens:  # the other shares may have met the budget by now
            job.encode.refresh()


class ShareJob(BuildJob):
    """Tokenizes one share. The lease is held only to agree on the plan, so shares run side by side."""

    def finish(self) -> Dataset | dict[str, Any]:
        assert self.run.task
        if not self.settled():
            with Lease(self.folder) as lease:
                built = begin(self.folder, self.plan, self.run, lease.waited)
            if not built:
                _do_share(self, self.encode, *self.run.task)
        return status(self.folder.url)


class SlurmJob(BuildJob):
    def start(self) -> None:
        slurm.check_options(self.run.slurm)
        self._submissions: list[slurm.Submission] = []
        if not self.settled():
            with Lease(self.folder) as lease:
                if not begin(self.folder, self.plan, self.run, lease.waited):
                    hand_over(self)
                    self._submit()

    def _submit(self) -> None:
        """Only the shares that have work left and are not in the queue, and then whatever must follow them."""
        self.report["pieces"]["reused"] = self.encode.count_finished()
        self.load_engine()  # a tokenizer that no engine can run should fail here, not in the queue
        self._submissions = earlier = queued.submitted(self.folder)
        live = [task for task in queued.tasks(self.folder, earlier) if task.live]
        logs = self.folder.path(".tokenmill/logs")
        if is_url(logs) or "\\" in logs:  # Slurm drops a backslash from a log's path, and fails the job
            logs = os.path.abspath("tokenmill-logs")
        os.makedirs(logs, exist_ok=True)
        size = min(self.run.jobs or _JOBS, len(self.plan.pieces), slurm.largest_array())
        after: list[str] = []
        for name in [*(stage.name for stage in self.stages), PUBLISH]:
            alive = [task for task in live if task.stage == name]
            arrays = [each for each in earlier if any(task.job.startswith(f"{each.job}_") for task in alive)]
            if any(dependency.startswith("afterok") for dependency in after):
                slurm.cancel(arrays)  # they wait for an attempt that failed
                alive, arrays = [], []
            of = arrays[0].of if arrays else 1 if name in _ONE_TASK else size
            if after or name == PUBLISH:  # its items are not known until the stages before it end
                shares = set(range(of))
            else:
                shares = {item.number % of for item in self.stage(name).pending()}
            shares -= {task.share for task in alive}
            # Each task checks for itself that the stages before it are whole.
            waits = [f"afterany:{array.job}" for array in arrays]
            if shares:
                command = [sys.executable, "-m", "tokenmill", "task", self.folder.url, self.plan.id, name]
                options = {"running": _cap(self, name), "logs": logs, "options": self.run.slurm}
                new = slurm.submit(name, command, sorted(shares), of, after=after, **options)  # type: ignore[arg-type]
                self._submissions = [
                    each for each in self._submissions if each.stage != name or each in arrays
                ] + [new]
                queued.remember(self.folder, self._submissions)
                log.info("Submitted job %s: %s, %d task(s).", new.job, name, len(shares))
                waits.append(f"afterok:{new.job}")
            after = waits or after

    def finish(self) -> Dataset | dict[str, Any]:
        if self._submissions and self.run.detach:
            return status(self.folder.url)
        if self._submissions:
            try:
                self._wait()
            except KeyboardInterrupt:
                log.warning(
                    "The jobs go on. To end them: scancel %s", " ".join(s.job for s in self._submissions)
                )
                raise
        if dataset := already_built(self.folder, self.plan):
            dataset.report = self.report
            return dataset
        failed = [task for task in queued.tasks(self.folder, self._submissions) if task.state == "failed"]
        lines = [
            f"Slurm job {task.job} ({task.stage}) failed: {task.cause}\nIts log: {task.log}"
            for task in failed[:3]
        ]
        raise TokenmillError("\n".join([*lines, "The same command submits what is missing."]))

    def _wait(self) -> None:
        total, (done, tokens) = sum(piece.size for piece in self.plan.pieces), self.encode.progress()
        started, unanswered = time.monotonic(), 0
        with Progress("On Slurm", total, done, tokens, self.run.quiet) as progress:
            while True:
                try:
                    live = [
                        state
                        for state in slurm.states(self._submissions).values()
                        if state not in slurm.ENDED
                    ]
                    unanswered = 0
                except TokenmillError:  # a busy controller times out now and then
                    if (unanswered := unanswered + 1) > 5:
                        raise
                else:
                    # Another caller may have cancelled the later stages in order to submit them again.
                    if not live and queued.submitted(self.folder) in ([], self._submissions):
                        return
                    self._submissions = queued.submitted(self.folder) or self._submissions
                with suppress(TokenmillError, OSError):  # publishing takes the receipts away
                    self.encode.refresh()
                    now, counted = self.encode.progress()
                    progress.advance(max(now - done, 0), max(counted - tokens, 0))
                    done, tokens = max(now, done), max(counted, tokens)
                time.sleep(min(0.5 + (time.monotonic() - started) / 30, _LONGEST_PAUSE))


JOBS: dict[str, type[BuildJob]] = {"ray": RayJob, "slurm": SlurmJob, "share": ShareJob}


def run_slurm_task(output: str, plan_id: str, stage: str, task: str) -> None:
    """The body of one task of an array."""
    share, of = parse_task(task, "task")
    folder, array = open_folder(output), os.environ.get("SLURM_ARRAY_JOB_ID", "")
    try:
        with explain_os_errors():
            job = load_job(output, plan_id)
            cores = min(slurm.task_cores() or usable_cores(), usable_cores())
            job.run = replace(job.run, workers=job.run.workers or cores)
            if stage == "select" and job.plan.arrangement.max_tokens:  # the first wave may have fallen short
                _do_share(job, job.encode, 0, 1)
            names = [each.name for each in job.stages]
            for before in job.stages[: names.index(stage) if stage in names else None]:
                if before.pending():
                    raise TokenmillError(f"The {before.name} stage is not finished.")
            if stage == PUBLISH:
                job.finish()
                return
            _do_share(job, job.stage(stage), share, of)
    except TokenmillError as error:
        with suppress(OSError, TokenmillError):
            queued.record_outcome(folder, array, share, str(error))
        raise
    queued.record_outcome(folder, array, share, "")
