"""The main commands beside another checkout's, such as the last release's.

python -m benchmarks.release OTHER_CHECKOUT CORPORA [ROUNDS] [NAME...]
"""

import compileall
import sys
import tempfile
from pathlib import Path

import tokenmill
from benchmarks.chats import write_chats
from benchmarks.harness import call, compared, cpu_seconds, table
from benchmarks.leaks import write_questions

_CHATS = 30_000
_TYPICAL_LOG_LENGTH = 5.5


def _commands(corpora: Path, scratch: Path, own: Path) -> dict[str, list[object]]:
    """The first makes the dataset that the later ones read."""
    prose, data, out = corpora / "prose.jsonl", own / "prose", ["-o", own / "out", "--overwrite"]
    chat = ["--kind", "chat", "--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    return {
        "build": ["build", prose, "-o", data, "--tokenizer", "gpt2", "--overwrite"],
        "arrange": ["build", prose, *out, "--tokenizer", "gpt2", "--shuffle", "--dedup", "--val", "1%"],
        "chats": ["build", scratch / "chats.jsonl", *out, *chat],
        "convert": ["convert", data, *out, "--shuffle"],
        "search": ["search", data, "the quick brown fox"],
        "dedup": ["dedup", data, "--overwrite"],
        "decontaminate": [
            "decontaminate",
            data,
            "--benchmark",
            scratch / "questions.jsonl",
            "--key",
            "question",
            "--replace",
            "--overwrite",
        ],
    }


def main(other: Path, corpora: Path, rounds: int, names: list[str]) -> None:
    sources = [other / "src", Path(tokenmill.__file__).parents[1]]
    for source in sources:  # An installed package has its bytecode; a checkout may not.
        compileall.compile_dir(source, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        write_chats(corpora / "prose.jsonl", scratch / "chats.jsonl", _CHATS, _TYPICAL_LOG_LENGTH)
        write_questions(corpora / "prose.jsonl", scratch / "questions.jsonl")
        programs = [["env", f"PYTHONPATH={source}", sys.executable, "-m", "tokenmill"] for source in sources]
        sides = [
            (program, _commands(corpora, scratch, scratch / str(n))) for n, program in enumerate(programs)
        ]
        for program, commands in sides:
            call([*program, *commands["build"]])
        rows = []
        for name in names or sides[0][1]:
            seconds: list[list[float]] = [[], []]
            for _ in range(rounds):
                for (program, commands), own in zip(sides, seconds):
                    own.append(cpu_seconds([*program, *commands[name]]))
            rows.append([name, *compared(*seconds)])
    table("CPU seconds beside another checkout", ("Command", "The other", "This one", "Ratio"), rows)


if __name__ == "__main__":
    other, corpora, *more = sys.argv[1:]
    main(Path(other), Path(corpora), int(more[0]) if more else 5, more[1:])
