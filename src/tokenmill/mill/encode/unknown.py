"""Counting the tokens that stand for text which the vocabulary cannot spell."""

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.mill.encode.batch import RecordBatch


def unknown_counts(ids: Array, offsets: Array, unknown_id: int) -> Array:
    """How many each document has."""
    return np.diff(np.flatnonzero(ids == unknown_id).searchsorted(offsets))


def note_unknown(batch: RecordBatch, counts: Array) -> None:
    """`counts` has a number for each row."""
    for row in np.flatnonzero(counts > 0).tolist():
        batch.unknown_tokens += int(counts[row])
        batch.repair(row, "unknown_token")
