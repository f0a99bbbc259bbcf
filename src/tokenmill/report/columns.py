"""Documents and tokens by the values of each column, as `inspect --by` counts them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from tokenmill.dataset.breakdown import Rows, breakdown
from tokenmill.dataset.reading import Dataset
from tokenmill.dataset.wording import label
from tokenmill.errors import TokenmillError
from tokenmill.report.names import near
from tokenmill.secrecy import scrub

# What a curation records beside its mark is shown with the clusters and the leaks.
_CURATIONS, _MARKS = ("dedup", "decontaminate"), ("duplicate", "contaminated")
_LONGEST_CATEGORY = 40  # characters


class ColumnTable(NamedTuple):
    name: str
    rows: Rows
    problem: str = ""  # Why it has no rows.


def _members(field: Any) -> Iterator[str]:
    if pa.types.is_struct(field.type):
        for member in field.flatten():
            yield from _members(member)
    else:
        yield field.name


def _names(dataset: Dataset) -> Iterator[str]:
    columns = dataset.column_reader()
    for name, column in columns.stored.items():
        if column.made_by not in _CURATIONS or name in _MARKS:
            yield from _members(columns.schema.field(name))
    if len(dataset.inputs) > 1:
        yield "file"


def _is_own_text(row: dict[str, Any]) -> bool:
    """A long value, or one that a single document has, may be a title or a prompt rather than a category."""
    value = row.get("value")
    return isinstance(value, str) and (row["documents"] == 1 or len(value) > _LONGEST_CATEGORY)


def _without_text(rows: Rows) -> Rows:
    hidden = [row for row in rows if "other" in row or _is_own_text(row)]
    other = {"other": True} | {key: sum(row[key] for row in hidden) for key in ("documents", "tokens")}
    return [row for row in rows if row not in hidden] + ([other] if hidden else [])


def _labelled(name: str, row: dict[str, Any]) -> dict[str, Any]:
    if isinstance(value := row.get("value"), str):
        # Secrets go first, since a shortened address no longer looks like one.
        return row | {"label": label({"value": scrub(near(value) if name == "file" else value)})}
    return row | {"label": label(row)}


def column_tables(dataset: Dataset, with_text: bool) -> Iterator[ColumnTable]:
    for name in _names(dataset):
        try:
            rows = breakdown(dataset.column_reader(), name)
        except TokenmillError as error:
            yield ColumnTable(name, [], str(error))
        else:
            rows = rows if with_text or name == "file" else _without_text(rows)
            yield ColumnTable(name, [_labelled(name, row) for row in rows])
