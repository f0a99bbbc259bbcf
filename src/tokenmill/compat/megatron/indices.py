"""GPTDataset's three indices, with the same draws from the same generator as the original."""

import numpy as np

from tokenmill.arrays import Array, offsets_of


def build_indices(
    lengths: Array,
    sequences: Array,
    length: int,
    wanted: int | None,
    extra: int,
    seed: int,
    keep_partial: bool,
) -> tuple[Array, Array, Array]:
    """The document, sample and shuffle indices of a split that has at least one token."""
    tokens = int(lengths[sequences].sum(dtype=np.int64))
    epochs = 1 if wanted is None else max(-(-(wanted * length + extra) // tokens), 1)
    # A last epoch of which little is used is shuffled apart, so that the whole epochs are served whole.
    whole = ((epochs - 1) * tokens - extra) // length
    separate = wanted is not None and epochs > 1 and wanted - whole < int(0.8 * ((tokens - extra) // length))
    random = np.random.RandomState(seed)

    def shuffled(values: Array, apart: int) -> Array:
        for part in (values[:apart], values[apart:]) if separate else (values,):
            random.shuffle(part)
        return values

    documents = shuffled(np.tile(sequences.astype(np.int32), epochs), (epochs - 1) * len(sequences))
    count = (epochs * tokens - extra) // length
    if keep_partial:  # in single precision, as the original has it
        count = int(np.ceil(np.float32(epochs * tokens - extra) / np.float32(length)))
    before, starts = offsets_of(lengths[documents]), np.arange(count + 1) * length
    holders = before[1:].searchsorted(starts + extra)
    beyond = holders == len(documents)
    holders[beyond] = len(documents) - 1
    samples = np.empty((count + 1, 2), np.int32 if len(documents) < 2**31 else np.int64)
    samples[:, 0], samples[:, 1] = holders, starts - before[holders]
    samples[beyond, 1], samples[0] = max(int(lengths[documents[-1]]) - extra, 0), 0
    return (
        documents,
        samples,
        shuffled(np.arange(count, dtype=np.uint32 if count < 2**32 - 2 else np.int64), whole),
    )
