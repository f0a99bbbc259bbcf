"""How fast search scans, and how its time and memory grow."""

import json
import resource
import time

import tokenmill as tm
from benchmarks.harness import TOKENMILL, Bench, call, table
from tokenmill.curate.search.searching import PhraseSearch


def _sentences(bench: Bench, count: int) -> list[str]:
    """Runs of ten words from all over the corpus, so that each occurs in it."""
    with open(bench.tenth("prose.jsonl"), "rb") as records:
        lines = (line.split(" ") for record in records for line in json.loads(record)["text"].split("\n"))
        found = [
            " ".join(words[1:11]) for words in lines if len(words) > 11 and all(map(str.isalpha, words[1:11]))
        ]
    return found[:: max(len(found) // count, 1)][:count]


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def rates(bench: Bench) -> None:
    small, large, sentences = (
        bench.scratch / "searched",
        bench.scratch / "searched-10",
        _sentences(bench, 100),
    )
    call([*TOKENMILL, "build", bench.corpora / "prose.jsonl", "-o", small, "--tokenizer", "gpt2"])
    copies = [bench.scratch / f"searched-copy-{number}" for number in range(10)]
    for copy in copies:
        call(["cp", "-rl", small, copy])
    call([*TOKENMILL, "convert", *copies, "-o", large])

    def row(path: object, name: str, phrases: list[str], loose: bool) -> list[str]:
        command = [*TOKENMILL, "search", path, *phrases, *["--loose"] * loose]
        tokens, search = tm.open(str(path)).num_tokens, PhraseSearch(str(path), phrases, loose, {})
        scans, wholes = [], []
        for _ in range(bench.rounds):
            started = time.process_time()
            matches = sum(len(hits) for _, hits in search.hits(quiet=True))
            scans.append(time.process_time() - started)
            started = _children_seconds()
            call(command)
            wholes.append(_children_seconds() - started)
        scan, whole = (sorted(times)[len(times) // 2] for times in (scans, wholes))
        figures = tokens / 1e6, matches, tokens / scan / 1e6, tokens / whole / 1e6, bench.memory(command)[0]
        return [name, *(f"{figure:,.0f}" for figure in figures), f"{whole:.2f}"]

    cases = [
        ("One sentence", sentences[50:51], False),
        ("100 phrases", sentences, False),
        ("One sentence, loose", sentences[50:51], True),
    ]
    table(
        "Search, in millions of tokens a CPU second",
        ("Query", "M tokens", "Matches", "Scan", "With start-up", "Peak MB", "CPU s"),
        (row(path, *case) for path in (small, large) for case in cases),
    )
