"""--keep: fields of records, as the columns of their documents."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from tokenmill.core.dotted import MISSING, column
from tokenmill.core.tables import column_of


def kept_columns(rows: Sequence[dict[str, Any]], keep: Sequence[tuple[str, str]]) -> Any:
    columns = {}
    for name, field in keep:
        columns[name] = column_of([None if value is MISSING else value for value in column(rows, field)])
    return pa.table(columns)
