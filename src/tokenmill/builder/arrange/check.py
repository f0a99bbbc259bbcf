"""The check stages. Arranging gives tokens new checksums, so what it reads must first match the old ones."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.core.schema import File, digest
from tokenmill.pipeline.stage import Advance, Item, ListedStage
from tokenmill.pipeline.workspace import Workspace
from tokenmill.storage.blob import Blob, checksum


def check_blob(blob: Blob) -> None:
    if blob.checksum and checksum(blob.chunks()) != blob.checksum:
        raise blob.damaged("it does not match its checksum")


def read_checked(blob: Blob) -> Array:
    """The bytes of a file that fits in memory."""
    content = blob.read(np.uint8, 0, blob.size)
    if checksum([content]) != blob.checksum:
        raise blob.damaged("it does not match its checksum")
    return content


class CheckStage(ListedStage[str]):
    """An item is a group of files. Its receipt is their versions, so a file that is rewritten is checked again."""

    title, receipt_type = "Checking", str

    def __init__(
        self, name: str, workspace: Workspace, groups: Callable[[], Sequence[Sequence[Blob]]]
    ) -> None:
        self.name, self._find_groups = name, groups
        super().__init__(workspace)

    @cached_property
    def _groups(self) -> Sequence[Sequence[Blob]]:
        return self._find_groups()

    def _versions(self, item: Item) -> str:
        return digest([blob.version for blob in self._groups[item.number]])

    def items(self) -> list[Item]:
        return [
            Item(n, blobs[0].url, sum(b.size for b in blobs)) for n, blobs in enumerate(self._groups) if blobs
        ]

    def pending(self) -> list[Item]:
        return [item for item in self.items() if self._done.get(item.number) != self._versions(item)]

    def files(self, receipt: str) -> list[File]:
        return []

    def work(self, item: Item, advance: Advance) -> str:
        for blob in self._groups[item.number]:
            check_blob(blob)
            advance(blob.size, 0)
        return self._versions(item)
