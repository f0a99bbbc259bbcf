"""How long a dataset's documents are, in memory that does not depend on how many there are."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from tokenmill.core.arrays import Array

_PERCENTILES = (50, 90, 95, 99)


def length_statistics(chunks: Iterable[Array]) -> dict[str, Any]:
    """Exact percentiles, and a histogram with a bin for each power of two."""
    tally: Counter[int] = Counter()
    for chunk in chunks:
        tally.update(dict(zip(*(column.tolist() for column in np.unique(chunk, return_counts=True)))))
    lengths, counts = np.array(sorted(tally.items()) or [(0, 0)]).T
    running = np.cumsum(counts)
    bins = np.frexp(lengths)[1]  # the number of bits
    return {
        "min": int(lengths[0]),
        **{f"p{p}": int(lengths[running.searchsorted(running[-1] * p / 100)]) for p in _PERCENTILES},
        "max": int(lengths[-1]),
        "histogram": [
            {"from": 1 << bits >> 1, "to": (1 << bits) - 1, "documents": int(counts[bins == bits].sum())}
            for bits in range(bins[0], bins[-1] + 1)
        ],
    }
