"""Appending 1% to a dataset, beside the build that made it."""

import shutil
import statistics
import time
from pathlib import Path

from benchmarks.harness import Bench, Command, call, spread, table


def _seconds(command: Command) -> float:
    started = time.perf_counter()
    call(command)
    return time.perf_counter() - started


def _cut(corpus: Path, old: Path, new: Path) -> None:
    """Every hundred-and-first line is new."""
    with open(corpus, "rb") as lines, open(old, "wb") as old_file, open(new, "wb") as new_file:
        for number, line in enumerate(lines):
            (old_file if number % 101 else new_file).write(line)


def append(bench: Bench) -> None:
    old, new, tiny = (bench.scratch / f"append-{name}.jsonl" for name in ("old", "new", "tiny"))
    _cut(bench.corpora / "prose.jsonl", old, new)
    tiny.write_text("".join(f'{{"text": "line {number}"}}\n' for number in range(1000)))

    def one_round(options: list[str]) -> tuple[float, ...]:
        shutil.rmtree(bench.out, ignore_errors=True)
        start_up = _seconds(bench.build(tiny, *options))
        shutil.rmtree(bench.out)
        build = _seconds(bench.build(old, *options))
        return start_up, build, _seconds(bench.build(new, "--append", *options))

    def row(options: str) -> tuple[str, ...]:
        rounds = [one_round(options.split()) for _ in range(bench.rounds)]
        medians = (f"{statistics.median(seconds):.2f}" for seconds in zip(*rounds))
        shares = [(added - start_up) / (build - start_up) for start_up, build, added in rounds]
        return options or "none", *medians, spread(shares)

    header = ("Options", "Start-up, s", "Build, s", "Append, s", "Ratio without start-up")
    table("Appending 1% to prose.jsonl", header, map(row, ("", "--dedup --val 1%")))
