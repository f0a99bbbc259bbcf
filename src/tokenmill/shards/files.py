"""Which files of a folder are ours by our own records, and checking those that are not shards."""

from contextlib import suppress
from functools import cache
from typing import TypeVar

from msgspec import Struct

from tokenmill.core.paths import BUILT, INPUTS, JOURNAL, MANIFEST
from tokenmill.core.schema import File, Shard, check_seal, files_of, load
from tokenmill.errors import TokenmillError
from tokenmill.shards.formats import FORMATS
from tokenmill.shards.formats.base import Format
from tokenmill.shards.manifest import SHARD_NAME, Journal
from tokenmill.storage.checksums import check_files
from tokenmill.storage.folder import Folder

# Each subfolder for validation shards, with the suffixes that its format writes there.
_SUBFOLDERS = {
    format.validation_folder: tuple(format.suffixes.values())
    for format in FORMATS.values()
    if format.validation_folder
}


def is_shard_file(path: str) -> bool:
    """`path` is relative to the dataset. In a subfolder, only what we would write there counts as ours."""
    directory, _, name = path.rpartition("/")
    if not (match := SHARD_NAME.fullmatch(name)):
        return False
    return not directory or (match[2] == "val" and name.endswith(_SUBFOLDERS.get(directory, ())))


def files_set_apart(folder: Folder) -> list[str]:
    """The files of validation shards that lie in a subfolder."""
    paths = (f"{directory}/{name}" for directory in _SUBFOLDERS for name in folder.sizes(directory))
    return list(filter(is_shard_file, paths))


def shard_files(folder: Folder, format: Format) -> list[str]:
    """The files that a trainer of this format could take for shards."""
    paths = [*filter(is_shard_file, folder.sizes("")), *files_set_apart(folder)]
    return sorted(path for path in paths if path.endswith(tuple(format.suffixes.values())))


class _BookkeepingFiles(Struct):
    """The part of `built.json` that lists them. Datasets of the first release have no such list."""

    files: list[File] = []


def check_bookkeeping(folder: Folder) -> None:
    if data := folder.find(MANIFEST):
        check_seal(data, folder.path(MANIFEST))
    if listed := folder.read_json(BUILT, _BookkeepingFiles):
        check_files(folder, listed.files)


T = TypeVar("T")


class _Shards(Struct):
    """The part of a manifest or a receipt that lists files."""

    shards: list[Shard]


class _BuiltFiles(Struct):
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
    if built := _readable(folder, BUILT, _BuiltFiles):
        paths |= {file.path for file in built.files}
        # Someone who deleted the manifest and the shards may have used their names again.
        files = [*built.visible, *(file for receipt in built.receipts for file in files_of(receipt.shards))]
        paths |= {file.path for file, whole in zip(files, folder.intact([f] for f in files)) if whole}
    return paths


def present_files(folder: Folder, paths: set[str]) -> list[str]:
    """Those of the paths at which there is a file, in order."""
    listing = cache(folder.sizes)
    return [path for path in sorted(paths) if path.rpartition("/")[2] in listing(path.rpartition("/")[0])]
