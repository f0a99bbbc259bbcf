"""An unfinished build on disk: its plan, and the staged files with the receipts that vouch for them."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from msgspec import Struct

from tokenmill.dataset.manifest import WORK
from tokenmill.errors import TokenmillError
from tokenmill.mill.plan import Plan
from tokenmill.schema import CUTTING, File, Receipt, dump, load
from tokenmill.storage.folder import Folder, unique
from tokenmill.storage.output import Output

T = TypeVar("T")

STAGED = f"{WORK}/staged"
RECEIPTS = f"{WORK}/receipts"
PENDING = f"{WORK}/plan.json"
BUILT = ".tokenmill/built.json"


class Pending(Struct):
    plan: Plan
    afresh: bool  # begun with --overwrite, so that the same command again resumes it


class Built(Struct):
    """How the published dataset was made, which lets --update keep the pieces that did not change."""

    plan: Plan
    receipts: list[Receipt]


def read_json(folder: Folder, name: str, shape: type[T]) -> T | None:
    data = folder.find(name)
    return None if data is None else load(data, shape, folder.path(name))


class Workspace:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    @property
    def scratch(self) -> str:
        """A local directory for temporary files."""
        return os.path.dirname(self.folder.draft(f"{STAGED}/scratch"))

    def output(self) -> Output:
        return Output(self.folder, f"{STAGED}/{unique()}")

    def save(self, name: str, receipt: object) -> None:
        self.folder.write(f"{RECEIPTS}/{name}.json", dump(receipt))

    def load(self, prefixes: Iterable[str], shape: type[T]) -> dict[str, T]:
        """The receipts whose names, up to the first dot, are among `prefixes`. A damaged one is redone."""

        def read(name: str) -> T | None:
            with suppress(TokenmillError):
                return read_json(self.folder, f"{RECEIPTS}/{name}", shape)
            return None

        wanted = set(prefixes)
        names = [name for name in self.folder.sizes(RECEIPTS) if name.partition(".")[0] in wanted]
        with ThreadPoolExecutor(16) as threads:
            receipts = zip(names, threads.map(read, names))
            return {name.removesuffix(".json"): found for name, found in receipts if found is not None}

    def intact(self, groups: Iterable[Iterable[File]]) -> list[bool]:
        """For each group of files, whether all of them are there at their full size."""
        listings: dict[str, dict[str, int]] = {}

        def present(file: File) -> bool:
            directory, _, name = file.path.rpartition("/")
            if directory not in listings:
                listings[directory] = self.folder.sizes(directory)
            return listings[directory].get(name) == file.size

        return [all(map(present, group)) for group in groups]

    def parts(self, plan: Plan) -> dict[str, list[Receipt]]:
        """By each piece's key, its finished parts, from the first up to any gap."""
        parts: dict[str, list[Receipt]] = {piece.key: [] for piece in plan.pieces}
        receipts = sorted(self.load(parts, Receipt).values(), key=lambda receipt: receipt.part)
        files = ([file for shard in r.shards for file in shard.files.values()] for r in receipts)
        for receipt, intact in zip(receipts, self.intact(files)):
            if intact and receipt.key in parts:
                before = parts[receipt.key]
                if receipt.part == len(before) and (not before or before[0].cutting == receipt.cutting):
                    before.append(receipt)
        return {
            key: own if own and (own[-1].last or own[-1].cutting == CUTTING) else []
            for key, own in parts.items()
        }

    def save_part(self, receipt: Receipt) -> None:
        self.save(f"{receipt.key}.{receipt.part}", receipt)
