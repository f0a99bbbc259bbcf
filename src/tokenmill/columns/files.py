"""One shard's columns: a Parquet file with a row for each of its documents, in order."""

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
from tokenmill.secrecy import column_without_users
from tokenmill.storage.blob import Blob, BlobFile
from tokenmill.storage.output import Output

_GROUP_ROWS, _GROUP_BYTES = 1 << 17, 1 << 26


class ColumnWriter:
    """A column's type is known only after its last value, so tables wait in a temporary file until `finish`."""

    def __init__(self, output: Output, scratch: str) -> None:
        self._output = output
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

    def _groups(self, schema: Any) -> Iterator[Any]:
        self._waiting.seek(0)
        held, rows, size_held = [], 0, 0
        for size in self._sizes:
            held.append(conformed(unpacked(self._waiting.read(size)), schema))
            rows, size_held = rows + len(held[-1]), size_held + size
            if rows >= _GROUP_ROWS or size_held >= _GROUP_BYTES:
                yield pa.concat_tables(held).combine_chunks()
                held, rows, size_held = [], 0, 0
        if held:
            yield pa.concat_tables(held).combine_chunks()

    def finish(self) -> None:
        schema = common_schema(self._schemas)
        # Each page has a checksum, so that reading one column checks just that column.
        with self._waiting, pq.ParquetWriter(self._output, schema, write_page_checksum=True) as writer:
            for group in self._groups(schema):
                writer.write_table(group, row_group_size=2 * _GROUP_ROWS)


def _extremes(metadata: Any) -> Iterator[list[int]]:
    """The least and greatest values of each int64 column in each row group, as the footer has them."""
    for at in range(metadata.num_columns):
        leaf = metadata.schema.column(at)
        if leaf.physical_type == "INT64" and leaf.logical_type.type == "NONE":
            groups = (metadata.row_group(n).column(at).statistics for n in range(metadata.num_row_groups))
            yield [value for each in groups if each and each.has_min_max for value in (each.min, each.max)]


class ColumnFile:
    def __init__(self, blob: Blob, documents: int) -> None:
        self.blob, self._metadata = blob, None
        with self._opened() as file:
            self._metadata = file.metadata
            self.schema = marked_schema(file.schema_arrow, _extremes(file.metadata))
            groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
            self._firsts = offsets_of([group.num_rows for group in groups])
        if self._firsts[-1] != documents:
            raise blob.damaged(f"it has {self._firsts[-1]:,} rows for {documents:,} documents")

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            source = pa.PythonFile(BlobFile(self.blob), "r")
            yield pq.ParquetFile(
                source, metadata=self._metadata, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError, ValueError) as error:
            raise self.blob.damaged(f"its columns cannot be read ({error})") from None

    def read(self, first: int, last: int, names: Sequence[str]) -> Any:
        """Rows `first` to `last - 1` of `tokens` and of those of the named columns that the file has."""
        low = int(self._firsts.searchsorted(first, "right")) - 1
        groups = range(low, int(self._firsts.searchsorted(last)))
        present = [name for name in names if name in self.schema.names] or ["tokens"]
        with self._opened() as file:
            table = file.read_row_groups(groups, present, use_threads=False)
        table = table.slice(first - int(self._firsts[low]), last - first)
        if (at := table.schema.get_field_index("benchmark_item")) >= 0 and pa.types.is_string(table[at].type):
            return table.set_column(at, table.field(at), column_without_users(table[at]))
        return table
