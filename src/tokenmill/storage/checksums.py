"""Checking stored files against the sizes and checksums that were recorded when they were written."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from tokenmill.core.schema import File
from tokenmill.errors import TokenmillError
from tokenmill.storage.blob import checksum
from tokenmill.storage.folder import Folder

_THREADS = 4  # Reading and hashing release the GIL.


def is_whole(folder: Folder, file: File) -> bool:
    """A file that the kernel copied for us has no checksum, so only its size counts."""
    try:
        blob = folder.blob(file.path)
    except FileNotFoundError:
        return False
    return blob.size == file.size and (not file.checksum or checksum(blob.chunks()) == file.checksum)


def damaged_files(folder: Folder, files: Iterable[File]) -> list[File]:
    distinct = list(dict.fromkeys(files))
    with ThreadPoolExecutor(_THREADS) as threads:
        verdicts = threads.map(lambda file: is_whole(folder, file), distinct)
        return [file for file, whole in zip(distinct, verdicts) if not whole]


def damage_error(folder: Folder, file: File) -> TokenmillError:
    return TokenmillError(
        f"{folder.path(file.path)} is missing or damaged: it does not match its checksum. Restore it from a "
        "copy, or mend it with `tokenmill build --update` (or `convert --update`, if that made it)."
    )


def check_files(folder: Folder, files: Iterable[File]) -> None:
    if damaged := damaged_files(folder, files):
        raise damage_error(folder, damaged[0])
