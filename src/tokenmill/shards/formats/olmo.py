"""OLMo-core's and dolma's pair: bare ids under the name `.npy`, and a `.csv.gz` of `start,end` rows."""

import csv
import gzip
import io
import zlib
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from tokenmill.core.arrays import Array, Documents
from tokenmill.errors import UsageError
from tokenmill.shards.formats.base import SERVE_INSTEAD, Format, Misreading, Reader, Writer, bounds
from tokenmill.shards.formats.npy import Npy
from tokenmill.storage.blob import Blob


class _OlmoWriter(Writer):
    def index(self, ends: Blob, tokens: int) -> None:
        file, compressor = self.target.open("index"), zlib.compressobj(1, wbits=31)
        for starts, stops in bounds(ends):
            rows = map(b"%d,%d\n".__mod__, zip(starts.tolist(), stops.tolist()))
            file.write(compressor.compress(b"".join(rows)))
        file.write(compressor.flush())


class _OlmoReader(Reader):
    def __init__(self, files: Mapping[str, Blob], dtype: np.dtype) -> None:
        super().__init__(files["tokens"], dtype)
        self._index = files.get("index")

    def ends(self) -> Array | None:
        if self._index is None:
            return None
        packed = self._index.head(self._index.size)
        try:
            with gzip.open(io.BytesIO(packed), "rt", encoding="utf-8", newline="") as text:
                pairs = ((int(row[0]), int(row[1])) for row in csv.reader(text) if row)
                rows = np.fromiter(pairs, (np.int64, 2))
        except (OSError, EOFError, ValueError, IndexError, OverflowError, csv.Error, zlib.error) as error:
            raise self._index.damaged(f"it is not gzipped rows of start,end ({error})") from None
        if len(rows) and (rows[0, 0] or (rows[1:, 0] != rows[:-1, 1]).any()):
            raise self._index.damaged("its documents do not follow one another")
        return rows[:, 1].copy()


class Olmo(Format):
    name = "olmo"
    trainer = "OLMo-core"
    reads_masks = True
    suffixes: ClassVar = {"tokens": ".npy", "index": ".csv.gz", "mask": ".mask"}
    writer = _OlmoWriter

    def misreading(self, documents: Documents, kind: str, eos: int | None) -> Misreading | None:
        """For local files OLMo-core ignores the index, and ends a document at each EOS."""
        if found := super().misreading(documents, kind, eos):
            return found
        if (
            eos is None
        ):  # Another tool's files may not say, and then only the id that ends a document can be it.
            eos = int(documents.ids[-1]) if len(documents.ids) else 0
        cuts, ends = np.flatnonzero(documents.ids == eos) + 1, np.unique(documents.offsets)[1:]
        if np.array_equal(cuts, ends):
            return None
        first = np.setxor1d(cuts, ends)[0]
        if first in cuts:
            wrong = "split a document that has one inside it"
            mend = (
                "Text needs an EOS that it never holds, and chats a template that writes EOS only at the end."
            )
        else:
            wrong = "join a document that does not end with one to the next"
            mend = "Build text with --eos, and chats with a template that writes EOS only at the end."
        return Misreading(
            int(documents.offsets.searchsorted(first)) - 1,
            f"OLMo-core ends a document at each EOS (id {eos}), so it would {wrong}. {mend} {SERVE_INSTEAD}",
        )

    def records_width(self, files: Mapping[str, Blob]) -> bool:
        return False

    def read(self, files: Mapping[str, Blob], dtype: np.dtype | None) -> Reader:
        if Npy().recognises(files):
            raise UsageError(f"{files['tokens'].url} has a NumPy header, so its format is npy, not olmo.")
        return _OlmoReader(files, super().read(files, dtype).dtype)
