"""What each operation of a condition means for single values. None is null, and as an answer it is unknown.

Every cell of a CSV file is text, so a text is read as whatever stands beside it. An operation on values that
it cannot use raises one of UNUSABLE.
"""

import json
import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

from tokenmill.core.fields import (
    MISSING,
    DecimalComma,
    as_object,
    is_ambiguous,
    is_date,
    lookup,
    parse_moment,
)

UNUSABLE = (TypeError, ValueError, OverflowError)
NOT_A_VALUE = ("", "na", "n/a", "nan", "null", "none")
EXACT = 2**53  # From here on, different whole numbers can be the same float.
# A text that is a number even beside another text. Arrow matches this pattern too.
NUMERAL = r"^ *[-+]?([0-9]{1,40}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})? *$"
_NUMERAL = re.compile(NUMERAL)
_CODE = re.compile(" *0[0-9eE]")  # Zeros in front mark a code, such as 007.

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}


class Quoted(str):
    """A text in the condition itself. Its quotes say that it is no number beside another text."""


class QuotedDate(Quoted):
    """Texts beside it are read as dates, since their spelling does not give their order."""


def quoted(text: str) -> Quoted:
    return QuotedDate(text) if is_date(text) else Quoted(text)


class Items(list[Any]):
    """A list in the condition itself, which may be long."""

    @cached_property
    def numbers(self) -> frozenset[Any] | None:
        """The items, if none is a text."""
        return None if any(isinstance(item, str) for item in self) else frozenset(self)


class NoDate(ValueError):
    """A text that is compared with a date is none, or could be two."""


def or_null(value: Any) -> Any:
    """What is absent, and NaN, are null."""
    return None if value is MISSING or value != value else value


def is_blank(text: str) -> bool:
    return text.strip().lower() in NOT_A_VALUE


def is_numeral(text: str) -> bool:
    return isinstance(text, DecimalComma) or bool(_NUMERAL.fullmatch(text))


def read_like(value: Any, model: Any) -> Any:
    """Read a text as the same kind of value as `model`."""
    if isinstance(value, Decimal):
        return float(value)
    if not isinstance(value, str) or isinstance(model, str):
        return value
    text = value.strip().lower()
    if text in NOT_A_VALUE:
        return None
    if isinstance(model, date):
        moment = parse_moment(value)
        if isinstance(model, datetime):
            return moment.replace(tzinfo=moment.tzinfo or model.tzinfo)
        return moment.date()
    if text in ("true", "false"):
        return text == "true"
    with suppress(ValueError):
        return int(text)
    return float(value.with_point if isinstance(value, DecimalComma) else text)


def _moment(text: str) -> datetime | None:
    try:
        return None if is_blank(text) else parse_moment(text)
    except ValueError:
        raise NoDate(text) from None


def _compare_dates(name: str, left: str, right: str) -> bool | None:
    one, other = _moment(left), _moment(right)
    if one is None or other is None:
        return None
    zone = one.tzinfo or other.tzinfo
    one, other = (each.replace(tzinfo=each.tzinfo or zone) for each in (one, other))
    return bool(_COMPARISONS[name](one, other))


def _compare_texts(name: str, left: str, right: str) -> bool | None:
    """Texts are compared by their spelling, unless both are numbers or dates."""
    texts = left, right
    are_cells = not isinstance(left, Quoted) and not isinstance(right, Quoted)
    if name in ("==", "!="):
        numeric = are_cells and all(is_numeral(text) and not _CODE.match(text) for text in texts)
        # What is not a date is simply unequal to one, and a quoted 01/02/2024 finds its own spelling.
        ambiguous = any(isinstance(text, QuotedDate) and is_ambiguous(text) for text in texts)
        dated = left != right and all(map(is_date, texts)) and not ambiguous
    else:
        numeric = are_cells and all(is_numeral(text) or is_blank(text) for text in texts)
        dated = any(isinstance(text, QuotedDate) for text in texts) or all(map(is_date, texts))
    if numeric:
        return compare(name, read_like(left, 0), read_like(right, 0))
    return _compare_dates(name, left, right) if dated else bool(_COMPARISONS[name](left, right))


def _contains(container: Any, value: Any) -> bool | None:
    if not isinstance(container, list):
        return value in container
    if isinstance(container, Items) and type(value) in (int, float) and container.numbers is not None:
        return value in container.numbers
    unknown = False  # An empty cell is unknown here too, or `not in` would keep it.
    for item in container:
        equal = item is not None and compare("==", value, item)
        if equal:
            return True
        unknown |= equal is None
    return None if unknown else False


def compare(name: str, left: Any, right: Any) -> bool | None:
    """`name` is a comparison's sign, or `in`."""
    if left is None or right is None:
        return None
    if name == "in":
        return _contains(right, left)
    if isinstance(left, str) and isinstance(right, str):
        if name == "==" and isinstance(left, Quoted) and not isinstance(left, QuotedDate):
            return left == right  # This is the usual `'spam' in tags`, so it is worth a short cut.
        return _compare_texts(name, left, right)
    left, right = read_like(left, right), read_like(right, left)
    if left is None or right is None:
        return None
    if isinstance(left, list | dict | bytes) != isinstance(right, list | dict | bytes):
        raise TypeError
    return bool(_COMPARISONS[name](left, right))


def _number(value: Any) -> int | float | None:
    """3.0 becomes 3, so that a result does not depend on whether its column was widened."""
    number = or_null(read_like(value, 0))
    if number is not None and not isinstance(number, int | float):
        raise TypeError
    return (
        int(number) if isinstance(number, float) and number.is_integer() and abs(number) <= EXACT else number
    )


def calculate(sign: str, left: Any, right: Any) -> Any:
    """Whole numbers stay exact at any size. Division is true division, and by zero it gives null."""
    if left is None or right is None:
        return None
    left, right = _number(left), _number(right)
    if left is None or right is None or (sign == "/" and right == 0):
        return None
    result = _ARITHMETIC[sign](left, right)
    if abs(result) == math.inf and math.inf not in (abs(left), abs(right)):
        raise OverflowError
    return or_null(result)


def length(value: Any) -> int | None:
    return None if value is None else len(value)


def member(value: Any, dotted: str) -> Any:
    """Null where there is none. An object may be JSON text, but not text in another form."""
    found = lookup(value, dotted)
    if found is MISSING and isinstance(text := as_object(value), str) and text.lstrip().startswith("{"):
        raise ValueError
    return or_null(found)


def item(value: Any, index: int) -> Any:
    """Null where the index is out of range. A list may be JSON text."""
    if isinstance(value, str):
        if is_blank(value):
            return None
        with suppress(RecursionError):
            value = json.loads(value)
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        raise TypeError
    return or_null(value[index]) if -len(value) <= index < len(value) else None
