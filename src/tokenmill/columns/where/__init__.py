"""The `where` language, which gives the same answers on records and on columns.

As in SQL, a comparison with a null or absent value is unknown, and so is its negation. A record is kept
only where the whole expression is true.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenmill.columns.where.records import RecordEvaluation
from tokenmill.columns.where.syntax import ExpressionParser, Node
from tokenmill.core.arrays import Array
from tokenmill.errors import UsageError


class Where:
    def __init__(self, source: str, *more: str) -> None:
        """Several expressions must all hold."""
        parsers = [ExpressionParser(each) for each in (source, *more)]
        self._tree = Node("and", [parser.tree for parser in parsers]) if more else parsers[0].tree
        self.fields = tuple(dict.fromkeys(name for parser in parsers for name in parser.fields))
        self.comparisons = [test for parser in parsers for test in parser.comparisons]

    def evaluate(self, rows: Sequence[dict[str, Any]]) -> tuple[Array, dict[int, str]]:
        """Which rows to keep, and the problem of each row whose values cannot be compared."""
        evaluation = RecordEvaluation(rows, self.fields)
        return evaluation.truth(self._tree, np.ones(len(rows), bool))[0], evaluation.problems

    def on_columns(self, table: Any, known: dict[Any, Any] | None = None) -> Any:
        """Whether each row of a table is kept, as an Arrow array with no nulls."""
        return self.answers(table, known).fill_null(False)

    def answers(self, table: Any, known: dict[Any, Any] | None = None) -> Any:
        """An Arrow array: true, false, or null for unknown. `known` holds comparisons made on this table."""
        import pyarrow as pa
        import pyarrow.compute as pc

        from tokenmill.columns.where.columns import ColumnEvaluation

        if not len(table):
            return pa.array([], pa.bool_())
        true, bad = ColumnEvaluation(table, {} if known is None else known).outcome(self._tree)
        if bad is not None and (row := pc.index(bad, True).as_py()) >= 0:
            raise UsageError(self.evaluate(table.select(self.fields).slice(row, 1).to_pylist())[1][0])
        return true.combine_chunks() if isinstance(true, pa.ChunkedArray) else true
