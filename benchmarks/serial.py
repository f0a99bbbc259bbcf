"""How much of a build with --dedup --shuffle only one process can do.

That is the planning, everything that the coordinating process does from the first stage on, and each stage
that has one item. Start-up is the coordinator's time before the first stage, less the planning: imports, the
tokenizer and its engine. There is one worker, so the coordinator reads no input for it.

Some of the rest is fixed too, such as forking a worker for each stage. A build of one document measures that.
"""

import json
import shutil
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, call, spread, table

_SERIAL = ("planning", "coordinating", "one-item stages", "publishing")
_OPTIONS = ("--dedup", "--shuffle", "--workers", 1, "--quiet")


def _metered(bench: Bench, corpus: Path) -> dict[str, Any]:
    shutil.rmtree(bench.out, ignore_errors=True)
    command = [sys.executable, Path(__file__).with_name("metered.py"), *bench.build(corpus, *_OPTIONS)[1:]]
    spent = json.loads(call(command).splitlines()[-1])
    stages, shards = spent["stages"], json.loads((bench.out / "tokenmill.json").read_text())["shards"]
    return {
        "start-up": spent["first stage began"] - spent["planning"],
        "planning": spent["planning"],
        "coordinating": spent["last stage ended"] - spent["first stage began"],
        "one-item stages": sum(stage["seconds"] for stage in stages.values() if stage["items"] == 1),
        "publishing": spent["ended"] - spent["last stage ended"],
        "all": spent["ended"] + sum(stage["seconds"] for stage in stages.values()),
        "stages": stages,
        "documents": sum(shard["documents"] for shard in shards),
        "tokens": sum(shard["tokens"] for shard in shards),
    }


def _tenfold(corpus: Path, path: Path) -> Path:
    """Each copy of a text begins with another digit, so that none is a duplicate."""
    with open(corpus, "rb") as lines, open(path, "w") as file:
        for copy in range(10):
            lines.seek(0)
            file.writelines(
                json.dumps({"text": f"{copy} {json.loads(line)['text']}"}) + "\n" for line in lines
            )
    return path


def _shares(bench: Bench) -> None:
    prose, one = bench.corpora / "prose.jsonl", bench.scratch / "one.jsonl"
    one.write_text('{"text": "One document."}\n')
    tenfold = _tenfold(prose, bench.scratch / "tenfold.jsonl")
    corpora = {"one document": one, "prose": prose, "ten times the prose": tenfold}
    rounds = [[_metered(bench, corpus) for corpus in corpora.values()] for _ in range(bench.rounds)]
    tenfold.unlink()
    columns = list(zip(*rounds))
    # Every stage has one item for one document, but only layout always does.
    fixed = statistics.median(
        run["planning"] + run["coordinating"] + run["stages"]["layout"]["seconds"] + run["publishing"]
        for run in columns[0]
    )

    def shares(runs: Sequence[dict[str, Any]], less: float) -> str:
        return spread([100 * (sum(run[part] for part in _SERIAL) - less) / run["all"] for run in runs], 2)

    rows = [
        (name.capitalize(), *(f"{runs[0][name]:,}" for runs in columns)) for name in ("documents", "tokens")
    ]
    for part in ("all", "start-up", *_SERIAL):
        rows.append(
            (f"{part.capitalize()}, s", *(spread([run[part] for run in runs], 3) for runs in columns))
        )
    rows.append(("One process only, % of all", "", *(shares(runs, 0) for runs in columns[1:])))
    rows.append(
        (f"The same, less the fixed {fixed:.3f} s", "", *(shares(runs, fixed) for runs in columns[1:]))
    )
    table("CPU time with --dedup --shuffle", ("What", *corpora), rows)

    def stage(name: str, runs: Sequence[dict[str, Any]]) -> tuple[object, str]:
        return runs[0]["stages"][name]["items"], spread([run["stages"][name]["seconds"] for run in runs], 3)

    header = ("Stage", "Items", "prose, s", "Items", "ten times the prose, s")
    rows = [(name, *stage(name, columns[1]), *stage(name, columns[2])) for name in columns[1][0]["stages"]]
    table("The workers' CPU time in each stage", header, rows)


def _copies(bench: Bench, count: int = 2_000_000) -> None:
    corpus, peaks = bench.scratch / "numbers.jsonl", {}
    for name, kinds in {"distinct texts": count, "copies of one text": 1}.items():
        with open(corpus, "w") as file:
            file.writelines(f'{{"text":"{number % kinds:07}"}}\n' for number in range(count))
        peaks[name], _ = bench.memory(bench.build(corpus, *_OPTIONS, tokenizer="bytes"))
    rows = [(name, f"{peak:.0f}", f"{peak / peaks['distinct texts']:.2f}") for name, peak in peaks.items()]
    table(f"Memory for {count:,} documents", ("Documents", "Largest process, MB", "Ratio"), rows)


def serial(bench: Bench) -> None:
    _shares(bench)
    _copies(bench)
