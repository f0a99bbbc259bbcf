"""A vocabulary of ranks, on the `tiktoken` library: a named encoding, a rank file or a tekken.json."""

import unicodedata
from codecs import charmap_decode
from collections.abc import Callable
from functools import cached_property, partial

import msgspec
import numpy as np
import tiktoken
from numpy.typing import NDArray
from typing_extensions import Self

from tokenmill.errors import TokenmillError, choices
from tokenmill.tokenizer.base import Encode, Ids, Settings, Tokenizer, as_list
from tokenmill.tokenizer.configs import Configs

_EOS = "<|endoftext|>"


class RankModel(msgspec.Struct, omit_defaults=True):
    """Its JSON is hashed into datasets, so a new field needs a default."""

    pattern: str
    special_tokens: dict[str, int]
    ranks: dict[bytes, int]
    nfc: bool = False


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
        model = RankModel(library._pat_str, library._special_tokens, library._mergeable_ranks)
        eos = model.special_tokens.get(_EOS)
        settings = Settings(eos_id=eos, named_tokens={} if eos is None else {"eos_token": _EOS})
        self = cls(name, msgspec.json.encode(model), settings)
        self._library, self._parsed = library, model
        return self

    @classmethod
    def of(cls, name: str, model: RankModel, configs: Configs, roles: dict[str, str]) -> Self:
        """`roles` names the markers that are its own "bos", "eos" and "pad". A BOS begins each document."""
        if any(bytes([byte]) not in model.ranks for byte in range(256)):
            raise ValueError("some of the 256 bytes have no token")
        markers = model.special_tokens
        ids = {*model.ranks.values(), *markers.values()}
        if len(ids) < len(model.ranks) + len(markers):
            raise ValueError("two of its tokens have the same id")
        if min(ids) < 0 or max(ids) >= 1 << 32:
            raise ValueError("one of its ids is negative, or does not fit in 32 bits")
        self = cls(name, msgspec.json.encode(model))
        self._parsed = model
        own = {role: markers[text] for role, text in roles.items() if text in markers}
        self.configure(configs.settings(self, own, adds_bos="bos" in own))
        return self

    @cached_property
    def _parsed(self) -> RankModel:
        return msgspec.json.decode(self.model, type=RankModel)

    @property
    def pattern(self) -> str:
        return self._parsed.pattern

    @property
    def normalize(self) -> Callable[[str], str] | None:
        """What is done to a text before it is split, if anything."""
        return partial(unicodedata.normalize, "NFC") if self._parsed.nfc else None

    @property
    def has_offsets(self) -> bool:  # type: ignore[override]
        return not self._parsed.nfc

    def leaves_unchanged(self, text: str) -> bool:
        return not self._parsed.nfc or unicodedata.is_normalized("NFC", text)

    @cached_property
    def _library(self) -> tiktoken.Encoding:
        model = self._parsed
        return tiktoken.Encoding(
            self.name, pat_str=model.pattern, mergeable_ranks=model.ranks, special_tokens=model.special_tokens
        )

    @property
    def max_id(self) -> int:
        return self._library.max_token_value

    @property
    def special_tokens(self) -> dict[str, int]:
        return self._parsed.special_tokens

    @cached_property
    def byte_lengths(self) -> NDArray[np.int64]:
        return self._byte_level_lengths(self.special_tokens)

    def spelled_ranks(self) -> dict[str, int]:
        """The tokens as a byte-level tokenizer.json spells them, so that both forms have one vocabulary."""
        unprintable = [*range(33), *range(127, 161), 173]
        spelling = {byte: 256 + place for place, byte in enumerate(unprintable)}
        letters = bytes(range(256)).decode("latin-1").translate(spelling)
        return {
            charmap_decode(token, "strict", letters)[0]: rank for token, rank in self._parsed.ranks.items()
        }

    def vocabulary(self) -> dict[int, str]:
        return {
            number: text
            for table in (self.spelled_ranks(), self.special_tokens)
            for text, number in table.items()
        }

    def token_id(self, text: str) -> int | None:
        return self.special_tokens.get(text, self._parsed.ranks.get(text.encode()))

    def decode(self, ids: Ids) -> str:
        return self._library.decode(as_list(ids))

    def reference(self, plain: bool) -> Encode:
        encode, normalize = self._encoder(plain), self.normalize
        return encode if normalize is None else lambda text: encode(normalize(text))

    def _encoder(self, plain: bool) -> Encode:
        library, allowed = self._library, set() if plain else set(self.special_tokens)
        if not hasattr(library, "encode_to_numpy"):  # before tiktoken 0.9
            encode = partial(library.encode, allowed_special=allowed, disallowed_special=())
            return lambda text: np.array(encode(text), np.uint32)
        return lambda text: library.encode_to_numpy(text, allowed_special=allowed, disallowed_special=())
