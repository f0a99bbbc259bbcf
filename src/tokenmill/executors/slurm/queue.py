"""What a pipeline has submitted to Slurm, and what became of each task."""

from contextlib import suppress
from typing import NamedTuple

from tokenmill.core.paths import WORK
from tokenmill.core.schema import dump
from tokenmill.errors import TokenmillError
from tokenmill.executors.slurm import commands
from tokenmill.executors.slurm.commands import Submission
from tokenmill.storage.folder import Folder

SUBMITTED = f"{WORK}/slurm.json"
_OUTCOMES = f"{WORK}/outcomes"


class Task(NamedTuple):
    stage: str
    share: int
    job: str
    state: str  # It is queued, running, done, failed, or blocked by a failure before it.
    cause: str | None
    log: str

    @property
    def live(self) -> bool:
        return self.state in ("queued", "running")


def submitted(folder: Folder) -> list[Submission]:
    return folder.read_json(SUBMITTED, list[Submission]) or []


def remember(folder: Folder, submissions: list[Submission]) -> None:
    folder.write(SUBMITTED, dump(submissions))


def record_outcome(folder: Folder, job: str, share: int, failure: str) -> None:
    """Without accounting Slurm soon forgets a task, so each records how it ended. No text means success."""
    folder.write(f"{_OUTCOMES}/{job}_{share}", failure.encode(errors="replace"))


def tasks(folder: Folder, submissions: list[Submission]) -> list[Task]:
    """The latest attempt at each share of each stage."""
    states, outcomes = commands.states(submissions), folder.sizes(_OUTCOMES)
    latest: dict[tuple[str, int], Task] = {}
    for submission in submissions:
        failed_before = any(
            task.state == "failed" and task.stage != submission.stage for task in latest.values()
        )
        for share in submission.shares:
            name, known = f"{submission.job}_{share}", states.get((submission.job, share))
            cause = None
            if outcomes.get(name) == 0:
                state = "done"
            elif known and known not in commands.ENDED:
                state = "queued" if known == "PENDING" else "running"
            elif name in outcomes:
                state, cause = "failed", (folder.find(f"{_OUTCOMES}/{name}") or b"").decode()
            elif failed_before:
                state = "blocked"
            else:
                told = known not in (None, "COMPLETING")
                state, cause = "failed", f"Slurm reports {known}." if told else "It was killed or cancelled."
            latest[submission.stage, share] = Task(
                submission.stage, share, name, state, cause, submission.log_of(share)
            )
    return list(latest.values())


def abandon(folder: Folder) -> None:
    """Cancel the jobs of a plan that is being replaced. One that cannot be cancelled from here stops by itself."""
    with suppress(TokenmillError):
        submissions = submitted(folder)
        live = {task.job.partition("_")[0] for task in tasks(folder, submissions) if task.live}
        commands.cancel([submission for submission in submissions if submission.job in live])
    folder.remove(SUBMITTED)


def is_busy(folder: Folder) -> bool:
    """Whether a task is queued or running. A machine that cannot ask Slurm must assume that one is."""
    try:
        return any(task.live for task in tasks(folder, submitted(folder)))
    except TokenmillError:
        return True
