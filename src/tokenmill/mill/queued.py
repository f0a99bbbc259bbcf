"""What a build has submitted to Slurm, and what became of each task."""

from typing import NamedTuple

from tokenmill.dataset.manifest import WORK
from tokenmill.executors import slurm
from tokenmill.executors.slurm import Submission
from tokenmill.mill.workspace import read_json
from tokenmill.schema import dump
from tokenmill.storage.folder import Folder

SUBMITTED = f"{WORK}/slurm.json"
_OUTCOMES = f"{WORK}/outcomes"


class Task(NamedTuple):
    stage: str
    share: int
    job: str
    state: str  # queued, running, done, failed, or blocked by a failure before it
    cause: str | None
    log: str

    @property
    def live(self) -> bool:
        return self.state in ("queued", "running")


def submitted(folder: Folder) -> list[Submission]:
    return read_json(folder, SUBMITTED, list[Submission]) or []


def remember(folder: Folder, submissions: list[Submission]) -> None:
    folder.write(SUBMITTED, dump(submissions))


def record_outcome(folder: Folder, job: str, share: int, failure: str) -> None:
    """Without accounting Slurm soon forgets a task, so each leaves its own word. An empty one is success."""
    folder.write(f"{_OUTCOMES}/{job}_{share}", failure.encode(errors="replace"))


def tasks(folder: Folder, submissions: list[Submission]) -> list[Task]:
    """The latest attempt at each share of each stage."""
    states, outcomes = slurm.states(submissions), folder.sizes(_OUTCOMES)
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
            elif known and known not in slurm.ENDED:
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


def cancel_live(folder: Folder, submissions: list[Submission]) -> None:
    live = {task.job.partition("_")[0] for task in tasks(folder, submissions) if task.live}
    slurm.cancel([submission for submission in submissions if submission.job in live])
