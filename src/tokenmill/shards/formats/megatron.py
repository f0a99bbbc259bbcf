"""Megatron's pair: `.bin` holds the ids; `.idx` holds sequence lengths, byte offsets and documents."""

import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.errors import TokenmillError
from tokenmill.shards.formats.base import Format, Reader, Writer, bounds
from tokenmill.storage.blob import Blob

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document boundaries
_DTYPES = dict(enumerate(map(np.dtype, ("u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2")), 1))
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LONGEST_SEQUENCE = 2**31 - 1


def write_index(
    write: Callable[[Any], object],
    dtype: np.dtype,
    counts: tuple[int, int],
    sequences: Callable[[], Iterable[tuple[Array, Array]]],
    boundaries: Iterable[Array],
) -> None:
    """`counts` is the number of sequences and of boundaries. `sequences` gives starts and ends, in chunks."""
    write(_HEADER.pack(MAGIC, 1, _CODES[dtype], *counts))
    for starts, ends in sequences():
        if (ends - starts).max(initial=0) > _LONGEST_SEQUENCE:
            raise TokenmillError("A document has 2^31 tokens or more, too many for the megatron format.")
        write((ends - starts).astype("<i4"))
    for starts, _ in sequences():
        write(starts.astype("<i8") * dtype.itemsize)
    for chunk in boundaries:
        write(chunk.astype("<i8"))


class Index:
    """An `.idx` file. Its arrays are paged in as they are touched."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        header = blob.read(np.uint8, 0, _HEADER.size).tobytes()
        magic, version, code, self.sequences, self._boundaries = _HEADER.unpack(header)
        if (magic, version) != (MAGIC, 1) or code not in _DTYPES:
            raise blob.damaged("it does not begin as a Megatron index does")
        self.dtype = _DTYPES[code]
        self._modes_at = _HEADER.size + 12 * self.sequences + 8 * self._boundaries
        if not self._boundaries or blob.size not in (self._modes_at, self._modes_at + self.sequences):
            raise blob.damaged(f"it has {blob.size:,} bytes, but its header calls for {self._modes_at:,}")

    def _array(self, dtype: str, offset: int, count: int) -> Array:
        return self._blob.mapped()[offset : offset + count * np.dtype(dtype).itemsize].view(dtype)

    @property
    def lengths(self) -> Array:
        return self._array("<i4", _HEADER.size, self.sequences)

    @property
    def pointers(self) -> Array:
        return self._array("<i8", _HEADER.size + 4 * self.sequences, self.sequences)

    @property
    def boundaries(self) -> Array:
        return self._array("<i8", _HEADER.size + 12 * self.sequences, self._boundaries)

    @property
    def modes(self) -> Array:
        return self._array("i1", self._modes_at, self.sequences)

    @property
    def tokens(self) -> int:
        if not self.sequences:
            return 0
        length = self._blob.read("<i4", _HEADER.size + 4 * self.sequences - 4, 1)[0]
        pointer = self._blob.read("<i8", _HEADER.size + 12 * self.sequences - 8, 1)[0]
        return int(pointer) // self.dtype.itemsize + int(length)

    def document_ends(self) -> Array:
        # Read, not mapped: a file that is cut short under a map kills the process.
        lengths = self._blob.read("<i4", _HEADER.size, self.sequences)
        pointers = self._blob.read("<i8", _HEADER.size + 4 * self.sequences, self.sequences)
        boundaries = self._blob.read("<i8", _HEADER.size + 12 * self.sequences, self._boundaries)
        self._blob.check()
        offsets = offsets_of(lengths)
        if (lengths < 0).any() or (offsets[:-1] * self.dtype.itemsize != pointers).any():
            raise self._blob.damaged("its lengths and offsets disagree")
        if boundaries[0] or boundaries[-1] != self.sequences or (boundaries[1:] < boundaries[:-1]).any():
            raise self._blob.damaged("its document boundaries are out of order")
        return offsets[boundaries[1:]]


class _MegatronWriter(Writer):
    def index(self, ends: Blob, tokens: int) -> None:
        count, step = ends.size // 8, 1 << 20
        boundaries = (np.arange(at, min(at + step, count + 1)) for at in range(0, count + 1, step))
        write = self.target.open("index").write
        write_index(write, self.target.dtype, (count, count + 1), lambda: bounds(ends), boundaries)


class _MegatronReader(Reader):
    def __init__(self, files: Mapping[str, Blob]) -> None:
        self._index = Index(files["index"])
        if self._index.dtype.kind == "f":
            raise TokenmillError(f"{files['tokens'].url} holds {self._index.dtype} values, not token ids.")
        super().__init__(files["tokens"], self._index.dtype, tokens=self._index.tokens)

    def ends(self) -> Array:
        return self._index.document_ends()


class Megatron(Format):
    name = "megatron"
    suffixes: ClassVar = {"tokens": ".bin", "index": ".idx"}
    dtypes = ("uint16", "int32")
    writer = _MegatronWriter

    def recognises(self, files: Mapping[str, Blob]) -> bool:
        return "index" in files

    def read(self, files: Mapping[str, Blob], dtype: np.dtype | None) -> Reader:
        return _MegatronReader(files)
