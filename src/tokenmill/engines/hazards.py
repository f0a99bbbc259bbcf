"""Features of a tokenizer on which both fast engines go wrong, too rarely for the probe to be sure of seeing."""

import re
from collections.abc import Iterator
from typing import Any

from tokenmill.tokenizer.huggingface import HuggingFace


def _patterns(section: Any) -> Iterator[str]:
    if isinstance(section, dict) and "Regex" in section:
        yield section["Regex"]
    elif isinstance(section, dict):
        yield from _patterns(list(section.values()))
    elif isinstance(section, list):
        for each in section:
            yield from _patterns(each)


def check_patterns(tokenizer: HuggingFace) -> None:
    """Refuse patterns that a fast engine reads differently from the reference, which uses Oniguruma."""
    if any(_patterns(tokenizer.pipeline["normalizer"])):
        raise ValueError("it can misread a normalizer's regular expression")
    for pattern in _patterns(tokenizer.pipeline["pre_tokenizer"]):
        outside_classes = re.sub(r"\[[^\]]*\]", "", re.sub(r"\\.", "", pattern))
        if re.search(r"[$^]|\(\?[a-z-]*m", outside_classes):
            raise ValueError("it can misread ^, $ or (?m) in the splitting pattern")


def overlapping_markers(tokenizer: HuggingFace) -> list[str]:
    """The markers that can share characters with an ordinary added token.

    As plain text, a marker still hides such a token from the reference, but not always from an engine.
    """
    ordinary = {token["content"] for token in tokenizer.added_tokens if not token["special"]}
    if not ordinary:
        return []
    heads = {token[:stop] for token in ordinary for stop in range(1, len(token))}
    tails = {token[start:] for token in ordinary for start in range(1, len(token))}
    joined, lengths = "\0".join(ordinary), set(map(len, ordinary))
    return [
        marker
        for marker in tokenizer.special_tokens
        if marker in joined
        or any(
            marker[at:] in heads
            or marker[:at] in tails
            or any(marker[at : at + n] in ordinary for n in lengths)
            for at in range(len(marker))
        )
    ]
