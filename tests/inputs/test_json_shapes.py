"""Records under a key, bare strings and bare chats."""

import json

import byte_chats
import pytest
from read_back import documents

import tokenmill as tm

ROWS = [{"text": "a"}, {"text": "é"}]
CHATS = [byte_chats.turns("q", "a"), byte_chats.turns("r", "b")]


def built(folder, name, content, **options):
    (folder / name).write_text(content)
    return documents(
        tm.build(folder / name, folder / "out", tokenizer="bytes", eos=False, workers=1, **options)
    )


def lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


@pytest.mark.parametrize("piece_size", [None, 7])
@pytest.mark.parametrize(
    ("name", "content", "key"),
    [
        ("a.json", json.dumps({"data": ROWS}), "data"),
        (
            "a.json",
            json.dumps({"x": {"rows": [1]}, "result": {"rows": ROWS, "n": 2}}, indent=1),
            "result.rows",
        ),
        ("a.json", json.dumps({"é.b": ["a", "é"]}), "é.b"),
        ("a.json", json.dumps({"data": [{"rows": [row]} for row in ROWS]}), "data.rows"),
        ("a.jsonl", lines([{"rows": ROWS[:1]}, {"rows": []}, {"rows": ROWS[1:]}]), "rows"),
        ("a.json", '["a", "é"]', None),
        ("a.jsonl", lines("aé"), None),
    ],
)
def test_texts(tmp_path, name, content, key, piece_size):
    assert built(tmp_path, name, content, records_key=key, piece_size=piece_size) == ["a", "é"]


@pytest.mark.parametrize(
    ("name", "content", "options", "words"),
    [
        ("a.json", json.dumps({"r": {"rows": ROWS}}), {}, "list in 'r.rows', give that as --records-key"),
        (
            "a.json",
            json.dumps({"data": ROWS}),
            {"text_key": "data.text"},
            "'data', give that as --records-key",
        ),
        ("a.json", json.dumps({"data": ROWS}), {"text_key": "data"}, "'data', give that as --records-key"),
        ("a.json", json.dumps({"data": ROWS}), {"records_key": "date"}, "no key 'date'.*data"),
        ("a.json", '{"data": 1}', {"records_key": "data"}, "'data' is not a list"),
        ("a.json", '{"data": ["a"], ', {"records_key": "data"}, "broken or cut short"),
        (
            "a.jsonl",
            '{"data": ["a", 1]}',
            {"records_key": "data"},
            "record 2: The record is not a JSON object",
        ),
        (
            "a.json",
            '// note\n{"data": ["a"]}',
            {"records_key": "data"},
            "line 1, record 1: The JSON is broken",
        ),
        ("a.csv", "text\na\n", {"records_key": "data"}, "--records-key is for JSON"),
        ("a.json", json.dumps(CHATS), {}, "give --kind chat"),
    ],
)
def test_refusals(tmp_path, name, content, options, words):
    with pytest.raises(tm.TokenmillError, match=words):
        built(tmp_path, name, content, **options)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.json", json.dumps(CHATS, indent=1), {}),
        ("a.json", lines(CHATS), {}),
        ("a.jsonl", lines(CHATS), {"piece_size": 16}),
        ("a.jsonl", "".join(json.dumps(chat, indent=1) for chat in CHATS), {}),
        ("a.json", json.dumps({"data": CHATS}), {"records_key": "data"}),
        ("a.jsonl", lines(CHATS).replace('"role"', '"who"'), {"map": {"role": "who"}}),
        ("a.json", json.dumps([{"role": "x", "value": 1, "messages": chat} for chat in CHATS]), {}),
    ],
)
def test_chats(tmp_path, name, content, options):
    (tmp_path / name).write_text(content)
    assert byte_chats.chats(byte_chats.build(tmp_path, tmp_path / name, **options)) == [
        "Uq.A[a.]",
        "Ur.A[b.]",
    ]
