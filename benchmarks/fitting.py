"""pack="fit": how full its rows are, how soon it starts, and its rate beside windows with boundaries."""

import os
import shutil
import statistics
import sys
from pathlib import Path

import msgspec
import numpy as np

import tokenmill as tm
from benchmarks.harness import TOKENMILL, Bench, call, spread, table
from tokenmill.core.paths import MANIFEST
from tokenmill.core.schema import Accounts, File
from tokenmill.shards.manifest import fingerprint

_LENGTHS, _DOCUMENTS, _SHARD = (2048, 8192), 10**7, 10**6
_RATE = """
import itertools, sys, time, tokenmill as tm
options = {"pack": "fit"} if sys.argv[3] == "fit" else {"boundaries": True}
batches = iter(tm.Loader(tm.Mix(sys.argv[1], int(sys.argv[2]), samples=10**7, **options), 32))
sum(1 for _ in itertools.islice(batches, 200))
started = time.process_time()
print(sum(32 for _ in itertools.islice(batches, 1500)) / (time.process_time() - started))
"""
_START = """
import sys, time
from tokenmill import Loader, Mix
started, cpu = time.perf_counter(), time.process_time()
next(iter(Loader(Mix(sys.argv[1], int(sys.argv[2]), pack="fit"), 32)))
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
print(time.perf_counter() - started, time.process_time() - cpu, peak)
"""


def _made_up(folder: Path, lengths: np.ndarray) -> Path:
    """A dataset whose lengths are drawn from the given ones. Packing reads no token, so its shards are holes."""
    out, rng, replace = folder / "many", np.random.default_rng(0), msgspec.structs.replace
    (folder / "one.jsonl").write_text('{"text": "a"}\n')
    built = tm.build(
        folder / "one.jsonl", out, tokenizer="bytes", format="nanogpt", quiet=True, overwrite=True
    )
    [first], width, shards = built.manifest.shards, np.dtype(built.contents.dtype).itemsize, []
    for number in range(_DOCUMENTS // _SHARD):
        ends = rng.choice(lengths, _SHARD).cumsum()
        ends.tofile(out / f"{number}.ends")
        with open(out / f"{number}.bin", "wb") as file:
            file.truncate(int(ends[-1]) * width)
        files = {
            role: File(name, (out / name).stat().st_size, f"{number:016x}")
            for role, name in (("ends", f"{number}.ends"), ("tokens", f"{number}.bin"))
        }
        shards.append(replace(first, documents=_SHARD, tokens=int(ends[-1]), files=first.files | files))
    records = Accounts(_DOCUMENTS, _DOCUMENTS)
    manifest = replace(built.manifest, shards=shards, fingerprint=fingerprint(shards), records=records)
    (out / MANIFEST).write_bytes(manifest.dump())
    return out


def _numbers(script: str, *arguments: object) -> list[float]:
    return [float(word) for word in call([sys.executable, "-c", script, *arguments]).split()]


def fit(bench: Bench) -> None:
    prose, lists = bench.scratch / "fitted-prose", bench.scratch / "fitted-lists"
    os.environ["TOKENMILL_CACHE"] = str(lists)
    call([*TOKENMILL, "build", bench.corpora / "prose.jsonl", "-o", prose, "--tokenizer=gpt2"])
    rows = []
    for length in _LENGTHS:
        fill = tm.Mix(prose, length, pack="fit").summary()["sources"][0]["fill"]
        rates = [
            [_numbers(_RATE, prose, length, way)[0] for way in ("fit", "windows")]
            for _ in range(bench.rounds)
        ]
        medians = (f"{statistics.median(own):,.0f}" for own in zip(*rates))
        rows.append((f"{length:,}", f"{fill:.2%}", *medians, spread([fit / peer for fit, peer in rates])))
    header = ("seq_len", "Fill", 'pack="fit"', "boundaries=True", "Ratio")
    table("Serving the prose in fitted rows, samples a CPU second", header, rows)
    many, rows = _made_up(bench.scratch, np.concatenate(list(tm.open(prose).lengths()))), []
    for length in _LENGTHS:
        rounds = []
        for _ in range(bench.rounds):
            shutil.rmtree(lists)
            rounds.append([*_numbers(_START, many, length), _numbers(_START, many, length)[0]])
        first, cpu, peak, again = zip(*rounds)
        rows.append((f"{length:,}", spread(first), spread(cpu), spread(again), f"{max(peak):.0f}"))
    header = ("seq_len", "First time, s", "Its CPU s", "Again, s", "Peak MB")
    table(f"The first fitted batch of {_DOCUMENTS:,} documents with the prose's lengths", header, rows)
