"""The table that `annotate` is given, from memory or from files, as one Arrow table."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.columns.kinds import warn_of_kinds
from tokenmill.core.schema import Input
from tokenmill.core.tables import column_of, common_schema, conformed, kinds_in, schema_of, types_in
from tokenmill.errors import TokenmillError, UsageError, choices
from tokenmill.inputs import Block, Reading, read_blocks, unit_name
from tokenmill.inputs import csv as delimited
from tokenmill.inputs.base import check_distinct
from tokenmill.inputs.columnar import ColumnBlock, plain
from tokenmill.inputs.discover import discover, kind_of
from tokenmill.options import Recipe
from tokenmill.storage.secrets import hide_each
from tokenmill.storage.sources import open_input
from tokenmill.values import as_list

log = logging.getLogger(__name__)

_ABSENT = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none"])
_WHOLE = r"^[+-]?(0|[1-9]\d*)$"  # Zeros in front mark a code, which stays text.
_FRACTION = r"^[+-]?(((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf)$"
_THOUSANDS = r"^[+-]?(0|[1-9]\d{0,2}(\.\d{3})?)$"
_UNNAMED = ("", "__index_level_0__")  # As pandas saves its row numbers, in CSV and in Parquet.

Kinds = set[tuple[str, str]]  # Each column, with each kind of value that it had before it was widened.


def _all_match(cells: Any, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, pattern)).as_py())


def _typed(column: Any, where: str, decimal_comma: bool) -> Any:
    """A CSV's column as numbers or booleans, if all its cells are such. An empty cell is null."""
    texts = pc.if_else(pc.equal(column, ""), None, column)
    if texts.null_count == len(texts):
        return pa.nulls(len(texts))
    cells = pc.ascii_lower(pc.utf8_trim_whitespace(column))
    cells = pc.if_else(pc.is_in(cells, _ABSENT), None, cells)
    if _all_match(cells, "^(true|false)$"):
        return pc.equal(cells, "true")
    if _all_match(cells, _WHOLE):
        with suppress(pa.ArrowInvalid):  # A longer number is a code, and would lose digits as a float.
            return pc.ascii_ltrim(cells, "+").cast(pa.int64())
        return texts
    if decimal_comma and _all_match(cells, _THOUSANDS):
        odd = cells.filter(pc.match_substring(cells, "."))[0].as_py()
        log.warning(
            "%s has %s, which is read as a fraction. If its points mark thousands, remove them.", where, odd
        )
    if decimal_comma and _all_match(cells, r"^[^.]*$"):
        cells = pc.replace_substring(cells, ",", ".")
    is_number = pc.match_substring_regex(cells, _FRACTION)
    if pc.all(is_number).as_py():
        numbers = cells.cast(pa.float64())
        # A float would make one number of two long ids.
        is_long = pc.and_(pc.match_substring_regex(cells, _WHOLE), pc.greater_equal(pc.abs(numbers), 2.0**53))
        return texts if pc.any(is_long).as_py() else numbers
    if pc.any(pc.match_substring_regex(cells, r"^[+-]?\d+([.,]\d+)?$")).as_py():
        odd = texts[pc.index(is_number, False).as_py()].as_py()
        log.warning("%s is read as text, because %.60r is not a plain number.", where, odd)
    return texts


def _column(name: str, values: Sequence[Any], kinds: Kinds) -> Any:
    types = types_in(values)
    kinds.update(pair for each in types for pair in kinds_in(name, each))
    return column_of(values, types)


def _joined(tables: Sequence[Any]) -> Any:
    schema = common_schema(map(schema_of, tables))
    return pa.concat_tables(conformed(table, schema) for table in tables)


def _check_keys(names: Sequence[str], keys: Sequence[str], where: str) -> None:
    check_distinct(names, [name for name in names if name], where)
    for key in keys:
        if key not in names:
            raise UsageError(f"{where} has no column {key!r}. {choices(key, names)}")


def _decoded(block: Block, reading: Reading, where: str, before: int, kinds: Kinds) -> tuple[Any, int]:
    """A block's rows, and how many lines or rows of its file it covers."""
    if isinstance(block, ColumnBlock):
        return pa.Table.from_batches([block.rows]), len(block.rows)
    records = block.decode(reading)
    if records.rejects:
        reject = records.rejects[0]
        raise TokenmillError(f"{where} {before + reject.number + 1}: {reject.detail}")
    names = dict.fromkeys(name for row in records.rows for name in row)
    columns = {name: _column(name, [row.get(name) for row in records.rows], kinds) for name in names}
    return pa.table(columns or {"": pa.nulls(len(records.rows))}), records.count


def _read_file(file: Input, keys: Sequence[str], recipe: Recipe, kinds: Kinds) -> Any:
    kind = kind_of(file.url, recipe.input_format)
    if kind.format == "text":
        raise UsageError(
            f"{file.url} is plain text, which has no columns. If it is a table, give --input-format, such as csv."
        )
    reading = Reading.of(recipe, fields=None, required=tuple(keys), key_advice="the key with --on")
    tables, before, layout = [], 0, None
    with open_input(file) as stream:
        for block in read_blocks(stream, file.url, file.size, kind, 0, file.size, reading):
            layout = block.layout if isinstance(block, delimited.Table) else None
            # A CSV file's cells are all text until `_typed` has seen them.
            table, count = _decoded(
                block, reading, f"{file.url}, {unit_name(kind)}", before, set() if layout else kinds
            )
            before += count
            if len(table):
                check_distinct(table.column_names, table.column_names, file.url)
                tables.append(table)
    if not tables:
        return pa.table({})
    table = _joined(tables)
    _check_keys(layout.names if layout else table.column_names, keys, file.url)
    if not layout:
        return table
    columns = {
        name: pc.if_else(pc.equal(column, ""), None, column)
        if name in keys
        else _typed(column, f"The column {name!r} of {file.url}", decimal_comma=layout.separators == ";")
        for name, column in zip(table.column_names, table.columns)
    }
    return pa.table(columns)


def _from_memory(given: Any, kinds: Kinds) -> Any:
    if isinstance(given, Mapping):
        return pa.table(
            {name: _column(name, v, kinds) if isinstance(v, list | tuple) else v for name, v in given.items()}
        )
    if hasattr(given, "iloc") and hasattr(given, "columns"):  # A pandas index counts only if it has a name.
        return pa.Table.from_pandas(given, preserve_index=any(given.index.names))
    return pa.table(given)


def _are_paths(given: Any) -> bool:
    listed = given if isinstance(given, list | tuple) else [given]
    return all(isinstance(each, str | os.PathLike) for each in listed)


def given_table(given: Any, keys: Sequence[str], recipe: Recipe) -> Any:
    """`recipe` says how files are read. The keys of a CSV stay text, so that 007 keeps its zeros."""
    kinds: Kinds = set()
    if _are_paths(given):
        files = discover(hide_each(as_list(given, "file")), recipe, lambda url: False)
        tables = [_read_file(file, keys, recipe, kinds) for file in files]
        kinds.update(
            pair for each in tables for field in each.schema for pair in kinds_in(field.name, field.type)
        )
        table = _joined(tables)
    elif recipe.header:
        raise UsageError("header= names the columns of a CSV or TSV file, and this table is in memory.")
    else:
        try:
            table = _from_memory(given, kinds)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise UsageError(
                f"This is not a table ({error}). Give a pyarrow Table, a pandas DataFrame, "
                "a dict of lists of one length, or the paths of files."
            ) from None
    if not len(table):
        raise TokenmillError("The table has no rows, so there is nothing to add.")
    _check_keys(table.column_names, keys, "The table")
    warn_of_kinds((name, kind) for name, kind in kinds if name not in keys)
    named = [number for number, name in enumerate(table.column_names) if name not in _UNNAMED]
    if any(c.null_count < len(c) for number, c in enumerate(table.columns) if number not in named):
        log.warning("The table has a column with no name, which is left out.")
    table = table.select(named).replace_schema_metadata()
    if not set(table.column_names) - set(keys):
        raise UsageError("The table has no column to add, apart from any keys.")
    return pa.Table.from_batches([plain(batch) for batch in table.to_batches()])
