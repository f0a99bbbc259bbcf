"""How far any pipeline has come, from what it has left in its folder."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec import Raw, Struct

from tokenmill.core.paths import BUILT, CURATIONS, LEASES, PENDING, PUBLISHED, WORK, curation_folder
from tokenmill.core.schema import dump
from tokenmill.errors import TokenmillError, explain_os_errors
from tokenmill.options import RunOptions
from tokenmill.pipeline.base import restore
from tokenmill.pipeline.executors import slurm
from tokenmill.pipeline.stage import Tally
from tokenmill.pipeline.workspace import Pending
from tokenmill.shards.manifest import read_manifest
from tokenmill.storage import is_url, open_folder
from tokenmill.storage.folder import Folder
from tokenmill.storage.lease import EXPIRY, Holder, current_holder, still_running
from tokenmill.values import PathLike

_SHARES = f"{WORK}/shares"


@contextmanager
def at_work(folder: Folder, share: int) -> Iterator[None]:
    """The sign stays only if the share stops early, and then it gives the cause."""
    me, name, over = Holder.this_process(), f"{_SHARES}/{share}", threading.Event()

    def sign() -> None:
        me.beat()
        with suppress(OSError, TokenmillError, UnicodeError):  # The work does not depend on the sign.
            if folder.sizes(WORK):  # A dataset that was published meanwhile gets no new work folder.
                folder.write(name, dump(me))

    def keep_signing() -> None:
        while not over.wait(EXPIRY / 6):
            sign()

    sign()
    heart = threading.Thread(target=keep_signing, daemon=True)
    heart.start()
    try:
        yield
    except BaseException as error:
        me.end_with(error)
        raise
    finally:
        over.set()
        heart.join()
        if me.ended:
            sign()
        else:
            folder.remove(name)


def share_holders(folder: Folder) -> list[Holder]:
    """The shares that are running or have stopped early."""
    holders = []
    for name in filter(str.isdecimal, folder.sizes(_SHARES)):
        with suppress(TokenmillError):  # A damaged sign says nothing.
            holders.append(folder.read_json(f"{_SHARES}/{name}", Holder))
    return list(filter(None, holders))


Status = dict[str, Any]


class _PlanOutline(Struct):
    pieces: list[Raw] = []


class _BuiltOutline(Struct):
    """The one part of a dataset's record of its making that `status` shows."""

    plan: _PlanOutline


def _tallies(folder: Folder, pending: Pending) -> dict[str, Tally]:
    """By name, the stages whose items are known so far."""
    tallies = {}
    stages = restore(folder, pending, RunOptions()).stages
    with suppress(TokenmillError):  # A stage cannot list its items before the ones that it needs are done.
        for stage in stages:
            tallies[stage.name] = stage.tally()
    return tallies


def _holders(folder: Folder) -> list[Holder]:
    return list(filter(None, [current_holder(folder), *share_holders(folder)]))


def prefix_folder(prefix: str) -> Folder:
    """The hidden folder in which the work for a prefix of file names is done."""
    directory, _, name = prefix.rpartition("/")
    return open_folder(f"{directory}/.{name}.tokenmill")


def _work_folder(output: PathLike) -> Folder:
    def is_used(folder: Folder) -> bool:
        return any(map(folder.sizes, (".tokenmill", WORK, LEASES)))

    folder = open_folder(output)
    for each in (folder, *(open_folder(folder.path(curation_folder(name))) for name in CURATIONS)):
        if each.find(PENDING) is not None:
            return each
    if is_url(folder.url) or is_used(folder) or not is_used(hidden := prefix_folder(folder.url)):
        return folder
    return hidden


def status(output: PathLike) -> Status:
    """Return how far the work on a folder has come, as the dict that `tokenmill status --json` prints.

    `state` is "done", "running", "failed" or "stopped". The last two have a `cause`, where it is known.
    `pieces`, `bytes` and `tokens` describe the first stage, and `stages` counts the items of each.
    """
    with explain_os_errors():
        folder = _work_folder(output)
        pending, manifest = folder.read_json(PENDING, Pending), read_manifest(folder)
        if not pending and (manifest or folder.find(PUBLISHED) is not None):
            built = folder.read_json(BUILT, _BuiltOutline)
            pieces = len(built.plan.pieces) if built else 0
            return {
                "path": folder.url,
                "state": "done",
                "pieces": {"total": pieces, "done": pieces},
                "tokens": sum(shard.tokens for shard in manifest.shards) if manifest else 0,
            }
        holders = _holders(folder)
        if not pending and not holders:
            raise TokenmillError(f"No build has begun in {folder.url}. Give the folder that followed -o.")
        tallies = _tallies(folder, pending) if pending else {}
        first = next(iter(tallies.values()), Tally(0, 0, 0, 0))
        tasks = slurm.tasks(folder, slurm.submitted(folder))
        running = still_running(lambda: _holders(folder))
        causes = [*(holder.failure for holder in holders), *(task.cause for task in tasks)]
        cause = next(filter(None, causes), None)
        idle_state = "failed" if cause else "stopped"
        if holders and not running:
            cause = cause or holders[0].cause() or None
        return {
            "path": folder.url,
            "state": "running" if running or any(task.live for task in tasks) else idle_state,
            "builder": str(running[0]) if running else None,
            "cause": cause,
            "tasks": [task._asdict() for task in tasks],
            "stages": {
                name: {"total": each.items, "done": each.items_done} for name, each in tallies.items()
            },
            "pieces": {"total": first.items, "done": first.items_done},
            "bytes": {"total": first.size, "done": first.size_done},
            "tokens": first.tokens,
        }
