"""Features of a tokenizer on which both fast engines go wrong, too rarely for the probe to be sure of seeing."""

import re
from collections.abc import Iterator
from typing import Any

from tokenmill.tokenizer.huggingface import HuggingFace


def _patterns(part: Any) -> Iterator[str]:
    if isinstance(part, dict) and "Regex" in part:
        yield part["Regex"]
    elif isinstance(part, dict | list):
        for each in part.values() if isinstance(part, dict) else part:
            yield from _patterns(each)


def check_patterns(tokenizer: HuggingFace) -> None:
    """The reference's are in Oniguruma's dialect, where anchors, (?m) and a normalizer's classes differ."""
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
    ordinary = {token["content"] for token in tokenizer.pipeline["added_tokens"] if not token["special"]}
    heads = {token[:stop] for token in ordinary for stop in range(1, len(token))}
    tails = {token[start:] for token in ordinary for start in range(1, len(token))}
    joined, lengths = "\0".join(ordinary), set(map(len, ordinary))
    return [
        marker
        for marker in (tokenizer.special_tokens if ordinary else ())
        if marker in joined
        or any(
            marker[at:] in heads
            or marker[:at] in tails
            or any(marker[at : at + n] in ordinary for n in lengths)
            for at in range(len(marker))
        )
    ]
