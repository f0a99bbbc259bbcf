"""Personal data and secrets: email and IP addresses, phone and card numbers, keys and passwords."""

from array import array
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.curate.corpus import Block
from tokenmill.curate.scorers.base import Scorer, span_column
from tokenmill.curate.scorers.pii.finding import find_pii, find_pii_in_bulk

__all__ = ["PiiScorer", "find_pii"]


class PiiScorer(Scorer):
    def settings(self) -> dict[str, Any]:
        return {"revision": 1}

    def __call__(self, block: Block) -> Any:
        counts = np.zeros(len(block), np.int64)
        starts, ends, kinds = array("q"), array("q"), []
        for document, span in find_pii_in_bulk(block.text_array):
            counts[document] += 1
            starts.append(span.start)
            ends.append(span.end)
            kinds.append(span.kind)
        column = span_column(counts, np.asarray(starts), np.asarray(ends), kinds)
        return pa.Table.from_arrays([column], [self.name])
