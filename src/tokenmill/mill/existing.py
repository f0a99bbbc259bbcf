"""The dataset that is already in a build's output folder."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tokenmill.config.options import Recipe
from tokenmill.core.paths import BUILT
from tokenmill.core.schema import Shard, digest, files_of
from tokenmill.dataset.bookkeeping import check_bookkeeping
from tokenmill.dataset.journal import find_dataset
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.reading import Dataset, open_own
from tokenmill.errors import TokenmillError
from tokenmill.mill.plan.model import Built
from tokenmill.storage import open_folder
from tokenmill.storage.checking import check_files
from tokenmill.storage.folder import Folder
from tokenmill.tokenizer import Tokenizer


class Existing(NamedTuple):
    folder: Folder
    manifest: Manifest
    built: Built

    @property
    def id(self) -> str:
        return digest([self.manifest, self.built.plan.id])

    def open(self) -> Dataset:
        return open_own(self.folder, self.manifest)

    def check(self) -> None:
        """Read every file, and raise if one does not match its checksum."""
        check_bookkeeping(self.folder)
        kept_pieces = [shard for receipt in self.built.receipts for shard in receipt.shards]
        check_files(self.folder, files_of([*self.manifest.shards, *kept_pieces]))

    def documents_from(self, inputs: Collection[int]) -> int | None:
        """How many documents came from these inputs, or None if damage hides that."""
        count = 0
        try:
            for shard in self.open().all_shards:
                for first, last in shard.ranges():
                    count += int(np.isin(shard.origins(first, last)["input"], list(inputs)).sum())
        except TokenmillError:
            return None
        return count


def find_existing(folder: Folder) -> Existing | None:
    """None if there is no dataset with a record of its making. A damaged manifest or record is an error."""
    folder, manifest = find_dataset(folder)
    built = folder.read_json(BUILT, Built) if manifest else None
    return Existing(folder, manifest, _with_current_files(built, manifest)) if manifest and built else None


def _with_current_files(built: Built, manifest: Manifest) -> Built:
    """Adding columns changes a shard's files, and only the manifest is told."""
    current = {shard.files["ends"].path: shard.files for shard in manifest.shards}

    def renewed(shard: Shard) -> Shard:
        return replace(shard, files=current.get(shard.files["ends"].path, shard.files))

    receipts = [replace(receipt, shards=list(map(renewed, receipt.shards))) for receipt in built.receipts]
    return replace(built, receipts=receipts)


def kept_tokenizer(output: str, recipe: Recipe) -> Tokenizer | None:
    """The dataset's own copy of the tokenizer that a recipe names, for when the original cannot be reached."""
    existing = find_existing(open_folder(output))
    if existing is None:
        return None
    kept = existing.built.plan.recipe
    if (kept.tokenizer, kept.split_rule) != (recipe.tokenizer, recipe.split_rule):
        return None
    check_bookkeeping(existing.folder)
    return existing.open().tokenizer
