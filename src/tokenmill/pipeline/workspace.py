"""Unfinished work on disk: its plan, and the staged files with the receipts that vouch for them."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from msgspec import Raw, Struct

from tokenmill.core.paths import RECEIPTS, STAGED
from tokenmill.core.schema import sealed
from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import Folder, unique
from tokenmill.storage.output import Output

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
