"""One comparison in Arrow. An operand is a column or a Literal, and None means that Arrow has no such comparison."""

import re
from contextlib import suppress
from datetime import date, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.columns.where.records import read_like
from tokenmill.columns.where.syntax import DateText, Literal
from tokenmill.core.fields import DATE_START

_FUNCTIONS = {
    "==": pc.equal,
    "!=": pc.not_equal,
    "<": pc.less,
    "<=": pc.less_equal,
    ">": pc.greater,
    ">=": pc.greater_equal,
}
_NUMBER = r"^-?([0-9]{1,40}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?$"
_DAY = r"[12][0-9]{3}-(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])"  # Every month has these days.
_CLOCK = r"[T ]([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?Z?"
_EXACT = float(2**53)  # From here on, different whole numbers can be the same float.
_FAILURES = (pa.ArrowException, TypeError, ValueError, OverflowError)


class Guess(NamedTuple):
    true: Any  # Null where it is unknown.
    unsure: Any = None  # True where `true` may be wrong. None stands for nowhere.


def is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(
        kind
    )


def is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def plain(column: Any) -> Any:
    """The same values with no dictionary, with fractions as float64, and with null for NaN."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_decimal(column.type):  # A direct cast does not always give the nearest float.
        column = column.cast(pa.string()).cast(pa.float64())
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64())
        if pc.any(nan := pc.is_nan(column)).as_py():
            column = pc.if_else(nan, None, column)
    return column


def as_floats(column: Any) -> Any:
    """A text that is not a plainly written number becomes null."""
    if is_text(column.type):
        column = pc.if_else(pc.match_substring_regex(column, _NUMBER), column, None)
    return column.cast(pa.float64(), safe=False)


def _counts(kind: Any) -> bool:
    return is_number(kind) or bool(pa.types.is_boolean(kind))


def _scalar(value: Any, column: Any) -> Any:
    """A literal, read as the records' rule reads it beside this column's values."""
    kind = column.type
    if _counts(kind):
        value = read_like(value, 0)
    elif pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        value = read_like(value, pa.scalar(0).cast(kind).as_py() if pa.types.is_timestamp(kind) else date.min)
        if isinstance(value, datetime) and (value.tzinfo is None) == (kind.tz is None):
            return pa.scalar(value, pa.timestamp("us", kind.tz)).cast(kind)
    return pa.scalar(value)


def _compare_numbers(name: str, left: Any, right: Any) -> Guess:
    floats = as_floats(left), as_floats(right)
    unsure = pc.and_(pc.equal(*floats), pc.greater_equal(pc.abs(floats[0]), _EXACT))
    for given, own in zip((left, right), floats):
        if is_text(given.type):
            unsure = pc.or_kleene(unsure, pc.is_null(own))
    return Guess(_FUNCTIONS[name](*floats), pc.and_(unsure, pc.and_(pc.is_valid(left), pc.is_valid(right))))


def _may_be_dates(left: Any, right: Any) -> Any:
    """Where the spelling of two texts may not decide their comparison. None stands for nowhere."""
    if not isinstance(left, Literal) and not isinstance(right, Literal):
        return pc.and_(*(pc.match_substring_regex(each, DATE_START) for each in (left, right)))
    literal, column = (left, right) if isinstance(left, Literal) else (right, left)
    if not isinstance(literal.value, DateText):
        return None
    if not re.fullmatch("[0-9]{4}-[0-9]{2}-[0-9]{2}", literal.value):
        return column.is_valid()
    # ISO dates sort as they are spelled. With a time, one sorts after its day even at midnight.
    sure = pc.match_substring_regex(column, f"^{_DAY}({_CLOCK})?$")
    return pc.or_(pc.invert(sure), pc.starts_with(column, literal.value))


def compare(name: str, left: Any, right: Any) -> Guess | None:
    with suppress(*_FAILURES):
        given = left, right
        left = _scalar(left.value, right) if isinstance(left, Literal) else left
        right = _scalar(right.value, left) if isinstance(right, Literal) else right
        kinds = left.type, right.type
        if all(map(is_text, kinds)):
            return Guess(_FUNCTIONS[name](left, right), _may_be_dates(*given))
        if kinds[0] == kinds[1] and not pa.types.is_nested(kinds[0]):
            return Guess(_FUNCTIONS[name](left, right))
        if all(map(is_number, kinds)):
            with suppress(pa.ArrowInvalid):  # Arrow refuses to make a float of a number that would change.
                return Guess(_FUNCTIONS[name](left, right))
        if all(_counts(kind) or is_text(kind) for kind in kinds):
            return _compare_numbers(name, left, right)
    return None


def _in_literals(column: Any, items: list[Any]) -> Guess | None:
    if any(isinstance(item, DateText) for item in items):
        return None
    texts = [isinstance(item, str) for item in items]
    if is_text(column.type) and all(texts):
        return Guess(pc.if_else(column.is_valid(), pc.is_in(column, pa.array(items, column.type)), None))
    if any(texts) or not (_counts(column.type) or is_text(column.type)):
        return None
    floats = pc.add(as_floats(column), 0.0)  # Adding makes 0.0 of -0.0, which Arrow would hash apart.
    found = pc.is_in(floats, pa.array([item + 0.0 for item in items], pa.float64()))
    rounded = pc.and_(found, pc.greater_equal(pc.abs(floats), _EXACT))
    unsure = pc.and_(column.is_valid(), rounded.fill_null(True))
    return Guess(pc.if_else(floats.is_valid(), found, None), unsure)


def _in_lists(left: Any, lists: Any) -> Guess | None:
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    owners, stored = np.repeat(np.arange(len(lists)), lengths), pc.list_flatten(lists)
    present = lists.is_valid() if isinstance(left, Literal) else pc.and_(lists.is_valid(), left.is_valid())
    true, unsure = np.zeros(len(lists), bool), np.zeros(len(lists), bool)
    if stored.null_count < len(stored):
        guess = compare("==", left if isinstance(left, Literal) else left.take(owners), plain(stored))
        if guess is None:
            return None
        doubts = guess.true.is_null()
        if guess.unsure is not None:
            doubts = pc.or_(doubts, guess.unsure.fill_null(False))
        true[owners[np.asarray(guess.true.fill_null(False))]] = True
        unsure[owners[np.asarray(pc.and_(doubts, stored.is_valid()))]] = True
    return Guess(pc.if_else(present, pa.array(true), None), pc.and_(present, pa.array(unsure)))


def contains(left: Any, right: Any) -> Guess | None:
    """`left in right`."""
    with suppress(*_FAILURES):
        if isinstance(right, Literal):
            return _in_literals(left, right.value) if isinstance(right.value, list) else None
        if is_list(right.type):
            return _in_lists(left, right)
        if isinstance(left, Literal) and isinstance(left.value, str):
            if is_text(right.type):
                return Guess(pc.match_substring(right, left.value))
            if pa.types.is_struct(right.type):
                is_member = left.value in [member.name for member in right.type]
                return Guess(pc.if_else(right.is_valid(), is_member, None))
    return None
