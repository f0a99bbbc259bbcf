"""`score --with rules` beside datatrove's filters: speed, agreement and memory.

python -m benchmarks.score_rules CORPORA
"""

import json
import statistics
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import tokenmill as tm
from benchmarks.english import english_prose
from benchmarks.harness import TOKENMILL, Bench, Command, call, cpu_seconds, peer, spread, table

_ONE_IN = 200  # datatrove is timed on only this share of the documents.
_TECHNICAL_DOCUMENTS = 300
_OTHERS = ("language", "pii")
_VERDICTS = ("gopher", "fineweb")


def _rows(path: Path) -> list[dict[str, str]]:
    with open(path, "rb") as lines:
        return list(map(json.loads, lines))


def _written(path: Path, rows: Iterable[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _megabytes(path: Path) -> float:
    return sum(len(row["text"].encode()) for row in _rows(path)) / 1e6


def _built(bench: Bench, corpus: Path) -> Path:
    dataset = bench.scratch / f"rules-{corpus.stem}"
    if not dataset.exists():
        call([*TOKENMILL, "build", corpus, "-o", dataset, "--tokenizer", "gpt2"])
    return dataset


def _score(dataset: Path, *others: str) -> Command:
    scorers = [f"--with={scorer}" for scorer in ("rules", *others)]
    return [*TOKENMILL, "score", dataset, *scorers, "--overwrite", "--workers", 1]


def speed(bench: Bench) -> None:
    english = english_prose(bench.corpora)
    sample = _written(bench.scratch / "sample.jsonl", _rows(english)[::_ONE_IN])
    dataset, size, sample_size = _built(bench, english), _megabytes(english), _megabytes(sample)
    ours, theirs = [], []
    for _ in range(bench.rounds):
        theirs.append(sample_size / json.loads(call(peer("datatrove_rules", sample)))["seconds"])
        ours.append(size / cpu_seconds(_score(dataset)))
    times = spread([our / their for our, their in zip(ours, theirs)], 0)
    rows = [
        ["datatrove, without start-up", f"{sample_size:.1f}", f"{statistics.median(theirs):.2f}", "1"],
        ["tokenmill, the whole process", f"{size:.0f}", f"{statistics.median(ours):.1f}", times],
    ]
    table("Gopher's and FineWeb's rules", ("Tool", "MB of English", "MB a CPU second", "Speed"), rows)


def agreement(bench: Bench) -> None:
    english = _rows(english_prose(bench.corpora))
    handbook = [row for row in english if row["source"] == "handbook"]
    technical = [row for row in english if row["source"].endswith("-doc")][:_TECHNICAL_DOCUMENTS]
    sample = _written(bench.scratch / "agreement.jsonl", handbook + technical)
    theirs = json.loads(call(peer("datatrove_rules", sample)))["verdicts"]
    dataset = _built(bench, sample)
    call(_score(dataset))
    pairs = list(zip(tm.open(dataset).table(_VERDICTS).to_pylist(), theirs, strict=True))
    rows = []
    for name, own in (("The handbook", pairs[: len(handbook)]), ("Technical text", pairs[len(handbook) :])):
        shares = (statistics.mean(our[each] == their[each] for our, their in own) for each in _VERDICTS)
        rows.append([name, f"{len(own):,}", *(f"{share:.1%}" for share in shares)])
    table("Verdicts that equal datatrove's", ("English text", "Documents", *_VERDICTS), rows)


def memory(bench: Bench) -> None:
    english = english_prose(bench.corpora)
    once, tenfold = _built(bench, english), bench.scratch / "rules-tenfold"
    copies = [bench.scratch / f"rules-copy-{number}" for number in range(10)]
    for copy in copies:
        call(["cp", "-rl", once, copy])
    call([*TOKENMILL, "convert", *copies, "-o", tenfold])
    text = "\n".join(row["text"] for row in _rows(english))[: 100 * 10**6]
    single = _written(bench.scratch / "single.jsonl", [{"text": text}])
    commands = {
        "Scoring the English prose": _score(once, *_OTHERS),
        "Scoring ten times as much": _score(tenfold, *_OTHERS),
        "Building one document of 100 MB": bench.build(single),
        "Scoring it": _score(_built(bench, single), *_OTHERS),
    }
    rows = ([name, f"{bench.memory(command)[0]:.0f}"] for name, command in commands.items())
    table("The memory of rules, language and pii together", ("Work", "Largest process, MB"), rows)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(sys.argv[1]), Path(scratch), rounds=3)
        speed(bench)
        agreement(bench)
