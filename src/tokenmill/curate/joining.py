"""Finding each document's row in a table, by key. Whole columns are compared, never single rows."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.core.arrays import Array
from tokenmill.errors import TokenmillError, UsageError


class KeyMatch(NamedTuple):
    rows: Array  # For each document, the number of its row, or -1.
    unmatched_rows: int = 0
    repeated_keys: int = 0  # How many keys are in several rows.


def _comparable(column: Any, name: str) -> Any:
    """Whole numbers as int64, and anything else as text. pandas stores whole numbers as floats beside a null."""
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.int64())
    try:
        return column.cast(pa.large_string())
    except pa.ArrowException:
        raise UsageError(f"The column {name!r} holds {column.type}, and a key is a number or text.") from None


def _codes(column: Any) -> Array:
    """Small numbers that are equal where the values are. Null is -1."""
    chunks = pc.dictionary_encode(column).chunks
    codes: Array = pa.chunked_array([chunk.indices for chunk in chunks]).fill_null(-1).to_numpy()
    return codes


def _key_codes(table: Any, documents: Any, keys: Sequence[str]) -> Array:
    """A code for the key of each row, and then for that of each document."""
    joint: Array | None = None
    for name in keys:
        sides = [_comparable(side[name], name) for side in (table, documents)]
        if sides[0].type != sides[1].type:
            # pandas writes the number 7 as 7.0 where its column has a gap.
            texts = (side.cast(pa.large_string()) for side in sides)
            sides = [pc.replace_substring_regex(side, r"^(-?\d+)\.0+$", r"\1") for side in texts]
        codes = _codes(pa.chunked_array([chunk for side in sides for chunk in side.chunks]))
        if joint is not None:
            pairs = (joint.astype(np.int64) << 32) + codes
            codes = _codes(pa.chunked_array([pa.array(pairs, mask=(joint < 0) | (codes < 0))]))
        joint = codes
    assert joint is not None
    return joint


def _differs(one: Any, other: Any) -> Array:
    if pa.types.is_nested(one.type) or pa.types.is_null(one.type):  # Arrow does not compare these.
        return np.array([repr(a) != repr(b) for a, b in zip(one.to_pylist(), other.to_pylist())], bool)
    both_absent = pc.and_(pc.is_null(one, nan_is_null=True), pc.is_null(other, nan_is_null=True))
    differs: Array = ~pc.or_(pc.equal(one, other).fill_null(False), both_absent).to_numpy()
    return differs


def _key_at(table: Any, keys: Sequence[str], row: int) -> str:
    return ", ".join(f"{name} = {table[name][row].as_py()!r:.200}" for name in keys)


def _check_repeats(table: Any, keys: Sequence[str], repeats: Array, firsts: Array) -> None:
    for name in table.column_names:
        if name not in keys and (bad := _differs(table[name].take(repeats), table[name].take(firsts))).any():
            first, second = int(firsts[bad][0]), int(repeats[bad][0])
            raise TokenmillError(
                f"Rows {first + 1:,} and {second + 1:,} of the table both have {_key_at(table, keys, first)}, "
                f"but differ in {name!r}. Keep one row for each key, or add a column to --on that tells them apart."
            )


def match_keys(table: Any, documents: Any, keys: Sequence[str]) -> KeyMatch:
    """Rows that share a document's key must agree. A null key matches nothing."""
    codes = _key_codes(table, documents, keys)
    of_rows, of_documents = codes[: len(table)], codes[len(table) :]
    # One more place at the end of each array stands for null.
    row_of = np.full(int(codes.max()) + 2, -1, np.int64)
    numbers = np.arange(len(table))
    row_of[of_rows[::-1]] = numbers[::-1]
    wanted = np.zeros(len(row_of), bool)
    wanted[of_documents] = True
    row_of[-1], wanted[-1] = -1, False
    used = wanted[of_rows]
    if not used.any():
        raise TokenmillError(
            f"No row of the table matches a document. The first row has {_key_at(table, keys, 0)}, and the "
            f"first document has {_key_at(documents, keys, 0)}. Check --on."
        )
    is_repeat = (row_of[of_rows] != numbers) & (of_rows >= 0)
    if len(repeats := np.flatnonzero(is_repeat & used)):
        _check_repeats(table, keys, repeats, row_of[of_rows[repeats]])
    return KeyMatch(row_of[of_documents], int((~used).sum()), len(np.unique(of_rows[is_repeat])))
