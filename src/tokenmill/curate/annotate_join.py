"""Finding each document's row in a table by key, in memory that grows with neither.

Rows and documents are spilled into partitions by the hash of their key, and each partition is joined by itself.
The values that documents get are spilled again by the documents' numbers, and so come back in their order.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.columns.where.kernels import is_number
from tokenmill.core.arrays import Array, cut_by_size
from tokenmill.curate.annotate_table import GivenTable
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.pipeline.spill import Partition, write_partitions
from tokenmill.storage.blob import Blob
from tokenmill.storage.folder import Folder, Output

_HELD_BYTES = 16 << 20  # The size of a partition, and of what is gathered for one spill file.
_BYTES_A_ROW = 64  # What joining holds for each row, beside its values.
_FEWEST_DOCUMENTS = 256  # in a partition, however large their values
_BETWEEN_KEYS = b"\xff"  # No text in UTF-8 has this byte.
_KEY = ""  # The joined key's name beside the values, which no column can have.
_DOCUMENT = np.dtype([("number", "<i8"), ("hash", "<u8")])


class _Spill:
    """Rows that are added in any order, and read back by partition."""

    def __init__(self, folder: Folder, name: str, count: int) -> None:
        self._folder, self._name, self.count = folder, name, count
        self._held, self._held_bytes = list[tuple[Array, Array, Any]](), 0
        self.blobs = list[Blob]()

    def add(self, rows: Array, partitions: Array, table: Any) -> None:
        self._held.append((rows, partitions, table))
        self._held_bytes += table.nbytes + _BYTES_A_ROW * len(rows)
        if self._held_bytes >= _HELD_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._held:
            rows, partitions, tables = zip(*self._held)
            self._held, self._held_bytes = [], 0
            output = Output(self._folder, f"{self._name}-{len(self.blobs)}")
            table = pa.concat_tables(tables).combine_chunks()
            file = write_partitions(
                output, np.concatenate(rows), np.concatenate(partitions), self.count, table=table
            )
            self.blobs.append(self._folder.blob(file.path))


def _spelled(column: Any, name: str, as_number: bool) -> Any:
    """A key as text. Where either side holds numbers, 7.0 is 7, which is how pandas writes it beside a gap."""
    try:
        texts = column.cast(pa.large_string())
    except pa.ArrowException:
        raise UsageError(f"The column {name!r} holds {column.type}, and a key is a number or text.") from None
    if pa.types.is_floating(column.type):  # Arrow spells a large float with an exponent.
        numbers = column.cast(pa.float64())
        is_whole = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), 2.0**63))
        wholes = pc.if_else(is_whole, numbers, None).cast(pa.int64()).cast(pa.large_string())
        return pc.if_else(pc.is_nan(numbers), None, pc.coalesce(wholes, texts))
    if as_number and not pa.types.is_integer(column.type):
        return pc.replace_substring_regex(texts, r"^(-?\d+)\.0+$", r"\1")
    return texts


def _differs(one: Any, other: Any) -> Array:
    if pa.types.is_nested(one.type) or pa.types.is_null(one.type):  # Arrow does not compare these.
        return np.array([repr(a) != repr(b) for a, b in zip(one.to_pylist(), other.to_pylist())], bool)
    both_absent = pc.and_(pc.is_null(one, nan_is_null=True), pc.is_null(other, nan_is_null=True))
    differs: Array = ~pc.or_(pc.equal(one, other).fill_null(False), both_absent).to_numpy()
    return differs


@dataclass
class Matches:
    matched: int = 0  # documents
    unmatched_rows: int = 0
    repeated_keys: int = 0  # How many keys are in several rows.
    shared_keys: int = 0  # How many of the table's keys belong to several documents.


class Join:
    """The values of a table's rows for the documents with their keys.

    Rows that share a document's key must agree, and a null key matches nothing.
    """

    def __init__(
        self, table: GivenTable, keys: Sequence[str], schema: Any, documents: int, scratch: Folder
    ) -> None:
        """`schema` has the types of the documents' keys."""
        self._table, self._keys, self.counts = table, keys, Matches(unmatched_rows=table.rows)
        self._as_numbers = [
            any(is_number(side.field(key).type) for side in (schema, table.schema)) for key in keys
        ]
        width = table.nbytes // table.rows + _BYTES_A_ROW
        self._step = max(_HELD_BYTES // width, _FEWEST_DOCUMENTS)  # documents at a time
        count = -(-table.rows * width // _HELD_BYTES)
        self._rows, self._documents = _Spill(scratch, "rows", count), _Spill(scratch, "documents", count)
        self._values = _Spill(scratch, "values", documents // self._step + 1)

    def run(self, documents: Iterable[tuple[Any, Array | None]]) -> None:
        """`documents` has the keys of all documents in order, and their hashes if equal keys must mean equal ids."""
        first = 0
        for batch in self._table:
            self._spill(self._rows, np.arange(first, first + len(batch)), batch, self._table.names)
            first += len(batch)
        first, example = 0, "no key"
        for batch, hashes in documents:
            rows = np.zeros(len(batch), _DOCUMENT)
            rows["number"], rows["hash"] = (
                np.arange(first, first + len(batch)),
                0 if hashes is None else hashes,
            )
            self._spill(self._documents, rows, batch, [])
            example = self._key_of(batch) if not first and len(batch) else example
            first += len(batch)
        self._rows.flush()
        self._documents.flush()
        for number in range(self._rows.count):
            self._join_partition(number)
        self._values.flush()
        if not self.counts.matched:
            raise TokenmillError(
                f"No row of the table matches a document. The first row has {self._key_of(self._table.row(0))}, "
                f"and the first document has {example}. Check --on."
            )

    def _key_of(self, table: Any) -> str:
        return ", ".join(f"{name} = {table[name][0].as_py()!r:.200}" for name in self._keys)

    def _spill(self, spill: _Spill, rows: Array, batch: Any, names: Sequence[str]) -> None:
        parts = [
            _spelled(batch[name], name, as_number).cast(pa.large_binary())
            for name, as_number in zip(self._keys, self._as_numbers)
        ]
        keys = pc.binary_join_element_wise(*parts, pa.scalar(_BETWEEN_KEYS, pa.large_binary()))
        partitions = np.zeros(len(keys), np.int64)
        if spill.count > 1:  # Arrow has no hash function. Python's is the same throughout one process.
            partitions = np.fromiter(map(hash, keys.to_numpy()), np.int64, len(keys)) % spill.count
        partitions[keys.is_null().to_numpy()] = spill.count
        spill.add(rows, partitions, batch.select(names).append_column(_KEY, keys))

    def _join_partition(self, number: int) -> None:
        partition = Partition(self._rows.blobs, number)
        if (table := partition.table()) is None:
            return
        row_numbers, keys = partition.rows(np.int64), table[_KEY].combine_chunks()
        values = table.drop_columns([_KEY])
        uses, hashes = np.zeros(len(table), np.int64), np.zeros(len(table), np.uint64)
        for documents, own_keys in self._documents_in(number):
            found = pc.index_in(own_keys, keys).fill_null(-1).to_numpy()
            documents, rows = documents[found >= 0], found[found >= 0]
            is_first_use = uses[rows] == 0
            hashes[rows[is_first_use]] = documents["hash"][is_first_use]
            if len(clashes := rows[hashes[rows] != documents["hash"]]):
                raise self._ambiguous(int(row_numbers[clashes[0]]))
            uses += np.bincount(rows, minlength=len(table))
            for first in range(0, len(rows), self._step):  # One large value may go to many documents.
                own = slice(first, first + self._step)
                numbers = documents["number"][own]
                self._values.add(numbers, numbers // self._step, values.take(rows[own]))
        firsts = pc.index_in(keys, keys).to_numpy()  # For each row, the first one with its key.
        repeats = np.flatnonzero(firsts != np.arange(len(table)))
        self._check_repeats(values, row_numbers, firsts, repeats[uses[firsts[repeats]] > 0])
        self.counts.matched += int(uses.sum())
        self.counts.unmatched_rows -= int(np.count_nonzero(uses[firsts]))
        self.counts.repeated_keys += len(np.unique(firsts[repeats]))
        self.counts.shared_keys += int(np.count_nonzero(uses > 1))

    def _documents_in(self, number: int) -> Iterator[tuple[Array, Any]]:
        """A key such as a language puts most documents in a few partitions, so a large one is read in parts."""
        blobs = self._documents.blobs
        counts = Partition(blobs, number).row_counts(_DOCUMENT)
        for first, last in cut_by_size(counts * _BYTES_A_ROW, _HELD_BYTES):
            part = Partition(blobs[first:last], number)
            if (table := part.table()) is not None:
                yield part.rows(_DOCUMENT), table[_KEY]

    def _ambiguous(self, row: int) -> TokenmillError:
        return TokenmillError(
            f"Several documents with different texts have {self._key_of(self._table.row(row))}, because the "
            "dataset was built from more than one version of that file. Match by a key that you kept, such as "
            "--on id, or give a row for each document, in order."
        )

    def _check_repeats(self, values: Any, row_numbers: Array, firsts: Array, repeats: Array) -> None:
        if not len(repeats):
            return
        for name in values.column_names:
            differing = repeats[_differs(values[name].take(repeats), values[name].take(firsts[repeats]))]
            if len(differing):
                first, second = row_numbers[[firsts[differing[0]], differing[0]]].tolist()
                raise TokenmillError(
                    f"Rows {first + 1:,} and {second + 1:,} of the table both have "
                    f"{self._key_of(self._table.row(first))}, but differ in {name!r}. Keep one row for each key, "
                    "or add a column to --on that tells them apart. Files with different fields need a command each."
                )

    def between(self, first: int, last: int) -> Iterator[Any]:
        """Tables with a row for each of the documents `first` to `last - 1`, which is null if none matched."""
        schema = pa.schema(map(self._table.schema.field, self._table.names))
        for number in range(first // self._step, -(-last // self._step)):
            start = number * self._step
            partition, rows = Partition(self._values.blobs, number), np.full(self._step, -1)
            numbers = partition.rows(np.int64)
            rows[numbers - start] = np.arange(len(numbers))
            rows = rows[max(first - start, 0) : last - start]
            values = partition.table() if len(numbers) else schema.empty_table()
            yield values.take(pa.array(rows, mask=rows < 0))
