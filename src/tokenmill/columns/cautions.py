"""A test for null does not find a CSV file's empty cells, which `--keep` stores as empty texts."""

import logging
from collections.abc import Iterable

import pyarrow.compute as pc

from tokenmill.columns.reader import Columns
from tokenmill.columns.where import Where
from tokenmill.columns.where.kernels import is_text

log = logging.getLogger(__name__)

_GLANCE = 10_000  # documents


def warn_of_text(columns: Columns, conditions: Iterable[str]) -> None:
    for name in sorted({name for each in set(conditions) for name in Where(each).tested_for_null}):
        if not is_text(columns.read([name], 0, 0)[name].type):
            continue
        texts = columns.read([name], 0, min(_GLANCE, columns.shards.documents))[name]
        if not texts.null_count and pc.any(pc.equal(texts, "")).as_py():
            log.warning(
                "The column %r of %s has empty texts, which are not null. == '' finds them.",
                name,
                columns.path,
            )
