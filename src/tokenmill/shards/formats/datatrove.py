"""datatrove's `.ds`, as nanotron loads it: bare ids, an index of document ends, and three lines of metadata."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.core.schema import Shard
from tokenmill.errors import UsageError
from tokenmill.shards.formats.base import Format, Reader, Writer
from tokenmill.storage.blob import Blob

_UNKNOWN = "unknown"
_METADATA = re.compile(r"\ufeff?(.*)\|([24])\r?\n(\d{1,20})\s")


def _metric(count: int) -> str:
    """Three digits and an SI prefix: 9.00 T, 4.31 kT, 120 MT."""
    thousands, digits = divmod(len(str(count)) - 1, 3)
    return f"{count / 1000**thousands:.{2 - digits}f} {' kMGTPE'[thousands].strip()}T"


class _DatatroveWriter(Writer):
    def index(self, ends: Blob, tokens: int) -> None:
        index = self.target.open("index")
        for chunk in ends.chunks():
            index.write(chunk)
        name = self.target.tokenizer or _UNKNOWN
        lines = f"{name}|{self.target.dtype.itemsize}\n{tokens}\n{_metric(tokens)}"
        self.target.open("metadata").write(lines.encode())


class _DatatroveReader(Reader):
    index: Blob | None

    def ends(self) -> Array | None:
        if self.index and self.index.size % 8:
            raise self.index.damaged("its size is not a multiple of 8")
        return self.index.read("<i8", 0, self.index.size // 8) if self.index else None


class Datatrove(Format):
    name = "datatrove"
    trainer = "nanotron"
    suffixes: ClassVar = {
        "tokens": ".ds",
        "index": ".ds.index",
        "metadata": ".ds.metadata",
        "mask": ".ds.loss",
    }
    validation_folder = "val"  # nanotron trains on every `.ds` of a folder, but enters no subfolder
    writer = _DatatroveWriter

    def warnings(self, shards: Sequence[Shard]) -> list[str]:
        found = []
        held_out = [shard.files["tokens"].path for shard in shards if shard.split == "val"]
        if held_out and not held_out[0].startswith(f"{self.validation_folder}/"):
            found.append(
                f"nanotron would train on {held_out[0]}, which lies among the training shards. "
                f"`tokenmill convert` makes a copy with the validation split in {self.validation_folder}/."
            )
        if any(shard.trained < shard.tokens for shard in shards):
            found.append(
                "nanotron and datatrove's dataset class ignore the masks in .ds.loss, so they would train on "
                "the prompts too. Serve these chats with a Mix, or convert them to --format parquet."
            )
        return found

    def records_width(self, files: Mapping[str, Blob]) -> bool:
        return "metadata" in files

    def check_tokenizer_name(self, name: str) -> None:
        if re.search(r"[|\r\n]", name):
            raise UsageError(f"datatrove's metadata cannot hold the tokenizer name {name!r}. Rename it.")

    def read(self, files: Mapping[str, Blob], dtype: np.dtype | None) -> Reader:
        if "metadata" not in files:
            reader = _DatatroveReader(files["tokens"], super().read(files, dtype).dtype)
        elif match := _METADATA.match(files["metadata"].head(8192).decode(errors="replace") + "\n"):
            reader = _DatatroveReader(files["tokens"], np.dtype(f"<u{match[2]}"), tokens=int(match[3]))
            reader.tokenizer = None if match[1] == _UNKNOWN else match[1]
        else:
            raise files["metadata"].damaged("it does not begin with TOKENIZER|WIDTH and a count of tokens")
        reader.index = files.get("index")
        return reader
