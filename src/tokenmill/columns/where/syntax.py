"""The language of --where, parsed into a tree. Nothing in it is ever run as Python.

any     = all ("or" all)*
all     = test ("and" test)*
test    = "not" test | "(" any ")" | value (operator value)*
value   = field | "len" "(" field ")" | number | string | true | false | null | "(" value, ... ")" | "[" value, ... "]"
field   = name | `name`
"""

import re
from typing import Any, NamedTuple, NoReturn

from tokenmill.core.fields import is_date
from tokenmill.errors import UsageError

_LONGEST, _DEEPEST = 1 << 20, 50
_TOKEN = re.compile(
    r"""(?P<number>[-+]?(?:[0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})(?:[eE][-+]?[0-9]{1,3})?)(?![\w.])
    |(?P<string>'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")
    |(?P<quoted>`[^`]+`)|(?P<word>[^\W\d][\w.]*)|(?P<sign>[<>=!]=|<>|\S)""",
    re.VERBOSE | re.DOTALL,
)
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_KEYWORDS = {"and", "or", "not", "in", "is"}
_SYNONYMS = {"=": "==", "<>": "!=", "is": "=="}
_OPERATORS = {"==", "!=", "<", "<=", ">", ">=", "in", *_SYNONYMS}
_NULL = "--where: only == and != can compare with null."
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}


class Field(NamedTuple):
    name: str
    length: bool = False  # Whether it stands for the field's length.


class DateText(str):
    """A quoted date. Texts beside it are read as dates, since their spelling does not give their order."""


class Literal(NamedTuple):
    value: Any


class Node(NamedTuple):
    operator: str  # and, or, not, or a comparison
    operands: list[Any]


def equality(name: str, value: Any) -> str:
    """The condition that a field has a value."""
    field = (
        name
        if re.fullmatch(r"[^\W\d][\w.]*", name) and name.lower() not in {*_KEYWORDS, *_CONSTANTS}
        else f"`{name}`"
    )
    if value is None or isinstance(value, bool | int | float):
        return f"{field} == {'null' if value is None else str(value).lower().replace('inf', '1e999')}"
    quoted = str(value).replace("\\", "\\\\").replace("'", "\\'")
    return f"{field} == '{quoted}'"


class ExpressionParser:
    def __init__(self, source: str) -> None:
        if len(source) > _LONGEST:
            raise UsageError("--where is over a million characters long. Use --filter for such a rule.")
        self._source, self._tokens, self._at = source, list(_TOKEN.finditer(source)), 0
        self.fields: dict[str, None] = {}
        self.comparisons: list[Node] = []
        self.tree = self._joined("or", 0)
        if self._peek():
            self._fail("`and`, `or` or the end")
        if not self.fields:
            raise UsageError(f"--where {source!r} names no field. Write a field's name without quotes.")

    def _peek(self) -> str:
        return self._tokens[self._at][0].lower() if self._at < len(self._tokens) else ""

    def _take(self, word: str) -> bool:
        """Move past the next token if it is `word`, and say whether it was."""
        found = self._peek() == word
        if found:
            self._at += 1
        return found

    def _fail(self, expected: str) -> NoReturn:
        found = f"{self._tokens[self._at][0][:40]!r}" if self._peek() else "the end"
        at = self._tokens[self._at].start() if self._peek() else len(self._source)
        raise UsageError(
            f"--where: expected {expected}, but found {found} at character {at + 1} of {self._source[:200]!r}. "
            "An example: score >= 3 and lang in ('en', 'de')"
        )

    def _joined(self, joint: str, depth: int) -> Node:
        operands: list[Node] = []
        while not operands or self._take(joint):
            operands.append(self._joined("and", depth) if joint == "or" else self._test(depth))
        return Node(joint, operands)

    def _test(self, depth: int) -> Node:
        if depth > _DEEPEST:
            raise UsageError(f"--where is nested over {_DEEPEST} deep. Use --filter for such a rule.")
        if self._take("not"):
            return Node("not", [self._test(depth + 1)])
        if self._take("("):
            inner = self._joined("or", depth + 1)
            return inner if self._take(")") else self._fail("`)`")
        left, tests = self._value(), []
        while (word := self._peek()) in _OPERATORS or word == "not":
            self._at += 1
            if word == "not" and not self._take("in"):
                self._fail("`in`")
            negated = word == "not" or (word == "is" and self._take("not"))
            operator = "in" if word == "not" else _SYNONYMS.get(word, word)
            right = self._list() if operator == "in" and self._peek() in ("(", "[") else self._value()
            if operator not in ("==", "!=") and Literal(None) in (left, right):
                raise UsageError(_NULL)
            test = Node(operator, [left, right])
            self.comparisons.append(test)
            tests.append(Node("not", [test]) if negated else test)
            left = right
        if not tests and isinstance(left, Field) and left.length:
            self._fail("a comparison, as in len(text) > 0")
        return Node("and", tests or [Node("==", [left, Literal(True)])])

    def _list(self) -> Literal:
        closing, values = ")" if self._peek() == "(" else "]", []
        self._at += 1
        while not self._take(closing):
            if isinstance(value := self._value(), Field):
                self._at -= 1
                self._fail("a number or a quoted string")
            if value.value is None:
                raise UsageError(_NULL)
            values.append(value.value)
            if not self._take(",") and self._peek() != closing:
                self._fail(f"`,` or `{closing}`")
        return Literal(values)

    def _length(self) -> Field:
        kind = self._tokens[self._at].lastgroup if self._peek() else None
        if kind not in ("word", "quoted"):
            self._fail("a field")
        name = self._tokens[self._at][0].strip("`")
        self._at += 1
        self.fields[name] = None
        return Field(name, length=True) if self._take(")") else self._fail("`)`")

    def _value(self) -> Field | Literal:
        word = self._peek()
        if not word or word in _KEYWORDS or self._tokens[self._at].lastgroup == "sign":
            self._fail("a field, a number or a quoted string")
        kind, text = self._tokens[self._at].lastgroup, self._tokens[self._at][0]
        self._at += 1
        if kind == "number":
            return Literal(int(text) if text.lstrip("+-").isdecimal() else float(text))
        if kind == "string":
            text = re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), text[1:-1])
            return Literal(DateText(text) if is_date(text) else text)
        if word in _CONSTANTS:
            return Literal(_CONSTANTS[word])
        if word == "len" and self._take("("):
            return self._length()
        self.fields[text.strip("`")] = None
        return Field(text.strip("`"))
