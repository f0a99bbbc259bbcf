"""The drop-in classes and commands, against Megatron-Core and against a plain build."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.harness import TOKENMILL, Bench, compared, table
from tests.megatron_core import megatron
from tokenmill.compat import megatron as ours
from tokenmill.compat.megatron.blended import greedy
from tokenmill.compat.mindspeed import BlendedMTFDataset

_EOD = 50256
_EOD_OPTIONS = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")


def _race(rounds: int, *works: Callable[[], object]) -> list[float]:
    """Each one's median CPU seconds. They take turns."""
    seconds: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for times, work in zip(seconds, works):
            started = time.process_time()
            work()
            times.append(time.process_time() - started)
    return [statistics.median(times) for times in seconds]


def _row(name: str, own: float, other: float) -> list[str]:
    return [name, f"{own:.3f}", f"{other:.3f}", f"{other / own:.1f}x"]


def _config(side: Any, **options: Any) -> Any:
    tokenizer = SimpleNamespace(vocab_size=_EOD + 1, eod=_EOD, eos=_EOD, unique_identifiers={})
    usual = dict.fromkeys((*_EOD_OPTIONS, "create_attention_mask"), False)
    return side.GPTDatasetConfig(1234, 2048, tokenizer=tokenizer, **usual | options)


def indices(bench: Bench, documents: int = 10**7, samples: int = 10**8) -> None:
    rng = np.random.default_rng(0)
    low = SimpleNamespace(sequence_lengths=rng.integers(1, 1328, documents, dtype=np.int32))
    ids, weights = np.arange(documents, dtype=np.int32), rng.dirichlet(np.ones(32))
    # With no blend in the configuration, neither side writes a cache.
    builds = [
        partial(side.GPTDataset, low, None, ids, None, side.Split.train, _config(side))
        for side in (ours, megatron("gpt_dataset"))
    ]

    def blend() -> None:
        arrays = np.zeros(samples, np.int16), np.zeros(samples, np.int64)
        megatron("helpers").build_blending_indices(*arrays, weights, len(weights), samples, False)

    greedy(weights, 10**4, None, 1.0)  # compiled once for an installation
    blends = partial(greedy, weights, samples, None, 1.0), blend
    rows = [
        _row(f"{documents:,} documents", *_race(min(bench.rounds, 3), *builds)),
        _row(f"a blend of {samples:,} samples over 32 sources", *_race(min(bench.rounds, 3), *blends)),
    ]
    table("Building Megatron's indices, CPU seconds", ["work", "tokenmill", "Megatron-Core", "speed"], rows)


def items(bench: Bench, count: int = 4000) -> None:
    rng, prefix = np.random.default_rng(0), str(bench.scratch / "items")
    lengths = rng.integers(1, 1328, 4 * count)
    tokens = rng.integers(_EOD, size=lengths.sum(), dtype=np.uint16)
    tokens[lengths.cumsum() - 1] = _EOD
    builder = ours.IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    builder.add_document(tokens, lengths.tolist())
    builder.finalize(f"{prefix}.idx")

    def read(dataset: Any, count: int) -> None:
        for number in range(count):
            dataset[number]

    rows, eod, mask = [], dict.fromkeys(_EOD_OPTIONS, True), {"create_attention_mask": True}
    for name, options, taken in (
        ("none", {}, count),
        ("a causal mask", mask, count),
        ("the three end-of-document options", eod, count),
        ("those, and the mask", eod | mask, count // 100),
        ("inter_document_masking", {"inter_document_masking": True}, count),
    ):
        reads = []
        for side in (ours, megatron("gpt_dataset")):
            config = _config(side, blend=([prefix], None), split="1", **options)
            low, ids = side.IndexedDataset(prefix), np.arange(len(lengths), dtype=np.int32)
            reads.append(
                partial(read, side.GPTDataset(low, prefix, ids, count, side.Split.train, config), taken)
            )
        own, other = _race(bench.rounds, *reads)
        rows.append([name, f"{taken / own:,.0f}", f"{taken / other:,.0f}", f"{other / own:.1f}x"])
    table("Items of 2,048 tokens a CPU second", ["options", "tokenmill", "Megatron-Core", "speed"], rows)


def _looped(weights: list[int], lengths: list[int]) -> list[tuple[int, int]]:
    """MindSpeed-LLM's order, in plain Python as it is there."""
    shares, drawn, order = [weight / sum(weights) for weight in weights], [0] * len(weights), []
    for step in range(sum(lengths)):
        best, largest = 0, -np.inf
        for number, share in enumerate(shares):
            if drawn[number] < lengths[number] and (behind := share * step - drawn[number]) >= largest:
                best, largest = number, behind
        order.append((best, drawn[best]))
        drawn[best] += 1
    return order


def mtf(bench: Bench, samples: int = 10**6) -> None:
    rows = []
    for count in (8, 32):
        weights, lengths = list(range(1, count + 1)), [samples // count] * count
        own = partial(BlendedMTFDataset, weights, [range(length) for length in lengths])
        other = partial(_looped, weights, lengths)
        found = own().dataset_index_map
        assert all(tuple(found[97 * at]) == entry for at, entry in enumerate(other()[::97]))
        rows.append(_row(f"{samples:,} samples, {count} datasets", *_race(min(bench.rounds, 3), own, other)))
    table("BlendedMTFDataset's map, CPU seconds", ["work", "tokenmill", "a Python loop", "speed"], rows)


def preprocess(bench: Bench) -> None:
    rows = []
    for name, corpus in (
        ("prose", bench.corpora / "prose.jsonl"),
        ("code", bench.corpora / "code.jsonl"),
    ):
        flags = ["--input", corpus, "--output-prefix", bench.out / "pair", "--workers", 2, "--append-eod"]
        flags += ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", bench.gpt2.parent]
        commands = {
            "preprocess": [*TOKENMILL, "preprocess", "megatron", *flags],
            "build": bench.build(corpus, "--workers", 2, tokenizer=bench.gpt2),
        }
        own, plain = bench.laps(commands).values()
        rows.append([name, *compared(plain, own)])
    table("preprocess beside a plain build", ["Corpus", "build, s", "preprocess megatron, s", "Ratio"], rows)
