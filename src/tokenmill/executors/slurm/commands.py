"""Run stages as Slurm job arrays. It needs `sbatch`, `squeue` and `scancel`, and no accounting.

Task i of an array of N does the items whose number is i modulo N. So N can be anything that the cluster
allows, and one share can be submitted again alone.
"""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Sequence

from msgspec import Struct

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.secrecy import Scrubber
from tokenmill.storage import secrets

_OURS = ("array", "wrap", "wait", "parsable", "kill-on-invalid-dep", "test-only")
_DEFAULT_LARGEST_ARRAY = 1000
ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
    "COMPLETING",  # It does no more work, though a node can take minutes to clear up after it.
}
_NAME = "tokenmill-"
_OVER_THE_LIMIT = re.compile(r"\w*(?:Max|Grp)Submit\w*")  # Such as QOSMaxSubmitJobPerUserLimit.


class QueueFull(TokenmillError):
    """The site's limit on submitted jobs, which counts each task of an array, leaves no room."""


class Submission(Struct):
    stage: str
    job: str
    cluster: str
    shares: list[int]  # The shares that this array does, out of `of` in all.
    of: int
    log: str  # A path with Slurm's placeholders, %A and %a.

    def log_of(self, share: int) -> str:
        values = {"%A": self.job, "%a": str(share), "%%": "%"}
        return re.sub("%[Aa%]", lambda match: values[match[0]], self.log)


def _call(command: Sequence[str], script: str = "") -> str:
    # A user's default filters would hide our jobs, which would then pass for ended. Nor may sbatch wait.
    env = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))}
    env.pop("SBATCH_WAIT", None)
    env |= secrets.environment()
    try:
        done = subprocess.run(
            command, input=script, capture_output=True, text=True, errors="replace", env=env
        )
    except FileNotFoundError:
        raise TokenmillError(
            f"{command[0]} is not on the PATH. Run this on a login node of the cluster, or leave out --executor."
        ) from None
    if done.returncode and (limit := _OVER_THE_LIMIT.search(done.stderr)):
        raise QueueFull(f"Slurm's limit on submitted jobs was reached ({limit[0]}).")
    if done.returncode:
        exported = [word for word in command if word.startswith("--export=")]
        said = Scrubber(re.findall(r"=([^,]*)", ",".join(exported).removeprefix("--export=")))(done.stderr)
        raise TokenmillError(f"{command[0]} failed: {said.strip()}\nCheck the --slurm options.")
    return done.stdout


def check_options(options: Iterable[tuple[str, str]]) -> None:
    for key, _ in options:
        if not re.fullmatch(r"[a-zA-Z][\w-]+", key):
            raise UsageError(f"--slurm takes sbatch's long option names, such as partition=cpu, not {key!r}.")
        if key.replace("_", "-") in _OURS:
            raise UsageError(
                f"tokenmill sets sbatch's --{key} itself. See --jobs, --max-running and --detach."
            )


def largest_array() -> int:
    try:
        config = _call(["scontrol", "show", "config"])
    except TokenmillError:
        return _DEFAULT_LARGEST_ARRAY
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    return max(min(map(int, limits), default=_DEFAULT_LARGEST_ARRAY), 1)


def task_cores() -> int | None:
    """What Slurm gave this task, which its CPU affinity need not show."""
    given = os.environ.get("SLURM_CPUS_ON_NODE") or os.environ.get("SLURM_CPUS_PER_TASK", "")
    return int(given) if given.isdecimal() else None


def _indices(shares: Sequence[int]) -> str:
    known = set(shares)
    firsts, lasts = ([n for n in sorted(known) if n + step not in known] for step in (-1, 1))
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in zip(firsts, lasts))


def _exporting_secrets(export: str) -> str:
    """sbatch's --export with our variable added, since a task cannot work without its secrets."""
    if export.upper() in ("NONE", "NIL"):
        return secrets.VARIABLE
    return export if "ALL" in export.upper().split(",") else f"{export},{secrets.VARIABLE}"


def submit(
    stage: str,
    command: Sequence[str],
    shares: list[int],
    of: int,
    *,
    after: Sequence[str],
    running: int | None,
    logs: str,
    options: Iterable[tuple[str, str]],
) -> Submission:
    """`command` gets one more argument, I/N. Users' options reach sbatch as arguments, never through a shell."""
    given = {key.replace("_", "-"): value for key, value in options}
    log = os.path.join(logs.replace("%", "%%"), f"{stage}-%A_%a.log")
    settings = {"job-name": _NAME + stage, "output": log} | given
    if secrets.environment() and (export := given.get("export") or os.environ.get("SBATCH_EXPORT")):
        settings["export"] = _exporting_secrets(export)
    if after:
        settings["dependency"] = ",".join(filter(None, [*after, given.get("dependency")]))
    # Otherwise a job would stay pending for ever behind one that failed.
    settings |= {"kill-on-invalid-dep": "yes", "array": _indices(shares) + (f"%{running}" if running else "")}
    arguments = [f"--{key}={value}" if value else f"--{key}" for key, value in settings.items()]
    script = f'#!/bin/sh\nexec {shlex.join(command)} "$SLURM_ARRAY_TASK_ID/{of}"\n'
    answer = _call(["sbatch", "--parsable", *arguments], script)
    if not (match := re.search(r"^(\d+)(?:;(\S+))?$", answer, re.MULTILINE)):
        raise TokenmillError(f"sbatch gave no job id, but: {answer.strip()}")
    return Submission(stage, match[1], match[2] or "", shares, of, settings["output"])


def _on_cluster(submissions: Sequence[Submission]) -> list[str]:
    return [f"--clusters={submissions[0].cluster}"] if submissions[0].cluster else []


def states(submissions: Sequence[Submission]) -> dict[tuple[str, int], str]:
    """By job and share. Slurm forgets a task some minutes after it ends."""
    if not submissions:
        return {}
    jobs = ",".join(submission.job for submission in submissions)
    fields = "ArrayJobID:24,ArrayTaskID:24,State:24,RestartCnt:24"
    command = ["squeue", "-h", "-r", "-t", "all", "-O", fields, "-j", jobs, *_on_cluster(submissions)]
    try:
        lines = _call(command)
    except TokenmillError as error:
        if "Invalid job id" in str(error):
            return {}
        raise
    rows = re.findall(r"^(\d+) +(\d+) +(\w+) +(\d+) *$", lines, re.MULTILINE)
    # A requeued task also shows COMPLETING until its node is clear. Only its count of restarts tells it apart.
    return {
        (job, int(share)): "PENDING" if state == "COMPLETING" and int(restarts) else state
        for job, share, state, restarts in rows
    }


def other_jobs(submissions: Sequence[Submission]) -> set[str]:
    """This user's tokenmill jobs that are queued or running, apart from these."""
    lines = _call(["squeue", "-h", "-u", str(os.getuid()), "-t", "pending,running", "-o", "%F %j"])
    return set(re.findall(rf"^(\d+) {_NAME}", lines, re.MULTILINE)) - {each.job for each in submissions}


def cancel(submissions: Sequence[Submission]) -> None:
    if submissions:
        jobs = [submission.job for submission in submissions]
        _call(["scancel", "--quiet", *_on_cluster(submissions), *jobs])
