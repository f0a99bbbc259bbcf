"""A named tiktoken encoding, on the `tiktoken` library."""

from functools import cached_property, partial

import msgspec
import numpy as np
import tiktoken
from numpy.typing import NDArray
from typing_extensions import Self

from tokenmill.errors import TokenmillError, choices
from tokenmill.tokenizer.base import Encode, Ids, Settings, Tokenizer, as_list

_EOS = "<|endoftext|>"


class _Model(msgspec.Struct):
    pattern: str
    special_tokens: dict[str, int]
    ranks: dict[bytes, int]


class Tiktoken(Tokenizer):
    kind = "ranks"
    library = "tiktoken"

    @classmethod
    def from_name(cls, name: str) -> Self:
        encoding = name.removeprefix("tiktoken:")
        if encoding not in (known := tiktoken.list_encoding_names()):
            raise TokenmillError(f"tiktoken has no encoding {encoding!r}. {choices(encoding, known)}")
        try:
            library = tiktoken.get_encoding(encoding)
        except (OSError, ValueError) as error:
            raise TokenmillError(
                f"Cannot download {name} ({error}). Check the network, or set TIKTOKEN_CACHE_DIR "
                "to a copy of tiktoken's cache from a machine that has used it."
            ) from error
        # tiktoken documents these attributes as the way to copy an encoding.
        model = _Model(library._pat_str, library._special_tokens, library._mergeable_ranks)
        eos = model.special_tokens.get(_EOS)
        settings = Settings(eos_id=eos, named_tokens={} if eos is None else {"eos_token": _EOS})
        self = cls(name, msgspec.json.encode(model), settings)
        self._library = library
        return self

    @cached_property
    def _library(self) -> tiktoken.Encoding:
        model = msgspec.json.decode(self.model, type=_Model)
        return tiktoken.Encoding(
            self.name, pat_str=model.pattern, mergeable_ranks=model.ranks, special_tokens=model.special_tokens
        )

    @property
    def max_id(self) -> int:
        return self._library.max_token_value

    @property
    def special_tokens(self) -> dict[str, int]:
        return self._library._special_tokens

    @cached_property
    def byte_lengths(self) -> NDArray[np.int64]:
        return self._byte_level_lengths(self.special_tokens)

    def vocabulary(self) -> dict[int, str]:
        # Spelled as in a byte-level tokenizer.json, so that both forms of GPT-2 have one vocabulary.
        unprintable = [*range(33), *range(127, 161), 173]
        spelling = {byte: 256 + place for place, byte in enumerate(unprintable)}
        ranks = self._library._mergeable_ranks
        table = {number: token.decode("latin-1").translate(spelling) for token, number in ranks.items()}
        return table | {number: text for text, number in self.special_tokens.items()}

    def token_id(self, text: str) -> int | None:
        return self.special_tokens.get(text, self._library._mergeable_ranks.get(text.encode()))

    def decode(self, ids: Ids) -> str:
        return self._library.decode(as_list(ids))

    def reference(self, plain: bool) -> Encode:
        library, allowed = self._library, set() if plain else set(self.special_tokens)
        if not hasattr(library, "encode_to_numpy"):  # before tiktoken 0.9
            encode = partial(library.encode, allowed_special=allowed, disallowed_special=())
            return lambda text: np.array(encode(text), np.uint32)
        return lambda text: library.encode_to_numpy(text, allowed_special=allowed, disallowed_special=())
