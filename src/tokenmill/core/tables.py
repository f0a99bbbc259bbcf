"""Values as Arrow columns, and the one rule for a column whose type changes.

Whole numbers beside fractions are all floating point. Lists and objects are widened member by member.
Any other mixture is all text.
"""

import json
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import pyarrow as pa

_FAILURES = (pa.ArrowException, OverflowError, UnicodeError, TypeError, ValueError)


def _spelled(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, float):  # It must be spelled as it would be when a whole column is cast.
        return pa.scalar(value).cast(pa.string()).as_py()
    if isinstance(value, bool | int | list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return str(value).encode(errors="replace").decode()


def _can_be_stored(kind: Any) -> bool:
    """Parquet has no form for an object without members."""
    if pa.types.is_struct(kind) and not kind.num_fields:
        return False
    return all(_can_be_stored(kind.field(number).type) for number in range(kind.num_fields))


def column_of(values: Sequence[Any]) -> Any:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) <= 1 or kinds == {int, float}:
        try:
            column = pa.array(values)
            if _can_be_stored(column.type):
                return column
        except _FAILURES:
            pass
    return pa.array(list(map(_spelled, values)), pa.string())


def common_type(one: Any, other: Any) -> Any:
    if one == other:
        return one
    try:
        schemas = [pa.schema([("value", kind)]) for kind in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _FAILURES:
        return pa.string()


def common_schema(schemas: Iterable[Any]) -> Any:
    types: dict[str, list[Any]] = {}
    for schema in schemas:
        for field in schema:
            types.setdefault(field.name, []).append(field.type)
    return pa.schema([(name, reduce(common_type, dict.fromkeys(own))) for name, own in types.items()])


def _converted(column: Any, kind: Any) -> Any:
    if column.type == kind:
        return column
    if pa.types.is_nested(column.type):  # Arrow can neither spell these nor add members to them.
        values = column.to_pylist()
        return pa.array(list(map(_spelled, values)) if kind == pa.string() else values, kind)
    return column.cast(kind, safe=False)


def conformed(table: Any, schema: Any) -> Any:
    """The table with just the schema's columns, in their types. One that it lacks is null."""
    present = set(table.column_names)
    columns = [
        _converted(table[field.name], field.type)
        if field.name in present
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)
