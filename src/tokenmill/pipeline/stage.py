"""The usual kind of stage: its items are known once the stages before it are done, and each has one receipt."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct

from tokenmill.core.schema import File, digest
from tokenmill.errors import TokenmillError
from tokenmill.executors.stage import Advance, Item, Spread, Stage, Tally
from tokenmill.pipeline.workspace import Workspace

Receipt = TypeVar("Receipt")


class _Stored(Struct, Generic[Receipt]):
    """Only a JSON object can be sealed, and a receipt may be a list."""

    receipt: Receipt


class ListedStage(Stage, Generic[Receipt]):
    receipt_type: ClassVar[Any]

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    @cached_property
    def _key(self) -> str:
        """The name under which the stage's receipts are stored."""
        return digest([self.workspace.plan_id, self.name])

    def items(self) -> list[Item]:
        """Every item, done or not. A `single` stage keeps this one."""
        return [Item(0, f"the {self.name} stage", 1)]

    @abstractmethod
    def work(self, item: Item, advance: Advance) -> Receipt:
        """Do the item. Its receipt is stored afterwards."""

    @abstractmethod
    def files(self, receipt: Receipt) -> list[File]:
        """The staged files that a receipt vouches for. It counts only while they are whole."""

    @cached_property
    def _done(self) -> dict[int, Receipt]:
        stored = self.workspace.receipts([self._key], _Stored[self.receipt_type])  # type: ignore[name-defined]
        found = {number: each.receipt for (_, number), each in stored.items()}
        intact = self.workspace.folder.intact(map(self.files, found.values()))
        return {number: receipt for (number, receipt), whole in zip(found.items(), intact) if whole}

    def refresh(self) -> None:
        vars(self).pop("_done", None)

    def pending(self) -> list[Item]:
        return [item for item in self.items() if item.number not in self._done]

    def tally(self) -> Tally:
        sizes = {item.number: item.size for item in self.items()}
        done = [size for number, size in sizes.items() if number in self._done]
        return Tally(len(sizes), len(done), sum(sizes.values()), sum(done))

    def run(self, item: Item, advance: Advance, spread: Spread | None = None) -> tuple[int, Receipt]:
        receipt = self.work(item, advance)
        self.workspace.save_receipt(self._key, item.number, _Stored(receipt))
        return item.number, receipt

    def accept(self, result: tuple[int, Receipt]) -> None:
        number, receipt = result
        self._done[number] = receipt

    def results(self) -> list[Receipt]:
        """Every item's receipt, in order."""
        if self.pending():
            raise TokenmillError(f"The {self.name} stage is not finished. Run the same command again.")
        return [self._done[item.number] for item in self.items()]
