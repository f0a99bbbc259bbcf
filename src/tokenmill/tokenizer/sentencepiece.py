"""A SentencePiece .model, on the `sentencepiece` library."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec
import sentencepiece
from typing_extensions import Self

from tokenmill.tokenizer.base import Encode, Ids, Joining, Tokenizer, as_list, split_at_markers
from tokenmill.tokenizer.configs import Configs
from tokenmill.tokenizer.protobuf import fields_of

_DENORMALIZER = 5  # The number of a field in sentencepiece_model.proto.


class SentencePiece(Tokenizer):
    kind = "pieces"
    library = "sentencepiece"
    has_offsets = False

    @classmethod
    def read(cls, name: str, data: bytes, configs: Configs) -> Self:
        if not data:  # Older versions of the library would crash the process.
            raise ValueError("the file is empty")
        self = cls(name, msgspec.json.encode(data))
        own = {"bos": self._library.bos_id(), "eos": self._library.eos_id(), "pad": self._library.pad_id()}
        self.configure(configs.settings(self, {role: number for role, number in own.items() if number >= 0}))
        return self

    @property
    def proto(self) -> bytes:
        """The content of the .model file."""
        return msgspec.json.decode(self.model, type=bytes)

    @cached_property
    def _library(self) -> Any:
        return sentencepiece.SentencePieceProcessor(model_proto=self.proto)

    def normalizer(self) -> Callable[[str], str]:
        """The step that comes before merging. It also writes each space as the vocabulary does."""
        if not hasattr(self._library, "normalize"):
            raise ValueError("it needs sentencepiece 0.2 or later for this model's normalizer")
        return self._library.normalize

    @property
    def unknown_id(self) -> int | None:
        return int(self._library.unk_id())

    @property
    def max_id(self) -> int:
        return len(self._library) - 1

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        library = self._library
        numbers = [*filter(library.is_control, range(len(library))), library.unk_id()]
        return {library.id_to_piece(number): number for number in numbers}

    def vocabulary(self) -> dict[int, str]:
        return dict(enumerate(self._library.id_to_piece(list(range(len(self._library))))))

    def token_id(self, text: str) -> int | None:
        number: int = self._library.piece_to_id(text)
        return number if self._library.id_to_piece(number) == text else None

    @cached_property
    def joining(self) -> Joining | None:
        # A denormalizer rewrites the joined text.
        return None if dict(fields_of(self.proto)).get(_DENORMALIZER) else "runs"

    def decode(self, ids: Ids) -> str:
        # The library drops control symbols, so only the runs between them go to it.
        numbers, parts, start = as_list(ids), [], 0
        markers = {number: text for text, number in self.special_tokens.items()}
        for end in [at for at, number in enumerate(numbers) if number in markers]:
            parts += [self._library.decode(numbers[start:end]) or "", markers[numbers[end]]]
            start = end + 1
        return "".join([*parts, self._library.decode(numbers[start:]) or ""])

    def reference(self, plain: bool) -> Encode:
        encode = self._library.encode
        return encode if plain else split_at_markers(encode, self.special_tokens)
