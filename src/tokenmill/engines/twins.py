"""Runs a tokenizer of another kind on the fast engines, which read only a tokenizer.json."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec

from tokenmill.engines.base import Engine, Flat
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.huggingface import HuggingFace


class Twin(HuggingFace):
    """A tokenizer.json that should give another tokenizer's ids. That one stays the reference."""

    normalize: Callable[[str], str] | None = None  # What is done to a text before the engine gets it.
    only_spaces_change = False  # Whether that is all that a SentencePiece model's normalizer does.
    knows_markers = True  # If not, a text that holds a marker as a token goes to the reference.
    routed: Sequence[str] = ()  # So does a text that holds one of these.
    has_swept_rule = True  # If not, each character is tried when it is first met.
    witness: Tokenizer | None = (
        None  # What characters are tried on, if the real vocabulary would hide faults.
    )

    @cached_property
    def leaking_tokens(self) -> dict[str, int]:
        return {}  # No merge leads to a marker.

    def for_loading(self, **sections: object) -> bytes:
        return self.edited(**sections)  # It has no needless merges.


def twin_json(model: dict[str, Any], added: Mapping[str, int], special: bool, pre_tokenizer: Any) -> bytes:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": special}
    unused = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor", "decoder"))
    used = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": text, **flags} for text, number in added.items()],
        "pre_tokenizer": pre_tokenizer,
        # The engines parse sorted keys sooner.
        "model": {"type": "BPE", **model, "vocab": dict(sorted(model["vocab"].items()))},
    }
    return msgspec.json.encode(unused | used)


class Normalized:
    """An engine that gets each text as the reference's own normalizer leaves it."""

    def __init__(self, engine: Engine, normalize: Callable[[str], str]) -> None:
        self._engine, self._normalize = engine, normalize

    def encode(self, texts: list[str]) -> Flat:
        return self._engine.encode(list(map(self._normalize, texts)))

    def risky(self, texts: list[str]) -> list[int]:
        return self._engine.risky(texts)
