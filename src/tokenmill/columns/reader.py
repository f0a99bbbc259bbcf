"""A dataset's columns: those that were kept or added, and the three that every dataset has."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.core.fields import MISSING, lookup
from tokenmill.core.tables import common_schema, conformed, spelled
from tokenmill.errors import UsageError, choices
from tokenmill.shards.bare import BareShard
from tokenmill.shards.manifest import BUILT_IN_COLUMNS, Column
from tokenmill.shards.reader import ShardRun

AT_A_TIME = 1 << 20  # documents


def _spells_objects(texts: Any) -> bool:
    """Whether a column may hold objects as JSON text, as it does if they were that in any input."""
    return pc.any(pc.match_substring_regex(texts, r"^\s*\{")).as_py() is not False


def _inside_json(texts: Any, dotted: str) -> Any:
    """A member of each object, as text, so that its type does not depend on which rows are read."""
    found = (lookup(text, dotted) for text in texts.to_pylist())
    return pa.array([None if each in (None, MISSING) else spelled(each) for each in found], pa.string())


class Columns:
    """Reads the columns of some shards, which are numbered as one run of documents."""

    def __init__(
        self, path: str, shards: ShardRun, stored: Mapping[str, Column], files: Sequence[str]
    ) -> None:
        """`files` are the names of the dataset's inputs."""
        self.path, self.shards, self.stored, self.files = path, shards, stored, files
        self.names = [*stored, *BUILT_IN_COLUMNS]

    @cached_property
    def schema(self) -> Any:
        """The types of the stored columns, over all shards."""
        found = common_schema(shard.column_schema() for shard in self.shards)
        return pa.schema(
            [found.field(name) if name in found.names else (name, pa.null()) for name in self.stored]
        )

    def column_with(self, name: str) -> str:
        """The column that a name stands for. `meta.host` may be a member of the column `meta`."""
        owners = [each for each in self.names if name == each or name.startswith(f"{each}.")]
        if not owners:
            for shard in self.shards:
                if isinstance(shard, BareShard):
                    shard.require_column(name)
            raise UsageError(
                f"{self.path} has no column {name!r}. {choices(name, self.names)} "
                "`build --keep` keeps a record's field, and `annotate` adds a column."
            )
        return max(owners, key=len)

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

    def read(self, names: Sequence[str], first: int, last: int) -> Any:
        """A table of documents `first` to `last - 1`. Each column is read once, however often it is named."""
        owners = dict.fromkeys(map(self.column_with, names))
        stored = [name for name in owners if name in self.stored]
        table: dict[str, Any] = {}
        if stored:
            schema = pa.schema(map(self.schema.field, stored))
            parts = [
                conformed(shard.columns(a, b, stored), schema) for shard, a, b in self.shards.cut(first, last)
            ]
            table |= zip(stored, pa.concat_tables(parts or [schema.empty_table()]).columns)
        if "tokens" in owners:
            table["tokens"] = pa.array(np.diff(self.shards.offsets(first, last)))
        if "file" in owners or "record" in owners:
            origins = self.shards.origins(first, last)
            table["record"] = pa.array(origins["record"].astype(np.int64))
            table["file"] = pa.array(self.files, pa.string()).take(np.ascontiguousarray(origins["input"]))
        return pa.table({name: self._member(table, name) for name in names})

    def chunks(self, names: Sequence[str]) -> Iterator[tuple[int, Any]]:
        """Tables of a bounded size, each with the number of its first document. There is always at least one."""
        for first in range(0, self.shards.documents or 1, AT_A_TIME):
            yield first, self.read(names, first, min(first + AT_A_TIME, self.shards.documents))

    def table(self, names: Sequence[str]) -> Any:
        return pa.concat_tables(table for _, table in self.chunks(names))
