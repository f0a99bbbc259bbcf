"""Which documents `decontaminate` has checked against which benchmarks, as a dataset changes."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from run_command import run
from sample_data import write_jsonl
from test_decontaminate import OTHER, QUESTION, build, check, marks, questions, sentence

import tokenmill as tm

QUIET = {"tokenizer": "bytes", "workers": 1, "quiet": True}


def append(dataset, path, texts):
    return tm.build(write_jsonl(path, texts), dataset.path, append=True, **QUIET)


def mend(path):
    """Run the commands that the refusal names."""
    with pytest.raises(tm.TokenmillError) as refusal:
        tm.open(path).where("not contaminated")
    for command in re.search("`(tokenmill .*?)`", str(refusal.value))[1].split(" && "):
        result = run(*shlex.split(command)[1:], "--workers", 1)
        assert not result.returncode, result.stderr


def test_new_documents_must_be_checked_against_every_benchmark(tmp_path, monkeypatch):
    data = build(tmp_path, ["Nothing here.", QUESTION])
    questions(tmp_path / "first one.jsonl", QUESTION)
    (tmp_path / "second.csv").write_text(f'1,"{OTHER}"\n')
    monkeypatch.chdir(tmp_path)
    check(data, "first one.jsonl")
    grown = append(data, tmp_path / "more.jsonl", [f"Again: {QUESTION}", OTHER, "No."])
    assert check(grown, "second.csv", "asked", header="id,asked")["unchecked"] == 3
    monkeypatch.chdir(data.path)
    mend(data.path)
    assert marks(grown) == [False, True, True, True, False]
    grown = append(data, tmp_path / "most.jsonl", [OTHER + "!", QUESTION + "!"])
    mend(data.path)
    assert marks(grown)[5:] == [True, True]


def test_after_an_append_only_new_and_marked_documents_are_read(tmp_path):
    texts = [QUESTION, *(sentence(9, seed) for seed in range(50))]
    data, path = build(tmp_path, texts, shard_tokens=500), questions(tmp_path / "b.jsonl", QUESTION, OTHER)
    assert check(data, path)["read"] == 51
    grown = append(data, tmp_path / "more.jsonl", [OTHER, "No."])
    report, table = check(grown, path), grown.table()
    fresh = check(grown, path, replace=True)
    assert (report["read"], fresh["read"]) == (3, 53)
    assert report["benchmarks"] == fresh["benchmarks"] and report["marked"] == 2
    assert table == grown.table() and report["earlier_marks"] == {}


def test_a_document_whose_text_changes_is_checked_again(tmp_path):
    source = write_jsonl(
        tmp_path / "in.jsonl", [{"text": QUESTION, "clean": "Gone."}, {"text": "A", "clean": QUESTION}]
    )
    check(tm.build(source, tmp_path / "d", **QUIET), questions(tmp_path / "b.jsonl", QUESTION))
    updated = tm.build(source, tmp_path / "d", text_key="clean", update=True, **QUIET)
    mend(updated.path)
    assert marks(updated) == [False, True]


def test_marks_made_on_a_converted_dataset_outlive_its_update(tmp_path):
    data = build(tmp_path, [QUESTION, OTHER, "No."])
    check(data, questions(tmp_path / "a.jsonl", QUESTION))
    check(tm.convert(data.path, tmp_path / "c", workers=1), questions(tmp_path / "b.jsonl", OTHER))
    assert marks(tm.convert(data.path, tmp_path / "c", update=True, format="npy", workers=1)) == [
        True,
        True,
        False,
    ]


def test_merged_datasets_need_each_others_benchmarks(tmp_path):
    one, two = build(tmp_path, [QUESTION, OTHER], "one"), build(tmp_path, [QUESTION + "!", "No."], "two")
    check(one, questions(tmp_path / "a.jsonl", QUESTION))
    check(two, questions(tmp_path / "b.jsonl", OTHER))
    merged = tm.convert([one.path, two.path], tmp_path / "merged", workers=1)
    mend(merged.path)
    assert marks(merged) == [True, True, True, False]


@pytest.mark.parametrize("change", ["moved", "edited"])
def test_a_benchmark_that_has_changed_takes_its_own_place(tmp_path, change):
    data = build(tmp_path, [OTHER, QUESTION])
    check(data, path := questions(tmp_path / "b.jsonl", QUESTION))
    grown = append(data, tmp_path / "more.jsonl", ["No."])
    check(grown, path.rename(tmp_path / "c.jsonl") if change == "moved" else questions(path, QUESTION, OTHER))
    assert len(grown.where("not contaminated")) == (2 if change == "moved" else 1)


def test_where_leaves_the_other_documents_unchecked(tmp_path):
    records = [{"text": QUESTION if n % 2 else "No.", "score": n} for n in range(8)]
    data = tm.build(write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "d", keep="score", **QUIET)
    report = check(data, questions(tmp_path / "b.jsonl", QUESTION), where="score > 3")
    assert (report["read"], report["marked"], report["unchecked"]) == (4, 2, 4)
    assert marks(data) == [None] * 4 + [False, True] * 2
    assert len(data.where(report["where"])) == 2
    mend(data.path)
    assert marks(data) == [False, True] * 4


def test_marks_of_an_earlier_release_are_not_taken_over_by_another_benchmark(tmp_path):
    released = Path(__file__).parent / "data/released/0.1.0-splits"
    data = tm.open(shutil.copytree(released / "web", tmp_path / "web"))
    before = marks(data)
    assert check(data, path := questions(tmp_path / "b.jsonl", OTHER))["unchecked"] == 0
    assert marks(data) == before
    merged = tm.convert([data.path, build(tmp_path, [OTHER]).path], tmp_path / "merged", workers=1)
    assert check(merged, path)["unchecked"] == 1
