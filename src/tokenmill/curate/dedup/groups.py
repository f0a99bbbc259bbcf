"""`--by`: only documents with the same values in some columns are compared. Null is a value like any other."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc
import xxhash

from tokenmill.columns.choosing import check_fresh, groupable
from tokenmill.columns.reader import AT_A_TIME
from tokenmill.core.arrays import Array, hashes_of, scramble
from tokenmill.core.tables import spelled
from tokenmill.dataset.split import DatasetSplit


def _spelled(value: object) -> bytes:
    """One dataset may hold as whole numbers what another holds as fractions, or as a CSV file's text."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return repr(None if value is None else spelled(value)).encode()


def group_hashes(dataset: DatasetSplit, by: Sequence[str], first: int, last: int) -> Array:
    """A hash for each of the documents `first` to `last - 1`, which is the same in any dataset."""
    hashes = np.zeros(last - first, np.uint64)
    if not by:
        return hashes
    table = dataset.column_reader().read(by, first, last)
    for name in by:
        encoded = pc.dictionary_encode(groupable(table[name], name), null_encoding="encode").combine_chunks()
        distinct = hashes_of(map(_spelled, encoded.dictionary.to_pylist()))[:, 0]
        hashes = scramble(hashes + distinct[encoded.indices.to_numpy()])
    return hashes


def groups_version(datasets: Sequence[DatasetSplit], by: Sequence[str]) -> str:
    """It changes when any document's group does, as it may after `annotate --replace`."""
    total = xxhash.xxh3_64()
    for dataset in datasets:
        check_fresh(dataset.column_reader(), by)
        for first in range(0, len(dataset), AT_A_TIME):
            total.update(group_hashes(dataset, by, first, min(first + AT_A_TIME, len(dataset))).data)
    return total.hexdigest()
