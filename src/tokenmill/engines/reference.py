"""The tokenizer's own library: slow, and right by definition."""

import numpy as np

from tokenmill.engines.base import Flat, flatten
from tokenmill.tokenizer import Tokenizer


class Reference:
    def __init__(self, tokenizer: Tokenizer, plain: bool) -> None:
        self._encode = tokenizer.reference(plain)

    def encode(self, texts: list[str]) -> Flat:
        # One text at a time, because the libraries' batch calls start threads that a fork would lose.
        return flatten([np.asarray(self._encode(text), np.uint32) for text in texts])

    def risky(self, texts: list[str]) -> list[int]:
        return []
