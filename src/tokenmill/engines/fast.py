"""fastokens, the default engine."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tokenmill.engines.base import Flat
from tokenmill.engines.digits import DigitCutter, can_cut
from tokenmill.engines.loading import load, splits_digits
from tokenmill.tokenizer.huggingface import HuggingFace

# Without this lock, one thread could take another's setting for the user's own, and put that back.
_environment = threading.Lock()


class Fastokens:
    def __init__(self, tokenizer: HuggingFace, plain: bool) -> None:
        self._plain = plain
        self._ignores_case = "(?i" in str(tokenizer.pipeline["pre_tokenizer"])
        self._cutter = DigitCutter() if splits_digits(tokenizer) and can_cut(tokenizer) else None
        self._library = load(tokenizer, plain, cut_digits=self._cutter is not None)
        with _environment, _one_thread():
            self.encode(["The thread count is read", "on first use."])

    def encode(self, texts: list[str]) -> Flat:
        # fastokens takes only Python strings, so Arrow's buffers cannot be handed to it.
        segments, firsts = self._cutter.cut(texts) if self._cutter else (texts, slice(None))
        ids, offsets = self._library.encode_batch_flat(segments, split_special_tokens=self._plain)
        return np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")[firsts]

    def risky(self, texts: list[str]) -> list[int]:
        # It takes U+180E for a space in some splits, and misses that a long s matches (?i)s.
        long_s = self._ignores_case
        return [at for at, text in enumerate(texts) if "\u180e" in text or (long_s and "\u017f" in text)]


@contextmanager
def _one_thread() -> Iterator[None]:
    """Each core has a worker process. Threads that share the engine's cache are no faster than those."""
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
