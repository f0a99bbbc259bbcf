"""A condition on Arrow columns, with the answers that it has on records.

Arrow decides whole columns. Where it cannot be sure, as of the text "N/A" beside a number, the records' own
rule decides, once for each distinct value.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.columns.where.kernels import Guess, compare, contains, is_list, is_text, plain
from tokenmill.columns.where.records import compare_pair
from tokenmill.columns.where.syntax import Field, Literal, Node
from tokenmill.core.arrays import Array

_FALSE, _TRUE, _UNKNOWN, _BAD = range(4)


class Outcome(NamedTuple):
    true: Any  # Null where it is unknown.
    bad: Any = None  # Where values cannot be compared. None stands for nowhere.


def _either(one: Any, other: Any) -> Any:
    return other if one is None else one if other is None else pc.or_(one, other)


def _joined(joint: str, outcomes: Iterable[Outcome]) -> Outcome:
    """A row is not bad for a test that an earlier one has made needless."""
    rest = iter(outcomes)
    true, bad = next(rest)
    for each in rest:
        if each.bad is not None:
            undecided = (true if joint == "and" else pc.invert(true)).fill_null(True)
            bad = _either(bad, pc.and_(each.bad, undecided))
        true = (pc.and_kleene if joint == "and" else pc.or_kleene)(true, each.true)
    return Outcome(true, bad)


def _verdict(name: str, left: Any, right: Any) -> int:
    try:
        outcome = compare_pair(name, left, right)
    except (TypeError, ValueError, OverflowError):
        return _BAD
    return _UNKNOWN if outcome is None else int(outcome)


def _distinct(operand: Any, rows: Array) -> tuple[Array, list[Any]]:
    """Each of those rows' number among the distinct values, and the values."""
    if isinstance(operand, Literal):
        return np.zeros(len(rows), np.int64), [operand.value]
    values = operand.take(rows)
    if pa.types.is_nested(values.type):  # Arrow cannot hash these.
        return np.arange(len(rows)), values.to_pylist()
    encoded = pc.dictionary_encode(values).combine_chunks()
    return encoded.indices.to_numpy().astype(np.int64), encoded.dictionary.to_pylist()


def _settled(name: str, left: Any, right: Any, guess: Guess) -> Outcome:
    if guess.unsure is None or not pc.any(guess.unsure).as_py():
        return Outcome(guess.true)
    rows = np.flatnonzero(guess.unsure.fill_null(False))
    (left_codes, lefts), (right_codes, rights) = _distinct(left, rows), _distinct(right, rows)
    pairs, which = np.unique(left_codes * len(rights) + right_codes, return_inverse=True)
    own = [_verdict(name, lefts[pair // len(rights)], rights[pair % len(rights)]) for pair in pairs.tolist()]
    verdicts = np.asarray(guess.true.cast(pa.int8()).fill_null(_UNKNOWN)).copy()
    verdicts[rows] = np.array(own)[which]
    true = pa.array(verdicts == _TRUE, mask=verdicts >= _UNKNOWN)
    return Outcome(true, pa.array(verdicts == _BAD) if _BAD in own else None)


class ColumnEvaluation:
    def __init__(self, table: Any, known: dict[Any, Any]) -> None:
        """`known` holds what has been worked out from this table, for other conditions to use."""
        self._table, self._known = table, known

    def outcome(self, node: Node) -> Outcome:
        if node.operator == "not":
            true, bad = self.outcome(node.operands[0])
            return Outcome(pc.invert(true), bad)
        if node.operator in ("and", "or"):
            return _joined(node.operator, map(self.outcome, node.operands))
        if (key := repr(node)) not in self._known:
            self._known[key] = self._test(node.operator, *node.operands)
        outcome: Outcome = self._known[key]
        return outcome

    def _everywhere(self, value: bool | None) -> Any:
        return pa.repeat(pa.scalar(value, pa.bool_()), len(self._table))

    def _values(self, operand: Field | Literal) -> tuple[Any, Any]:
        """A literal or a column, and the rows that are bad for having no length."""
        if isinstance(operand, Literal):
            return operand, None
        if operand not in self._known:
            column = plain(self._table[operand.name])
            self._known[operand] = _lengths(column) if operand.length else (column, None)
        values, bad = self._known[operand]
        return values, bad

    def _present(self, values: Any) -> Any:
        return (
            self._everywhere(values.value is not None) if isinstance(values, Literal) else values.is_valid()
        )

    def _test(self, name: str, left: Field | Literal, right: Field | Literal) -> Outcome:
        (lefts, left_bad), (rights, right_bad) = self._values(left), self._values(right)
        if Literal(None) in (left, right):
            present = pc.or_(self._present(lefts), self._present(rights))
            outcome = Outcome(present if name == "!=" else pc.invert(present))
        elif name == "==" and isinstance(right, Literal) and (matches := self._equal_text(left, right.value)):
            outcome = matches
        else:
            outcome = self._compare(name, lefts, rights)
        return Outcome(outcome.true, _either(outcome.bad, _either(left_bad, right_bad)))

    def _equal_text(self, field: Field | Literal, text: Any) -> Outcome | None:
        """From the second such test of a column on, numbers are compared in place of its texts."""
        column, key = self._values(field)[0], ("numbered", field.name if isinstance(field, Field) else None)
        if isinstance(column, Literal) or not (type(text) is str and is_text(column.type)):
            return None
        if key not in self._known:
            self._known[key] = None
            return None
        if self._known[key] is None:
            self._known[key] = pc.dictionary_encode(column).combine_chunks()
        encoded = self._known[key]
        if (found := compare("==", encoded.dictionary, Literal(text))) is None:
            return None
        return Outcome(pc.equal(encoded.indices, pc.index(found.true, True).cast(pa.int32())))

    def _compare(self, name: str, left: Any, right: Any) -> Outcome:
        columns = [each for each in (left, right) if not isinstance(each, Literal)]
        if any(column.null_count == len(column) for column in columns):
            return Outcome(self._everywhere(None))
        guess = None
        if columns:
            guess = contains(left, right) if name == "in" else compare(name, left, right)
        if guess is None and isinstance(right, Literal) and isinstance(right.value, list) and right.value:
            return _joined("or", (self._compare("==", left, Literal(item)) for item in right.value))
        if guess is None:
            guess = Guess(self._everywhere(None), pc.and_(self._present(left), self._present(right)))
        return _settled(name, left, right, guess)


def _lengths(column: Any) -> tuple[Any, Any]:
    kind = column.type
    if is_text(kind):
        return plain(pc.utf8_length(column)), None
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return plain(pc.binary_length(column)), None
    if pa.types.is_map(kind):
        return _lengths(column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if is_list(kind):
        return plain(pc.list_value_length(column)), None
    if pa.types.is_struct(kind):
        return pc.if_else(column.is_valid(), kind.num_fields, None), None
    return pa.chunked_array([pa.nulls(len(column), pa.int64())]), column.is_valid()
