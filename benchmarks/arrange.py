"""Shuffling, merging and splitting, beside a plain build, datatrove's merger and GNU split."""

import filecmp
import shutil
from pathlib import Path

from benchmarks.harness import TOKENMILL, Bench, call, compared, peer, spread, table


def shuffle(bench: Bench) -> None:
    def row(name: str) -> tuple[str, ...]:
        corpus = bench.corpora / name
        commands = {"plain": bench.build(corpus), "both": bench.build(corpus, "--shuffle", "--dedup")}
        return name, *compared(*bench.laps(commands).values())

    header = ("Corpus", "Plain, s", "--shuffle --dedup, s", "Ratio")
    table("The cost of shuffling and deduplicating", header, map(row, ("prose.jsonl", "code.jsonl")))


def merge(bench: Bench) -> None:
    def row(name: str, corpus: Path) -> tuple[str, ...]:
        source = bench.scratch / "datatrove"
        call([*TOKENMILL, "build", corpus, "-o", source, "--tokenizer=gpt2", "--format=datatrove"])
        commands = {
            "theirs": peer("datatrove_merge", source, bench.out),
            "ours": [*TOKENMILL, "convert", source, "-o", bench.out, "--shuffle"],
        }
        theirs, ours = bench.laps(commands).values()
        shutil.rmtree(source)
        return name, *compared(ours, theirs, 1)

    header = ("Corpus", "convert --shuffle, s", "DocumentTokenizerMerger, s", "Speed ratio")
    corpora = {name: bench.corpora / f"{name}.jsonl" for name in ("code", "prose")}
    corpora["prose, a line to a document"] = bench.short()
    table("Shuffling tokenized shards", header, map(row, corpora, corpora.values()))


def split(bench: Bench) -> None:
    corpus, size = bench.corpora / "code.jsonl", "100m"
    commands = {
        "GNU split -C": ["split", "-C", size, "-d", corpus, bench.out / "theirs_"],
        "tokenmill split-lines": [*TOKENMILL, "split-lines", corpus, "-o", bench.out, "--size", size],
    }
    seconds = bench.laps(commands)
    call(commands["GNU split -C"])
    pairs = zip(sorted(bench.out.glob("theirs_*")), sorted(bench.out.glob("*.shard_*")), strict=True)
    if not all(filecmp.cmp(theirs, ours, shallow=False) for theirs, ours in pairs):
        raise SystemExit("The shards differ from GNU split's.")
    rows = [(name, spread(times)) for name, times in seconds.items()]
    table(f"Splitting code.jsonl at {size}, to the same bytes", ("Tool", "Seconds"), rows)
