"""The table of tokenizer kinds. Adding a kind takes one module in this package and one line here."""

from importlib import import_module
from typing import Any, NamedTuple


class TokenizerKind(NamedTuple):
    """`spelling` is what --tokenizer takes: a word, or a prefix and a colon. Kinds read from files have none."""

    class_name: str
    spelling: str | None = None


# Each key names a module. Datasets store the key, so it must never change.
KINDS = {
    "huggingface": TokenizerKind("HuggingFace"),
    "pieces": TokenizerKind("SentencePiece"),
    "ranks": TokenizerKind("Tiktoken", "tiktoken:NAME"),
    "raw": TokenizerKind("Bytes", "bytes"),
}


def class_of(kind: str) -> Any:
    """Import a kind's class only now, so that a build loads the library of no other kind."""
    return getattr(import_module(f"{__package__}.{kind}"), KINDS[kind].class_name)
