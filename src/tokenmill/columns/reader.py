"""Reading a dataset's columns, and refusing a condition whose answer hangs on a value that is missing."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from tokenmill.columns.staleness import Freshness, version_of
from tokenmill.columns.stored import StoredGroup
from tokenmill.columns.where import Where
from tokenmill.core.arrays import Array, offsets_of
from tokenmill.core.fields import MISSING, lookup
from tokenmill.core.schema import digest
from tokenmill.core.tables import column_of, common_schema, flags, interleaved, joined, spelled
from tokenmill.errors import TokenmillError, UsageError, choices
from tokenmill.secrecy import scrub
from tokenmill.shards.column_files import ROW_GROUP_BYTES, ROW_GROUP_ROWS
from tokenmill.shards.column_groups import BUILT_IN_COLUMNS, DATASET, Group, owners
from tokenmill.shards.partial_copy import BareShard
from tokenmill.shards.reader import ShardReader, ShardRun
from tokenmill.values import plural

AT_A_TIME = 1 << 20  # documents
_NUMBER_BYTES = 8


class MissingValues(TokenmillError):
    """An answer hangs on values that some documents lack, or that are out of date."""


def _spells_objects(texts: Any) -> bool:
    """Whether a column may hold objects as JSON text, as it does if they were that in any input."""
    return pc.any(pc.match_substring_regex(texts, r"^\s*\{")).as_py() is not False


def _inside_json(texts: Any, dotted: str) -> Any:
    """A member of each object. Unless all are lists it is text, so that it compares alike in any batch of rows."""
    found = (lookup(text, dotted) for text in texts.to_pylist())
    values = [None if each in (None, MISSING) else each for each in found]
    if {type(each) for each in values if each is not None} == {list}:
        return column_of(values)
    return pa.array([None if each is None else spelled(each) for each in values], pa.string())


def _null_unless(present: Array, table: Any) -> Any:
    if present.all():
        return table
    lacking = len(present) - int(present.sum())
    nulls = pa.Table.from_arrays([pa.nulls(lacking, kind) for kind in table.schema.types], table.column_names)
    return interleaved(present, table.filter(flags(present)), nulls)


class Columns:
    """The columns of some shards, whose documents are numbered as one run, or those of a view of them.

    It keeps the files' footers, so make one and use it for many reads.
    """

    def __init__(
        self,
        path: str,
        shards: ShardRun,
        groups: Mapping[str, Group],
        files: Sequence[str],
        all_shards: Sequence[ShardReader] | None = None,
        view: tuple[ShardReader, Array] | None = None,
    ) -> None:
        """`files` are the names of the dataset's inputs, and `all_shards` are the shards of every split.

        `view` is the shard that stands for some chosen documents, with their numbers in `shards`.
        """
        self.path, self.groups, self.files = path, groups, files
        self.shards = ShardRun([view[0]]) if view else shards
        self._numbers: Array | None = view[1] if view else None
        self.documents = self.shards.documents
        self._owners = owners(groups)
        self.stored = {column: groups[name] for column, name in self._owners.items()}
        self.names = [*self.stored, *BUILT_IN_COLUMNS]
        self._rows = {name: StoredGroup(shards, name, group) for name, group in groups.items()}
        self._freshness = Freshness(path, shards if all_shards is None else all_shards, groups)

    def type_of(self, column: str) -> Any:
        """A stored column's type, over all shards."""
        return self._rows[self._owners[column]].types[column]

    @cached_property
    def schema(self) -> Any:
        return pa.schema([(column, self.type_of(column)) for column in self.stored])

    def column_with(self, name: str) -> str:
        """The column that a name stands for. `meta.host` may be a member of the column `meta`."""
        if name in self.stored:
            return name
        holders = [each for each in self.names if name == each or name.startswith(f"{each}.")]
        if not holders:
            for shard in self.shards:
                if isinstance(shard, BareShard):
                    shard.require_column(name)
            raise UsageError(
                f"{self.path} has no column {name!r}. {choices(name, self.names)} "
                "`build --keep` keeps a record's field, and `annotate` adds a column."
            )
        return max(holders, key=len)

    def _member(self, table: Any, name: str) -> Any:
        owner = self.column_with(name)
        column = table[owner]
        members = name[len(owner) :].split(".")[1:]
        for depth, member in enumerate(members):
            if pa.types.is_string(column.type) and _spells_objects(column):
                return _inside_json(column, ".".join(members[depth:]))
            if not pa.types.is_struct(column.type) or column.type.get_field_index(member) < 0:
                raise UsageError(
                    f"The column {owner!r} of {self.path} has no member {name!r}. It holds {table[owner].type}."
                )
            column = pc.struct_field(column, [member])
        return column

    def _stored_among(self, names: Iterable[str]) -> list[str]:
        """The stored columns that some names stand for."""
        return [column for column in dict.fromkeys(map(self.column_with, names)) if column in self.stored]

    def _in_view(self, group: str, first: int, last: int) -> Iterator[tuple[int, int, Array]]:
        """Bounded ranges of stored documents, each with the places in it of the view's."""
        assert self._numbers is not None
        numbers = self._numbers[first:last]
        starts = self._rows[group].boundaries(int(numbers[0]), int(numbers[-1]) + 1)
        for own in np.split(numbers, numbers.searchsorted(starts)):
            if len(own):
                yield int(own[0]), int(own[-1]) + 1, own - own[0]

    def _table(self, group: str, read: Callable[[int, int], Any], first: int, last: int) -> Any:
        if self._numbers is None or first == last:
            return read(first, last)
        return pa.concat_tables(read(a, b).take(places) for a, b, places in self._in_view(group, first, last))

    def _flags(self, group: str, read: Callable[[int, int], Array], first: int, last: int) -> Array:
        if self._numbers is None or first == last:
            return read(first, last)
        return np.concatenate([read(a, b)[places] for a, b, places in self._in_view(group, first, last)])

    def _values(self, group: str, columns: list[str], first: int, last: int) -> dict[str, Any]:
        rows = self._rows[group]
        current = [column for column in columns if not self.out_of_date(column)]
        found = {column: pa.nulls(last - first, rows.types[column]) for column in {*columns} - {*current}}
        if current:
            table = self._table(group, lambda a, b: rows.values(current, a, b), first, last)
            found |= zip(current, _null_unless(self.present(current[0], first, last), table).columns)
        return found

    def read(self, names: Sequence[str], first: int, last: int) -> Any:
        """A table of documents `first` to `last - 1`. A value that is missing or out of date is null."""
        columns = dict.fromkeys(map(self.column_with, names))
        by_group: dict[str, list[str]] = {}
        for column in self._stored_among(columns):
            by_group.setdefault(self._owners[column], []).append(column)
        table: dict[str, Any] = {}
        for group, own in by_group.items():
            table |= self._values(group, own, first, last)
        if "tokens" in columns:
            table["tokens"] = pa.array(np.diff(self.shards.offsets(first, last)))
        if "file" in columns or "record" in columns:
            origins = self.shards.origins(first, last)
            table["record"] = pa.array(origins["record"].astype(np.int64))
            if "file" in columns:
                table["file"] = self._file_names.take(np.ascontiguousarray(origins["input"]))
        return pa.table({name: self._member(table, name) for name in names})

    @cached_property
    def _file_names(self) -> Any:
        return pa.array(self.files, pa.string())

    def _ranges(self, groups: Iterable[str], step: int, first: int, last: int) -> Iterator[tuple[int, int]]:
        """Ranges of at most `step` documents, none of which spans two row groups of the named groups."""
        if first == last:
            return
        starts = {first, last}
        for group in groups:
            if self._numbers is None:
                starts.update(self._rows[group].boundaries(first, last).tolist())
            else:
                low, high = self._numbers[[first, last - 1]].tolist()
                starts.update(
                    self._numbers.searchsorted(self._rows[group].boundaries(low, high + 1)).tolist()
                )
        for start, stop in pairwise(sorted(starts)):
            yield from pairwise([*range(start, stop, step), stop])

    def ranges(
        self, names: Sequence[str], first: int = 0, last: int | None = None
    ) -> Iterator[tuple[int, int]]:
        """Ranges of documents whose values of these columns are few enough, and small enough, to hold."""
        columns = self._stored_among(names)
        step = min(AT_A_TIME, max(ROW_GROUP_BYTES // (_NUMBER_BYTES * len(names) or 1), 1))
        if "file" in names:
            step = min(step, ROW_GROUP_ROWS)
        unbounded = {self._owners[each] for each in columns if not pa.types.is_primitive(self.type_of(each))}
        return self._ranges(unbounded, step, first, self.documents if last is None else last)

    def chunks(self, names: Sequence[str]) -> Iterator[tuple[int, Any]]:
        """Tables of a bounded size, each with the number of its first document. There is always at least one."""
        if not self.documents:
            yield 0, self.read(names, 0, 0)
        for first, last in self.ranges(names):
            yield first, self.read(names, first, last)

    def table(self, names: Sequence[str]) -> Any:
        tables = [table for _, table in self.chunks(names)]
        are_alike = all(
            table.schema == tables[0].schema for table in tables
        )  # Members of JSON text may not be.
        return pa.concat_tables(tables) if are_alike else joined(tables)

    def read_group(self, group: str, first: int, last: int) -> Any:
        """A group's rows as they are stored, with a `key_column` for each of its keys."""
        return self._table(group, self._rows[group].rows, first, last)

    def group_ranges(self, group: str, first: int = 0, last: int | None = None) -> Iterator[tuple[int, int]]:
        return self._ranges([group], AT_A_TIME, first, self.documents if last is None else last)

    def covered(self, group: str, key: str, first: int, last: int) -> Array:
        """Which documents have one coverage key of a group."""
        if group not in self.groups or key not in self.groups[group].keys:
            return np.zeros(last - first, bool)
        return self._flags(group, lambda a, b: self._rows[group].covered(key, a, b), first, last)

    def present(self, name: str, first: int, last: int) -> Array:
        """Which documents have a value, be it null, that is not out of date."""
        column = self.column_with(name)
        if not self._may_lack(column):
            return np.ones(last - first, bool)
        if self.out_of_date(column):
            return np.zeros(last - first, bool)
        group = self._owners[column]
        return self._flags(group, self._rows[group].present, first, last)

    def out_of_date(self, name: str) -> str:
        """Why none of a column's values can be trusted, or "" if they can."""
        column = self.column_with(name)
        return self._freshness.out_of_date(column) if column in self.stored else ""

    def _may_lack(self, column: str) -> bool:
        if column not in self.stored:
            return False
        return bool(self.out_of_date(column)) or not self._rows[self._owners[column]].is_complete

    def count_missing(self, name: str) -> int:
        return sum(int((~self.present(name, first, last)).sum()) for first, last in self.ranges([]))

    def versions(self, names: Iterable[str]) -> dict[str, str]:
        """What `Group.reads` should hold for values that these columns decide."""
        return {column: version_of(self.stored[column]) for column in self._stored_among(names)}

    def state(self, names: Iterable[str]) -> str:
        """A hash of all that decides these columns' values, apart from the files."""
        return digest(
            [(each, self.stored[each], self.out_of_date(each)) for each in self._stored_among(names)]
        )

    def mend(self, name: str) -> str:
        """The command line that computes what a stored column lacks. Each key may need a command of its own."""
        column = self.column_with(name)
        group = self._owners[column]
        keys = self.groups[group].keys
        lacking = [
            key for key in keys if not all(self.covered(group, key, a, b).all() for a, b in self.ranges([]))
        ]
        if self.groups[group].depends_on == "corpus":  # Its commands replace one another's values.
            lacking = (list(keys) if self.out_of_date(column) else lacking or list(keys))[:1]
        commands = dict.fromkeys(keys[key] for key in lacking or keys)
        return " && ".join(commands).replace(DATASET, shlex.quote(scrub(self.path)))

    def _refusal(
        self, where: Where | None, by: Sequence[str], lacking: Sequence[str]
    ) -> MissingValues | None:
        """Count the documents whose answer, or whose cell, hangs on a missing value."""
        fields = list(where.fields) if where else []
        counts = dict.fromkeys(lacking, 0)
        tested, grouped = self._stored_among(fields), self._stored_among(by)
        for first, last in self.ranges(fields):
            unknown, chosen = np.zeros(last - first, bool), np.ones(last - first, bool)
            if where:
                answers = where.answers(self.read(fields or ["tokens"], first, last))
                unknown, chosen = (
                    np.asarray(answers.is_null(), bool),
                    np.asarray(answers.fill_null(False), bool),
                )
            for column in lacking:
                needed = (unknown & (column in tested)) | (chosen & (column in grouped))
                counts[column] += int((needed & ~self.present(column, first, last)).sum())
        if not any(counts.values()):
            return None
        column = next(column for column in lacking if counts[column])
        subject, count = f"The column {column!r} of {self.path}", plural(counts[column], "document")
        if reason := self.out_of_date(column):
            return MissingValues(
                f"{subject} is out of date for {count}: {reason}. Run `{self.mend(column)}`."
            )
        return MissingValues(
            f"{subject} has no value for {count}. Run `{self.mend(column)}`. "
            f"To leave such documents out, add the condition `{column} != null`."
        )

    def warn_of_growth(self, names: Iterable[str]) -> None:
        for column in self._stored_among(names):
            if not self.out_of_date(column):
                self._freshness.warn_of_growth(column)

    def require(self, where: Where | None, by: Sequence[str] = ()) -> None:
        """Refuse a condition that hangs on a missing value, or a grouping of documents that lack theirs."""
        columns = self._stored_among([*(where.fields if where else ()), *by])
        self.warn_of_growth(columns)
        lacking = list(filter(self._may_lack, columns))
        if lacking and (refusal := self._refusal(where, by, lacking)):
            raise refusal

    def matches(
        self, where: Where, first: int, last: int, table: Any = None, known: dict[Any, Any] | None = None
    ) -> Any:
        """Whether each document is chosen, as an Arrow array. `table` and `known` save work that is already done."""
        if table is None:
            parts = [
                self.matches(where, a, b, self.read(where.fields or ["tokens"], a, b))
                for a, b in self.ranges(where.fields, first, last)
            ]
            return pa.concat_arrays(parts or [pa.nulls(0, pa.bool_())])
        answers = where.answers(table, known)
        if not answers.null_count:
            return answers
        for column in filter(self._may_lack, self._stored_among(where.fields)):
            if (np.asarray(answers.is_null(), bool) & ~self.present(column, first, last)).any():
                self.require(where)
        return answers.fill_null(False)


class MergedColumns:
    """Tests conditions on several datasets whose documents are numbered as one run, as if they were merged."""

    def __init__(self, parts: Sequence[Columns]) -> None:
        self._firsts = offsets_of([part.documents for part in parts]).tolist()
        self.parts = [self._with_all_columns(part, parts) for part in parts] if len(parts) > 1 else parts

    @staticmethod
    def _with_all_columns(part: Columns, parts: Sequence[Columns]) -> Columns:
        """A column that only the others have gets a group with no files. So it is null if kept, or else missing."""
        stored = [rows for each in parts for rows in each._rows.values() if not rows.group.hidden]
        lacking = {
            f"absent-{number}": replace(rows.group, columns=columns, depends_on="text", reads={}, rests_on=[])
            for number, rows in enumerate(stored)
            if (columns := [column for column in rows.group.columns if column not in part.stored])
        }
        whole = Columns(part.path, part.shards, {**part.groups, **lacking}, part.files)
        common = common_schema(schema for rows in stored for schema in rows.schemas())
        for rows in whole._rows.values():
            rows.types = rows.types | {field.name: field.type for field in common if field.name in rows.types}
        return whole

    def require(self, where: Where) -> None:
        for part in self.parts:
            part.require(where)

    def matches(self, where: Where, first: int, last: int) -> Any:
        found = [
            part.matches(where, max(first, start) - start, min(last, stop) - start)
            for part, (start, stop) in zip(self.parts, pairwise(self._firsts))
            if start < last and first < stop
        ]
        return pa.concat_arrays(found or [pa.nulls(0, pa.bool_())])
