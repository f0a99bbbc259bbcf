"""One shard's file of a column group: a Parquet file with a row for each of its documents, in order."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.core.tables import (
    common_schema,
    conformed,
    from_buffers,
    marked_schema,
    packed,
    schema_of,
    unpacked,
)
from tokenmill.shards import legacy
from tokenmill.storage.blob import Blob, BlobFile
from tokenmill.storage.folder import Output

ROW_GROUP_ROWS, ROW_GROUP_BYTES = 1 << 17, 1 << 26


class ColumnWriter:
    """A column's type is known only after its last value, so tables wait in a temporary file until `finish`."""

    def __init__(self, output: Output, scratch: str, row_group_bytes: int = ROW_GROUP_BYTES) -> None:
        self._output, self._row_group_bytes = output, row_group_bytes
        self._waiting = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._schemas, self._sizes = list[Any](), list[int]()

    def write(self, table: Any, lengths: Array) -> None:
        """Each document's count of tokens is stored too, for other tools that read the file."""
        tokens = from_buffers(pa.int64(), np.ascontiguousarray(lengths, np.int64), valid=lengths >= 0)
        own = {name: table[name] for name in table.column_names if name != "tokens"}
        table = pa.Table.from_arrays([tokens, *own.values()], ["tokens", *own])
        self._sizes.append(self._waiting.write(packed(table)))
        if (schema := schema_of(table)) not in self._schemas:
            self._schemas.append(schema)

    def _row_groups(self, schema: Any) -> Iterator[Any]:
        self._waiting.seek(0)
        held, rows, size_held = [], 0, 0
        for size in self._sizes:
            held.append(conformed(unpacked(self._waiting.read(size)), schema))
            rows, size_held = rows + len(held[-1]), size_held + size
            if rows >= ROW_GROUP_ROWS or size_held >= self._row_group_bytes:
                yield pa.concat_tables(held).combine_chunks()
                held, rows, size_held = [], 0, 0
        if held:
            yield pa.concat_tables(held).combine_chunks()

    def finish(self) -> None:
        schema = common_schema(self._schemas)
        # Each page has a checksum, so that reading one column checks just that column.
        with self._waiting, pq.ParquetWriter(self._output, schema, write_page_checksum=True) as writer:
            for group in self._row_groups(schema):
                writer.write_table(group, row_group_size=2 * ROW_GROUP_ROWS)


def _extremes(metadata: Any) -> Iterator[list[int]]:
    """The least and greatest values of each int64 column in each row group, as the footer has them."""
    for at in range(metadata.num_columns):
        leaf = metadata.schema.column(at)
        if leaf.physical_type == "INT64" and leaf.logical_type.type == "NONE":
            groups = (metadata.row_group(n).column(at).statistics for n in range(metadata.num_row_groups))
            yield [value for each in groups if each and each.has_min_max for value in (each.min, each.max)]


@contextmanager
def _naming_damage(blob: Blob) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        raise blob.damaged(f"its columns cannot be read ({error})") from None


def _open(blob: Blob, metadata: Any = None) -> Any:
    source = pa.PythonFile(BlobFile(blob), "r")
    return pq.ParquetFile(source, metadata=metadata, pre_buffer=False, page_checksum_verification=True)


class ColumnFile:
    """What a file's footer says."""

    def __init__(self, blob: Blob, documents: int) -> None:
        with _naming_damage(blob):
            file = _open(blob)
            self.blob, self.metadata = blob, file.metadata
            self.schema = marked_schema(file.schema_arrow, _extremes(file.metadata))
            row_groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
            # The first row of each row group, and then the count of all.
            self.firsts = offsets_of([each.num_rows for each in row_groups])
        self.names = frozenset(self.schema.names)
        if self.firsts[-1] != documents:
            raise blob.damaged(f"it has {self.firsts[-1]:,} rows for {documents:,} documents")

    def is_all_true(self, name: str) -> bool:
        """Whether the footer vouches that a true-or-false column is true in every row."""
        if name not in self.names:
            return False
        leaves = reversed(range(self.metadata.num_columns))  # Coverage keys come last.
        at = next(at for at in leaves if self.metadata.schema.column(at).path == name)
        found = (self.metadata.row_group(n).column(at).statistics for n in range(len(self.firsts) - 1))
        return all(each and each.has_min_max and each.min and not each.null_count for each in found)


class RowReader:
    """Reads one file's rows. It keeps the row group that it last read part of, since the next read goes on there."""

    def __init__(self, file: ColumnFile) -> None:
        self.file = file
        with _naming_damage(file.blob):
            self._parquet = _open(file.blob, file.metadata)
        self._held_group, self._held = -1, dict[tuple[str, ...], Any]()

    def _decode(self, number: int, names: tuple[str, ...]) -> Any:
        with _naming_damage(self.file.blob):
            table = self._parquet.read_row_group(number, list(names), use_threads=False)
        return legacy.without_secrets(table)

    def _part(self, number: int, first: int, last: int, names: tuple[str, ...]) -> Any:
        start, stop = self.file.firsts[number : number + 2].tolist()
        first, last = max(first, start), min(last, stop)
        if (first, last) == (start, stop):
            return self._decode(number, names)
        if number != self._held_group:
            self._held_group, self._held = number, {}
        if names not in self._held:
            self._held[names] = self._decode(number, names)
        return self._held[names].slice(first - start, last - first)

    def read(self, first: int, last: int, names: Sequence[str]) -> Any:
        """Rows `first` to `last - 1` of those of the named columns that the file has, or else of `tokens`."""
        present = tuple(name for name in names if name in self.file.names) or ("tokens",)
        low = min(int(self.file.firsts.searchsorted(first, "right")), len(self.file.firsts) - 1) - 1
        numbers = range(low, max(int(self.file.firsts.searchsorted(last)), low + 1))
        return pa.concat_tables(self._part(number, first, last, present) for number in numbers)
