"""Megatron's GPTDataset: windows over shuffled documents, from the same three indices and the same draws.

Every rank may build and store them: each file appears whole, and all write the same bytes. So no rank waits
for another, and a folder that cannot be written only costs time.
"""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from tokenmill.compat.megatron.config import GPTDatasetConfig, Split, pad_id
from tokenmill.compat.megatron.indexed import IndexedDataset
from tokenmill.core.arrays import Array, counting, offsets_of
from tokenmill.errors import TokenmillError
from tokenmill.serve.layouts import import_torch
from tokenmill.storage import is_url
from tokenmill.storage.disk import atomic_create

log = logging.getLogger(__name__)

_CHUNK = 1 << 15  # documents whose running sums stay in the processor's cache

_INDICES = ("document_index", "sample_index", "shuffle_index")


def content_hash(*arrays: Array) -> str:
    return "".join(xxhash.xxh3_64_hexdigest(np.ascontiguousarray(array).data) for array in arrays)


def _map_array(path: str) -> Array:
    """A damaged file is removed, and counts as absent."""
    try:
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError):
        os.unlink(path)
        raise FileNotFoundError(path) from None


class Cached:
    """Arrays that are loaded, or else built and stored. Once stored, they are pickled as their paths."""

    def __init__(
        self, directory: str | None, key: object, names: Sequence[str], build: Callable[[], Sequence[Array]]
    ) -> None:
        stem = xxhash.xxh3_128_hexdigest(repr(key).encode())
        local = directory and not is_url(directory)
        self._paths = [f"{directory}/{stem}-{name}.npy" for name in names] if local else []
        self.arrays: Sequence[Array] = []
        with suppress(OSError):
            self._load()
        if not self.arrays:
            self.arrays = build()
            self._store()

    def _load(self) -> None:
        self.arrays = [_map_array(path) for path in self._paths]

    def _store(self) -> None:
        try:
            for path, array in zip(self._paths, self.arrays):
                with suppress(FileNotFoundError):
                    _map_array(path)
                    continue
                with atomic_create(path) as file:
                    np.save(file, array)
        except OSError as error:
            log.warning("Indices are not cached in %s (%s). Set path_to_cache.", os.path.dirname(path), error)
            self._paths = []
        if self._paths:  # so that the ranks on a machine share one copy
            self._load()

    def __getstate__(self) -> dict[str, object]:
        return {"_paths": self._paths, "arrays": [] if self._paths else self.arrays}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self._paths:
            self._load()


def _build_indices(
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


@lru_cache(1)
def causal_mask(length: int) -> Array:
    """True where a key comes after its query. Samples share it, as the original's do."""
    return np.triu(np.ones((1, length, length), bool), 1)


def _restarting(length: int, starts: list[int]) -> Array:
    """Positions that begin again from 0 at each of `starts`."""
    positions = counting(length).copy()
    for start, stop in pairwise([*starts, length]):
        positions[start:stop] = counting(length)[: stop - start]
    return positions


class GPTDataset:
    """The shuffled windows of one split of a .bin and .idx pair, as Megatron's GPT model takes them."""

    def __init__(
        self,
        indexed_dataset: Any,
        dataset_path: str | None,
        indexed_indices: Array,
        num_samples: int | None,
        index_split: Split,
        config: GPTDatasetConfig,
    ) -> None:
        self.dataset, self.dataset_path = indexed_dataset, dataset_path
        self.indices = np.asarray(indexed_indices)
        self.num_samples, self.index_split, self.config = num_samples, index_split, config
        self._pad, self._extra = pad_id(config), int(config.add_extra_token_to_sequence)
        lengths = indexed_dataset.sequence_lengths
        own = lengths[self.indices]
        if not own.any():
            raise TokenmillError(
                f"The {index_split.name} split of {dataset_path} has no tokens: it gets {len(own):,} of "
                f"{len(lengths):,} sequences. Give it a larger share of the split, or none."
            )
        keep_partial = index_split.name == "valid" and not config.drop_last_partial_validation_sequence
        settings = config.sequence_length, num_samples, self._extra, config.random_seed, keep_partial
        directory = config.path_to_cache
        if not directory and dataset_path and not config.mock:
            directory = os.path.join(dataset_path, "cache", "GPTDataset_indices")
        key = content_hash(own, self.indices), settings
        self._cached = Cached(directory, key, _INDICES, lambda: _build_indices(own, self.indices, *settings))

    document_index = property(lambda self: self._cached.arrays[0])
    sample_index = property(lambda self: self._cached.arrays[1])
    shuffle_index = property(lambda self: self._cached.arrays[2])

    @staticmethod
    def numel_low_level_dataset(low_level_dataset: Any) -> int:
        return len(low_level_dataset)

    @staticmethod
    def build_low_level_dataset(dataset_path: Any, config: GPTDatasetConfig) -> Any:
        return IndexedDataset(dataset_path, mmap=config.mmap_bin_files)

    def __len__(self) -> int:
        return len(self.shuffle_index)

    def arrays(self, idx: int | None) -> dict[str, Array]:
        """A sample as NumPy arrays. None gives a filler that trains nothing."""
        config, pad, length = self.config, self._pad, self.config.sequence_length
        documents, samples, order = self._cached.arrays
        sample = int(order[idx or 0])
        (first, skip), (last, _) = samples[sample : sample + 2].tolist()
        text = np.empty(length + 1, np.int64)
        spans = self.dataset.read_run(documents[first : last + 1], skip, text[: length + self._extra])
        taken = sum(spans)
        text[taken:] = pad
        tokens, labels = text[:-1].copy(), text[1:]
        padded = taken <= length or pad >= 0
        loss_mask = (labels != pad).astype(np.float32) if padded else np.ones(length, np.float32)
        ends = np.empty(0, np.intp)
        if config.eod_mask_loss or config.reset_position_ids or config.reset_attention_mask:
            ends = (tokens == config.tokenizer.eod).nonzero()[0]
        if config.eod_mask_loss or idx is None:
            loss_mask[slice(None) if idx is None else ends] = 0
        if padded:
            tokens[tokens == pad], labels[labels == pad] = 0, 0
        item = {"tokens": tokens, "labels": labels, "loss_mask": loss_mask}
        if config.inter_document_masking:
            spans[-1] -= self._extra
            spans = spans if spans[-1] or not self._extra else spans[:-1]
            spans[-1] += length - sum(spans)
            if len(spans) > length:  # too many to list, so the empty ones go; the original crashes
                spans = [span for span in spans if span]
            bounds = offsets_of(spans)
            item["cu_seqlens"] = np.r_[bounds, np.full(length + 1 - len(bounds), length)].astype(np.int32)
            item["max_seqlen"] = np.array(max(spans), np.int32)
            return item | {"position_ids": _restarting(length, bounds[:-1].tolist())}
        starts = [end + 1 for end in ends.tolist()]
        if config.create_attention_mask:
            item["attention_mask"] = causal_mask(length)
            if config.reset_attention_mask:
                item["attention_mask"] = hidden = causal_mask(length).copy()
                for start, stop in pairwise([*starts, length]):
                    hidden[0, start:stop, :start] = True
        return item | {"position_ids": _restarting(length, starts if config.reset_position_ids else [])}

    def __getitem__(self, idx: int | None) -> dict[str, Any]:
        wrap = import_torch().from_numpy
        return {key: wrap(array) for key, array in self.arrays(idx).items()}


class _MockDocuments:
    """Document i is 1, 2, 3... modulo the vocabulary, and then the end of document."""

    def __init__(self, tokenizer: Any) -> None:
        self.sequence_lengths = np.random.default_rng(0).integers(1, 4096, 100_000, dtype=np.int32)
        self._body, self._eod = np.arange(1, 4096) % tokenizer.vocab_size, tokenizer.eod

    def __len__(self) -> int:
        return len(self.sequence_lengths)

    def __getitem__(self, idx: int) -> Array:
        return np.append(self._body[: self.sequence_lengths[idx] - 1], self._eod)

    def read_run(self, sequences: Array, skip: int, out: Array) -> list[int]:
        taken: list[int] = []
        for sequence in sequences.tolist():
            part = self[sequence][0 if taken else skip :][: len(out)]
            out[: len(part)], out = part, out[len(part) :]
            taken.append(len(part))
        return taken


class MockGPTDataset(GPTDataset):
    """A GPTDataset of made-up tokens, for a run that has no data."""

    @staticmethod
    def build_low_level_dataset(dataset_path: Any, config: GPTDatasetConfig) -> Any:
        return _MockDocuments(config.tokenizer)
