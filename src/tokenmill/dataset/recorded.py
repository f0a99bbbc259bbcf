"""Which files of a dataset's folder are ours. Only our records say so, and never a file's name."""

from contextlib import suppress
from functools import cache
from typing import TypeVar

from msgspec import Struct

from tokenmill.core.paths import BUILT, INPUTS, JOURNAL, MANIFEST
from tokenmill.core.schema import File, Shard, check_seal, files_of, load
from tokenmill.dataset.journal import Journal
from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import Folder

T = TypeVar("T")


class _Shards(Struct):
    """The part of a manifest or a receipt that lists files."""

    shards: list[Shard]


class _Built(Struct):
    receipts: list[_Shards]
    files: list[File] = []
    visible: list[File] = []


def _readable(folder: Folder, name: str, shape: type[T]) -> T | None:
    """A damaged record vouches for nothing."""
    if (data := folder.find(name)) is not None:
        with suppress(TokenmillError):
            record = load(data, shape, name)
            check_seal(data, name)
            return record
    return None


def recorded_files(folder: Folder) -> set[str]:
    """The paths that the manifest, the record of the build, or an unfinished publication lists."""
    paths: set[str] = set()
    if journal := _readable(folder, JOURNAL, Journal):
        paths |= {MANIFEST, *(old for old, _ in journal.clear)}
        paths |= {path for source, final in journal.place for path in (source, final.path)}
    if manifest := _readable(folder, MANIFEST, _Shards) or (journal and journal.manifest):
        paths |= {MANIFEST, *(file.path for file in files_of(manifest.shards))}
    elif folder.find(INPUTS) is not None:  # Then a manifest that cannot be read is ours, and damaged.
        paths.add(MANIFEST)
    if built := _readable(folder, BUILT, _Built):
        paths |= {file.path for file in built.files}
        # Someone who deleted the manifest and the shards may have used their names again.
        files = [*built.visible, *(file for receipt in built.receipts for file in files_of(receipt.shards))]
        paths |= {file.path for file, whole in zip(files, folder.intact([f] for f in files)) if whole}
    return paths


def present_files(folder: Folder, paths: set[str]) -> list[str]:
    """Those of the paths at which there is a file, in order."""
    listing = cache(folder.sizes)
    return [path for path in sorted(paths) if path.rpartition("/")[2] in listing(path.rpartition("/")[0])]
