"""MindSpeed-LLM's FSDP2 pretraining provider: raw files in, blended GPT datasets out.

Every rank calls it. A lease in the output folder makes one rank convert on each disk, shared or not, while the
others wait, so there is no barrier to time out and nothing to probe.
"""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokenmill.compat.megatron.blended import BlendedMegatronDatasetBuilder
from tokenmill.compat.megatron.config import GPTDatasetConfig, SpecialIds, normalize
from tokenmill.compat.megatron.gpt import GPTDataset, MockGPTDataset
from tokenmill.compat.megatron.indexed import IndexedDataset
from tokenmill.compat.mindspeed.datasets import argument
from tokenmill.compat.mindspeed.preprocess import PRETRAINING, raw_files
from tokenmill.compat.preprocess import write_pairs
from tokenmill.core.arrays import Array
from tokenmill.core.schema import digest
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.options import RunOptions, parse
from tokenmill.pipeline.executors import process
from tokenmill.serve.ranks import find_launch
from tokenmill.tokenizer import Tokenizer, resolve


class _Renamed(GPTDataset):
    def arrays(self, idx: int | None) -> dict[str, Array]:
        item = super().arrays(idx)
        item["input_ids"] = ids = item.pop("tokens")
        if self.config.reset_attention_mask:
            ends = np.flatnonzero(ids == self.config.tokenizer.eod) + 1
            item["actual_seq_len"] = np.union1d(ends, [len(ids)])
        return item


class _RenamedMock(_Renamed, MockGPTDataset):
    pass


def _setting(name: str, default: Any, *groups: Any) -> Any:
    """The value from the first group of arguments that has one."""
    values = (argument(group, name) for group in groups)
    return next((value for value in values if value is not None), default)


def _blend(dataset: Any) -> tuple[list[str], list[float] | None]:
    given = dataset.get("file_name") if isinstance(dataset, Mapping) else dataset
    words = given if isinstance(given, list | tuple) else str(given or "").split(",")
    words = [word for each in words if (word := str(each).strip(" '\""))]

    def is_weight(word: str) -> bool:
        try:
            return math.isfinite(float(word)) and not os.path.exists(word) and not IndexedDataset.exists(word)
        except ValueError:
            return False

    weighted = [is_weight(word) for word in words]
    if not any(weighted):
        return words, None
    if weighted != [True, False] * (len(words) // 2):
        raise UsageError(f"{words} has weights for only some paths. Give one before each path, or none.")
    return words[1::2], [float(word) for word in words[::2]]


def _output_prefix(path: str, paths: Sequence[str], chosen: str | None) -> str:
    def plain(each: str) -> str:
        each = os.path.abspath(each)
        name = os.path.basename(each)
        stem = name if os.path.isdir(each) else os.path.splitext(name)[0]
        if chosen:
            return f"{chosen}_{stem}" if len(paths) > 1 else chosen
        return os.path.join(each if os.path.isdir(each) else os.path.dirname(each), stem)

    clashes = {os.path.abspath(other) for other in paths if plain(other) == plain(path)}
    return plain(path) + (f"_{digest(path)[:8]}" if len(clashes) > 1 else "")


def _converted(path: str, paths: Sequence[str], tokenizer: Tokenizer, data_args: Any) -> str:
    key = _setting("text_key", "text", argument(data_args, "dataset"), data_args)
    if IndexedDataset.exists(path):  # first, since the index cache is a folder of the same name
        return path
    if not os.path.exists(path):
        if IndexedDataset.exists(prefix := f"{path}_{key}_document"):
            return prefix
        raise TokenmillError(f"{path} is neither a raw file or folder, nor the prefix of a .bin and .idx.")
    prefix = _output_prefix(path, paths, argument(data_args, "output_prefix") or None)
    flags = {"handler_name": PRETRAINING, "append_eod": True, "seq_length": None, "pad_to_multiple_of": 1}
    flags |= {"project": "mindspeed", "output_prefix": prefix, "json_keys": [key]}
    options = parse(RunOptions, {"workers": argument(data_args, "workers"), "update": True})
    return process.call(write_pairs, raw_files(path), flags, tokenizer, options)["prefixes"][0]


def _data_parallel_size(training_args: Any) -> int:
    launch = find_launch()
    if (size := _setting("data_parallel_size", launch.size, training_args)) is None:
        raise UsageError(f"{launch.evidence}, so set training_args.data_parallel_size.")
    return int(size)


def train_valid_test_datasets_provider(
    model_args: Any, data_args: Any, training_args: Any
) -> tuple[Any, ...]:
    """The train, valid and test datasets. No argument is changed, so it can be called again.

    The run is `max_steps` long, or else `num_train_epochs`; the other splits are one pass each. With tensor or
    context parallelism, set `training_args.data_parallel_size`, which is otherwise the job's processes.
    """
    name = _setting("tokenizer_model", None, data_args, model_args)
    name = name or argument(model_args, "model_name_or_path")
    length = argument(data_args, "cutoff_len")
    steps, epochs = (_setting(key, 0, training_args) for key in ("max_steps", "num_train_epochs"))
    if not name or not length or max(steps, epochs) <= 0:
        raise UsageError(
            "The provider needs model_name_or_path, cutoff_len, and max_steps or num_train_epochs above 0."
        )
    tokenizer = resolve(os.fspath(name)).as_transformers_loads()
    if tokenizer.eos_id is None:
        raise TokenmillError(f"Tokenizer {name} does not say what its EOS is. Set its eos_token.")
    paths, weights = _blend(argument(data_args, "dataset"))
    prefixes = [_converted(path, paths, tokenizer, data_args) for path in paths]
    config = GPTDatasetConfig(
        random_seed=_setting("seed", 42, training_args),
        sequence_length=length,
        blend=(prefixes, weights) if prefixes else None,
        split=_setting("split", "100,0,0", data_args),
        path_to_cache=argument(data_args, "data_cache_path"),
        tokenizer=SpecialIds(tokenizer.max_id + 1, tokenizer.eos_id, tokenizer.eos_id, tokenizer.pad_id),
        reset_position_ids=False,
        eod_mask_loss=False,
        reset_attention_mask=bool(_setting("reset_attention_mask", False, data_args)),
        create_attention_mask=bool(_setting("create_attention_mask_in_dataloader", False, data_args)),
    )
    batch = _setting("per_device_train_batch_size", 1, training_args)
    batch *= _setting("gradient_accumulation_steps", 1, training_args)
    batch *= _data_parallel_size(training_args)
    kind = _RenamedMock if config.mock else _Renamed
    lengths = [kind.build_low_level_dataset(prefix, config).sequence_lengths for prefix in prefixes or [""]]
    built = []
    for number, part in enumerate(config.split_matrix or []):
        low, high = part or (0, 0)
        tokens = [int(each[round(low * len(each)) : round(high * len(each))].sum()) for each in lengths]
        counts = [max(count - 1, 0) // length for count in tokens]
        size = sum(counts)
        if number == 0:  # Only the training split takes its length from the run.
            size = batch * (steps if steps > 0 else math.ceil(epochs * size / batch))
        if part and not all(counts):
            raise TokenmillError(
                f"{(paths or ['The mock data'])[counts.index(0)]} is too short in split {number} of {config.split} "
                f"for one sample of {length:,}. Change `split`, or lower cutoff_len."
            )
        # Without weights the original stops at one epoch, so a longer run is weighted by length instead.
        if prefixes and not weights:
            repeats = len(prefixes) > 1 and size > sum(counts)
            config.blend = prefixes, normalize(counts).tolist() if repeats else None
        builder = BlendedMegatronDatasetBuilder(kind, [size] * 3, lambda: True, config)
        built.append(builder.build_split(number))
    return tuple(built)
