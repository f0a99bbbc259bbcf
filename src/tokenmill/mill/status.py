"""How far a build has come, from what it has left in its folder."""

from typing import Any

from tokenmill.dataset.manifest import read_manifest
from tokenmill.errors import TokenmillError, explain_os_errors
from tokenmill.mill import queued
from tokenmill.mill.encode import is_finished
from tokenmill.mill.workspace import BUILT, PENDING, Built, Pending, Workspace, read_json
from tokenmill.storage import PathLike, open_folder
from tokenmill.storage.lease import current_holder


def status(output: PathLike) -> dict[str, Any]:
    """`state` is "done", "running", "failed" (with its `cause`) or "stopped"."""
    with explain_os_errors():
        folder = open_folder(output)
        pending, manifest = read_json(folder, PENDING, Pending), read_manifest(folder)
        holder = current_holder(folder)
        running = holder is not None and holder.alive() is not False
        if manifest and not pending:
            built = read_json(folder, BUILT, Built)
            pieces = len(built.plan.pieces) if built else 0
            tokens = sum(shard.tokens for shard in manifest.shards)
            return {
                "path": folder.url,
                "state": "done",
                "pieces": {"total": pieces, "done": pieces},
                "tokens": tokens,
            }
        if not pending and not holder:
            raise TokenmillError(f"No build has begun in {folder.url}. Give the folder that followed -o.")
        parts = list(Workspace(folder).parts(pending.plan).values()) if pending else []
        receipts = [receipt for piece in parts for receipt in piece]
        tasks = queued.tasks(folder, queued.submitted(folder))
        causes = [holder.failure if holder else None, *(task.cause for task in tasks)]
        cause, busy = next(filter(None, causes), None), running or any(task.live for task in tasks)
        return {
            "path": folder.url,
            "state": "running" if busy else "failed" if cause else "stopped",
            "builder": str(holder) if running else None,
            "cause": cause,
            "tasks": [task._asdict() for task in tasks],
            "pieces": {"total": len(parts), "done": sum(map(is_finished, parts))},
            "bytes": {
                "total": sum(file.size for file in pending.plan.inputs) if pending else 0,
                "done": sum(receipt.progress for receipt in receipts),
            },
            "tokens": sum(receipt.tokens for receipt in receipts),
        }
