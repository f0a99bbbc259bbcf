"""The second stage, with sizes so small that every build has many groups, buckets and chunks."""

import json
import random

import numpy as np
import pytest
import xxhash
from fault_injection import command
from read_back import documents, published
from run_command import run
from sample_data import texts, write_jsonl

import tokenmill as tm
from tokenmill.builder.arrange import candidates, groups, select, shuffle
from tokenmill.core.arrays import ranks
from tokenmill.pipeline.stretches import SizeLimit

EVERYTHING = [
    "--where",
    "score>0",
    "--filter",
    "builtins:bool",
    "--sample",
    "0.9",
    "--dedup",
    "--shuffle",
    "--seed",
    "3",
]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(candidates, "KEY_DOCUMENTS", SizeLimit(1, 17, 17))
    monkeypatch.setattr(select, "HELD_TOKENS", SizeLimit(1, 1500, 1500))
    monkeypatch.setattr(groups, "_BATCH_TOKENS", 200)
    monkeypatch.setattr("os.fsync", lambda number: None)


def build(source, out, *options, workers=1, **more):
    result = run(*command(source, out, "--workers", workers, "--json", *options, **more))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def splits(out):
    return [documents(tm.open(out, split=split)) for split in ("train", "val")]


def shard_sizes(out):
    shards = json.loads((out / "tokenmill.json").read_text())["shards"]
    return [shard["tokens"] for shard in shards if shard.get("split", "train") == "train"]


def tokens(found):
    return sum(len(text) + 1 for text in found)


def corpus(count, seed=0):
    rng, pool = random.Random(seed), texts(count, seed, words=12)
    return [{"text": rng.choice(pool), "score": rng.randrange(5)} for _ in range(count)]


def rank(text, seed, purpose):
    key = np.frombuffer(xxhash.xxh3_128_digest(text.encode()), "<u8")
    return int(ranks(key[None], seed, purpose)[0]) / 2**64


def twin(rows, seed, where, sample, dedup, val, max_tokens, **_):
    """The training and validation texts, in input order."""
    found = [row["text"] for row in rows if not where or row["score"] > 0]
    found = [text for text in found if rank(text, seed, "sample") <= (sample or 1)]
    held = {text for text in found if isinstance(val, float) and rank(text, seed, "val") <= val}
    wanted = val if isinstance(val, int) else 0
    read, room = [], (max_tokens or 10**9) + wanted
    for text in dict.fromkeys(found) if dedup else found:
        if (room := room - (0 if text in held else tokens([text]))) < 0:
            break
        read.append(text)
    for text in sorted(set(read), key=lambda text: rank(text, seed, "val")):
        if wanted > 0:
            held.add(text)
            wanted -= tokens([text]) * read.count(text)
    return [text for text in read if text not in held], [text for text in read if text in held]


@pytest.mark.parametrize("seed", range(30))
def test_any_options_agree_with_a_plain_twin(tmp_path, seed):
    rng, rows, out = random.Random(seed), corpus(200, seed), tmp_path / "out"
    choices = {
        "where": [None, "score > 0"],
        "sample": [None, 0.8],
        "dedup": [False, True],
        "val": [None, 0.3, 400],
        "max_tokens": [None, 900, 2500],
        "shuffle": [False, True],
        "shard_tokens": [60, 700, "all"],
    }
    options = {name: rng.choice(values) for name, values in choices.items()}
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    tm.build(source, out, tokenizer="bytes", piece_size="2KiB", workers=1, seed=seed, **options)
    found = splits(out) if options["val"] else [documents(tm.open(out)), []]
    order = sorted if options["shuffle"] else list
    assert list(map(order, found)) == list(map(order, twin(rows, seed, **options)))
    sizes, limit = [], 10**9 if options["shard_tokens"] == "all" else options["shard_tokens"]
    for text in found[0]:
        if not sizes or sizes[-1] + tokens([text]) > limit:
            sizes.append(0)
        sizes[-1] += tokens([text])
    assert shard_sizes(out) == sizes
    records = json.loads((out / "tokenmill.json").read_text())["records"]
    assert records["read"] - sum(records["dropped"].values()) == records["written"] == sum(map(len, found))
    train = tm.open(out, split="train")
    assert [rows[train.origin(n)[1] - 1]["text"] for n in range(len(train))] == found[0]


@pytest.mark.parametrize("budget", [999, 1000, 1001, 2000])
def test_a_budget_is_exact_and_stops_reading(tmp_path, budget):
    write_jsonl(tmp_path / "in/a.jsonl", [f"{n:099}" for n in range(10)])
    write_jsonl(tmp_path / "in/b.jsonl", [f"{n:099}" for n in range(10, 200)])
    (tmp_path / "in/c.jsonl").write_text("never read\n")
    for workers in (1, 3):
        build(tmp_path / "in", tmp_path / str(workers), "--max-tokens", budget, workers=workers)
    assert documents(tm.open(tmp_path / "1")) == [f"{n:099}" for n in range(budget // 100)]
    assert published(tmp_path / "1") == published(tmp_path / "3")


def test_the_estimate_under_a_budget_counts_validation_too(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", texts(100))
    for val in (1000, 0.5):
        result = run(*command(source, tmp_path / "out", "--max-tokens", 1000, "--val", val, "--dry-run"))
        assert "tokens 2k" in " ".join(result.stdout.split())


@pytest.mark.parametrize("val", [0.2, 500])
def test_every_option_gives_the_same_bytes_for_any_worker_count(tmp_path, val):
    source = write_jsonl(tmp_path / "in.jsonl", corpus(600))
    options = [*EVERYTHING, "--val", val, "--max-tokens", 5000, "--shard-tokens", 900]
    for workers in (1, 2, 5):
        build(source, tmp_path / str(workers), *options, workers=workers)
    assert published(tmp_path / "1") == published(tmp_path / "2") == published(tmp_path / "5")


def test_finished_tasks_are_kept(tmp_path, monkeypatch):
    source, out = write_jsonl(tmp_path / "in.jsonl", texts(60)), tmp_path / "out"
    scatter, calls = shuffle.ScatterStage.work, tmp_path / "calls"

    def counted(self, item, *rest):
        with calls.open("a") as file:
            print(item.number, file=file)
        if len(calls.read_text().split()) == 3:
            raise tm.TokenmillError("stopped")
        return scatter(self, item, *rest)

    monkeypatch.setattr(shuffle.ScatterStage, "work", counted)
    assert run(*command(source, out, "--shuffle", "--workers", 1)).returncode == 1
    pieces = build(source, out, "--shuffle")["pieces"]
    assert pieces["reused"] == pieces["total"]
    numbers = calls.read_text().split()
    assert len(numbers) - 1 == len(set(numbers)) > 3


def test_every_twentieth_of_a_shuffle_holds_all_ten_topics(tmp_path):
    for topic in range(10):
        write_jsonl(tmp_path / f"in/{topic}.jsonl", [f"{topic} {n}" for n in range(200)])
    build(tmp_path / "in", tmp_path / "out", "--shuffle")
    found = documents(tm.open(tmp_path / "out"))
    assert len(set(found)) == 2000
    assert [len({text[0] for text in found[at : at + 100]}) for at in range(0, 2000, 100)] == [10] * 20


def test_adding_a_file_moves_no_document_across(tmp_path):
    write_jsonl(tmp_path / "in/b.jsonl", corpus(100))
    build(tmp_path / "in", tmp_path / "before", "--val", 0.2)
    write_jsonl(tmp_path / "in/a.jsonl", corpus(50) + corpus(50, seed=1))
    build(tmp_path / "in", tmp_path / "after", "--val", 0.2)
    before, after = (list(map(set, splits(tmp_path / name))) for name in ("before", "after"))
    assert before[0] < after[0] and before[1] < after[1]
    assert not after[0] & after[1]


@pytest.mark.parametrize("more", [[], ["--max-tokens", 4500]])
def test_kept_pieces_serve_an_update(tmp_path, more):
    options = ["--shuffle", "--dedup", "--val", 0.2, "--keep-pieces", *more]
    write_jsonl(tmp_path / "in/b.jsonl", corpus(300))
    build(tmp_path / "in", tmp_path / "out", *options)
    write_jsonl(tmp_path / "in/a.jsonl", corpus(30, seed=1))
    assert build(tmp_path / "in", tmp_path / "out", *options, "--update")["pieces"]["reused"]
    build(tmp_path / "in", tmp_path / "clean", *options)
    assert published(tmp_path / "out") == published(tmp_path / "clean")
