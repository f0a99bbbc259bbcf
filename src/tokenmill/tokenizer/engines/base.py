"""What an engine is, and the reference engine: the tokenizer's own library, slow and right by definition."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import is_library_failure
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.base import Ids

Flat = tuple[NDArray[np.uint32], NDArray[np.int64]]
_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Engine(Protocol):
    """Made from a tokenizer and whether markers are plain text. It raises if it cannot serve them."""

    def encode(self, texts: list[str]) -> Flat:
        """All the ids, and the len(texts) + 1 offsets that separate the texts. Runs on the calling thread."""

    def risky(self, texts: list[str]) -> list[int]:
        """Which texts hold something that this engine is known to get wrong."""


def flatten(documents: Sequence[Ids]) -> Flat:
    offsets = np.cumsum([0, *map(len, documents)], dtype=np.int64)
    return np.concatenate([np.empty(0, np.uint32), *documents], dtype=np.uint32, casting="unsafe"), offsets


def attempt(call: Callable[[_In], _Out], argument: _In) -> _Out | BaseException:
    """Return the result of the call, or the library's error in place of raising it."""
    try:
        return call(argument)
    except BaseException as error:
        if is_library_failure(error):
            return error.with_traceback(None)  # It would keep the frames of every caller alive.
        raise


class Reference:
    def __init__(self, tokenizer: Tokenizer, plain: bool) -> None:
        self._encode = tokenizer.reference(plain)

    def encode(self, texts: list[str]) -> Flat:
        # One text at a time, because the libraries' batch calls start threads that a fork would lose.
        return flatten([np.asarray(self._encode(text), np.uint32) for text in texts])

    def risky(self, texts: list[str]) -> list[int]:
        return []
