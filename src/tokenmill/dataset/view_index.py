"""The list of a view's documents, in a file that every process on one machine maps and so shares.

The file is named by all that decides it, appears whole or not at all, and is checked before it is used.
Losing it costs only the time to make it again.
"""

import mmap
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import IO, Any

import msgspec
import numpy as np
from msgspec import Struct

from tokenmill.core.arrays import Array, Fingerprint
from tokenmill.dataset.shard import ShardRun
from tokenmill.errors import TokenmillError
from tokenmill.storage.blob import checksum
from tokenmill.storage.folder import private_temporary

_KEPT_SECONDS = 7 * 24 * 3600
_ARRAYS = ("starts", "ends", "numbers")
Chosen = Sequence[tuple[int, Array]]


class Cell(Struct):
    choice: int
    values: list[Any]
    first: int  # Its first place in the file's arrays.
    documents: int
    tokens: int = 0
    fingerprint: str = ""


class ViewIndex:
    """For each chosen document: where it `starts` among its dataset's tokens, where it `ends` among its cell's,
    and its number in the dataset. Serving reads only the first two.

    The file holds those three arrays, the cells as JSON, the JSON's length and a checksum.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size - 16
            chunks = (file.read(min(1 << 20, size - at)) for at in range(0, size, 1 << 20))
            if size < 8 or checksum(chunks).encode() != file.read():
                raise FileNotFoundError(path)
            file.seek(size - 8)
            length = int.from_bytes(file.read(8), "little")
            file.seek(size - 8 - length)
            self.cells = msgspec.msgpack.decode(file.read(length), type=list[Cell])
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            os.utime(file.fileno())

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._path,)

    @cached_property
    def _arrays(self) -> Array:
        count = sum(cell.documents for cell in self.cells)
        return np.frombuffer(self._map, np.int64, len(_ARRAYS) * count).reshape(len(_ARRAYS), count)

    def arrays(self, cell: Cell) -> Array:
        return self._arrays[:, cell.first : cell.first + cell.documents]


def _reopen(path: str) -> ViewIndex:
    try:
        return ViewIndex(path)
    except FileNotFoundError:
        raise TokenmillError(
            f"{path}, the list of a view's documents, is gone. Open the view again."
        ) from None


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
    listed = msgspec.msgpack.encode(cells)
    file.seek(8 * len(_ARRAYS) * count)
    file.write(listed + len(listed).to_bytes(8, "little"))
    file.seek(0)
    total = checksum(iter(lambda: file.read(1 << 20), b""))
    file.write(total.encode())


def _remove_unused(directory: str) -> None:
    for entry in os.scandir(directory):
        with suppress(FileNotFoundError):
            if time.time() - entry.stat().st_mtime > _KEPT_SECONDS:
                os.unlink(entry.path)  # A process that has it mapped can still read it.


def find_index(
    key: str, shards: ShardRun, step: int, choose: Callable[[], Sequence[dict[Any, Any]]]
) -> ViewIndex:
    """The index of that key. If there is none, `choose` gives each choice's cells, in chunks of `step` documents."""
    directory = os.path.join(private_temporary(), "views")
    path = os.path.join(directory, key)
    with suppress(FileNotFoundError):
        return ViewIndex(path)
    is_damaged = os.path.exists(path)
    cells: list[Cell] = []
    chosen = []
    for number, found in enumerate(choose()):
        for values in sorted(found, key=lambda values: [(value is None, value) for value in values]):
            first = cells[-1].first + cells[-1].documents if cells else 0
            cells.append(Cell(number, list(values), first, sum(len(places) for _, places in found[values])))
            chosen.append(found[values])
    os.makedirs(directory, exist_ok=True)
    _remove_unused(directory)
    with tempfile.NamedTemporaryFile(dir=directory) as draft:
        _write(draft.file, shards, cells, chosen, step)
        draft.flush()
        with suppress(FileNotFoundError):
            if is_damaged:
                os.unlink(path)
        with suppress(FileExistsError):  # The first rank to finish wins, so that all map the same file.
            os.link(draft.name, path)
    return _reopen(path)
