"""The list of a view's documents, in a file that every process on one machine maps and so shares.

The file is named by all that decides it, appears whole or not at all, and is checked before it is used.
Losing it costs only the time to make it again.
"""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from tokenmill.config.units import show_size
from tokenmill.core.arrays import Array, Fingerprint
from tokenmill.dataset.lists import SEAL_BYTES, draft_path, list_path, making, map_sealed, remove_unused, seal
from tokenmill.dataset.shard import ShardRun
from tokenmill.errors import TokenmillError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)
_ARRAYS = ("starts", "ends", "numbers")
Chosen = Sequence[tuple[int, Array]]


class Cell(Struct):
    choice: int
    values: list[Any]
    first: int  # Its first place in the file's arrays.
    documents: int
    tokens: int = 0
    fingerprint: str = ""


class ViewRecipe(NamedTuple):
    key: str
    shards: ShardRun
    step: int
    choose: Callable[
        [], Sequence[dict[Any, Any]]
    ]  # It gives each choice's cells, in chunks of `step` documents.


class ViewIndex:
    """For each chosen document: where it `starts` among its dataset's tokens, where it `ends` among its cell's,
    and its number in the dataset. Serving reads only the first two.

    The file holds those three arrays, the cells as JSON, the JSON's length and a checksum.
    """

    def __init__(self, path: str, recipe: ViewRecipe) -> None:
        self._recipe, self._map = recipe, map_sealed(path)
        end = len(self._map) - SEAL_BYTES - 8
        length = int.from_bytes(self._map[end : end + 8], "little")
        self.cells = msgspec.msgpack.decode(self._map[end - length : end], type=list[Cell])

    def __reduce__(self) -> tuple[Any, ...]:
        return find_index, (self._recipe,)  # The file may be gone by then, or on another machine.

    @cached_property
    def _arrays(self) -> Array:
        count = sum(cell.documents for cell in self.cells)
        return np.frombuffer(self._map, np.int64, len(_ARRAYS) * count).reshape(len(_ARRAYS), count)

    def arrays(self, cell: Cell) -> Array:
        return self._arrays[:, cell.first : cell.first + cell.documents]


def _write(file: IO[bytes], shards: ShardRun, cells: list[Cell], chosen: Sequence[Chosen], step: int) -> None:
    """It is written and not mapped, so that a full disk is an error and not a signal."""
    count = sum(cell.documents for cell in cells)
    by_chunk: dict[int, list[tuple[int, Array]]] = {}
    for number, own in enumerate(chosen):
        for first, places in own:
            by_chunk.setdefault(first, []).append((number, places))
    prints = [Fingerprint()] * len(cells)
    for first, members in sorted(by_chunk.items()):
        last = min(first + step, shards.documents)
        offsets, hashes = shards.offsets(first, last), shards.hashes(first, last)
        lengths = np.diff(offsets)
        for number, narrow in members:
            cell, places = cells[number], narrow.astype(np.intp)
            ends = lengths.take(places).cumsum() + cell.tokens
            for which, values in enumerate((offsets.take(places), ends, places + first)):
                file.seek(8 * (which * count + cell.first + prints[number].documents))
                file.write(values.data)
            cell.tokens = int(ends[-1])
            prints[number] += Fingerprint.of_hashes(hashes.take(places, axis=0))
    for cell, own_print in zip(cells, prints):
        cell.fingerprint = str(own_print)
    listed = msgspec.msgpack.encode(cells, enc_hook=str)
    file.seek(8 * len(_ARRAYS) * count)
    file.write(listed + len(listed).to_bytes(8, "little"))
    seal(file)


def _make(path: str, recipe: ViewRecipe) -> ViewIndex:
    cells: list[Cell] = []
    chosen, count = [], 0
    for number, found in enumerate(recipe.choose()):
        for values in sorted(found, key=lambda values: [(value is None, value) for value in values]):
            cells.append(Cell(number, list(values), count, sum(len(places) for _, places in found[values])))
            chosen.append(found[values])
            count += cells[-1].documents
    draft, size = draft_path(path), 8 * len(_ARRAYS) * count
    try:
        with _explained(f"{show_size(size)} in {os.path.dirname(path)}"):
            remove_unused(os.path.dirname(path), size)
            with open(draft, "w+b") as file:
                _write(file, recipe.shards, cells, chosen, recipe.step)
            os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)
    return ViewIndex(path, recipe)


@contextmanager
def _explained(room: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise TokenmillError(
            f"The list of a view's documents needs {room}: {error.strerror}. "
            "Set TOKENMILL_VIEWS to a local directory that has room and that you can write to."
        ) from None


def find_index(recipe: ViewRecipe) -> ViewIndex:
    """The first process to ask makes the index while the others wait, so that all map the same file."""
    directory = os.environ.get("TOKENMILL_VIEWS")
    with ExitStack() as held:
        with _explained(f"a file in {directory or 'the temporary directory'}"):
            path = list_path(f"{recipe.key}.view")
            with suppress(FileNotFoundError):
                return ViewIndex(path, recipe)
            held.enter_context(making(path))
        with suppress(FileNotFoundError):
            return ViewIndex(path, recipe)
        return _make(path, recipe)
