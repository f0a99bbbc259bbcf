"""`tokenmill build` beside its peers, with GPT-2."""

import json
import os

from benchmarks.harness import TOKENMILL, Bench, call, peer, table

CORPORA = ("prose.jsonl", "prose.parquet", "code.jsonl", "code.parquet")


def peers(bench: Bench) -> None:
    prose = bench.corpora / "prose.jsonl"
    scripts = {"datatrove": "datatrove_tokenize", "tiktoken pool": "tiktoken_pool"}
    commands = {name: peer(script, bench.gpt2, prose, bench.out) for name, script in scripts.items()}
    slow = bench.race({"datatrove": commands.pop("datatrove")}, rounds=1)
    seconds = bench.race({"tokenmill": bench.build(prose), **commands}) | slow
    rows = [(name, f"{time:.2f}", f"{time / seconds['tokenmill']:.1f}") for name, time in seconds.items()]
    table("Building prose.jsonl", ("Tool", "Seconds", "Times tokenmill's"), rows)


def bare(bench: Bench) -> None:
    def row(name: str) -> tuple[str, ...]:
        corpus = bench.corpora / name
        commands = {
            "bare": peer("bare_gigatoken", bench.gpt2, corpus, bench.out),
            "ours": bench.build(corpus),
        }
        theirs, ours = bench.race(commands).values()
        memory = [f"{bench.memory(command)[1]:,.0f}" for command in commands.values()]
        call([*TOKENMILL, "verify", bench.out])
        return name, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}", *memory

    header = ("Corpus", "Script, s", "tokenmill, s", "Speed ratio", "Script, MB", "tokenmill, MB")
    table("Beside the bare gigatoken script", header, map(row, CORPORA))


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
        one, every = bench.race({"one": ["taskset", "-c", core, *command], "every": command}).values()
        return name, f"{one:.2f}", f"{every:.2f}", f"{one / every:.2f}"

    header = ("Corpus", "One core, s", f"{len(os.sched_getaffinity(0))} cores, s", "Gain")
    table("More cores", header, map(row, ("prose.jsonl", "code.jsonl")))
