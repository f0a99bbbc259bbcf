"""Values as Arrow columns, and the one rule for a column whose type changes.

Whole numbers beside fractions are all floating point, if a float can hold each of them. Lists and objects are
widened member by member. Any other mixture is all text, and so is a value that Parquet has no type for.
"""

import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.core.arrays import Array, offsets_of

log = logging.getLogger(__name__)

# Each member of an object is a column of its own, so an object that is keyed by data must not become one.
_MOST_MEMBERS, _DEEPEST = 256, 16
_SURROGATE = re.compile("[\ud800-\udfff]")
_PLAIN = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), bytes: pa.binary()}
_EXACT = 2**53  # Beyond this, different whole numbers can be the same float.
# While a common type is sought, this stands for int64 with a value beyond that. No column is given it.
_LARGE = pa.decimal256(19, 0)
# These two kinds are told apart from other numbers, since no type of number holds both.
FRACTIONS, LONG_NUMBERS = "fractions", "numbers too long for a float"


def spelled(value: Any) -> str:
    """A value as it stands in a column of text."""
    if isinstance(value, float):  # A whole number reads the same whether or not it was widened first.
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, bool | list | tuple | dict):
        value = json.dumps(value, ensure_ascii=False, default=spelled)
    return _SURROGATE.sub("\ufffd", str(value))


def _is_null(value: Any) -> bool:
    """NaN is how pandas writes a missing value, even among texts. Parquet has no object without members."""
    if isinstance(value, dict):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _type_of(value: Any, depth: int = 0) -> Any:
    if _is_null(value):
        return pa.null()
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        return pa.list_(reduce(common_type, (_type_of(each, depth + 1) for each in value), pa.null()))
    if isinstance(value, dict) and depth < _DEEPEST and len(value) <= _MOST_MEMBERS:
        return pa.struct([(spelled(key), _type_of(each, depth + 1)) for key, each in value.items()])
    if type(value) is int and not -(2**63) <= value < 2**63:
        return pa.string()
    if type(value) is int and abs(value) > _EXACT:
        return _LARGE
    if isinstance(value, datetime):
        return pa.timestamp("us", value.tzinfo and "UTC")
    if isinstance(value, date | time | timedelta | Decimal | np.number | np.bool_):
        return pa.infer_type([value])
    return _PLAIN.get(type(value), pa.string())


def types_in(values: Sequence[Any]) -> list[Any]:
    """The distinct types of some values."""
    classes = set(map(type, values)) - {type(None)}
    if classes <= {int, float}:
        extremes = [each for each in values if type(each) is int] if int in classes else []
        found = [_type_of(pick(extremes)) for pick in (min, max) if extremes]
        if any(type(each) is float and each == each for each in values):
            found.append(pa.float64())
        return list(dict.fromkeys(found))
    if classes in ({str}, {bool}):
        return [_PLAIN[classes.pop()]]
    return list(dict.fromkeys(map(_type_of, values)))


def kinds_in(name: str, kind: Any) -> Iterator[tuple[str, str]]:
    """What a column holds, in a user's words, and then the same for each of its members."""
    if pa.types.is_struct(kind):
        yield name, "objects"
        for member in kind:
            yield from kinds_in(f"{name}.{member.name}", member.type)
    elif is_list(kind):
        yield name, "lists"
        yield from kinds_in(f"{name}[]", kind.value_type)
    elif pa.types.is_floating(kind):
        yield name, FRACTIONS
    elif _is_number(kind):
        yield name, "numbers" if _fits_a_float(kind) else LONG_NUMBERS
    elif pa.types.is_timestamp(kind):
        yield name, "times with a zone" if kind.tz else "times"
    elif not pa.types.is_null(kind):
        words = {"string": "text", "bool": "true or false", "binary": "bytes", "date32[day]": "dates"}
        yield name, words.get(str(kind).removeprefix("large_"), str(kind))


def _clashing(kinds: set[str]) -> list[str]:
    """Numbers are all of one kind, unless a column needs both fractions and more digits than a float has."""
    apart = {FRACTIONS, LONG_NUMBERS}
    if apart <= kinds:
        return sorted(kinds - {"numbers"})
    return sorted({"numbers" if kind in apart else kind for kind in kinds})


def warn_of_kinds(kinds: Iterable[tuple[str, str]], expected: Iterable[str] = ()) -> None:
    """`kinds` pairs columns with what they were seen to hold. Each `expected` one should hold something."""
    found: dict[str, set[str]] = {}
    for name, kind in sorted(set(kinds)):
        found.setdefault(name, set()).add(kind)
    for name, seen in found.items():
        if len(own := _clashing(seen)) > 1:
            log.warning("The column %r has both %s, so all its values are text.", name, " and ".join(own))
    for name in expected:
        if name not in found:
            log.warning("The column %r is null for every document. Check its field's name in --keep.", name)


def _with_leaves(kind: Any, change: Callable[[Any], Any]) -> Any:
    """A type with a change made to each plain type in it, in the order of Parquet's columns."""
    if pa.types.is_struct(kind):
        return pa.struct([member.with_type(_with_leaves(member.type, change)) for member in kind])
    if pa.types.is_map(kind):
        key, item = (_with_leaves(each, change) for each in (kind.key_type, kind.item_type))
        return kind if (key, item) == (kind.key_type, kind.item_type) else pa.map_(key, item)
    if is_list(kind):
        item = _with_leaves(kind.value_type, change)
        return kind if item == kind.value_type else pa.list_(item)
    return change(kind)


def _storable(kind: Any) -> Any:
    return _with_leaves(kind, lambda leaf: pa.int64() if leaf == _LARGE else leaf)


def marked_schema(schema: Any, extremes: Iterable[Sequence[int]]) -> Any:
    """A schema for `common_schema`, given the least and greatest values of each int64 in it, in order."""
    each = iter(extremes)

    def mark(leaf: Any) -> Any:
        is_large = leaf == pa.int64() and any(abs(value) > _EXACT for value in next(each, ()))
        return _LARGE if is_large else leaf

    return pa.schema([field.with_type(_with_leaves(field.type, mark)) for field in schema])


def _extremes(values: Any) -> Iterator[list[int]]:
    kind = values.type
    if kind == pa.int64():
        yield [each for each in pc.min_max(values).as_py().values() if each is not None]
    elif pa.types.is_struct(kind):
        for member in values.flatten():
            yield from _extremes(member)
    elif pa.types.is_map(kind):
        yield from _extremes(values.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    elif is_list(kind):
        yield from _extremes(pc.list_flatten(values))


def schema_of(table: Any) -> Any:
    """A table's schema for `common_schema`, which has to know of whole numbers that a float would change."""
    return marked_schema(table.schema, (each for values in table.columns for each in _extremes(values)))


def _fits_a_float(kind: Any) -> bool:
    return bool(kind.precision - kind.scale <= 15 if pa.types.is_decimal(kind) else kind != pa.uint64())


def common_type(one: Any, other: Any) -> Any:
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        members = _common_members([one, other])
        return pa.struct(members) if len(members) <= _MOST_MEMBERS else pa.string()
    if is_list(one) and is_list(other):
        return pa.list_(common_type(one.value_type, other.value_type))
    if all(pa.types.is_integer(each) or each == _LARGE for each in (one, other)):
        if pa.uint64() in (one, other):
            return pa.string()
        return _LARGE if _LARGE in (one, other) else pa.int64()
    if pa.types.is_decimal(one) and pa.types.is_decimal(other):
        scale = max(one.scale, other.scale)
        digits = scale + max(one.precision - one.scale, other.precision - other.scale)
        return pa.decimal128(digits, scale) if digits <= 38 else pa.string()
    if _is_number(one) and _is_number(other):
        return pa.float64() if _fits_a_float(one) and _fits_a_float(other) else pa.string()
    if pa.types.is_timestamp(one) and pa.types.is_timestamp(other) and bool(one.tz) == bool(other.tz):
        return pa.timestamp("us", one.tz and "UTC")
    return pa.string()


def _common_members(schemas: Iterable[Any]) -> Any:
    types: dict[str, list[Any]] = {}
    for schema in schemas:
        for field in schema:
            types.setdefault(field.name, []).append(field.type)
    return pa.schema([(name, reduce(common_type, dict.fromkeys(own))) for name, own in types.items()])


def common_schema(schemas: Iterable[Any]) -> Any:
    """The schemas come from `schema_of` or `marked_schema`."""
    return pa.schema([(field.name, _storable(field.type)) for field in _common_members(schemas)])


def _widened(value: Any, kind: Any) -> Any:
    if _is_null(value) or pa.types.is_null(kind):
        return None
    if pa.types.is_string(kind):
        return spelled(value)
    if pa.types.is_struct(kind):
        members = {spelled(key): each for key, each in value.items()}
        return {field.name: _widened(members.get(field.name), field.type) for field in kind}
    if is_list(kind):
        return [_widened(each, kind.value_type) for each in value]
    return float(value) if pa.types.is_floating(kind) else value


def from_buffers(kind: Any, *buffers: Array | bytes, valid: Array) -> Any:
    """`pa.array` imports pandas where that is installed, which would cost each worker a third of a second."""
    bits = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(kind, len(valid), [bits, *map(pa.py_buffer, buffers)])


def _plain_column(values: Sequence[Any], kind: Any) -> Any:
    """The quick way, for the usual types. It is None where the values need more care."""
    classes = set(map(type, values)) - {type(None)}
    if kind == pa.float64() and classes <= {int, float}:
        numbers = np.array(values, np.float64)
        return from_buffers(kind, numbers, valid=~np.isnan(numbers))
    if len(classes) != 1 or _PLAIN.get(own := classes.pop()) != kind or own is bytes:
        return None
    valid = np.array([each is not None for each in values])
    filled = values if valid.all() else [own() if each is None else each for each in values]
    if own is int:
        return from_buffers(kind, np.array(filled, np.int64), valid=valid)
    if own is bool:
        return from_buffers(kind, np.packbits(filled, bitorder="little"), valid=valid)
    try:
        texts = list(map(str.encode, filled))
    except UnicodeError:
        return None
    ends = offsets_of(list(map(len, texts)))
    return (
        from_buffers(kind, ends.astype(np.int32), b"".join(texts), valid=valid) if ends[-1] < 2**31 else None
    )


def column_of(values: Sequence[Any], types: Sequence[Any] | None = None) -> Any:
    """`types` are the values' `types_in`, if those are known already."""
    kind = _storable(reduce(common_type, types_in(values) if types is None else types, pa.null()))
    if pa.types.is_null(kind) or not len(values):
        return pa.nulls(len(values), kind)
    if (column := _plain_column(values, kind)) is not None:
        return column
    return pa.array([_widened(value, kind) for value in values], kind)


def _converted(column: Any, kind: Any) -> Any:
    if column.type == kind:
        return column
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), kind)
    if pa.types.is_nested(kind) or (pa.types.is_string(kind) and not pa.types.is_integer(column.type)):
        return pa.array([_widened(value, kind) for value in column.to_pylist()], kind)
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


def joined(tables: Sequence[Any]) -> Any:
    """Tables end to end, in the types that they have in common."""
    schema = common_schema(map(schema_of, tables))
    return pa.concat_tables(conformed(table, schema) for table in tables).combine_chunks()


def flags(values: Array) -> Any:
    """A NumPy array of truth values as an Arrow one."""
    return from_buffers(pa.bool_(), np.packbits(values, bitorder="little"), valid=np.ones(len(values), bool))


def number_column(numbers: Array) -> Any:
    """A NumPy array of numbers as an Arrow one."""
    kind = pa.from_numpy_dtype(numbers.dtype)
    return from_buffers(kind, np.ascontiguousarray(numbers), valid=np.ones(len(numbers), bool))


def numbers_of(column: Any, dtype: str) -> Array:
    """A column without nulls, as a NumPy type. Arrow's own conversion imports pandas, as `pa.array` does."""
    if pa.types.is_boolean(column.type):
        column = column.cast(pa.uint8())
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    parts = [
        np.frombuffer(each.buffers()[1], dtype)[each.offset :][: len(each)] for each in chunks if len(each)
    ]
    return np.concatenate([np.empty(0, dtype), *parts])


def interleaved(chosen: Array, these: Any, others: Any) -> Any:
    """The rows of `these` where `chosen` is true, and those of `others` elsewhere, each in its order.

    A `take` with null indices would do for others that are null, but it reserves a mean value's room for each.
    """
    if chosen.all() or not chosen.any():
        return these if chosen.all() else others
    places = np.empty(len(chosen), np.int64)
    places[chosen], places[~chosen] = np.arange(len(these)), np.arange(len(these), len(chosen))
    return joined([these, others]).take(number_column(places))


def packed(table: Any) -> Any:
    """A table as bytes, for a temporary file."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return sink.getvalue()


def unpacked(data: Any) -> Any:
    return pa.ipc.open_stream(pa.py_buffer(data), options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
