"""Input files to records. A format is one module with a `read(source)`, and one line in FORMATS."""

import re
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import BinaryIO, NamedTuple

from tokenmill.core.dotted import MISSING, column
from tokenmill.errors import UsageError, choices
from tokenmill.inputs.base import Block, FileRange, Kind, Reading, Records, Reject

__all__ = [
    "COMPRESSIONS",
    "FORMATS",
    "MISSING",
    "Block",
    "Kind",
    "Reading",
    "Records",
    "Reject",
    "column",
    "identify",
    "positions_before",
    "ranges_needed",
    "read_blocks",
    "reader_of",
    "splittable",
    "unit_name",
]


class InputFormat(NamedTuple):
    module: str
    unit: str
    suffixes: tuple[str, ...]


FORMATS = {
    "jsonl": InputFormat("jsonl", "line", ("jsonl", "ndjson")),
    "json": InputFormat("jsonl", "record", ("json",)),
    "parquet": InputFormat("parquet", "row", ("parquet",)),
    "arrow": InputFormat("arrow", "row", ("arrow", "feather", "ipc")),
    "csv": InputFormat("delimited", "line", ("csv",)),
    "tsv": InputFormat("delimited", "line", ("tsv",)),
    "tsv-unquoted": InputFormat("delimited", "line", ()),
    "text": InputFormat("text", "line", ("txt", "text")),
}
COMPRESSIONS = {"gz": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "xz": "xz"}

_BY_SUFFIX = {suffix: name for name, entry in FORMATS.items() for suffix in entry.suffixes}
_SHARD = re.compile(r"(shard|part)?[_-]?\d+")


def identify(name: str, forced: str | None = None) -> Kind | None:
    """What a file's name says it holds, or None if that is not data."""
    endings = name.rpartition("/")[2].lower().split(".")[1:]
    suffixes = ["", "", *(ending for ending in endings if not _SHARD.fullmatch(ending))]
    compression = COMPRESSIONS.get(suffixes[-1])
    if forced is None:
        found = _BY_SUFFIX.get(suffixes[-2 if compression else -1])
        return Kind(found, compression) if found else None
    found = _BY_SUFFIX.get(forced.lower(), forced.lower())
    if found not in FORMATS:
        raise UsageError(f"There is no --input-format {forced!r}. {choices(forced, FORMATS)}")
    return Kind(found, compression)


def splittable(kind: Kind, reading: Reading) -> bool:
    """Whether any cut of the file into byte ranges gives each record once."""
    by_line = kind.format == "jsonl" or (kind.format == "text" and reading.text_unit == "line")
    return not kind.compression and (kind.format == "parquet" or (by_line and reading.utf8))


def unit_name(kind: Kind) -> str:
    return FORMATS[kind.format].unit


def reader_of(kind: Kind) -> ModuleType:
    return import_module(f"{__name__}.{FORMATS[kind.format].module}")


def read_blocks(
    file: BinaryIO, name: str, size: int, kind: Kind, start: int, end: int, reading: Reading
) -> Iterator[Block]:
    """The records that begin in a byte range. A file that cannot be split belongs to its first range."""
    if not splittable(kind, reading):
        if start:
            return
        end = size
    reached = start
    for block in reader_of(kind).read(FileRange(file, name, size, kind, start, end, reading)):
        # A columnar reader jumps about in its file, so it reports its own progress.
        if unit_name(kind) != "row":
            block.progress = max(0, min(file.tell(), end) - reached)
            reached += block.progress
        yield block


def ranges_needed(
    file: BinaryIO, kind: Kind, start: int, end: int, reading: Reading
) -> list[tuple[int, int]]:
    """The bytes that `read_blocks` will ask for, near enough, so that they can be downloaded early."""
    if kind == Kind("parquet"):
        from tokenmill.inputs.parquet import column_ranges

        return column_ranges(file, start, end, reading)
    return [(start, end)]


def positions_before(file: BinaryIO, kind: Kind, start: int) -> int:
    """How many lines or rows belong to the ranges before `start`."""
    if not start:
        return 0
    if kind.format == "parquet":
        from tokenmill.inputs.parquet import rows_before

        return rows_before(file, start)
    file.seek(0)
    steps = range(start - 1, 0, -(1 << 20))
    return 1 + sum(file.read(min(left, 1 << 20)).count(b"\n") for left in steps)
