"""fastokens, the default engine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tokenmill.engines.base import Flat
from tokenmill.tokenizer.huggingface import HuggingFace


class Fastokens:
    def __init__(self, tokenizer: HuggingFace, plain: bool) -> None:
        self._plain = plain
        self._ignores_case = "(?i" in str(tokenizer.pipeline["pre_tokenizer"])
        with _one_thread():
            import fastokens

            self._library = fastokens.Tokenizer.from_json_str(tokenizer.model.decode())
            self.encode(["The thread count is read", "on first use."])

    def encode(self, texts: list[str]) -> Flat:
        ids, offsets = self._library.encode_batch_flat(texts, split_special_tokens=self._plain)
        return np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")

    def risky(self, texts: list[str]) -> list[int]:
        # It takes U+180E for a space in some splits, and misses that a long s matches (?i)s.
        long_s = self._ignores_case
        return [at for at, text in enumerate(texts) if "\u180e" in text or (long_s and "\u017f" in text)]


@contextmanager
def _one_thread() -> Iterator[None]:
    name = "FASTOKENS_BPE_THREADS"
    before = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
