"""The pii and language scorers beside a build, and how often language is right.

python -m benchmarks.score_pii CORPORA
"""

import json
import re
import shutil
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

import tokenmill as tm
from benchmarks.english import english_prose, english_rows, is_english
from benchmarks.harness import TOKENMILL, Bench, call, cpu_seconds, ratios, table

SCRIPTS = {
    "latin": re.compile("[A-Za-z]+"),
    "cyrillic": re.compile("[а-яА-ЯёЁ]+"),
    "cjk": re.compile("[\u3041-\u30ff\u4e00-\u9fff]+"),
}
KANA = re.compile("[\u3041-\u30ff]")
ITALIAN = re.compile(r"\b(?:che|della|sono|essere|questo)\b")


def rates(bench: Bench) -> None:
    corpus = english_prose(bench.corpora)
    megabytes = sum(len(row["text"].encode()) for row in english_rows(bench.corpora)) / 1e6
    seconds: dict[str, list[float]] = {"build": [], "pii": [], "language": []}
    for _ in range(bench.rounds):
        shutil.rmtree(bench.out, ignore_errors=True)
        seconds["build"].append(cpu_seconds(bench.build(corpus)))
        for scorer in ("pii", "language"):
            seconds[scorer].append(cpu_seconds([*TOKENMILL, "score", bench.out, "--with", scorer]))
    table(
        f"PII and language on {megabytes:.0f} MB of English, in CPU time of the whole process",
        ("Work", "MB a CPU second", "Times as fast as the build"),
        (
            (name, f"{megabytes / statistics.median(own):.0f}", ratios(seconds["build"], own))
            for name, own in seconds.items()
        ),
    )


def known_language(row: dict[str, str]) -> str | None:
    """Translations have untranslated pages and parts, so a page goes by the script of most of its letters' bytes.

    The corpus's only Cyrillic is Russian, and kana tell Japanese from Chinese. Pages in Latin letters count if
    they are of the English prose, except for the Italian ones in the kernel's manual.
    """
    text = row["text"]
    sizes = {name: len("".join(script.findall(text)).encode()) for name, script in SCRIPTS.items()}
    script = max(sizes, key=sizes.__getitem__)
    if script == "cyrillic":
        return "ru"
    if script == "cjk":
        return "ja" if KANA.search(text) else "zh"
    return "en" if is_english(row) and not ITALIAN.search(text) else None


def accuracy(bench: Bench) -> None:
    corpus, dataset = bench.corpora / "prose.jsonl", bench.scratch / "languages"
    call([*TOKENMILL, "build", corpus, "-o", dataset, "--tokenizer", "gpt2"])
    call([*TOKENMILL, "score", dataset, "--with", "language"])
    found = tm.open(dataset).table("language")["language"].to_pylist()
    pages, right = Counter(), Counter()
    with open(corpus, "rb") as lines:
        for row, language in zip(map(json.loads, lines), found, strict=True):
            if len(row["text"]) > 500 and (known := known_language(row)):
                pages[known] += 1
                right[known] += language == known
    table(
        "Language, on pages of over 500 characters",
        ("Language", "Pages", "Right"),
        ((name, f"{count:,}", f"{right[name] / count:.1%}") for name, count in pages.most_common()),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (rates, accuracy):
            measure(Bench(Path(sys.argv[1]), Path(scratch), rounds=3))
