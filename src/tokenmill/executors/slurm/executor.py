"""Running on Slurm: one job array for each stage, each after the one before, and a last job that publishes."""

import logging
import os
import time
from contextlib import suppress

from tokenmill.config.options import RunOptions
from tokenmill.core.progress import Progress
from tokenmill.errors import TokenmillError
from tokenmill.executors.base import Job
from tokenmill.executors.local import LocalExecutor
from tokenmill.executors.slurm import commands, queue
from tokenmill.storage import is_url

log = logging.getLogger(__name__)

PUBLISH = "publish"  # Stands in for a stage's name in the last job.
_USUAL_ARRAY_SIZE = 32
_LONGEST_PAUSE = 30  # seconds
_MOST_UNANSWERED = 5  # A busy controller times out now and then.


def _log_directory(job: Job) -> str:
    directory = job.folder.path(".tokenmill/logs")
    # Slurm drops a backslash from a log's path, and fails the job.
    if is_url(directory) or "\\" in directory:
        directory = os.path.abspath("tokenmill-logs")
    os.makedirs(directory, exist_ok=True)
    return directory


def _pause(started: float) -> None:
    """The longer the wait has been, the less often Slurm is asked."""
    time.sleep(min(0.5 + (time.monotonic() - started) / 30, _LONGEST_PAUSE))


class SlurmExecutor(LocalExecutor):
    """It only submits and waits. Each task then does its share on its own node's cores."""

    remote = True

    def __init__(self, options: RunOptions) -> None:
        commands.check_options(options.slurm)
        super().__init__(options)

    def start(self, job: Job) -> bool:
        """Submit the shares that have work left and are not in the queue, and whatever must follow them."""
        job.stages[0].prepare()  # What no node could load should fail here, and not in the queue.
        size = min(self.options.jobs or _USUAL_ARRAY_SIZE, job.width, commands.largest_array())
        while True:
            earlier = queue.submitted(job.folder)
            try:
                self._submissions = self._submit(job, earlier, size)
                return False
            except commands.QueueFull as full:
                # Half of a chain would never publish, and would take up the room for a whole one.
                commands.cancel([each for each in queue.submitted(job.folder) if each not in earlier])
                queue.remember(job.folder, earlier)
                size = self._make_room(full, earlier, size)

    def _make_room(self, full: commands.QueueFull, ours: list[commands.Submission], size: int) -> int:
        """Wait for the jobs of other datasets, or else shrink the arrays. Return the size to try next."""
        if not self.options.detach and (others := commands.other_jobs(ours)):
            log.warning(
                "%s Waiting for other datasets' jobs to end. With a lower --jobs, more fit at once.", full
            )
            started = time.monotonic()
            while others:
                _pause(started)
                with suppress(TokenmillError):  # A busy controller times out now and then.
                    others &= commands.other_jobs(ours)
            return size
        if size == 1:
            raise TokenmillError(
                f"{full} There is no room for one task of each stage. "
                "Run the same command when other jobs have ended, and lower --jobs if they are tokenmill's."
            )
        log.warning("%s Submitting again, as with --jobs %d.", full, size // 2)
        return size // 2

    def _submit(self, job: Job, earlier: list[commands.Submission], size: int) -> list[commands.Submission]:
        submissions = earlier
        live = [task for task in queue.tasks(job.folder, earlier) if task.live]
        after: list[str] = []
        for stage in [*job.stages, None]:
            name = stage.name if stage else PUBLISH
            alive = [task for task in live if task.stage == name]
            arrays = [each for each in earlier if any(task.job.startswith(f"{each.job}_") for task in alive)]
            if any(dependency.startswith("afterok") for dependency in after):
                commands.cancel(arrays)  # They wait for an attempt that failed.
                alive, arrays = [], []
            of = size if stage and not stage.single else 1
            if arrays:
                of = arrays[0].of
            shares = set(range(of))
            if stage and not after:  # Its items are known only if no stage before it is still to run.
                shares = {item.number % of for item in stage.pending()}
            shares -= {task.share for task in alive}
            # Any ending will do here, because each task checks that the stages before it are whole.
            waits = [f"afterany:{array.job}" for array in arrays]
            if shares:
                new = commands.submit(
                    name,
                    [*job.command, name],
                    sorted(shares),
                    of,
                    after=after,
                    running=self.options.max_running or (stage.most_running if stage else None),
                    logs=_log_directory(job),
                    options=self.options.slurm,
                )
                submissions = [each for each in submissions if each.stage != name or each in arrays] + [new]
                queue.remember(job.folder, submissions)
                log.info("Submitted job %s: %s, %d task(s).", new.job, name, len(shares))
                waits.append(f"afterok:{new.job}")
            after = waits or after
        return submissions

    def finish(self, job: Job) -> None:
        if self.options.detach:
            return
        try:
            self._wait(job)
        except KeyboardInterrupt:
            log.warning("The jobs go on. To end them: scancel %s", " ".join(s.job for s in self._submissions))
            raise
        if queue.submitted(job.folder):  # Publishing would have removed this record.
            failed = [task for task in queue.tasks(job.folder, self._submissions) if task.state == "failed"]
            lines = [f"Slurm job {t.job} ({t.stage}) failed: {t.cause}\nIts log: {t.log}" for t in failed[:3]]
            raise TokenmillError("\n".join([*lines, "The same command submits what is missing."]))

    def _wait(self, job: Job) -> None:
        first = job.stages[0]
        shown, started, unanswered = first.tally(), time.monotonic(), 0
        with Progress("On Slurm", shown.size, shown.size_done, shown.tokens, self.options.quiet) as progress:
            while True:
                try:
                    live = set(commands.states(self._submissions).values()) - commands.ENDED
                    unanswered = 0
                except TokenmillError:
                    unanswered += 1
                    if unanswered > _MOST_UNANSWERED:
                        raise
                else:
                    # Another caller may have cancelled the later stages in order to submit them again.
                    recorded = queue.submitted(job.folder) or self._submissions
                    if not live and recorded == self._submissions:
                        return
                    self._submissions = recorded
                with suppress(TokenmillError, OSError):  # Publishing takes the receipts away.
                    first.refresh()
                    if (now := first.tally()).size_done > shown.size_done:
                        progress.advance(now.size_done - shown.size_done, now.tokens - shown.tokens)
                        shown = now
                _pause(started)
