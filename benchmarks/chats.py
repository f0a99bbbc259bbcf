"""Building and packing chats, with SmolLM2's tokenizer and template."""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import TOKENMILL, Bench, call, peer, table

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PACK = """
import sys, time
from tokenmill import Mix
started = time.perf_counter()
mix = Mix(sys.argv[1], seq_len=2048, overlong="drop")
seconds, packed = time.perf_counter() - started, mix.summary()["sources"][0]
print(f"{packed['chats']:,} {seconds:.2f} {packed['fill']:.2%}")
"""


def _write(corpus: Path, path: Path, count: int, typical: float) -> Path:
    """Chats of one to three exchanges, cut from a corpus so that no text repeats."""
    rng = random.Random(0)

    def turns() -> Iterator[str]:
        with open(corpus, "rb") as records:
            for text in (json.loads(record)["text"] for record in records):
                at = 0
                while at < len(text):
                    yield text[at : (at := at + 1 + int(rng.lognormvariate(typical, 0.9)))]

    said = turns()
    with open(path, "w") as file:
        for _ in range(count):
            roles = ["user", "assistant"] * rng.randint(1, 3)
            if len(messages := [{"role": role, "content": words} for role, words in zip(roles, said)]) < len(
                roles
            ):
                break
            file.write(json.dumps({"messages": messages}) + "\n")
    return path


def build(bench: Bench) -> None:
    chats = _write(bench.corpora / "prose.jsonl", bench.scratch / "chats.jsonl", 10**6, 5.6)
    ours = bench.race({"tokenmill": bench.build(chats, "--kind=chat", tokenizer=SMOLLM2)})
    seconds = ours | bench.race({"datasets.map": peer("datasets_chat", SMOLLM2, chats, bench.out)}, rounds=1)
    rows = [(name, f"{time:.2f}", f"{time / seconds['tokenmill']:.1f}") for name, time in seconds.items()]
    count = chats.read_bytes().count(b"\n")
    table(f"Building {count:,} chats cut from the prose", ("Tool", "Seconds", "Times tokenmill's"), rows)


def pack(bench: Bench) -> None:
    chats, out = (
        _write(bench.corpora / "code.jsonl", bench.scratch / "million.jsonl", 1_010_000, 4.8),
        bench.scratch / "million",
    )
    call([*TOKENMILL, "build", chats, "-o", out, "--kind=chat", "--tokenizer", SMOLLM2])
    row = call([sys.executable, "-c", _PACK, out]).decode().split()
    table("Packing chats into rows of 2,048", ("Chats", "Making the mix, s", "Rows filled"), [row])
