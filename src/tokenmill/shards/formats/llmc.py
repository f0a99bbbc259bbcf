"""llm.c's and modded-nanogpt's `.bin`: a header of 256 int32, then ids with a separator before each document."""

import struct
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from tokenmill.core.schema import Shard
from tokenmill.shards.formats.base import Format, Reader, Writer
from tokenmill.storage.blob import Blob

_HEADER = struct.Struct("<iii1012x")  # magic, version, tokens
_VARIANTS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # GPT-2's and Llama 3's
_SEPARATORS = {"uint16": 50256, "uint32": 128000}
_LARGEST_FILE = 2**31 - 1  # in bytes
_USUAL_BATCH = 8 * 64 * 1024 + 1  # in tokens: eight ranks, each with 64 rows of 1,024, and the last target


class _LlmcWriter(Writer):
    def header(self, tokens: int) -> bytes:
        return _HEADER.pack(*_VARIANTS[self.target.dtype.name], tokens)


class Llmc(Format):
    name = "llmc"
    trainer = "llm.c"
    suffixes: ClassVar = {"tokens": ".bin"}
    max_tokens = 2**31 - 1
    separator_first = True
    avoids_short_shards = True
    writer = _LlmcWriter

    def shard_limit(self, dtype: str) -> int:
        return min(self.max_tokens, (_LARGEST_FILE - _HEADER.size) // np.dtype(dtype).itemsize)

    def warnings(self, shards: Sequence[Shard]) -> list[str]:
        problems = []
        largest = max(shards, key=lambda shard: shard.tokens, default=None)
        if largest and largest.files["tokens"].size > _LARGEST_FILE:
            problems.append(f"llm.c refuses {largest.files['tokens'].path}, which has 2 GiB or more.")
        for split in sorted({shard.split for shard in shards}):
            by_size = sorted((s for s in shards if s.split == split), key=lambda shard: shard.tokens)
            # Shards that are all small were asked for, or are all that there is.
            if by_size[0].tokens < min(_USUAL_BATCH, by_size[-1].tokens / 4):
                problems.append(
                    f"{by_size[0].files['tokens'].path} has only {by_size[0].tokens:,} tokens, and llm.c "
                    "refuses a shard with less than one batch of all ranks."
                )
        advice = "`tokenmill convert` with --shard-tokens 100M makes a copy that it takes."
        return [f"{problem} {advice}" for problem in problems]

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
