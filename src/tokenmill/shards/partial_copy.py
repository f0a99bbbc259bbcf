"""A shard of a copy that lost the hidden folder, as `cp -r data/* copy/` does. It has only a trainer's files."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tokenmill.core.arrays import Array, Fingerprint
from tokenmill.core.paths import DOCUMENTS, INPUTS
from tokenmill.core.schema import Shard
from tokenmill.errors import TokenmillError
from tokenmill.shards.foreign import ForeignShard
from tokenmill.shards.formats import find_format
from tokenmill.shards.manifest import Manifest
from tokenmill.shards.reader import listed_blob
from tokenmill.storage.folder import Folder

BOUNDARIES, MASKS, SIDES = "document boundaries", "loss masks", "places where pairs divide"


def lost_hidden_folder(folder: Folder) -> bool:
    return not folder.sizes(DOCUMENTS) and folder.find(INPUTS) is None


def describe_loss(url: str, missing: list[str]) -> str:
    return (
        f"{url} lacks its hidden .tokenmill folder, so these are missing: {', '.join(missing)}. "
        "Copy that folder from the original, or build again with --overwrite."
    )


def _columns(names: Sequence[str]) -> str:
    return f"the column{'s' * (len(names) > 1)} {' and '.join(map(repr, names))}"


def other_losses(manifest: Manifest) -> list[str]:
    """What such a copy lacks besides what serving needs."""
    lost = ["origins", "the tokenizer's copy", "the record of the build"]
    if manifest.columns:
        lost.append(_columns(list(manifest.columns)))
    if manifest.records.dropped or manifest.records.repaired:
        lost.append("the lists of dropped and repaired records")
    return lost


class BareShard(ForeignShard):
    """A document's origin is its shard and its number there, as in another tool's files."""

    def __init__(self, folder: Folder, shard: Shard, number: int, manifest: Manifest) -> None:
        contents, self._lost_columns = manifest.contents, list(manifest.columns)
        visible = {role: file for role, file in shard.files.items() if not file.path.startswith(DOCUMENTS)}
        files = {role: listed_blob(folder, file) for role, file in visible.items()}
        reader = find_format(contents.format).read(files, np.dtype(contents.dtype))
        super().__init__(files, reader, shard.split, number, contents)
        self._url, self._shard = folder.url, shard
        self.fingerprint = Fingerprint.parse(shard.fingerprint, shard.documents)

    @cached_property
    def missing(self) -> list[str]:
        """What serving may need, and these files do not hold."""
        contents, is_text = self._contents, self._contents.kind == "text"
        indexed = "index" in self.files or contents.format == "parquet"
        separated = is_text and (contents.bos, contents.eos) != (None, None)
        lost = {
            BOUNDARIES: not (indexed or separated),
            MASKS: (contents.masked or not is_text) and super().mask(0, 0) is None,
            SIDES: contents.kind == "preference",
        }
        return [what for what, is_lost in lost.items() if is_lost]

    def _require(self, what: str) -> None:
        if what in self.missing:
            raise TokenmillError(describe_loss(self._url, self.missing))

    def require_column(self, name: str) -> None:
        if any(f"{name}.".startswith(f"{lost}.") for lost in self._lost_columns):
            raise TokenmillError(describe_loss(self._url, [_columns(self._lost_columns)]))

    @property
    def documents(self) -> int:
        return self._shard.documents

    @cached_property
    def ends(self) -> Array:
        self._require(BOUNDARIES)
        return super().ends

    def _scan(self) -> Array:
        ends = super()._scan()
        if self._contents.bos == self._contents.eos:  # Each document then has two separators.
            ends = ends[1::2]
        if len(ends) != self.documents:  # Some text holds the separator, so it cannot stand in.
            raise TokenmillError(describe_loss(self._url, [BOUNDARIES]))
        return ends

    def mask(self, start: int, stop: int) -> Array | None:
        self._require(MASKS)
        return super().mask(start, stop)

    def origins(self, first: int, last: int) -> Array:
        self._require(SIDES)
        return super().origins(first, last)
