"""Serving, beside Megatron-Core's loader and nanoGPT's."""

import statistics
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

import tokenmill as tm
from benchmarks.harness import TOKENMILL, Bench, call, ratios, table

# What is compared, our side, and the other.
_PAIRS = [
    ("Tensors, to Megatron-Core", "ours", "megatron"),
    ("With boundaries, to Megatron-Core's end-of-document options", "ours+boundaries", "megatron+boundaries"),
    ("Tensors, to nanoGPT's get_batch", "ours", "nanogpt"),
    ("Arrays, to one NumPy gather and two casts", "arrays", "limit"),
    ("The prose in over 5,000 shards, to the same in one", "many", "one"),
]
_SCALE = """
import os, resource, sys, time, tokenmill as tm
from tokenmill import Loader, Mix
path, sources, samples = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
started = time.perf_counter()
mix = Mix([tm.Source(path, n + 1, str(n)) for n in range(sources)], 2048, samples=samples + 32_000, max_epochs=1e9)
ready = time.perf_counter()
batches = iter(Loader(mix, 32, start=samples))
next(batches)
first = time.perf_counter()
assert sum(1 for _ in batches) == 999
# The peak includes the mapped pages of the shards, which are the page cache and not the process's own.
status = open("/proc/self/status").read()
peak, own = (int(status.split(name)[1].split()[0]) * 1024 / 1e6 for name in ("VmHWM:", "RssAnon:"))
print(f"{ready - started:.2f} {first - ready:.3f} {peak:.0f} {own:.0f}")
"""
_VIEW = """
import itertools, sys, time, tokenmill as tm
path, where, boundaries = sys.argv[1], sys.argv[2] or None, sys.argv[3] == "True"
mix = tm.Mix(tm.Source(path, where=where), 2048, samples=10**7, boundaries=boundaries)
batches = iter(tm.Loader(mix, 32))
sum(1 for _ in itertools.islice(batches, 200))
started = time.process_time()
print(sum(32 for _ in itertools.islice(batches, 3000)) / (time.process_time() - started))
"""
_CELLS = """
import sys, time, tokenmill as tm
started = time.perf_counter()
summary = tm.Mix(tm.Source(sys.argv[1], by="cell", alpha=0.3), 128, tokens="1B").summary()
print(len(summary["sources"]), f"{time.perf_counter() - started:.2f}")
"""


def _dataset(bench: Bench, name: str) -> Path:
    out = bench.scratch / f"served-{name}"
    call(
        [
            *TOKENMILL,
            "build",
            bench.corpora / f"{name}.jsonl",
            "-o",
            out,
            "--tokenizer=gpt2",
            "--shard-tokens=all",
        ]
    )
    return out


def rates(bench: Bench) -> None:
    prose = _dataset(bench, "prose")
    call([*TOKENMILL, "convert", prose, "-o", f"{prose}-many", "--shard-tokens=12000"])
    assert len(tm.open(f"{prose}-many")._split.shards) > 5000
    arguments = [prose, _dataset(bench, "code"), bench.scratch / "indices"]
    rate: dict[str, list[float]] = {who: [] for _, *sides in _PAIRS for who in sides}
    for _ in range(bench.rounds):
        for who, found in rate.items():
            found.append(
                float(call([sys.executable, "-m", "benchmarks.peers.serving", who, *arguments]).split()[-1])
            )
    rows = [
        (
            name,
            f"{statistics.median(rate[ours]):,.0f}",
            f"{statistics.median(rate[other]):,.0f}",
            ratios(rate[ours], rate[other]),
        )
        for name, ours, other in _PAIRS
    ]
    table(
        "Serving on one core, in samples a CPU second",
        ("Comparison", "tokenmill", "The other", "Ratio"),
        rows,
    )


def scale(bench: Bench) -> None:
    path, cases = _dataset(bench, "prose"), [(2, 10**6), (2, 10**7), (2, 10**10), (3000, 10**10)]
    rows = [
        (f"{n:,}", f"{at:,}", *call([sys.executable, "-c", _SCALE, path, n, at]).decode().split())
        for n, at in cases
    ]
    header = ("Sources", "Resumed at sample", "Making the mix, s", "First batch, s", "Peak MB", "Own MB")
    table("Serving at scale, with at most 1,024 open files", header, rows)


def views(bench: Bench) -> None:
    path, rng = _dataset(bench, "prose"), np.random.default_rng(0)
    count = len(dataset := tm.open(path))
    if "chosen" not in dataset.columns:
        tm.annotate(
            path, pa.table({"chosen": rng.random(count) < 0.5, "cell": rng.integers(500, size=count)})
        )
    rows = []
    for boundaries in (False, True):
        rounds = [
            [float(call([sys.executable, "-c", _VIEW, path, where, boundaries])) for where in ("", "chosen")]
            for _ in range(bench.rounds)
        ]
        plain, view = zip(*rounds)
        medians = (f"{statistics.median(each):,.0f}" for each in (plain, view))
        rows.append((str(boundaries), *medians, ratios(view, plain)))
    header = ("Boundaries", "Whole dataset", "View", "Ratio")
    table("Serving a random half of the documents, in samples a CPU second", header, rows)
    opened = call([sys.executable, "-c", _CELLS, path]).decode().split()
    table("A mix of cells", ("Documents", "Cells", "Mix and summary, s"), [(f"{count:,}", *opened)])
