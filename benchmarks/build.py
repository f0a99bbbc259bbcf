"""`tokenmill build` beside its peers."""

import json
import os
from itertools import chain, starmap
from pathlib import Path
from statistics import median

import msgspec

from benchmarks.harness import TOKENMILL, Bench, call, compared, peer, ratios, table
from benchmarks.real_vocabularies import llama3_json

CORPORA = ("prose.jsonl", "prose.parquet", "code.jsonl", "code.parquet")


def peers(bench: Bench) -> None:
    prose = bench.corpora / "prose.jsonl"
    scripts = {"datatrove": "datatrove_tokenize", "tiktoken pool": "tiktoken_pool"}
    commands = {name: peer(script, bench.gpt2, prose, bench.out) for name, script in scripts.items()}
    # datatrove takes far the longest, so it runs once.
    [slow] = bench.laps({"datatrove": commands.pop("datatrove")}, rounds=1)["datatrove"]
    seconds = bench.laps({"tokenmill": bench.build(prose), **commands}) | {"datatrove": [slow] * bench.rounds}
    rows = [
        (name, f"{median(own):.2f}", ratios(own, seconds["tokenmill"], 1)) for name, own in seconds.items()
    ]
    table("Building prose.jsonl", ("Tool", "Seconds", "Times tokenmill's"), rows)


def bare(bench: Bench) -> None:
    def row(name: str, file: Path, tokenizer: object) -> tuple[str, ...]:
        corpus = bench.corpora / name
        commands = {
            "bare": peer("bare_gigatoken", file, corpus, bench.out),
            "ours": bench.build(corpus, tokenizer=tokenizer),
        }
        # This comes first, so that the timed runs find the input and the tokenizer in their caches.
        memory = [f"{bench.memory(command)[1]:,.0f}" for command in commands.values()]
        theirs, ours = bench.laps(commands).values()
        call([*TOKENMILL, "verify", bench.out])
        return name, f"{median(theirs):.2f}", f"{median(ours):.2f}", ratios(theirs, ours), *memory

    llama3 = llama3_json(bench.scratch / "llama3")
    header = ("Corpus", "Script, s", "tokenmill, s", "Speed ratio", "Script, MB", "tokenmill, MB")
    for title, file, tokenizer in (("GPT-2", bench.gpt2, "gpt2"), ("Llama 3", llama3, llama3)):
        rows = (row(name, file, tokenizer) for name in CORPORA)
        table(f"Beside the bare gigatoken script, with {title}", header, rows)


def long_document(bench: Bench) -> None:
    def row(title: str, encoding: str) -> tuple[str, ...]:
        path = bench.scratch / "long.jsonl"
        with (
            open(bench.corpora / "prose.jsonl", "rb") as prose,
            open(bench.corpora / "code.jsonl", "rb") as code,
        ):
            texts = (json.loads(line)["text"].encode(encoding, "ignore") for line in chain(prose, code))
            text = bytearray()
            while len(text) < 200_000_000:
                text += next(texts)
        path.write_bytes(msgspec.json.encode({"text": text.decode()}) + b"\n")
        theirs = bench.memory(peer("bare_gigatoken", bench.gpt2, path, bench.out))[1]
        return title, *(f"{peak:,.0f}" for peak in (theirs, *bench.memory(bench.build(path))))

    header = ("Text", "Script, MB", "tokenmill, largest process", "tokenmill, all processes")
    rows = starmap(row, [("ASCII", "ascii"), ("Many scripts, with emoji", "utf-8")])
    table("Peak memory with one document of 200 MB", header, rows)


def growth(bench: Bench) -> None:
    def row(name: str, *options: str) -> tuple[str, ...]:
        cells = []
        for corpus in (bench.tenth("code.jsonl"), bench.corpora / "code.jsonl"):
            command = bench.build(corpus, *options)
            cells += [f"{bench.race({name: command})[name]:.2f}", f"{bench.memory(command)[0]:.0f}"]
        if not json.loads(call([*TOKENMILL, "verify", bench.out, "--json"]))["ok"]:
            raise SystemExit("The dataset is not whole.")
        return name, *cells

    header = ("Job", "A tenth, s", "A tenth, MB", "Whole, s", "Whole, MB")
    table(
        "Ten times the input (code.jsonl; the largest process)",
        header,
        [row("build"), row("build --shuffle --dedup", "--shuffle", "--dedup")],
    )


def cores(bench: Bench) -> None:
    def row(name: str) -> tuple[str, ...]:
        command, core = bench.build(bench.corpora / name), min(os.sched_getaffinity(0))
        one, every = bench.laps({"one": ["taskset", "-c", core, *command], "every": command}).values()
        return name, *compared(every, one)

    header = ("Corpus", f"{len(os.sched_getaffinity(0))} cores, s", "One core, s", "Gain")
    table("More cores", header, map(row, ("prose.jsonl", "code.jsonl")))
