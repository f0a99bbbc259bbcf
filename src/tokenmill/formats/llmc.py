"""llm.c's and modded-nanogpt's `.bin`: a header of 256 int32, then ids with a separator before each document."""

import struct
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from tokenmill.formats.base import Format, Reader, Writer
from tokenmill.storage.blob import Blob

_HEADER = struct.Struct("<iii1012x")  # magic, version, tokens
_VARIANTS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # GPT-2's and Llama 3's
_SEPARATORS = {"uint16": 50256, "uint32": 128000}


class _Writer(Writer):
    def header(self, tokens: int) -> bytes:
        return _HEADER.pack(*_VARIANTS[self.target.dtype.name], tokens)


class Llmc(Format):
    name = "llmc"
    suffixes: ClassVar = {"tokens": ".bin"}
    max_tokens = 2**31 - 1
    separator_first = True
    writer = _Writer

    def recognises(self, files: Mapping[str, Blob]) -> bool:
        # 20240522 marks llm.c's evaluation files, which must not pass for bare ids.
        return int.from_bytes(files["tokens"].head(4), "little") in (20240520, 20240522, 20240801)

    def read(self, files: Mapping[str, Blob], dtype: np.dtype | None) -> Reader:
        blob = files["tokens"]
        magic, version, tokens = _HEADER.unpack(blob.read(np.uint8, 0, _HEADER.size).tobytes())
        for name, variant in _VARIANTS.items():
            if (magic, version) == variant and tokens >= 0:
                reader = Reader(blob, np.dtype(name), _HEADER.size, tokens)
                reader.separator = _SEPARATORS[name]
                return reader
        raise blob.damaged(f"its header (magic {magic}, version {version}) is not that of llm.c's tokens")
