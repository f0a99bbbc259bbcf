"""Unfinished work on disk: its plan, and the staged files with the receipts that vouch for them."""

import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from tokenmill.core.paths import RECEIPTS, STAGED
from tokenmill.core.schema import File, sealed
from tokenmill.errors import TokenmillError
from tokenmill.storage.checksums import damaged_files
from tokenmill.storage.disk import unique
from tokenmill.storage.folder import Folder, Output

log = logging.getLogger(__name__)


T = TypeVar("T")


class Pending(Struct):
    """What was begun in a folder."""

    plan: Raw
    afresh: bool  # Whether it began with --overwrite, so that the same command again resumes it.
    pipeline: str = "build"
    shared: bool = False  # Whether processes that hold no lease may be at work on it.


class Workspace:
    def __init__(self, folder: Folder, plan_id: str) -> None:
        self.folder, self.plan_id = folder, plan_id

    @property
    def scratch(self) -> str:
        """A local directory for temporary files."""
        return os.path.dirname(self.folder.draft(f"{STAGED}/scratch"))

    def new_file(self) -> Output:
        """A staged file. Its name is random, so two attempts at one item cannot collide."""
        return Output(self.folder, f"{STAGED}/{unique()}")

    def save_receipt(self, key: str, number: int, receipt: object) -> None:
        self.folder.write(f"{RECEIPTS}/{key}.{number}.json", sealed(receipt))

    def receipt(self, key: str, number: int, shape: type[T]) -> T | None:
        """A damaged receipt counts as none, so that its item is done again."""
        with suppress(TokenmillError):
            return self.folder.read_json(f"{RECEIPTS}/{key}.{number}.json", shape)
        return None

    def receipts(self, keys: Iterable[str], shape: type[T]) -> dict[tuple[str, int], T]:
        """By key and number. A damaged receipt is left out, so that its item is done again."""

        def read(name: str) -> T | None:
            with suppress(TokenmillError):
                return self.folder.read_json(f"{RECEIPTS}/{name}", shape)
            return None

        wanted = set(keys)
        names = [name for name in self.folder.sizes(RECEIPTS) if name.partition(".")[0] in wanted]
        found = {}
        with ThreadPoolExecutor(16) as threads:
            for name, receipt in zip(names, threads.map(read, names)):
                if receipt is not None:
                    key, number, _ = name.split(".")
                    found[key, int(number)] = receipt
        return found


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
