"""How fast decontaminate is beside datatrove's filter, and how its time and memory grow."""

import json
import random
import statistics
from pathlib import Path

from benchmarks.harness import TOKENMILL, Bench, call, cpu_seconds, peer, spread, table

_QUESTIONS = 15_000  # About as many as GSM8K and MMLU have together.
_ONE_IN = 30  # datatrove gets only this share of the documents.


def write_questions(sample: Path, path: Path) -> None:
    """The corpus's words in a random order, except that one question in 500 is a passage of it."""
    with open(sample, "rb") as records:
        words = [word for record in records for word in json.loads(record)["text"].split() if word.isalpha()]
    rng = random.Random(0)
    with open(path, "w") as file:
        for number in range(_QUESTIONS):
            start, length = rng.randrange(len(words) - 60), rng.randint(10, 60)
            chosen = rng.choices(words, k=length) if number % 500 else words[start : start + length]
            print(json.dumps({"question": " ".join(chosen)}), file=file)


def rates(bench: Bench) -> None:
    prose, scratch = bench.corpora / "prose.jsonl", bench.scratch / "leaks"
    small, large, sample, questions = (
        scratch / name for name in ("1", "10", "sample.jsonl", "questions.jsonl")
    )
    call([*TOKENMILL, "build", prose, "-o", small, "--tokenizer", "gpt2"])
    copies = [scratch / f"copy-{number}" for number in range(10)]
    for copy in copies:
        call(["cp", "-rl", small, copy])
    call([*TOKENMILL, "convert", *copies, "-o", large])
    with open(prose, "rb") as lines, open(sample, "wb") as file:
        file.writelines(line for number, line in enumerate(lines) if number % _ONE_IN == 0)
    write_questions(sample, questions)

    filtering = peer("datatrove_decontaminate", sample, questions, scratch / "index")
    seconds = statistics.median(float(call(filtering)) for _ in range(bench.rounds))
    size = sample.stat().st_size / 1e6
    theirs = size / seconds
    rows = [["datatrove, without start-up", f"{size:,.0f}", f"{seconds:.1f}", f"{theirs:.2f}", "1", ""]]
    for dataset, times in ((small, 1), (large, 10)):
        options = ["--benchmark", questions, "--key", "question", "--overwrite", "--workers", 1]
        command, size = [*TOKENMILL, "decontaminate", dataset, *options], times * prose.stat().st_size / 1e6
        runs = [cpu_seconds(command) for _ in range(bench.rounds)]
        seconds = statistics.median(runs)
        speed = f"{size / seconds:.0f}", spread([size / each / theirs for each in runs], 0)
        rows.append(
            ["tokenmill", f"{size:,.0f}", f"{seconds:.1f}", *speed, f"{bench.memory(command)[0]:.0f}"]
        )
    header = ("Tool", "MB of prose", "CPU s", "MB a CPU second", "Speed", "Largest process, MB")
    table(f"Finding {_QUESTIONS:,} questions", header, rows)
