"""Keeps what is slow to work out from a large vocabulary, under a hash of all that it depends on.

An entry is plain data after a checksum. One that is damaged, absent or cannot be written is worked out again.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from tokenmill.core.paths import cache_directory

_VERSION = b"1"  # Raise it whenever the same key would come to give other content.
_CHECKSUM_SIZE = 16


def _hash(*parts: bytes | memoryview | msgspec.Raw) -> bytes:
    return xxhash.xxh3_128_digest(b"".join(map(xxhash.xxh3_128_digest, parts)))


class CacheEntry:
    def __init__(self, subject: str, *sources: bytes | msgspec.Raw) -> None:
        self._key = _hash(_VERSION, subject.encode(), *sources)
        self._path = Path(cache_directory("tokenizers"), f"{subject}-{self._key.hex()}")

    def find(self) -> bytes | None:
        with suppress(OSError), open(self._path, "rb", buffering=0) as file:
            checksum, content = file.read(_CHECKSUM_SIZE), file.readall()
            if checksum == _hash(self._key, content):
                return content
        return None

    def keep(self, content: bytes) -> None:
        staged = self._path.with_suffix(f".{os.urandom(8).hex()}")
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                staged.write_bytes(_hash(self._key, content) + content)
                staged.replace(self._path)
            finally:
                staged.unlink(missing_ok=True)

    def find_or(self, make: Callable[[], bytes]) -> bytes:
        if (content := self.find()) is None:
            self.keep(content := make())
        return content


def remembered(subject: str, source: bytes, make: Callable[[], bytes]) -> bytes:
    """What `make` works out from `source`. Small sources are not worth a file."""
    return make() if len(source) < 256_000 else CacheEntry(subject, source).find_or(make)
