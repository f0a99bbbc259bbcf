"""MindSpeed-LLM's instruction datasets: pairs of files that share a prefix, read side by side, cut and blended."""

import logging
import math
import os
import random
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tokenmill.compat.megatron.blended import greedy
from tokenmill.compat.megatron.config import Split, get_blend_from_list, special_ids
from tokenmill.compat.megatron.indexed import IndexedDataset
from tokenmill.core.arrays import Array
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.serve.batch import UNTRAINED
from tokenmill.serve.layouts import import_torch
from tokenmill.storage import locate, open_folder
from tokenmill.values import PathLike

log = logging.getLogger(__name__)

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


def fit(source: int, target: int, budget: int) -> tuple[int, int]:
    """The lengths to keep. A side that takes under half of the budget is kept whole."""
    if 2 * target < budget:
        cap = budget
    elif 2 * source < budget:
        cap = budget - source
    else:
        cap = int(budget * (target / (source + target))) if source + target else 0
    kept = min(cap, target)
    return min(max(budget - kept, 0), source), kept


def fit_in_proportion(source: int, target: int, budget: int) -> tuple[int, int]:
    """The older rule, which most templates still use."""
    kept = min(max(int(budget * (target / (source + target or 1))), 1), target)
    return min(budget - kept, source), kept


def knapsacks(lengths: Mapping[int, int], capacity: int) -> Iterator[list[int]]:
    """Each row keeps taking the longest record that fits, and the latest of those that are equally long."""
    by_length: dict[int, list[int]] = {}
    for record, length in lengths.items():
        by_length.setdefault(length, []).append(record)
    sizes = sorted(by_length)
    while sizes:
        row, room = [], capacity
        while (at := bisect_right(sizes, room) - 1) >= 0:
            row.append(by_length[sizes[at]].pop())
            room -= sizes[at]
            if not by_length[sizes[at]]:
                del sizes[at]
        yield row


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


class _IndexMap(Sequence[Any]):
    """(dataset, sample) for each position, from two arrays."""

    def __init__(self, datasets: Any, samples: Any) -> None:
        self.datasets, self.samples = datasets, samples

    def __len__(self) -> int:
        return len(self.datasets)

    def __getitem__(self, idx: Any) -> Any:
        if isinstance(idx, slice):
            return list(zip(self.datasets[idx].tolist(), self.samples[idx].tolist()))
        return int(self.datasets[idx]), int(self.samples[idx])


class BlendedMTFDataset:
    """Blends instruction datasets by weight. A dataset may be None, and one with a weight of 0 is left out."""

    def __init__(self, weights: Sequence[float] | None, datasets: Sequence[Any]) -> None:
        self.datasets, self.num_datasets = datasets, len(datasets)
        given = [] if weights is None else list(weights)
        self.weights = given or [len(dataset.mtf_dataset) if dataset else 1 for dataset in datasets]
        in_range = all(0 <= weight < math.inf for weight in self.weights)
        if len(self.weights) != len(datasets) or not in_range or not any(self.weights):
            raise UsageError(
                f"The {len(datasets)} datasets need a weight each, from 0 up and not all 0: {self.weights}."
            )
        lengths = [
            len(dataset) if dataset and weight else 0 for dataset, weight in zip(datasets, self.weights)
        ]
        self.num_samples = sum(lengths)
        # Added one by one, since sum() rounds differently from Python 3.12 on. Reversed, so ties go to the last.
        shares = np.array(self.weights, np.float64)[::-1] / [*accumulate(self.weights)][-1]
        chosen, samples = greedy(shares, self.num_samples, lengths[::-1], first_step=0.0)
        self.dataset_index_map = _IndexMap(len(datasets) - 1 - chosen, samples)

    def __len__(self) -> int:
        return self.num_samples

    def __getitem__(self, idx: int) -> dict[str, Any]:
        dataset, sample = self.dataset_index_map[idx]
        return {"dataset_id": dataset, **self.datasets[dataset][sample]}


def _split_edges(splits_string: str, count: int) -> list[int]:
    """Megatron's older rule, except that a split with no share never gets a record."""
    try:
        shares = [*map(float, splits_string.split("," if "," in splits_string else "/")), 0.0, 0.0][:3]
    except ValueError:
        shares = [0.0]
    if not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise UsageError(f"A split is up to three numbers, such as 98,2,0, not {splits_string!r}.")
    total = [*accumulate(shares)][-1]
    edges = list(accumulate(round(share / total * count) for share in shares))
    moved = [0]
    for share, edge in zip(shares, edges):
        moved.append(max(edge - (edges[-1] - count), moved[-1]) if share else moved[-1])
    return moved


def build_blended_mtf_dataset(
    data_prefix: Sequence[str] | str,
    splits_string: str,
    seq_length: int,
    train_valid_test_num_samples: Sequence[int],
    seed: int,
    *,
    args: Any = None,
    tokenizer: Any = None,
) -> tuple[BlendedMTFDataset | None, ...]:
    """The train, valid and test blends, with None for a split that no dataset has.

    `tokenizer` is a name, or an object with `pad` and `eos`. By default it is `args.tokenizer_name_or_path`.
    """
    words = [data_prefix] if isinstance(data_prefix, str) else [str(word) for word in data_prefix]
    paths, weights = get_blend_from_list(words[0].split(",") if len(words) == 1 else words) or ([], None)
    ids = special_ids(getattr(args, "tokenizer_name_or_path", None) if tokenizer is None else tokenizer)
    pad, eos = getattr(ids, "pad", None), getattr(ids, "eos", None)
    splits: list[list[Any]] = [[], [], []]
    for path in paths:
        count = len(next(iter(get_packed_indexed_dataset(path).values())))
        ranges = pairwise(_split_edges(splits_string, count))
        for split, size, (first, last) in zip(Split, train_valid_test_num_samples, ranges):
            own = (split.name, path, np.arange(first, last), size, seq_length, pad, eos, seed)
            splits[split.value].append(DecoderPackedMTFDataset(*own, args=args) if last > first else None)
    for split, datasets in zip(Split, splits):
        if None in datasets and any(datasets):
            log.warning("%s is too small to have a %s split.", paths[datasets.index(None)], split.name)
    return tuple(
        BlendedMTFDataset(weights, each) if any(d is not None for d in each) else None for each in splits
    )
