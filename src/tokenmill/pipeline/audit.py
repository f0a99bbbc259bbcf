"""Before earlier work is resumed: damaged work is set to be redone, and half-written files are deleted."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from tokenmill.core.paths import RECEIPTS, STAGED
from tokenmill.core.schema import File
from tokenmill.errors import TokenmillError
from tokenmill.storage.checking import damaged_files
from tokenmill.storage.folder import Folder

log = logging.getLogger(__name__)


def _files_in(value: Any) -> Iterator[File]:
    """The files that a receipt names, whichever stage wrote it."""
    if isinstance(value, dict) and value.keys() == set(File.__struct_fields__):
        yield msgspec.convert(value, File)
    elif isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
        for member in members:
            yield from _files_in(member)


def audit(folder: Folder) -> None:
    """No other process may be at work in the folder, since its files would have no receipt yet."""
    vouched: dict[str, list[File]] = {}

    def read(name: str) -> None:
        with suppress(TokenmillError, msgspec.ValidationError):  # A damaged receipt vouches for nothing.
            vouched[name] = list(_files_in(folder.read_json(f"{RECEIPTS}/{name}", dict[str, Any])))

    folder.each(read, folder.sizes(RECEIPTS))
    damaged = set(damaged_files(folder, (file for files in vouched.values() for file in files)))
    for name, files in list(vouched.items()):
        if spoiled := damaged.intersection(files):
            log.warning("%s is damaged, so its work is done again.", folder.path(spoiled.pop().path))
            folder.remove(f"{RECEIPTS}/{name}")
            del vouched[name]
    kept = {file.path for files in vouched.values() for file in files}
    folder.each(folder.remove, {f"{STAGED}/{name}" for name in folder.sizes(STAGED)} - kept)
