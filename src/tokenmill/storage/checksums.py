"""Checking stored files against the sizes and checksums that were recorded when they were written."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.core.schema import File
from tokenmill.errors import TokenmillError
from tokenmill.storage.blob import Blob, checksum
from tokenmill.storage.folder import Folder

_THREADS = 4  # Reading and hashing release the GIL.


def _matches(chunks: Iterable[Any], recorded: str | None) -> bool:
    """Another tool's file has no checksum on record, and nor has one that the kernel copied for us."""
    return not recorded or checksum(chunks) == recorded


def check_blob(blob: Blob, content: Array | None = None) -> None:
    """Refuse a file that does not match the checksum it was opened with. Pass its `content` if that is at hand."""
    if not _matches(blob.chunks() if content is None else [content], blob.checksum):
        raise blob.damaged("it does not match its checksum")


def read_checked(blob: Blob) -> Array:
    """The bytes of a file that fits in memory."""
    check_blob(blob, content := blob.read(np.uint8, 0, blob.size))
    return content


def read_file(folder: Folder, file: File) -> bytes:
    """The bytes of a small file that a manifest or a receipt names."""
    content = folder.find(file.path)
    if content is None or len(content) != file.size or not _matches([content], file.checksum):
        raise damage_error(folder, file)
    return content


def is_whole(folder: Folder, file: File) -> bool:
    try:
        blob = folder.blob(file.path)
    except FileNotFoundError:
        return False
    return blob.size == file.size and _matches(blob.chunks(), file.checksum)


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
