"""Serving, beside Megatron-Core's loader and nanoGPT's."""

import statistics
import sys
from pathlib import Path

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
