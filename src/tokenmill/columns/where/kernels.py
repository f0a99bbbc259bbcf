"""The operations of `values`, on whole columns in Arrow.

An operand is a column or a Literal. A kernel gives a Guess, or None if Arrow has no such operation. Wherever
a Guess is sure, it equals what `values` gives: see tests/test_where_columns.py.

`pa.scalar`, `pa.array` and `to_numpy` import pandas where that is installed, which would cost each worker of
a build a third of a second. `scalar`, `as_column`, `take` and our `to_numpy` stand in for them.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.columns.where.syntax import Literal
from tokenmill.columns.where.values import EXACT, NOT_A_VALUE, NUMERAL, QuotedDate, read_like
from tokenmill.core.arrays import Array
from tokenmill.core.fields import DATE_START
from tokenmill.core.tables import column_of, flags, from_buffers, is_list

_COMPARISONS = {
    "==": pc.equal,
    "!=": pc.not_equal,
    "<": pc.less,
    "<=": pc.less_equal,
    ">": pc.greater,
    ">=": pc.greater_equal,
}
_ARITHMETIC = {"+": pc.add_checked, "-": pc.subtract_checked, "*": pc.multiply_checked, "/": pc.divide}
_NUMBER = r"^-?([0-9]{1,40}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?$"  # Arrow can cast these texts.
_DAY = r"[12][0-9]{3}-(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])"  # Every month has these days.
_CLOCK = r"[T ]([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?Z?"
_FAILURES = (pa.ArrowException, TypeError, ValueError, OverflowError)


class Guess(NamedTuple):
    values: Any  # Null where the result is null or unknown.
    unsure: Any = None  # True where `values` may be wrong. None stands for nowhere.


def is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _is_numeric(kind: Any) -> bool:
    """True and false count as 1 and 0."""
    return is_number(kind) or bool(pa.types.is_boolean(kind))


def as_column(values: Sequence[Any]) -> Any:
    """Texts, numbers or truth values as a column. None if it would change one of them, or they are mixed."""
    classes = set(map(type, values)) - {type(None)}
    if classes in ({str}, {bool}):
        return column_of(values)
    if classes <= {int, float} and not is_text((column := column_of(values)).type):
        return column
    return None


def scalar(value: Any) -> Any:
    column = as_column([str(value) if isinstance(value, str) else value])
    return pa.scalar(value) if column is None else column[0]


def as_array(column: Any) -> Any:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def to_numpy(numbers: Any) -> Array:
    """Whole numbers with no nulls."""
    array = as_array(numbers.cast(pa.int64()))
    if not len(array):
        return np.zeros(0, np.int64)
    return np.frombuffer(array.buffers()[1], np.int64, array.offset + len(array))[array.offset :]


def take(column: Any, rows: Array, valid: Array | None = None) -> Any:
    """Those rows of a column, with null where `valid` is false."""
    valid = np.ones(len(rows), bool) if valid is None else valid
    return column.take(from_buffers(pa.int64(), rows.astype(np.int64), valid=valid))


TRUE, FALSE, _ZERO, _EXACT = map(scalar, (True, False, 0.0, float(EXACT)))


def surely(answers: Any) -> Any:
    """Unknown becomes false."""
    return pc.and_kleene(answers, answers.is_valid()) if answers.null_count else answers


def rows_where(answers: Any) -> Array:
    return to_numpy(pc.indices_nonzero(as_array(answers)))


def _true_at(rows: Array, count: int) -> Any:
    mask = np.zeros(count, bool)
    mask[rows] = True
    return flags(mask)


def _only_where(condition: Any, values: Any) -> Any:
    return pc.if_else(condition, values, pa.nulls(1, values.type)[0])


def plain(column: Any) -> Any:
    """The same values with no dictionary, with fractions as float64, and with null for NaN."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_decimal(column.type):  # A direct cast does not always give the nearest float.
        column = column.cast(pa.string()).cast(pa.float64())
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64())
        if pc.any(nan := pc.is_nan(column)).as_py():
            column = _only_where(pc.invert(nan), column)
    return column


def as_floats(column: Any) -> Any:
    """A text that is not a plainly written number becomes null."""
    if is_text(column.type):
        column = _only_where(pc.match_substring_regex(column, _NUMBER), column)
    return column.cast(pa.float64(), safe=False)


def _may_be_rounded(floats: Any) -> Any:
    return pc.greater_equal(pc.abs(floats), _EXACT)


def _literal_beside(value: Any, column: Any) -> Any:
    """A literal, read as the kind of value that the column holds."""
    kind = column.type
    if _is_numeric(kind):
        value = read_like(value, 0)
    elif pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        value = read_like(value, scalar(0).cast(kind).as_py() if pa.types.is_timestamp(kind) else date.min)
        if isinstance(value, datetime) and (value.tzinfo is None) == (kind.tz is None):
            return pa.scalar(value, pa.timestamp("us", kind.tz)).cast(kind)
    return scalar(value)


def _compare_as_floats(name: str, left: Any, right: Any) -> Guess:
    floats = as_floats(left), as_floats(right)
    unsure = pc.and_(pc.equal(*floats), _may_be_rounded(floats[0]))
    for given, own in zip((left, right), floats):
        if is_text(given.type):
            unsure = pc.or_kleene(unsure, pc.is_null(own))
    return Guess(_COMPARISONS[name](*floats), pc.and_(unsure, pc.and_(pc.is_valid(left), pc.is_valid(right))))


def _compare_cells(name: str, left: Any, right: Any) -> Guess:
    """Two columns of text. Their spelling decides, except for numbers and dates."""
    floats = as_floats(left), as_floats(right)
    by_number, by_spelling = _COMPARISONS[name](*floats), _COMPARISONS[name](left, right)
    dates = pc.and_(*(pc.match_substring_regex(each, DATE_START) for each in (left, right)))
    numerals = [pc.match_substring_regex(each, NUMERAL) for each in (left, right)]
    if name not in ("==", "!="):
        blanks = column_of(NOT_A_VALUE)
        for side, cells in enumerate((left, right)):
            is_blank = pc.is_in(pc.ascii_lower(pc.utf8_trim_whitespace(cells)), blanks)
            numerals[side] = pc.or_(numerals[side], is_blank)
    uncast = pc.and_(pc.and_(*numerals), by_number.is_null())
    # One float may stand for two long numbers, or for the codes 007 and 7.
    tied = surely(pc.and_(pc.equal(*floats), pc.not_equal(left, right)))
    return Guess(pc.coalesce(by_number, by_spelling), pc.or_(dates, pc.or_(uncast, tied)))


def _may_not_sort_as_dates(text: str, column: Any) -> Any:
    """Where spelling may not decide the comparison of a column of text with a quoted one."""
    if not isinstance(text, QuotedDate):
        return None
    if not re.fullmatch("[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
        return column.is_valid()
    # ISO dates sort as they are spelled. With a time, one sorts after its day even at midnight.
    sure = pc.match_substring_regex(column, f"^{_DAY}({_CLOCK})?$")
    return pc.or_(pc.invert(sure), pc.starts_with(column, text))


def compare(name: str, left: Any, right: Any) -> Guess | None:
    """At least one operand is a column."""
    with suppress(*_FAILURES):
        if name == "in":
            return _contains(right, left)
        literal, column = (left, right) if isinstance(left, Literal) else (right, left)
        left = _literal_beside(left.value, right) if isinstance(left, Literal) else left
        right = _literal_beside(right.value, left) if isinstance(right, Literal) else right
        kinds = left.type, right.type
        if all(map(is_text, kinds)):
            if not isinstance(literal, Literal):
                return _compare_cells(name, left, right)
            return Guess(_COMPARISONS[name](left, right), _may_not_sort_as_dates(literal.value, column))
        if kinds[0] == kinds[1] and not pa.types.is_nested(kinds[0]):
            return Guess(_COMPARISONS[name](left, right))
        if all(map(is_number, kinds)):
            with suppress(pa.ArrowInvalid):  # Arrow refuses to make a float of a number that would change.
                return Guess(_COMPARISONS[name](left, right))
        if all(_is_numeric(kind) or is_text(kind) for kind in kinds):
            return _compare_as_floats(name, left, right)
    return None


def _in_literals(column: Any, items: list[Any]) -> Guess | None:
    if any(isinstance(item, QuotedDate) for item in items):
        return None
    texts = [isinstance(item, str) for item in items]
    if is_text(column.type) and all(texts):
        found = pc.is_in(column, column_of([*map(str, items)]).cast(column.type))
        return Guess(_only_where(column.is_valid(), found))
    if any(texts) or not (_is_numeric(column.type) or is_text(column.type)):
        return None
    floats = pc.add(as_floats(column), _ZERO)  # Adding makes 0.0 of -0.0, which Arrow would hash apart.
    found = pc.is_in(floats, column_of([item + 0.0 for item in items]).cast(pa.float64()))
    rounded_or_unread = pc.and_(found, _may_be_rounded(floats)).fill_null(TRUE)
    return Guess(_only_where(floats.is_valid(), found), pc.and_(column.is_valid(), rounded_or_unread))


def _list_lengths(lists: Any) -> Array:
    return to_numpy(pc.list_value_length(lists).cast(pa.int64()).fill_null(scalar(0)))


def _in_lists(value: Any, lists: Any) -> Guess | None:
    items, count = pc.list_flatten(lists), len(lists)
    if items.null_count == len(items):
        return None
    row_of_item = np.repeat(np.arange(count), _list_lengths(lists))
    equal = compare("==", value if isinstance(value, Literal) else take(value, row_of_item), plain(items))
    if equal is None:
        return None
    doubts = equal.values.is_null()
    if equal.unsure is not None:
        doubts = pc.or_(doubts, surely(equal.unsure))
    found = _true_at(row_of_item[rows_where(equal.values)], count)
    unsure = _true_at(row_of_item[rows_where(pc.and_(doubts, items.is_valid()))], count)
    present = lists.is_valid() if isinstance(value, Literal) else pc.and_(lists.is_valid(), value.is_valid())
    return Guess(_only_where(present, found), pc.and_(present, unsure))


def _contains(container: Any, value: Any) -> Guess | None:
    if isinstance(container, Literal):
        return _in_literals(value, container.value) if isinstance(container.value, list) else None
    if is_list(container.type):
        return _in_lists(value, container)
    if isinstance(value, Literal) and isinstance(value.value, str):
        if is_text(container.type):
            return Guess(pc.match_substring(container, value.value))
        if pa.types.is_struct(container.type):
            is_member = value.value in [member.name for member in container.type]
            return Guess(_only_where(container.is_valid(), scalar(is_member)))
    return None


def calculate(sign: str, left: Any, right: Any) -> Guess | None:
    """At least one operand is a column."""
    with suppress(*_FAILURES):
        operands = [scalar(each.value) if isinstance(each, Literal) else each for each in (left, right)]
        if not all(_is_numeric(each.type) or is_text(each.type) for each in operands):
            return None
        if sign != "/" and all(pa.types.is_integer(each.type) for each in operands):
            with suppress(pa.ArrowInvalid):  # Arrow refuses a result that does not fit.
                return Guess(_ARITHMETIC[sign](*(each.cast(pa.int64()) for each in operands)))
        floats = [as_floats(each) for each in operands]
        second = _only_where(pc.not_equal(floats[1], _ZERO), floats[1]) if sign == "/" else floats[1]
        result = _ARITHMETIC[sign](floats[0], second)
        unsure = surely(_may_be_rounded(result))
        for given, own in zip(operands, floats):
            rounded_or_unread = pc.coalesce(_may_be_rounded(own), pc.is_valid(given))
            unsure = pc.or_(unsure, rounded_or_unread)
        return Guess(result, unsure)
    return None


def length(column: Any) -> Guess | None:
    if is_text(column.type):
        return Guess(pc.utf8_length(column))
    return Guess(pc.list_value_length(column)) if is_list(column.type) else None


def item(lists: Any, index: int) -> Guess | None:
    """Arrow's own `list_element` fails where an index is out of range."""
    if not is_list(lists.type):
        return None
    lengths = _list_lengths(lists)
    starts = lengths.cumsum() - lengths
    within = np.full(len(lists), index) if index >= 0 else lengths + index
    in_range = (within >= 0) & (within < lengths)
    return Guess(plain(take(pc.list_flatten(lists), starts + within, in_range)))


def member(objects: Any, dotted: str) -> Guess | None:
    if not pa.types.is_struct(objects.type):
        return None
    if objects.type.get_field_index(dotted) >= 0:
        return Guess(plain(pc.struct_field(objects, [dotted])))
    first, _, rest = dotted.partition(".")
    return (
        member(pc.struct_field(objects, [first]), rest) if objects.type.get_field_index(first) >= 0 else None
    )
