"""Conditions that do not mean what they seem to on text, which is what `--keep` makes of a CSV file's cells."""

import logging
from collections.abc import Iterable
from typing import Any

import pyarrow.compute as pc

from tokenmill.columns.reader import Columns
from tokenmill.columns.where import Where
from tokenmill.columns.where.kernels import as_floats, is_text
from tokenmill.columns.where.syntax import Field, Literal, Node

log = logging.getLogger(__name__)

_GLANCE = 10_000  # documents


def _first_texts(columns: Columns, name: str) -> Any:
    """The start of a column, or None if it is not text."""
    if not is_text(columns.read([name], 0, 0)[name].type):
        return None
    return columns.read([name], 0, min(_GLANCE, columns.shards.documents))[name]


def _has_empty_for_null(texts: Any) -> bool:
    return texts is not None and not texts.null_count and bool(pc.any(pc.equal(texts, "")).as_py())


def _is_mostly_numbers(texts: Any) -> bool:
    return texts is not None and 2 * as_floats(texts).null_count < len(texts)


def _caution(columns: Columns, test: Node) -> str | None:
    names = [each.name for each in test.operands if isinstance(each, Field) and not each.length]
    if names and Literal(None) in test.operands and _has_empty_for_null(_first_texts(columns, names[0])):
        return f"The column {names[0]!r} of {columns.path} has empty texts, which are not null. == '' finds them."
    orders_two = len(names) == 2 and test.operator in ("<", "<=", ">", ">=")
    if orders_two and all(_is_mostly_numbers(_first_texts(columns, name)) for name in names):
        return (
            f"The columns {names[0]!r} and {names[1]!r} of {columns.path} are both text, so they are compared as "
            "text, in which 10 comes before 9. `annotate --replace` reads a CSV file's numbers as numbers."
        )
    return None


def warn_of_text(columns: Columns, conditions: Iterable[str]) -> None:
    tests = {repr(test): test for each in set(conditions) for test in Where(each).comparisons}
    for caution in sorted({_caution(columns, test) or "" for test in tests.values()} - {""}):
        log.warning("%s", caution)
