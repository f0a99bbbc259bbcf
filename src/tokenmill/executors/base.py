"""What an executor is given: a stage, which is a list of items that can be done in any order."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

# Maps `Stage.step` over some chunks, in order.
Spread = Callable[[Iterable[Any]], Iterator[Any]]
Advance = Callable[[int, int], None]  # bytes, tokens


class Item(NamedTuple):
    number: int
    label: str
    size: int  # bytes still to do
    detail: Any = None  # all that a worker needs to know beyond the plan
    divisible: bool = False  # whether `run` makes use of `spread`


class Stage(Protocol):
    name: str

    def pending(self) -> list[Item]:
        """What to do next. The stage is done when this is empty."""

    def progress(self) -> tuple[int, int]:
        """The bytes and tokens that are done."""

    def run(self, item: Item, advance: Advance, spread: Spread | None = None) -> Any:
        """Do one item and store its receipt. Doing it twice, even at the same time, does no harm."""

    def step(self, chunk: Any) -> Any:
        """The heavy part of one chunk of a divisible item."""

    def accept(self, result: Any) -> None:
        """Hear, in the coordinator, what `run` returned. Raising stops the stage."""
