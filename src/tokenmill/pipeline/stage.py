"""A stage: a list of items that can be done in any order and in any process, each with a receipt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from msgspec import Struct

from tokenmill.core.schema import File, digest
from tokenmill.errors import TokenmillError
from tokenmill.pipeline.workspace import Workspace

Spread = Callable[[Iterable[Any]], Iterator[Any]]  # Maps `Stage.run_chunk` over chunks, in order.
Advance = Callable[[int, int], None]  # Reports progress, in bytes and tokens.


class Item(NamedTuple):
    number: int
    label: str  # Names the item in an error message.
    size: int  # The bytes that are still to do.
    detail: Any = None  # All that a worker needs to know beyond the plan.
    divisible: bool = False  # Whether `run` makes use of `spread`.


class Tally(NamedTuple):
    """How far a stage has come. Sizes are in bytes."""

    items: int
    items_done: int
    size: int
    size_done: int
    tokens: int = 0


class Stage(ABC):
    name: str
    title = ""  # Labels the progress bar. A stage without a title shows none.
    single = False  # Whether it always has exactly one item.
    open_ended = False  # Whether finishing some items can show that others are, or are not, needed.
    most_running: int | None = None  # A cap on a cluster's busy nodes, unless the user gives another.

    @abstractmethod
    def pending(self) -> list[Item]:
        """What to do next. The stage is done when this is empty."""

    @abstractmethod
    def tally(self) -> Tally: ...

    @abstractmethod
    def run(self, item: Item, advance: Advance, spread: Spread | None = None) -> Any:
        """Do one item and store its receipt. Doing it twice, even at the same time, does no harm."""

    @abstractmethod
    def accept(self, result: Any) -> None:
        """Note what `run` returned, perhaps in another process. Raising stops the stage."""

    @abstractmethod
    def refresh(self) -> None:
        """Take in what other processes have finished."""

    def prepare(self) -> None:  # noqa: B027
        """Load what all workers need before they are forked, so that each does not load it again."""

    def wants_one_process(self) -> bool:
        """Whether a machine's items should all be done in the process that prepared them, as with a GPU."""
        return False

    def run_here(self, items: Iterable[Item], advance: Advance = lambda size, tokens: None) -> None:
        """Do some items in this process, one after another."""
        for item in items:
            self.accept(self.run(item, advance))

    def run_chunk(self, chunk: Any) -> Any:
        """The costly step for one chunk of a divisible item."""
        raise NotImplementedError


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
