"""A stage: a list of items that can be done in any order, in any process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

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

    def run_chunk(self, chunk: Any) -> Any:
        """The costly step for one chunk of a divisible item."""
        raise NotImplementedError
