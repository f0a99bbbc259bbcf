"""Choosing a share of documents by what they say, so that the choice does not depend on their order."""

import numpy as np

from tokenmill.core.arrays import Array, salt, scramble


def ranks(keys: Array, seed: int, purpose: str) -> Array:
    """A number for each document that is as good as random, and depends only on its key."""
    return scramble(keys[:, 0] ^ salt(purpose, seed))


def threshold(share: float) -> np.uint64:
    """The largest rank that falls within a share."""
    return np.uint64(min(int(share * 2**64), 2**64 - 1))
