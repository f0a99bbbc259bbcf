"""GPTDataset's three indices, with the same draws from the same generator as the original."""

import numpy as np

from tokenmill.core.arrays import Array, offsets_of

_CHUNK = 1 << 15  # documents whose running sums stay in the processor's cache


def build_indices(
    lengths: Array,
    sequences: Array,
    length: int,
    wanted: int | None,
    extra: int,
    seed: int,
    keep_partial: bool,
) -> tuple[Array, Array, Array]:
    """The document, sample and shuffle indices of a split that has at least one token. `lengths` is its own."""
    tokens = int(lengths.sum(dtype=np.int64))
    epochs = 1 if wanted is None else max(-(-(wanted * length + extra) // tokens), 1)
    # A last epoch of which little is used is shuffled apart, so that the whole epochs are served whole.
    whole = ((epochs - 1) * tokens - extra) // length
    separate = wanted is not None and epochs > 1 and wanted - whole < int(0.8 * ((tokens - extra) // length))
    random = np.random.RandomState(seed)

    def shuffled(values: Array, apart: int) -> Array:
        if separate:
            random.shuffle(values[:apart])
        random.shuffle(values[apart:] if separate else values)
        return values

    # Each number travels with its length: NumPy swaps 8 bytes fastest, and no scattered look-up follows.
    pairs = np.empty((epochs * len(sequences), 2), np.int32)
    for epoch in pairs.reshape(epochs, -1, 2):
        epoch[:, 0], epoch[:, 1] = sequences, lengths
    shuffled(pairs.view(np.int64)[:, 0], (epochs - 1) * len(sequences))
    count = (epochs * tokens - extra) // length
    if keep_partial:  # in single precision, as the original has it
        count = int(np.ceil(np.float32(epochs * tokens - extra) / np.float32(length)))
    samples = np.empty((count + 1, 2), np.int32 if len(pairs) < 2**31 else np.int64)
    done = passed = 0
    for first in range(0, len(pairs), _CHUNK):
        before = offsets_of(pairs[first : first + _CHUNK, 1]) + passed
        passed = int(before[-1])
        starts = np.arange(done, min((passed - extra) // length, count) + 1) * length
        holders = before[1:].searchsorted(starts + extra)
        rows, done = samples[done : done + len(starts)], done + len(starts)
        rows[:, 0], rows[:, 1] = holders + first, starts - before[holders]
    samples[done:], samples[0] = (len(pairs) - 1, max(int(pairs[-1, 1]) - extra, 0)), 0
    order = np.arange(count, dtype=np.uint32 if count < 2**32 - 2 else np.int64)
    return pairs[:, 0].copy(), samples, shuffled(order, whole)
