"""Pieces of Markdown that read the same on the site and in a repository's browser."""

import re
from collections.abc import Iterable, Sequence


def prose(text: str) -> str:
    """Keep plain text plain. Outside backticks, `<`, `*` and a leading `_` would be markup."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [re.sub(r"(\*|\b_)", r"\\\1", part).replace("<", "&lt;") for part in parts[::2]]
    return "".join(parts)


def fenced(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```"


def _cell(text: str) -> str:
    # No way to escape a bar within backticks works in both dialects, so such code is written as HTML.
    text = re.sub(r"`([^`]*)`", lambda code: f"<code>{code[1]}</code>" if "|" in code[1] else code[0], text)
    return text.replace("|", "&#124;")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table with no rows is left out."""
    lines = ["| " + " | ".join(map(_cell, row)) + " |" for row in rows]
    return "\n".join(["| " + " | ".join(header) + " |", "|" + "---|" * len(header), *lines]) if lines else ""


def anchor(heading: str, separator: str = "-") -> str:
    """The name that GitHub gives a heading. The site uses it too, so that one link serves both."""
    return re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", separator)
