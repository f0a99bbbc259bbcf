"""The `bytes` tokenizer: UTF-8 bytes as ids 0 to 255, and one marker."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from tokenmill.tokenizer.base import Encode, Ids, Settings, Tokenizer, split_at_markers

_EOS, _EOS_ID = "<|endoftext|>", 256


class Bytes(Tokenizer):
    kind = "raw"
    max_id = _EOS_ID
    joining = "bytes"

    @classmethod
    def from_name(cls, name: str) -> Self:
        return cls(name, b"null", Settings(eos_id=_EOS_ID, named_tokens={"eos_token": _EOS}))

    @property
    def special_tokens(self) -> dict[str, int]:
        return {_EOS: _EOS_ID}

    @cached_property
    def byte_lengths(self) -> NDArray[np.int64]:
        return np.array([*[1] * 256, len(_EOS)])

    def vocabulary(self) -> dict[int, str]:
        return {byte: f"<0x{byte:02X}>" for byte in range(256)} | {_EOS_ID: _EOS}

    def token_id(self, text: str) -> int | None:
        return ord(text) if len(text) == 1 and text.isascii() else self.special_tokens.get(text)

    def decode(self, ids: Ids) -> str:
        # As UTF-16, each id is one character, and the marker's is outside Latin-1.
        characters = np.asarray(ids, "<u2").tobytes().decode("utf-16-le").replace(chr(_EOS_ID), _EOS)
        return characters.encode("latin-1").decode(errors="replace")

    def reference(self, plain: bool) -> Encode:
        return _encode if plain else split_at_markers(_encode, self.special_tokens)


def _encode(text: str) -> Ids:
    return np.frombuffer(text.encode(), np.uint8)
