"""What `inspect` learns from the text: where spans lie, and how many tokens a byte takes."""

import json
import random

import byte_chats
import pytest
import tiny_tokenizers
from run_command import run
from sample_data import write_jsonl

import tokenmill as tm
from tokenmill.cli import spans
from tokenmill.curate import tokens_per_byte


def span(start, end, kind):
    return {"start": start, "end": end, "kind": kind}


def test_spans_are_marked_by_character_and_cannot_drive_a_terminal(tmp_path, monkeypatch):
    record = {
        "text": "日本 a@b.c\x1b[2J call 555 now",
        "pii": [span(3, 8, "email"), span(18, 21, "phone\x1b")],
        "other": [span(13, 21, "rule"), span(21, 999, None)],
    }
    path = write_jsonl(tmp_path / "in.jsonl", [record])
    tm.build(path, tmp_path / "out", tokenizer="bytes", keep=["pii", "other"], workers=1)
    shown = run("inspect", tmp_path / "out", "--doc", 0).stdout
    assert r"日本 <<email: a@b.c>>\x1b[2J <<rule: call <<phone\x1b: 555>>>><<other:  now>>" in shown
    assert 'pii, email, characters 3 to 8: "a@b.c"' in shown and "\x1b" not in shown
    monkeypatch.setattr(spans, "is_coloured", lambda: True)
    assert (
        "日本 \x1b[30;43m<<email: a@b.c>>\x1b[0m\\x1b" in run("inspect", tmp_path / "out", "--doc", 0).stdout
    )


def test_a_chat_shows_both_its_mask_and_its_spans(tmp_path):
    record = {"messages": byte_chats.turns("hi", "yo"), "marks": [span(1, 3, "word")]}
    shown = run("inspect", byte_chats.build(tmp_path, [record], keep=["marks"]).path, "--doc", 0).stdout
    assert "[[yo<|endoftext|>]]" in shown and "U<<word: hi>><|endoftext|>Ayo" in shown


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("rates"), random.Random(0)
    words = {"en": ["the ", "argument ", "parser "], "ja": ["日本", "語"], "rare": ["zq "]}
    languages = [*rng.choices(["en", "ja"], k=2000), "rare"]
    records = [
        {"text": "".join(rng.choices(words[each], k=rng.randint(1, 60))), "lang": each} for each in languages
    ]
    tokenizer, path = tiny_tokenizers.train("llama3", folder), write_jsonl(folder / "in.jsonl", records)
    return tm.build(path, folder / "out", tokenizer=tokenizer, keep=["lang"], workers=1)


def measured(dataset, *options):
    rows = json.loads(run("inspect", dataset.path, "--by", "lang", "--json", *options).stdout)["by"]["lang"]
    return {row["value"]: (row["tokens_per_byte"], row["tokens_per_byte_sampled"]) for row in rows}


def rate(dataset, language):
    view = dataset.where(f"lang == '{language}'")
    return view.num_tokens / sum(len(view.text(number).encode()) for number in range(len(view)))


def test_a_small_dataset_is_measured_exactly(dataset):
    assert measured(dataset) == {each: (rate(dataset, each), False) for each in ("en", "ja", "rare")}
    view = dataset.where("tokens > 100")
    assert measured(dataset, "--where", "tokens > 100")["ja"] == (rate(view, "ja"), False)


@pytest.mark.parametrize("longest", [1 << 20, 150])
def test_a_large_dataset_is_sampled_and_rare_values_are_not_lost(dataset, monkeypatch, longest):
    for name, value in {"_WHOLE_TOKENS": 0, "_PATCH_TOKENS": 140, "_LONGEST": longest}.items():
        monkeypatch.setattr(tokens_per_byte, name, value)
    found = measured(dataset)
    assert found["rare"][0] == pytest.approx(rate(dataset, "rare"), rel=0.03)
    for language in ("en", "ja"):
        assert found[language] == (pytest.approx(rate(dataset, language), rel=0.05), True)
    assert "~ is measured on a sample" in run("inspect", dataset.path, "--by", "lang").stdout
