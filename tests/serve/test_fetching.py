"""The Loader copies a batch in one call. It must give what plain reads give, and notice what they notice."""

import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest
from sample_data import texts, write_jsonl

import tokenmill as tm
from tokenmill.serve.rows import read_ranges
from tokenmill.storage import mapped
from tokenmill.storage import mapped as watch

CHANGED = "has changed since its dataset was opened"


def build(folder, seed=0, shard_tokens=400, words=40, **options):
    records = [{"text": text, "score": n % 3} for n, text in enumerate(texts(90, seed, words))]
    corpus = write_jsonl(folder.with_suffix(".jsonl"), records)
    tm.build(
        corpus, folder, tokenizer="bytes", shard_tokens=shard_tokens, keep=["score"], workers=1, **options
    )
    return folder


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = tmp_path_factory.mktemp("fetching")
    return build(root / "a", words=3, shard_tokens=60), build(root / "b", 1, format="npy")


@pytest.fixture
def plain_reads(monkeypatch):
    """Counts the ranges that are read one by one."""
    counts = []
    monkeypatch.setattr(
        "tokenmill.serve.rows.read_ranges",
        lambda out, reads: (counts.append(len(reads)), read_ranges(out, reads)),
    )
    return counts


def assert_serves_the_mix(mix, batch_size, served):
    for step, batch in enumerate(served):
        for row, position in enumerate(range(step * batch_size, min((step + 1) * batch_size, len(mix)))):
            for key, expected in mix[position].items():
                assert np.array_equal(batch[key][row], expected), (position, key)


@pytest.mark.parametrize("seed", range(20))
def test_fetched_batches_equal_plain_reads(seed, datasets, plain_reads):
    rng = random.Random(seed)
    sources = [
        tm.Source(path, where=where, weight=rng.randint(1, 3), max_epochs=1000)
        for path in datasets
        for where in rng.sample([None, "score > 0", "score = 1"], 2)
    ]
    options = rng.choice([{}, {"boundaries": True}, {"pack": "fit"}, {"pack": "fit", "align": 4}])
    seq_len, batch_size = rng.choice([4, 32, 128]), rng.choice([1, 7, 600])
    mix = tm.Mix(sources, seq_len, samples=batch_size + 40, shuffle=rng.choice(["full", False]), **options)
    served = list(tm.Loader(mix, batch_size, drop_last=False))
    assert not plain_reads
    assert_serves_the_mix(mix, batch_size, served)
    assert plain_reads


@pytest.mark.parametrize("obstacle", ["forbidden", "refused later", "too many files"])
def test_plain_reads_take_over_where_the_kernel_does_not_copy(obstacle, datasets, monkeypatch, plain_reads):
    if obstacle == "too many files":
        monkeypatch.setattr(mapped, "_MOST_MAPS", 3)
    else:
        monkeypatch.setattr(mapped, "_readv", lambda *_: -1)
        if obstacle == "refused later":
            monkeypatch.setattr(mapped, "_kernel_copies", lambda: True)
    mix = tm.Mix(list(datasets), 32, samples=40)
    served = list(tm.Loader(mix, 8))
    assert len(plain_reads) == 5
    assert_serves_the_mix(mix, 8, served)


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(b"\1\0" * 8)


def replace(path):
    path.with_name("new").write_bytes(bytes(path.stat().st_size))
    os.replace(path.with_name("new"), path)


def trusting(folder):
    """A loader's batches, each of which reads every one of many shards, after two of them."""
    mix = tm.Mix(folder, 32, epochs=50, shuffle=False)
    batches = iter(tm.Loader(mix, len(mix) // 50, prefetch=0))
    next(batches), next(batches)
    return batches


@pytest.mark.parametrize("change", [overwrite, replace, os.remove, lambda path: os.truncate(path, 10)])
def test_one_changed_shard_of_many_stops_the_next_batch(tmp_path, change):
    batches = trusting(folder := build(tmp_path / "a"))
    change(folder / "train_00011.bin")
    with pytest.raises(tm.TokenmillError, match=f"train_00011.bin {CHANGED}"):
        next(batches)


def test_a_change_that_linux_does_not_report_is_found_when_the_trust_ends(tmp_path, monkeypatch):
    # A write through a link in another folder is as silent as one from another machine.
    os.link((folder := build(tmp_path / "a")) / "train_00011.bin", tmp_path / "link")
    batches, later = trusting(folder), time.monotonic() + watch._TRUSTED_SECONDS + 1
    overwrite(tmp_path / "link")
    monkeypatch.setattr("tokenmill.storage.mapped.time.monotonic", lambda: later + 60)
    with pytest.raises(tm.TokenmillError, match=CHANGED):
        next(batches)


def test_the_maps_go_with_the_pass(tmp_path):
    def maps():
        with open("/proc/self/maps") as file:
            return sum(str(tmp_path) in line and ".bin" in line for line in file)

    batches = trusting(build(tmp_path / "a"))
    assert maps() > 8
    batches.close()
    assert maps() == 0


RACE = """
import os, sys, threading, numpy as np, tokenmill as tm
path = sys.argv[1]
for attempt in range(30):
    np.ones(1 << 20, "<u2").tofile(path)
    batches = iter(tm.Loader(tm.Mix(tm.Source(path, dtype="uint16"), 2048, epochs=1e5), 256))
    next(batches)
    (cutter := threading.Timer(attempt / 10_000, os.truncate, (path, 100))).start()
    try:
        for batch in batches:
            assert batch["input_ids"].all()
    except tm.TokenmillError as error:
        print(error)
    cutter.join()
"""


def test_a_shard_cut_short_in_the_middle_of_a_read_never_kills_the_process(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", RACE, tmp_path / "a.bin"], text=True)
    assert printed.count(CHANGED) == 30
