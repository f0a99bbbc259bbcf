"""A condition on records, a field at a time. Its rules for unlike values are the language's."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np

from tokenmill.columns.where.syntax import DateText, Field, Literal, Node
from tokenmill.core.arrays import Array
from tokenmill.core.fields import MISSING, as_object, column, is_ambiguous, is_date, lookup, parse_moment

Truth = tuple[Array, Array]  # where it is true, and where it is false

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_FAMILIES = ({int, float, bool}, {str})
NOT_A_VALUE = ("", "na", "n/a", "nan", "null", "none")


def read_like(value: Any, model: Any) -> Any:
    """Read a text as the same kind of value as `model`. This is needed because CSV cells are all text."""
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
    return float(text)


class NoDate(ValueError):
    """A text that is compared with a date is none, or could be two."""


def _moment(text: str) -> datetime | None:
    try:
        return None if text.strip().lower() in NOT_A_VALUE else parse_moment(text)
    except ValueError:
        raise NoDate(text) from None


def _compare_texts(name: str, left: str, right: str) -> bool | None:
    """Texts are compared by their spelling, unless they are dates."""
    dated = is_date(left) and is_date(right)
    if name in ("==", "!="):
        # What is not a date is simply unequal to one, and a quoted 01/02/2024 finds its own spelling.
        quoted = (text for text in (left, right) if isinstance(text, DateText))
        dated = dated and left != right and not any(map(is_ambiguous, quoted))
    else:
        dated = dated or isinstance(left, DateText) or isinstance(right, DateText)
    if not dated:
        return bool(_COMPARISONS[name](left, right))
    one, other = _moment(left), _moment(right)
    if one is None or other is None:
        return None
    zone = one.tzinfo or other.tzinfo
    one, other = (each.replace(tzinfo=each.tzinfo or zone) for each in (one, other))
    return bool(_COMPARISONS[name](one, other))


def compare_pair(name: str, left: Any, right: Any) -> bool | None:
    if name == "in" and not isinstance(right, list):
        return left in right
    if name == "in":
        unknown = False  # an empty cell is unknown here too, or `not in` would keep it
        for item in right:
            equal = item is not None and compare_pair("==", left, item)
            if equal:
                return True
            unknown |= equal is None
        return None if unknown else False
    if isinstance(left, str) and isinstance(right, str):
        return _compare_texts(name, left, right)
    left, right = read_like(left, right), read_like(right, left)
    if left is None or right is None:
        return None
    if isinstance(left, list | dict | bytes) != isinstance(right, list | dict | bytes):
        raise TypeError
    return bool(_COMPARISONS[name](left, right))


class RecordEvaluation:
    def __init__(self, rows: Sequence[dict[str, Any]], fields: Sequence[str]) -> None:
        self._rows, self._count = rows, len(rows)
        self._columns = {name: np.fromiter(column(rows, name), object, len(rows)) for name in fields}
        self.problems: dict[int, str] = {}

    def _values(self, operand: Field | Literal, matters: Array) -> tuple[Array, Array]:
        """The values, and which of them are neither absent, null nor NaN."""
        if isinstance(operand, Field):
            values = self._columns[operand.name]
            if "." in operand.name:
                self._check_objects(operand.name, (values == MISSING) & matters)
            known = (values != MISSING) & (values != None) & (values == values)  # noqa: E711
            return self._lengths(operand, values, known & matters) if operand.length else (values, known)
        values = np.empty(self._count, object)
        values.fill(operand.value)
        return values, np.full(self._count, operand.value is not None)

    def _check_objects(self, name: str, absent: Array) -> None:
        """A member may only seem absent, because its object is text in another form than JSON."""
        owner = name.partition(".")[0]
        for row in np.flatnonzero(absent).tolist():
            value = as_object(lookup(self._rows[row], owner))
            if isinstance(value, str) and value.lstrip().startswith("{"):
                self.problems[row] = (
                    f"--where cannot look for {name} in {value!r:.80}, which is not JSON. Write it as JSON."
                )

    def _lengths(self, field: Field, values: Array, known: Array) -> tuple[Array, Array]:
        lengths = np.empty(self._count, object)
        for row in np.flatnonzero(known).tolist():
            try:
                lengths[row] = len(values[row])
            except TypeError:
                known[row] = False
                self.problems[row] = (
                    f"--where cannot take len({field.name}) of {values[row]!r:.80}. Text and lists have a length."
                )
        return lengths, known

    def truth(self, node: Node, matters: Array) -> Truth:
        """Only the rows in `matters` are looked at, so `kind == 'a' and size > 3` can guard a field."""
        if node.operator == "not":
            return self.truth(node.operands[0], matters)[::-1]
        if node.operator not in ("and", "or"):
            return self._compare(node.operator, node.operands[0], node.operands[1], matters)
        settled, unanimous = np.zeros(self._count, bool), np.ones(self._count, bool)
        step = 1 if node.operator == "or" else -1
        for operand in node.operands:
            settles, agrees = self.truth(operand, matters & ~settled)[::step]
            settled, unanimous = settled | settles, unanimous & agrees
        return (settled, unanimous)[::step]  # type: ignore[return-value]

    def _compare(self, name: str, left: Field | Literal, right: Field | Literal, matters: Array) -> Truth:
        lefts, left_known = self._values(left, matters)
        rights, right_known = self._values(right, matters)
        if Literal(None) in (left, right):
            true = (left_known | right_known) == (name == "!=")
            return true & matters, ~true & matters
        known, true = left_known & right_known & matters, np.zeros(self._count, bool)
        listed = right.value if isinstance(right, Literal) and isinstance(right.value, list) else None
        types = {*map(type, lefts[known]), *map(type, rights[known] if listed is None else listed)}
        # The texts of two fields may be dates.
        two_texts = str in types and isinstance(left, Field) and isinstance(right, Field)
        alike = any(types <= family for family in _FAMILIES) and not two_texts
        if alike and name == "in" and listed is not None:
            true[known] = list(map(set(listed).__contains__, lefts[known]))
        elif alike and name != "in" and listed is None:
            true[known] = _COMPARISONS[name](lefts[known], rights[known])
        else:
            for row in np.flatnonzero(known).tolist():
                try:
                    outcome = compare_pair(name, lefts[row], rights[row])
                except (TypeError, ValueError, OverflowError) as error:
                    outcome, advice = None, "Compare numbers with numbers, and text with quoted text."
                    if isinstance(error, NoDate):
                        advice = (
                            f"{error.args[0]!r:.80} is not an unambiguous date. Write dates as 2024-03-31."
                        )
                    self.problems[row] = (
                        f"--where cannot tell whether {lefts[row]!r:.80} {name} {rights[row]!r:.80}, in the test "
                        f"of {' and '.join(o.name for o in (left, right) if isinstance(o, Field))}. {advice}"
                    )
                known[row], true[row] = outcome is not None, bool(outcome)
        return true, known & ~true
