"""MindSpeed-LLM's instruction datasets: the pairs that share a prefix, read side by side."""

import os
import random
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenmill.compat.megatron.indexed import IndexedDataset
from tokenmill.compat.mindspeed.lengths import fit
from tokenmill.core.arrays import Array
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.serve.layouts import import_torch
from tokenmill.serve.rows import UNTRAINED
from tokenmill.storage import PathLike, locate, open_folder

# These flags shape each sample. They are copied, since `args` may not survive the trip to a loader's worker.
_FLAGS = (
    "cut_max_seqlen",
    "no_cut_token",
    "reset_attention_mask",
    "reset_position_ids",
    "neat_pack",
    "is_pairwise_dataset",
    "dataset_additional_keys",
)


def argument(args: Any, name: str) -> Any:
    """One of the trainer's arguments, which may be an object or a dict. It is None if absent."""
    return args.get(name) if isinstance(args, Mapping) else getattr(args, name, None)


def get_packed_indexed_dataset(data_prefix: PathLike) -> dict[str, IndexedDataset]:
    """Open the .bin and .idx pairs under a prefix, and return them by field, such as `input_ids` and `labels`."""
    directory, _, name = locate(data_prefix).rpartition("/")
    pattern = re.compile(rf"({re.escape(name)}_packed_(.+)_document)\.idx")
    matches = filter(None, map(pattern.fullmatch, sorted(open_folder(directory or "/").sizes(""))))
    # A key with `packed_` in it belongs to a longer prefix.
    found = {m[2]: IndexedDataset(f"{directory}/{m[1]}") for m in matches if "packed_" not in m[2]}
    if not found:
        raise TokenmillError(
            f"There is no {os.fspath(data_prefix)}_packed_*_document.idx. Give the --output-prefix it was made with."
        )
    if len({len(dataset) for dataset in found.values()}) > 1:
        raise TokenmillError(f"The pairs of {os.fspath(data_prefix)} differ in length. Preprocess it again.")
    return found


class MTFDataset:
    """Reads the records that MindSpeed-LLM's preprocessing wrote under a prefix.

    Its length is that of the whole file, whatever `documents` is, as in the original.
    """

    def __init__(self, name: str, data_prefix: PathLike, documents: Array) -> None:
        self.name, self.packed_indexed_dataset = name, get_packed_indexed_dataset(data_prefix)
        self.length = len(next(iter(self.packed_indexed_dataset.values())))
        if not len(documents) or min(documents) < 0 or max(documents) >= self.length:
            raise UsageError(
                f"The {name} split must be some of the {self.length:,} records of {data_prefix}."
            )

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, idx: int) -> dict[str, Array]:
        return {key: dataset[idx] for key, dataset in self.packed_indexed_dataset.items()}


def _restarts(ends: Array, length: int) -> Array:
    bounds = np.unique(np.r_[0, np.minimum(ends, length), length])
    return np.arange(length) - np.repeat(bounds[:-1], np.diff(bounds))


class DecoderPackedMTFDataset:
    """Whole shuffled epochs of a split. `args` has the training flags, as an object or a dict; any may be absent."""

    def __init__(
        self,
        name: str,
        data_prefix: PathLike,
        documents: Array,
        num_samples: int,
        seq_length: int,
        pad_token: int | None,
        eos_token: int | None,
        seed: int,
        *,
        args: Any = None,
    ) -> None:
        self._flags = {flag: argument(args, flag) for flag in _FLAGS}
        self.mtf_dataset = MTFDataset(name, data_prefix, documents)
        self.seq_length, self.pad_token, self.eos_token = seq_length, pad_token, eos_token
        if self._flags["reset_attention_mask"] and not self._flags["neat_pack"] and eos_token is None:
            raise UsageError("reset_attention_mask finds records by their EOS. Give tokenizer=.")
        epoch = np.arange(documents[0], documents[0] + len(documents), dtype=np.int64)
        if argument(
            args, "padded_samples"
        ):  # filled out from this split, where the original takes from train
            epoch = np.resize(epoch, len(epoch) + -len(epoch) % (argument(args, "global_batch_size") or 1))
        epochs, generator = np.tile(epoch, (-(-num_samples // len(epoch)), 1)), np.random.RandomState(seed)
        if not argument(args, "no_shuffle"):
            for each in epochs:
                generator.shuffle(each)
        self.shuffle_index = epochs.reshape(-1)
        if argument(args, "full_shuffle_instruction_dataset"):  # seeded, so that every rank agrees
            random.Random(seed).shuffle(self.shuffle_index)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.shuffle_index)

    def __getitem__(self, idx: int) -> dict[str, Any]:
        flags = self._flags
        stored = self.mtf_dataset[int(self.shuffle_index[idx])]
        row = {key: array.astype(np.int64) for key, array in stored.items()}
        if flags["is_pairwise_dataset"]:
            return self._pair(row)
        if "input_ids" not in row:
            raise UsageError(
                f"These records have {', '.join(row)}. For pairs, set is_pairwise_dataset in args=."
            )
        if not flags["reset_attention_mask"] and not flags["cut_max_seqlen"]:
            return self._by_turns(row)
        stop = None if flags["no_cut_token"] else self.seq_length
        sample: dict[str, Any] = {key: row[key][:stop] for key in ("input_ids", "attention_mask", "labels")}
        return sample | self._segments(row) if flags["reset_attention_mask"] else sample

    def _segments(self, row: dict[str, Array]) -> dict[str, Any]:
        ids, mask, length = row["input_ids"], row["attention_mask"], self.seq_length
        if self._flags["neat_pack"]:
            ends = np.flatnonzero(np.r_[(mask[1:] != mask[:-1]) | (mask[:-1] == 0), True]) + 1
        else:
            ends = np.flatnonzero(ids == self.eos_token) + 1
        listed = np.r_[ends, np.full(len(ids) - len(ends), -1)]
        positions = _restarts(ends if self._flags["reset_position_ids"] else ends[:0], length)
        return {"position_ids": positions, "actual_seq_len": import_torch().from_numpy(listed)}

    def _by_turns(self, row: dict[str, Array]) -> dict[str, Array]:
        ids, extra = row["input_ids"], self._flags["dataset_additional_keys"] or []
        if "labels" not in row or extra:
            ids = ids[: self.seq_length]
            others = {key: row[key] for key in extra if key in row}
            return {"input_ids": ids, "attention_mask": np.ones_like(ids)} | others
        labels = row["labels"]
        if len(ids) > self.seq_length:
            # A turn is a run of untrained tokens and then a run of trained ones.
            edges = [0, *np.flatnonzero(np.diff(np.r_[False, labels != UNTRAINED, False])).tolist()]
            kept, room = [np.empty(0, np.intp)], self.seq_length
            for start, middle, stop in zip(edges[::2], edges[1::2], edges[2::2]):
                source, target = fit(middle - start, stop - middle, room) if room > 0 else (0, 0)
                kept.append(np.r_[start : start + source, middle : middle + target])
                room -= source + target
            places = np.concatenate(kept) if len(edges) > 1 else np.arange(self.seq_length)
            ids, labels = ids[places], labels[places]
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": labels}

    def _pair(self, row: dict[str, Array]) -> dict[str, Array]:
        if "chosen_labels" not in row:
            raise UsageError(f"is_pairwise_dataset is set, but these records have only {', '.join(row)}.")
        prompt = int(np.argmax(np.r_[row["chosen_labels"] != UNTRAINED, True]))
        longest = max(len(row["chosen_input_ids"]), len(row["rejected_input_ids"])) - prompt
        source, target = fit(prompt, longest, self.seq_length)
        sample = {}
        for side in ("chosen", "rejected"):
            answer = row[f"{side}_input_ids"][prompt : prompt + target]
            sample[f"{side}_input_ids"] = ids = np.r_[row["chosen_input_ids"][:source], answer]
            sample[f"{side}_attention_mask"] = np.ones_like(ids)
            sample[f"{side}_labels"] = np.r_[np.full(source, UNTRAINED), answer]
        return sample
