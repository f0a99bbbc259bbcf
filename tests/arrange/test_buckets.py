"""Selecting and shuffling by bucket: the work is divided and resumed, and the division changes no byte."""

import pytest
from read_back import documents, published
from sample_data import texts, write_jsonl

import tokenmill as tm
from tokenmill.builder import planner
from tokenmill.builder.arrange import candidates, duplicates, limits, select, shuffle
from tokenmill.pipeline.stretches import SizeLimit


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda number: None)


def build(source, out, **options):
    return tm.build(source, out, tokenizer="bytes", workers=1, **options)


def spy(monkeypatch, log, owner, name, describe):
    """Workers are other processes, so each call is noted in a file. The result reads the notes."""
    original = getattr(owner, name)

    def noted(*arguments):
        with log.open("a") as file:
            print(describe(*arguments), file=file)
        return original(*arguments)

    log.touch()
    monkeypatch.setattr(owner, name, noted)
    return lambda: list(map(int, log.read_text().split()))


def test_sections_and_merged_runs_change_no_byte(tmp_path, monkeypatch):
    rows = [{"text": text, "n": number} for number, text in enumerate(texts(150, words=12) * 2)]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    options = {
        "dedup": True,
        "shuffle": True,
        "val": 900,
        "max_tokens": 6000,
        "shard_tokens": 2000,
        "keep": "n",
    }
    build(source, tmp_path / "whole", **options)
    monkeypatch.setattr(candidates, "KEY_DOCUMENTS", SizeLimit(1, 23, 23))
    monkeypatch.setattr(select, "HELD_TOKENS", SizeLimit(1, 1000, 1000))
    monkeypatch.setattr(shuffle, "_FEWEST_GROUPS_TO_MERGE", 4)
    merged = spy(
        monkeypatch, tmp_path / "log", shuffle.RunMergeStage, "work", lambda _, item, __: item.number
    )
    build(source, tmp_path / "divided", **options)
    assert len(merged()) > 4
    assert published(tmp_path / "whole") == published(tmp_path / "divided")
    train = tm.open(tmp_path / "divided", split="train")
    assert [rows[n]["text"] for n in train.table(["n"])["n"].to_pylist()] == documents(train)


def test_a_stopped_selection_keeps_its_finished_buckets(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", texts(60) * 2)
    monkeypatch.setattr(candidates, "KEY_DOCUMENTS", SizeLimit(1, 20, 20))

    def stop_at_the_third(stage, item, advance):
        if len(matched()) >= 2 and not (tmp_path / "go on").exists():
            raise tm.TokenmillError("stopped")
        return item.number

    dealt = spy(
        monkeypatch, tmp_path / "dealt", duplicates.DealStage, "work", lambda _, item, __: item.number
    )
    matched = spy(monkeypatch, tmp_path / "matched", duplicates.CopiesStage, "work", stop_at_the_third)
    with pytest.raises(tm.TokenmillError, match="stopped"):
        build(source, tmp_path / "out", dedup=True)
    assert tm.status(tmp_path / "out")["stages"]["match"] == {"total": 6, "done": 2}
    (tmp_path / "go on").touch()
    assert documents(build(source, tmp_path / "out", dedup=True)) == list(dict.fromkeys(texts(60)))
    assert dealt() == matched() == list(range(6))


def test_copies_of_one_text_fill_no_bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "KEY_DOCUMENTS", SizeLimit(1, 100, 100))
    compared = spy(monkeypatch, tmp_path / "log", duplicates, "first_equal", len)
    data = build(write_jsonl(tmp_path / "in.jsonl", ["404"] * 2000), tmp_path / "out", dedup=True)
    assert (documents(data), data.records.dropped) == (["404"], {"duplicate": 1999})
    assert max(compared()) == 100


def test_a_budget_that_copies_never_fill_is_weighed_in_linear_time(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", [f"{number:09}" for number in range(100)] * 100)

    def size(stage, item, advance):
        return len(stage.fates(item.number).array)

    weighed = spy(monkeypatch, tmp_path / "log", limits.WeighStage, "work", size)
    assert len(build(source, tmp_path / "out", dedup=True, max_tokens=1010, piece_size="2KiB")) == 100
    assert 10_000 <= sum(weighed()) < 50_000


def test_renamed_inputs_of_one_size_are_each_compared_once(tmp_path, monkeypatch):
    for number in range(40):
        write_jsonl(tmp_path / f"in/{number:02}.jsonl", [f"{number // 2:02}"])
    build(tmp_path / "in", tmp_path / "out")
    for number in range(40):
        (tmp_path / f"in/{number:02}.jsonl").rename(tmp_path / f"in/new-{99 - number}.jsonl")
    write_jsonl(tmp_path / "in/other.jsonl", ["no"])
    compared = spy(monkeypatch, tmp_path / "log", planner, "version_follows_content", lambda file: 1)
    assert documents(build(tmp_path / "in", tmp_path / "out", append=True))[39:] == ["19", "no"]
    assert len(compared()) < 5 * 40


def test_an_append_finds_copies_of_documents_with_keys_and_without(tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "KEY_DOCUMENTS", SizeLimit(1, 20, 20))
    pool, out = [f"text {number}" for number in range(90)], tmp_path / "out"
    with monkeypatch.context() as patch:  # A release before --append kept no keys.
        patch.setattr(select.SelectStage, "write_kept_keys", lambda stage: None)
        build(write_jsonl(tmp_path / "a.jsonl", pool[:30]), out, dedup=True)
    build(write_jsonl(tmp_path / "b.jsonl", pool[:60] * 2), out, dedup=True, append=True)
    grown = build(write_jsonl(tmp_path / "c.jsonl", pool), out, dedup=True, append=True)
    assert (documents(grown), grown.records.dropped) == (pool, {"duplicate": 150})
