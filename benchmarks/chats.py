"""Building and packing chats, with SmolLM2's tokenizer and template."""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import TOKENMILL, Bench, call, compared, peer, table

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# SmolLM2's own template has no place for a call.
_SHOWS_CALLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PACK = """
import sys, time
from tokenmill import Mix
started = time.perf_counter()
mix = Mix(sys.argv[1], seq_len=2048, overlong="drop")
seconds, packed = time.perf_counter() - started, mix.summary()["sources"][0]
print(f"{packed['chats']:,} {seconds:.2f} {packed['fill']:.2%}")
"""


def write_chats(corpus: Path, path: Path, count: int, typical: float) -> Path:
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


def _with_calls(chats: Path, path: Path) -> Path:
    """The same chats, but each first answer becomes a tool's result, which a call asks for and an answer cites."""
    with open(chats, "rb") as records, open(path, "w") as file:
        for record in records:
            question, answer, *rest = json.loads(record)["messages"]
            function = {"name": "search", "arguments": {"query": question["content"][:40]}}
            call = {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"type": "function", "function": function}],
            }
            result, cited = answer | {"role": "tool"}, answer | {"content": answer["content"][:80]}
            file.write(json.dumps({"messages": [question, call, result, cited, *rest]}) + "\n")
    return path


def _race(bench: Bench, chats: Path, what: str, *template: Path) -> None:
    options = [f"--template={path}" for path in template]
    [ours] = bench.laps({"ours": bench.build(chats, "--kind=chat", *options, tokenizer=SMOLLM2)}).values()
    [theirs] = bench.laps({"theirs": peer("datasets_chat", SMOLLM2, chats, bench.out, *template)}, 1).values()
    count = chats.read_bytes().count(b"\n")
    header = ("tokenmill, s", "datasets.map, s", "Speed ratio")
    table(f"Building {count:,} {what} cut from the prose", header, [compared(ours, theirs * len(ours), 1)])


def build(bench: Bench) -> None:
    prose = bench.corpora / "prose.jsonl"
    _race(bench, write_chats(prose, bench.scratch / "chats.jsonl", 10**6, 5.6), "chats")
    (template := bench.scratch / "calls.jinja").write_text(_SHOWS_CALLS)
    fewer = write_chats(prose, bench.scratch / "fewer.jsonl", 50_000, 5.6)
    _race(bench, _with_calls(fewer, bench.scratch / "calls.jsonl"), "chats with a tool call", template)


def pack(bench: Bench) -> None:
    chats, out = (
        write_chats(bench.corpora / "code.jsonl", bench.scratch / "million.jsonl", 1_010_000, 4.8),
        bench.scratch / "million",
    )
    call([*TOKENMILL, "build", chats, "-o", out, "--kind=chat", "--tokenizer", SMOLLM2])
    row = call([sys.executable, "-c", _PACK, out]).decode().split()
    table("Packing chats into rows of 2,048", ("Chats", "Making the mix, s", "Rows filled"), [row])
