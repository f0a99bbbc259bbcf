"""Which files of a folder a trainer could take for our shards."""

from tokenmill.dataset.manifest import SHARD_NAME
from tokenmill.formats import FORMATS
from tokenmill.formats.base import Format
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
