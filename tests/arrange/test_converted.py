"""A converted dataset lists what it dropped, keeps its validation copies, and grows like any other."""

import pytest
from read_back import documents
from sample_data import write_jsonl

import tokenmill as tm
from tokenmill.builder.arrange import candidates
from tokenmill.dataset.build_record import describe_request
from tokenmill.dataset.notes import explain_unlisted, noted_records
from tokenmill.pipeline.stretches import SizeLimit
from tokenmill.storage import open_folder


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    monkeypatch.setattr(candidates, "KEY_DOCUMENTS", SizeLimit(1, 17, 17))
    monkeypatch.setattr("os.fsync", lambda number: None)
    monkeypatch.chdir(tmp_path)


def write(tmp_path, name, numbers):
    return write_jsonl(tmp_path / name, [{"text": f"text {n}", "score": n % 5} for n in numbers])


def build(source, out, **options):
    return tm.build(source, out, **{"tokenizer": "bytes", "workers": 1, "keep": "score", **options})


def dropped(path):
    return sorted((n.file, n.record, n.reason) for n in noted_records(open_folder(path), "", False))


def test_a_conversion_lists_what_it_dropped(tmp_path):
    a, b = write(tmp_path, "a.jsonl", range(30)), write(tmp_path, "b.jsonl", range(30, 60))
    build(a, "a", where="score > 0")
    build(b, "b", shuffle=True)
    tm.convert(["a", "b"], "c", where="score >= 3", workers=1)
    low = [(str(file), n + 1, "where") for file in (a, b) for n in range(30) if n % 5 < 3]
    assert dropped("c") == low
    sampled = tm.convert("c", "d", sample=0.5, workers=1)
    kept = {int(text.split()[1]) for text in documents(sampled)}
    gone = [n for n in range(60) if n % 5 >= 3 and n not in kept]
    assert gone
    assert dropped("d") == sorted(low + [(str([a, b][n // 30]), n % 30 + 1, "sample") for n in gone])


def test_only_reasons_that_apply_explain_what_is_not_listed():
    assert explain_unlisted({"where": 2, "filter:other": 1}, {"where": 2, "filter:rare": 1}) == ""
    assert explain_unlisted({"where": 2, "duplicate": 3}, {"where": 2}) == (
        "Counted but not listed: 3 records. No lines are kept for duplicates."
    )


def test_a_converted_dataset_grows(tmp_path):
    a, b, c = (write(tmp_path, f"{n}.jsonl", range(n, n + 10)) for n in (0, 10, 20))
    build(a, "a")
    tm.convert("a", "c", where="score >= 3", workers=1)
    assert len(build(a, "c", append=True)) == 4
    build([a, b], "c", append=True, where="score >= 3")
    grown = build([a, b, c], "c", append=True, where="score >= 3")
    numbers = [n for n in range(30) if n % 5 >= 3]
    assert documents(grown) == [f"text {n}" for n in numbers]
    assert grown.table(["file", "record", "score"]).to_pylist() == [
        {"file": str([a, b, c][n // 10]), "record": n % 10 + 1, "score": n % 5} for n in numbers
    ]
    assert (grown.records.read, len(dropped("c"))) == (30, 18)
    request = describe_request(open_folder("c"))
    assert (request["command"], request["files"], len(request["appends"])) == ("convert", 1, 2)
    assert len(tm.convert("a", "c", where="score >= 3", workers=1)) == 12
    with pytest.raises(tm.TokenmillError, match="would lose"):
        tm.convert("a", "c", where="score >= 2", update=True, workers=1)
    with pytest.raises(tm.TokenmillError, match="would undo"):
        build([a, b, c], "c", update=True)
    assert len(build([a, b, c], "c", update=True, drop_missing=True)) == 30


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({"format": "npy"}, "--format was megatron"),
        ({"keep": None}, "--keep was score"),
        ({"eos": False}, "--eos was"),
        ({"val": None}, "it has a validation split"),
    ],
)
def test_unlike_documents_are_not_added_to_a_converted_dataset(tmp_path, options, line):
    build(write(tmp_path, "a.jsonl", range(30)), "a", val=0.5)
    tm.convert("a", "c", workers=1)
    with pytest.raises(tm.TokenmillError, match=line):
        build(write(tmp_path, "b.jsonl", range(30)), "c", append=True, **{"val": 0.5, **options})


@pytest.mark.parametrize("drawn_by", ["build", "convert"])
def test_an_appended_copy_joins_its_original_split(tmp_path, drawn_by):
    build(write(tmp_path, "a.jsonl", range(40)), "a", val=0.5 if drawn_by == "build" else None)
    before = documents(tm.convert("a", "c", val=0.5 if drawn_by == "convert" else None, workers=1))
    assert documents(build(write(tmp_path, "b.jsonl", range(40)), "c", append=True, val=0.5)) == before * 2
    again = build(write(tmp_path, "c.jsonl", reversed(range(40))), "c", append=True, val=0.5)
    assert documents(again) == before * 2 + before[::-1]


def test_appended_chats_join_their_prompts_and_need_the_same_template(tmp_path):
    def chats(name, answer):
        turns = [[("user", f"question {n}"), ("assistant", answer)] for n in range(30)]
        rows = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
        return write_jsonl(tmp_path / name, rows)

    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    (tmp_path / "one.jinja").write_text(template)
    (tmp_path / "two.jinja").write_text(template.replace(": ", "> "))
    options = {"kind": "chat", "keep": None, "template": "one.jinja"}
    build(chats("a.jsonl", "yes"), "a", **options)
    before = documents(tm.convert("a", "c", val=0.5, workers=1))
    with pytest.raises(tm.TokenmillError, match="--template was"):
        build(chats("b.jsonl", "no"), "c", append=True, val=0.5, **options | {"template": "two.jinja"})
    grown = build(chats("b.jsonl", "no"), "c", append=True, val=0.5, **options)
    assert documents(grown) == before + [text.replace("yes", "no") for text in before]


def test_of_copies_in_both_splits_the_validation_one_stays(tmp_path):
    source = write(tmp_path, "a.jsonl", range(40))
    build(source, "plain")
    split = build(source, "split", val=0.5)
    merged = tm.convert(["plain", "split"], "merged", dedup=True, workers=1)
    assert documents(merged) == documents(split)
    assert documents(tm.open("merged", split="val")) == documents(tm.open("split", split="val"))
