"""The English part of the prose corpus, which the scorers are timed on."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

ENGLISH_SOURCES = ("dictionary", "linux-doc", "python-doc")
COMMON_WORDS = re.compile(r"\b(?:the|and|that|with|which|this)\b")


def is_english(row: dict[str, str]) -> bool:
    """The handbook and the kernel's manual hold translations, and no field says which pages those are."""
    text = row["text"]
    if len(text.encode()) > 1.05 * len(text):
        return False
    if row["source"] == "handbook":
        return len(COMMON_WORDS.findall(text)) > 0.05 * len(text.split())
    return row["source"] in ENGLISH_SOURCES


def english_rows(corpora: Path) -> Iterator[dict[str, str]]:
    with open(corpora / "prose.jsonl", encoding="utf-8") as lines:
        yield from filter(is_english, map(json.loads, lines))


def english_prose(corpora: Path) -> Path:
    """The path of english.jsonl, which is written beside the corpora the first time."""
    path = corpora / "english.jsonl"
    if not path.exists():
        partial = path.with_suffix(".partial")
        with open(partial, "w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in english_rows(corpora))
        partial.rename(path)
    return path
