"""A batch holds the tokens that its trace names, and a shard that changes under it is an error."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
from sample_data import texts, write_jsonl

import tokenmill as tm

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


def traced_ids(mix, opened, position, align):
    """A row's inputs, from its documents alone."""
    ids = []
    for span in mix.trace(position):
        ids += opened[span.source][span.document][span.start : span.stop].tolist()
        ids += [mix.pad_id] * (-len(ids) % align)
    return (ids + [mix.pad_id] * mix.seq_len)[: mix.seq_len]


@pytest.mark.parametrize("seed", range(20))
def test_batches_hold_the_documents_of_their_trace(seed, datasets):
    rng = random.Random(seed)
    sources = [
        tm.Source(path, where=where, weight=rng.randint(1, 3), max_epochs=1000)
        for path in datasets
        for where in rng.sample([None, "score > 0", "score = 1"], 2)
    ]
    options = rng.choice([{}, {"boundaries": True}, {"pack": "fit"}, {"pack": "fit", "align": 4}])
    seq_len, batch_size = rng.choice([4, 32, 128]), rng.choice([1, 7, 60])
    mix = tm.Mix(sources, seq_len, samples=batch_size + 40, shuffle=rng.choice(["full", False]), **options)
    opened = [tm.open(s.path).where(*s.where) if s.where else tm.open(s.path) for s in mix.sources]
    served = list(tm.Loader(mix, batch_size, drop_last=False))
    for position in range(len(mix)):
        batch, row = served[position // batch_size], position % batch_size
        assert batch["input_ids"][row].tolist() == traced_ids(mix, opened, position, options.get("align", 1))
        for key, expected in mix[position].items():
            assert np.array_equal(batch[key][row], expected), (position, key)


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(b"\1\0" * 8)


def replace(path):
    path.with_name("new").write_bytes(bytes(path.stat().st_size))
    os.replace(path.with_name("new"), path)


def under_way(folder):
    """A loader's batches, each of which reads every one of many shards, after two of them."""
    mix = tm.Mix(folder, 32, epochs=50, shuffle=False)
    batches = iter(tm.Loader(mix, len(mix) // 50, prefetch=0))
    next(batches), next(batches)
    return batches


@pytest.mark.parametrize("change", [overwrite, replace, os.remove, lambda path: os.truncate(path, 10)])
def test_one_changed_shard_of_many_stops_the_next_batch(tmp_path, change):
    batches = under_way(folder := build(tmp_path / "a"))
    change(folder / "train_00011.bin")
    with pytest.raises(tm.TokenmillError, match=f"train_00011.bin {CHANGED}"):
        next(batches)


def test_a_write_through_a_link_in_another_folder_stops_the_next_batch(tmp_path):
    os.link((folder := build(tmp_path / "a")) / "train_00011.bin", tmp_path / "link")
    batches = under_way(folder)
    overwrite(tmp_path / "link")
    with pytest.raises(tm.TokenmillError, match=CHANGED):
        next(batches)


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
