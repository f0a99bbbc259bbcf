"""Serving, beside Megatron-Core's loader and nanoGPT's."""

import statistics
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

import tokenmill as tm
from benchmarks.harness import TOKENMILL, Bench, call, table

_LOADERS = {
    "ours": "tokenmill",
    "megatron": "Megatron-Core",
    "nanogpt": "nanoGPT's get_batch",
    "limit": "one NumPy gather and two casts",
    "ours+boundaries": "tokenmill, boundaries=True",
    "megatron+boundaries": "Megatron-Core, end-of-document options on",
}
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
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
print(f"{ready - started:.2f} {first - ready:.3f} {peak:.0f}")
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
    arguments = [_dataset(bench, "prose"), _dataset(bench, "code"), bench.scratch / "indices"]
    command = [sys.executable, "-m", "benchmarks.peers.serving"]
    rounds = [
        [float(call([*command, who, *arguments]).split()[-1]) for who in _LOADERS]
        for _ in range(bench.rounds)
    ]
    rate = dict(zip(_LOADERS, map(statistics.median, zip(*rounds))))
    rows = [
        (name, f"{rate[who]:,.0f}", f"{rate['ours+boundaries' if '+' in who else 'ours'] / rate[who]:.2f}")
        for who, name in _LOADERS.items()
    ]
    table("Serving on one core", ("Loader", "Samples a second", "tokenmill's ratio"), rows)


def scale(bench: Bench) -> None:
    path, cases = _dataset(bench, "prose"), [(2, 10**6), (2, 10**7), (2, 10**10), (3000, 10**10)]
    rows = [
        (f"{n:,}", f"{at:,}", *call([sys.executable, "-c", _SCALE, path, n, at]).decode().split())
        for n, at in cases
    ]
    header = ("Sources", "Resumed at sample", "Making the mix, s", "First batch, s", "Peak MB")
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
        plain, view = map(statistics.median, zip(*rounds))
        rows.append((str(boundaries), f"{plain:,.0f}", f"{view:,.0f}", f"{view / plain:.2f}"))
    header = ("Boundaries", "Whole dataset", "View", "Ratio")
    table("Serving a random half of the documents, in samples a CPU second", header, rows)
    opened = call([sys.executable, "-c", _CELLS, path]).decode().split()
    table("A mix of cells", ("Documents", "Cells", "Mix and summary, s"), [(f"{count:,}", *opened)])
