"""Show how far a build has come, and why it stopped if it did.

example:
  tokenmill status data/corpus
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from tokenmill.cli.arguments import Parser, add_json
from tokenmill.cli.display import show, show_json, show_pairs, tally
from tokenmill.config.units import show_size

_FAILURES_SHOWN = 10


def configure(parser: Parser) -> None:
    parser.add_argument("output", metavar="OUT", help="the build's output folder")
    add_json(parser)


def show_status(found: Mapping[str, Any]) -> None:
    size, tasks = found.get("bytes"), found.get("tasks", [])
    failed = [task for task in tasks if task["state"] == "failed"]
    stages = {
        task["stage"]: Counter(t["state"] for t in tasks if t["stage"] == task["stage"]) for task in tasks
    }
    show(f"{found['path']}: {found['state']}")
    show_pairs(
        [
            ("builder", found.get("builder")),
            ("pieces", "{done:,} of {total:,} done".format(**found["pieces"])),
            ("input", size and f"{show_size(size['done'])} of {show_size(size['total'])}"),
            ("tokens", f"{found['tokens']:,}"),
            *((stage, f"Slurm tasks: {tally(states)}") for stage, states in stages.items()),
            ("cause", not failed and found.get("cause")),
        ]
    )
    for task in failed[:_FAILURES_SHOWN]:
        show(f"Job {task['job']} ({task['stage']}) failed: {task['cause']}\n  log: {task['log']}")


def run(output: str, json: bool) -> None:
    from tokenmill.pipeline.status import status

    (show_json if json else show_status)(found := status(output))
    if not json and found["state"] in ("failed", "stopped"):
        show("The same command resumes it.")
