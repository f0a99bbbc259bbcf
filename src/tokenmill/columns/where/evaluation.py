"""Evaluating a condition, a whole column at a time. A field of some records is one more kind of column.

An Arrow kernel does each operation. Where it cannot be sure, as of the text "N/A" beside a number, the rule
for single values decides, once for each distinct value. The plain twin is in tests/test_where_columns.py.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.columns.where import kernels, values
from tokenmill.columns.where.kernels import FALSE, TRUE, Guess, as_array, as_column, rows_where, surely, take
from tokenmill.columns.where.syntax import (
    NULL,
    Arithmetic,
    Element,
    Field,
    Length,
    Literal,
    Node,
    Value,
    written,
)
from tokenmill.columns.where.values import UNUSABLE, NoDate, Quoted
from tokenmill.core.arrays import Array
from tokenmill.core.fields import MISSING, lookup, typed_column
from tokenmill.errors import UsageError, choices


class Objects:
    """A column of Python values, which may be of mixed kinds."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items

    @cached_property
    def in_arrow(self) -> Any:
        """None if Arrow cannot hold them as they are."""
        return as_column(self.items)


Operand = Any  # A Literal, Objects, or an Arrow column.
Describe = Callable[..., str]  # It takes an operation's error and then its values.


class Problem(NamedTuple):
    rows: Any  # True where an operation could not use its values.
    explain: Callable[[int], str]


class Result(NamedTuple):
    values: Operand  # A condition's are an Arrow column, which is null where it is unknown.
    problems: tuple[Problem, ...] = ()


def on_table(condition: Node, table: Any, known: dict[Any, Any]) -> Any:
    if not len(table):
        return pa.nulls(0, pa.bool_())
    evaluation = _Evaluation(len(table), lambda name: Result(kernels.plain(table[name])), known)
    answers, problems = evaluation.result(condition)
    firsts = [(int(rows[0]), problem) for problem in problems if len(rows := rows_where(problem.rows))]
    if firsts:
        row, problem = min(firsts, key=lambda first: first[0])
        raise UsageError(problem.explain(row))
    return as_array(answers)


def on_records(condition: Node, records: Sequence[dict[str, Any]]) -> tuple[Array, dict[int, str]]:
    keep = np.zeros(len(records), bool)
    if not records:
        return keep, {}
    answers, problems = _Evaluation(len(records), partial(_field_of, records), {}).result(condition)
    keep[rows_where(answers)] = True
    explained: dict[int, str] = {}
    for problem in reversed(problems):  # A record is told of its first problem.
        explained |= {row: problem.explain(row) for row in rows_where(problem.rows).tolist()}
    return keep, dict(sorted(explained.items()))


def _field_of(records: Sequence[dict[str, Any]], name: str) -> Result:
    found = typed_column(records, name)
    field = Objects(list(map(values.or_null, found)))
    owner, _, rest = name.partition(".")
    if not rest or MISSING not in found:
        return Result(field)
    # A member may only seem absent, because its object is text in another form than JSON.
    owners = Objects(
        [lookup(record, owner) if own is MISSING else None for record, own in zip(records, found)]
    )
    sought = _by_rule(partial(values.member, dotted=rest), [owners], partial(_no_member, name), len(records))
    return Result(field, sought.problems)


def _no_member(name: str, error: Exception, value: Any) -> str:
    return f"--where cannot look for {name} in {value!r:.80}, which is not JSON. Write it as JSON."


def _no_item(name: str, error: Exception, value: Any) -> str:
    return f"--where cannot take {name} of {value!r:.80}. Only a list has items, and as text it must be JSON."


def _no_length(name: str, error: Exception, value: Any) -> str:
    return f"--where cannot take {name} of {value!r:.80}. Text and lists have a length."


def _no_result(whole: Arithmetic, sign: str, error: Exception, left: Any, right: Any) -> str:
    advice = "The result is too large." if isinstance(error, OverflowError) else "Arithmetic needs numbers."
    return f"--where cannot work out {left!r:.80} {sign} {right!r:.80}, in {written(whole):.200}. {advice}"


def _no_answer(test: Node, name: str, error: Exception, left: Any, right: Any) -> str:
    advice = "Compare numbers with numbers, and text with quoted text."
    if isinstance(error, NoDate):
        advice = f"{error.args[0]!r:.80} is not an unambiguous date. Write dates as 2024-03-31."
    tested = " and ".join(written(each) for each in test.operands if not isinstance(each, Literal))
    return f"--where cannot tell whether {left!r:.80} {name} {right!r:.80}, in the test of {tested}. {advice}"


def _in_python(operand: Operand, rows: Array) -> list[Any]:
    if isinstance(operand, Literal):
        return [operand.value] * len(rows)
    if isinstance(operand, Objects):
        return (
            operand.items
            if len(rows) == len(operand.items)
            else [operand.items[row] for row in rows.tolist()]
        )
    items: list[Any] = take(operand, rows).to_pylist()
    return items


def _distinct_cases(operands: Sequence[Operand], rows: Array) -> tuple[list[tuple[Any, ...]], Array]:
    """The distinct combinations of values in some rows, and each row's number among them."""
    columns = [each for each in operands if not isinstance(each, Literal)]
    case_of_row = np.arange(len(rows))
    if not any(
        isinstance(each, Objects) or pa.types.is_nested(each.type) for each in columns
    ):  # Arrow can hash them.
        codes = np.zeros(len(rows), np.int64)
        for column in columns:
            encoded = as_array(pc.dictionary_encode(take(column, rows), null_encoding="encode"))
            codes = codes * len(encoded.dictionary) + kernels.to_numpy(encoded.indices)
        _, examples, case_of_row = np.unique(codes, return_index=True, return_inverse=True)
        rows = rows[examples]
    return list(zip(*(_in_python(each, rows) for each in operands))), case_of_row


def _apply(rule: Callable[..., Any], cases: list[tuple[Any, ...]]) -> tuple[list[Any], dict[int, Exception]]:
    """Each case's result, which is null if it has an error, and the errors."""
    with suppress(*UNUSABLE):
        return list(starmap(rule, cases)), {}
    results, errors = [], dict[int, Exception]()
    for number, case in enumerate(cases):
        try:
            results.append(rule(*case))
        except UNUSABLE as error:
            results.append(None)
            errors[number] = error.with_traceback(None)
    return results, errors


def _by_rule(
    rule: Callable[..., Any],
    operands: Sequence[Operand],
    describe: Describe,
    count: int,
    guess: Guess | None = None,
) -> Result:
    """Apply the rule for single values wherever the guess is unsure, or to all rows if there is none."""
    if guess and (guess.unsure is None or not pc.any(guess.unsure).as_py()):
        return Result(guess.values)
    rows = rows_where(guess.unsure) if guess else np.arange(count)
    cases, own_cases = _distinct_cases(operands, rows)
    results, errors = _apply(rule, cases)
    case_of_row, is_ruled = np.zeros(count, np.int64), np.zeros(count, bool)
    case_of_row[rows], is_ruled[rows] = own_cases, True

    def explain(row: int) -> str:
        case = int(case_of_row[row])
        return describe(errors[case], *cases[case])

    problems: tuple[Problem, ...] = ()
    if errors:
        failed = as_column([case in errors for case in range(len(cases))])
        problems = (Problem(surely(take(failed, case_of_row, is_ruled)), explain),)
    if (column := as_column(results)) is not None:
        ruled = take(column, case_of_row, is_ruled)
        if not guess:
            return Result(ruled, problems)
        with suppress(pa.ArrowInvalid):  # The cast refuses to round a long whole number.
            return Result(
                pc.if_else(surely(guess.unsure), ruled.cast(guess.values.type), guess.values), problems
            )
    items = guess.values.to_pylist() if guess else [None] * count
    for row, case in zip(rows.tolist(), own_cases.tolist()):
        items[row] = results[case]
    return Result(Objects(items), problems)


def _for_kernel(operands: Sequence[Operand]) -> list[Operand] | None:
    """The operands as a kernel takes them, or None if it cannot."""
    found = [each.in_arrow if isinstance(each, Objects) else each for each in operands]
    unfit = any(each is None for each in found) or all(isinstance(each, Literal) for each in found)
    return None if unfit else found


def _joined(joint: str, results: Iterable[Result]) -> Result:
    """A test has no problem in a row that an earlier one has decided, so `kind == 'a' and size > 3` is a guard."""
    rest = iter(results)
    answers, problems = next(rest)
    for each in rest:
        if each.problems:
            undecided = (answers if joint == "and" else pc.invert(answers)).fill_null(TRUE)
            problems += tuple(Problem(pc.and_(rows, undecided), explain) for rows, explain in each.problems)
        answers = (pc.and_kleene if joint == "and" else pc.or_kleene)(answers, each.values)
    return Result(answers, problems)


class _Evaluation:
    def __init__(self, count: int, field: Callable[[str], Result], known: dict[Any, Any]) -> None:
        """`known` holds what has been worked out from these rows, for other conditions to use."""
        self._count, self._field, self._known = count, field, known

    def result(self, node: Node | Value) -> Result:
        match node:
            case Literal():
                return Result(node)
            case Node("not", [operand]):
                answers, problems = self.result(operand)
                return Result(pc.invert(answers), problems)
            case Node("and" | "or" as joint, operands):
                return _joined(joint, map(self.result, operands))
        if (key := repr(node)) not in self._known:
            self._known[key] = self._work_out(node)
        result: Result = self._known[key]
        return result

    def _work_out(self, node: Node | Value) -> Result:
        if isinstance(node, Field):
            return self._field(node.name)
        if isinstance(node, Arithmetic):
            return self._calculate(node)
        if isinstance(node, Length | Element):
            whole = self.result(node.of)
            part = self._part(node, whole.values)
            return Result(part.values, whole.problems + part.problems)
        assert isinstance(node, Node)
        left, right = map(self.result, node.operands)
        test = self._test(node, left.values, right.values)
        return Result(test.values, left.problems + right.problems + test.problems)

    def _part(self, node: Length | Element, whole: Operand) -> Result:
        """A record's long text or list is not copied to Arrow only to be measured or looked into."""
        kernel: Callable[[Any], Guess | None]
        rule: Callable[[Any], Any]
        if isinstance(node, Length):
            kernel, rule, describe = kernels.length, values.length, _no_length
        elif isinstance(node.key, int):
            kernel, rule = partial(kernels.item, index=node.key), partial(values.item, index=node.key)
            describe = _no_item
        else:
            _check_member(node.of, node.key, whole)
            kernel, rule = partial(kernels.member, dotted=node.key), partial(values.member, dotted=node.key)
            describe = _no_member
        if not isinstance(whole, Objects) and pa.types.is_null(whole.type):
            return Result(whole)
        guess = None if isinstance(whole, Objects) else kernel(whole)
        return _by_rule(rule, [whole], partial(describe, written(node)), self._count, guess)

    def _calculate(self, node: Arithmetic) -> Result:
        total, problems = self.result(node.first)
        for sign, step in node.steps:
            operand = self.result(step)
            operands = total, operand.values
            if self._has_only_nulls(operands):
                total, own = Result(pa.nulls(self._count))
            else:
                guess = kernels.calculate(sign, *fit) if (fit := _for_kernel(operands)) else None
                rule, describe = partial(values.calculate, sign), partial(_no_result, node, sign)
                total, own = _by_rule(rule, operands, describe, self._count, guess)
            problems += operand.problems + own
        return Result(total, problems)

    def _has_only_nulls(self, operands: Sequence[Operand]) -> bool:
        return any(
            each.null_count == self._count for each in operands if not isinstance(each, Literal | Objects)
        )

    def _is_present(self, operand: Operand) -> Any:
        if isinstance(operand, Literal):
            return pa.repeat(FALSE if operand == NULL else TRUE, self._count)
        if isinstance(operand, Objects):
            return as_column([item is not None for item in operand.items])
        return operand.is_valid()

    def _test(self, test: Node, left: Operand, right: Operand) -> Result:
        if NULL in test.operands:
            present = pc.or_(self._is_present(left), self._is_present(right))
            return Result(present if test.operator == "!=" else pc.invert(present))
        if test.operator == "==" and (matches := self._equal_text(test.operands[0], left, right)):
            return matches
        return self._compare(test, test.operator, left, right)

    def _equal_text(self, source: Value, column: Operand, text: Operand) -> Result | None:
        """A mix may test one column for thousands of texts. From the second on, their codes are compared."""
        if isinstance(column, Literal | Objects) or not kernels.is_text(column.type):
            return None
        if not isinstance(text, Literal) or type(text.value) is not Quoted:
            return None
        if (key := ("codes", repr(source))) not in self._known:
            self._known[key] = None
            return None
        if self._known[key] is None:
            self._known[key] = as_array(pc.dictionary_encode(column))
        encoded = self._known[key]
        if (found := kernels.compare("==", encoded.dictionary, text)) is None:
            return None
        return Result(pc.equal(encoded.indices, pc.index(found.values, TRUE).cast(pa.int32())))

    def _compare(self, test: Node, name: str, left: Operand, right: Operand) -> Result:
        if self._has_only_nulls([left, right]):
            return Result(pa.nulls(self._count, pa.bool_()))
        # Python searches a record's text sooner than it could be copied to Arrow.
        fit = None if name == "in" and isinstance(right, Objects) else _for_kernel([left, right])
        guess = kernels.compare(name, *fit) if fit else None
        if fit and not guess and isinstance(right, Literal) and isinstance(right.value, list) and right.value:
            return _joined("or", (self._compare(test, "==", left, Literal(item)) for item in right.value))
        rule, describe = partial(values.compare, name), partial(_no_answer, test, name)
        answers, problems = _by_rule(rule, [left, right], describe, self._count, guess)
        return Result(answers.cast(pa.bool_()), problems)


def _check_member(owner: Value, dotted: str, objects: Operand) -> None:
    """A column's type has every member that any of its objects has, so another name is a mistake."""
    if isinstance(objects, Objects) or not pa.types.is_struct(objects.type):
        return
    names = [member.name for member in objects.type]
    if not any(dotted == name or dotted.startswith(f"{name}.") for name in names):
        raise UsageError(f"--where: {written(owner)} has no member {dotted!r}. {choices(dotted, names)}")
