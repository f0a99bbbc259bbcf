"""Decoding a dataset with `texts()`, beside a loop over `text(i)`.

Run it alone as `python -m benchmarks.score_texts CORPORA`.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.english import english_prose
from benchmarks.harness import TOKENMILL, Bench, Command, call, cpu_seconds, spread, table

_WAYS = {
    "`texts()`": "data.texts()",
    "`text(i)`, on every tenth document": "map(data.text, range(0, len(data), 10))",
}
_LONG_BYTES = 100_000_000


def _python(dataset: Path, code: str) -> Command:
    return [
        sys.executable,
        "-c",
        f"import sys, tokenmill; data = tokenmill.open(sys.argv[1])\n{code}",
        dataset,
    ]


def _built(bench: Bench, name: str, *inputs: Path) -> Path:
    call([*TOKENMILL, "build", *inputs, "-o", bench.scratch / name, "--tokenizer", "gpt2", "--overwrite"])
    return bench.scratch / name


def texts(bench: Bench) -> None:
    dataset, rows = _built(bench, "english", english_prose(bench.corpora)), []
    for name, way in _WAYS.items():
        # This first run also fills the cache with the tokenizer's table.
        megabytes = int(call(_python(dataset, f"print(sum(len(text.encode()) for text in {way}))"))) / 1e6
        loop = _python(dataset, f"for text in {way}: pass")
        speeds = [megabytes / cpu_seconds(loop) for _ in range(bench.rounds)]
        rows.append([name, f"{megabytes:.0f}", spread(speeds, 0)])
    table("Decoding the English prose", ["", "MB", "MB a CPU second, whole process"], rows)


def texts_memory(bench: Bench) -> None:
    prose, long = english_prose(bench.corpora), bench.scratch / "long.jsonl"
    copies = [bench.scratch / f"english-{number}.jsonl" for number in range(10)]
    for copy in copies:
        copy.write_bytes(prose.read_bytes())
    with open(prose, "rb") as lines:
        text = "\n".join(json.loads(line)["text"] for line in lines)
    long.write_text(json.dumps({"text": text[:_LONG_BYTES]}) + "\n")
    corpora = {"the English prose": [prose], "ten times as much": copies, "one document of 100 MB": [long]}
    rows = []
    for name, inputs in corpora.items():
        loop = _python(_built(bench, "decoded", *inputs), "for text in data.texts(): pass")
        rows.append([name, f"{bench.memory(loop)[0]:.0f}"])
    table("Memory of `texts()`", ["", "peak MB"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        texts(Bench(Path(sys.argv[1]), Path(scratch), rounds=3))
