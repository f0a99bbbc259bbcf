"""Finding benchmarks' items in datasets: what is marked, what is not, and what the user is told."""

import inspect
import json
import random
import shutil
import textwrap
from pydoc_data.topics import topics

import byte_chats
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from run_command import run
from sample_data import write_jsonl

import tokenmill as tm
from tokenmill.curate import corpus
from tokenmill.curate.decontaminate import benchmarks, matching
from tokenmill.curate.decontaminate.benchmarks import Benchmark
from tokenmill.curate.decontaminate.leaks import leaks
from tokenmill.curate.decontaminate.matching import ItemIndex, find_matches
from tokenmill.curate.words import words_of_texts
from tokenmill.pipeline.stretches import SizeLimit

QUESTION = "A farmer has 17 sheep, and all but 9 run away. How many are left in the field?"
OTHER = "Which planet of our solar system has the shortest day, and why?"
INSTRUCTION = (
    "Read the question below with care, think step by step, and write your answer on a line by itself."
)
ALPHABETS = {"latin": "abcdéfghiklmnoprstüß", "cyrillic": "абвгдеёжзиклмнопрст", "greek": "αβγδεζηθικλμνπρστ"}


def words(count, seed, alphabet="abcdefghijklmnop"):
    rng = random.Random(seed)
    return ["".join(rng.choices(alphabet, k=rng.randint(3, 8))) for _ in range(count)]


def sentence(count, seed):
    return " ".join(words(count, seed))


def matched(items, texts):
    """For each text, the numbers of the items that it holds."""
    index = ItemIndex([Benchmark("b", [], items, [], 0)])
    found = words_of_texts(texts)
    matches = find_matches(index, found, np.arange(len(texts) + 1))
    return [
        sorted({index.places[item][1] for item in matches["item"][matches["document"] == number]})
        for number in range(len(texts))
    ]


def build(folder, texts, name="data", **options):
    source = write_jsonl(folder / f"{name}.jsonl", texts)
    return tm.build(source, folder / name, **{"tokenizer": "bytes", "workers": 1, "quiet": True} | options)


def questions(path, *items):
    return write_jsonl(path, [{"question": item} for item in items])


def check(dataset, benchmark, key="question", **options):
    return tm.decontaminate(dataset, benchmark=benchmark, key=key, **{"workers": 1, "quiet": True} | options)


def marks(dataset):
    return dataset.table("contaminated")["contaminated"].to_pylist()


@pytest.fixture
def data(tmp_path):
    return build(tmp_path, ["Nothing here.", f"Quiz \x1b[2J time! {QUESTION.upper()} Nine.", OTHER])


def test_planted_questions_are_found_and_ordinary_prose_and_code_are_not(tmp_path):
    items = [
        " ".join(words(count, count, alphabet)) + "?"
        for alphabet in ALPHABETS.values()
        for count in range(8, 40)
    ]
    items += ["日本で一番高い山はどこにありますか。", "下列哪一项是光合作用的主要产物？", QUESTION, OTHER]
    changes = [
        str,
        str.upper,
        lambda text: "\r\n  ".join(textwrap.wrap(text, 14, break_long_words=" " not in text)),
    ]
    planted = [f"{sentence(9, 1)}. {change(item)} {sentence(5, 2)}" for item in items for change in changes]
    code = "\n\n".join(map(inspect.getsource, (inspect, textwrap, random, shutil)))
    ordinary = [text for text in "\n\n".join([*topics.values(), code]).split("\n\n") if text.strip()]
    dataset = build(tmp_path, planted + ordinary)
    report = check(dataset, benchmark := questions(tmp_path / "b.jsonl", *items))
    assert len(ordinary) > 2000
    assert marks(dataset) == [True] * len(planted) + [False] * len(ordinary)
    lines = [f"{benchmark}:{line}" for line in range(1, len(items) + 1) for _ in changes]
    assert dataset.table()["benchmark_item"].to_pylist() == lines + [None] * len(ordinary)
    assert (report["benchmarks"][0]["found"], report["marked"]) == (len(items), len(planted))
    assert len(dataset.where(report["where"])) == len(ordinary)


def test_the_rule_against_a_plain_version_of_it():
    rng = random.Random(0)
    items = [words(rng.randint(5, 45), seed) for seed in range(30)]

    def holds(text, item):
        seen = {tuple(text[at : at + 8]) for at in range(len(text) - 7)}
        starts = [at for at in range(len(item) - 7) if tuple(item[at : at + 8]) in seen]
        covered = len({at + step for at in starts for step in range(8)})
        return covered == len(item) or (covered >= 13 and 2 * covered >= len(item))

    texts = []
    for _ in range(400):
        pieces = [item[rng.randrange(3) ** 2 :][: rng.randint(6, 30)] for item in rng.sample(items, 2) * 2]
        texts.append([word for piece in pieces for word in [*piece, "gap"]][: rng.randrange(90)])
    expected = [[number for number, item in enumerate(items) if holds(text, item)] for text in texts]
    assert 50 < sum(map(bool, expected)) < 350
    assert matched(list(map(" ".join, items)), list(map(" ".join, texts))) == expected


def test_a_long_text_is_looked_up_in_pieces_that_lose_nothing(monkeypatch):
    monkeypatch.setattr(matching, "_WORDS_AT_A_TIME", 11)
    items = [sentence(20, 0), *(f"Ann has {a} apples and buys {a} more at the shop" for a in range(9))]
    texts = [f"{sentence(count, 1)} {items[0]} and {items[3]}" for count in range(12)]
    assert matched(items, texts) == [[0, 3]] * 12


def test_an_item_is_not_found_across_two_documents():
    assert matched([OTHER], [OTHER[:25], OTHER[25:]]) == [[], []]


@pytest.mark.parametrize("count", [3, 40])
def test_a_shared_instruction_does_not_count(count):
    own = [f"What is the {sentence(7, seed)}" for seed in range(count)]
    items = [*(f"{INSTRUCTION} {each}" for each in own), INSTRUCTION, f"{INSTRUCTION} Why not?"]
    texts = [f"{INSTRUCTION} What is the time?", items[1], own[2], items[-1], "on a line by itself. Why not?"]
    assert matched(items, texts) == [[], [1], [2], [count + 1], []]


def test_items_that_fill_in_one_template_are_found_whole():
    items = [
        f"Ann has {a} apples and buys {b} more at the shop. How many has she now?"
        for a in range(9)
        for b in range(9)
    ]
    assert matched(items, [items[12], f"x {items[80]} y", items[0].replace("0", "77")]) == [[12], [80], []]


def test_repeats_neither_cover_an_item_nor_multiply_the_work():
    items = ["0 " * 40, OTHER]
    assert matched(items, ["0 " * 20, "0 " * 200_000, f"{OTHER} " * 20_000]) == [[], [0], [1]]


def test_each_benchmark_is_reported_with_its_own_fields_and_repeats_are_still_found(tmp_path, data):
    first = write_jsonl(
        tmp_path / "a.jsonl", [{"question": each} for each in [*[QUESTION] * 9, "Short?", None]]
    )
    copy = shutil.copy(first, tmp_path / "copy.jsonl")
    stem, choices = OTHER[:12], [OTHER[13:32], OTHER[33:]]
    pq.write_table(pa.table({"q": [{"stem": stem}], "choices": [choices]}), table := tmp_path / "b.parquet")
    (lines := tmp_path / "c.csv").write_text(f'id,prompt,question\n1,"{OTHER}",{sentence(30, 0)}\n')
    report = check(
        data, [first, first, copy, table, f"{lines},key=prompt"], ["question", "q.stem", "choices"]
    )
    names = "keys", "items", "found", "marked", "too_short", "without_text"
    assert [[each[name] for name in names] for each in report["benchmarks"]] == [
        *[[["question"], 10, 9, 1, 1, 1]] * 2,
        [["q.stem", "choices"], 1, 1, 1, 0, 0],
        [["prompt"], 1, 1, 1, 0, 0],
    ]
    assert data.table()["benchmark_item"].to_pylist() == [None, f"{first}:1", f"{table}:1"]


def test_a_text_file_has_an_item_a_line_and_needs_no_key(tmp_path, data):
    (path := tmp_path / "b.txt").write_text(f"{sentence(40, 0)}\n\n{OTHER}\n")
    check(data, path, None)
    assert data.table()["benchmark_item"].to_pylist() == [None, None, f"{path}:3"]


def test_chats_and_pairs_are_read_in_all_their_parts(tmp_path):
    spaced = byte_chats.TEMPLATE.replace("{{ m.content", ": {{ m.content").replace("%}A", "%}A: ")
    said = [(QUESTION, "Nine."), ("Ask me.", OTHER), ("Hello.", "Hello.")]
    byte_chats.build(
        tmp_path / "chat", [{"messages": byte_chats.turns(*each)} for each in said], source=spaced
    )
    sides = [("Hi.", "Yes.", OTHER), ("Hi.", "Yes.", "No."), (QUESTION, "9", "8")]
    pairs = [dict(zip(("prompt", "chosen", "rejected"), each)) for each in sides]
    byte_chats.build(tmp_path / "preference", pairs, "preference", spaced)
    opened = [tm.open(path.parent) for path in sorted(tmp_path.glob("*/*/tokenmill.json"))]
    items = [{"messages": byte_chats.turns(*each)} for each in [(QUESTION, "Nine."), (OTHER,)]]
    check(opened, write_jsonl(tmp_path / "b.jsonl", items), "messages")
    assert list(map(marks, opened)) == [[True, True, False], [True, False, True]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", "--key question", "is empty"),
        ('{"prompt": "a", "meta": {"id": 1}}', "--key question", "fields are: prompt, meta, meta.id."),
        ('{"question": "a", "choices": []}', "--key question --key choises", "'choises'. The fields of"),
        ('{"question": "a", "answer": "b"}', "", "It has: question, answer."),
        ('{"question": "Two and two?"}', "--key question", "none has the 8 words"),
        ('{"question": "a"}\n{bad', "--key question", "b.jsonl, line 2: The record is not valid JSON"),
        ('{"question": "a"}', "--key question --subset main", "--subset and --hub-split choose"),
        ('{"question": "a"}', "--key question --show -1", "--show"),
        (json.dumps({"question": "long " * 50}), "--key question", "over 200 characters"),
    ],
)
def test_refusals(tmp_path, monkeypatch, data, content, options, message):
    monkeypatch.setattr(benchmarks, "MOST_CHARACTERS", 200)
    (path := tmp_path / "b.jsonl").write_text(content)
    result = run("decontaminate", data.path, "--benchmark", path, *options.split())
    assert result.returncode and message in result.stderr
    assert "contaminated" not in data.columns


def test_a_match_is_shown_in_its_context_even_once_the_benchmark_is_gone(tmp_path, data):
    path = questions(tmp_path / "b.jsonl", QUESTION, OTHER)
    shown = run("decontaminate", data.path, "--benchmark", path, "--key", "question", "--show", 1).stdout
    in_context = f"Quiz \\x1b[2J time! [[{QUESTION.upper()[:-1]}]]? Nine."
    assert in_context in shown and OTHER not in shown and "\x1b" not in shown
    assert shown.endswith("--where 'not contaminated'\n")
    path.unlink()
    assert in_context in run("inspect", data.path, "--doc", 1).stdout
    assert "of an item" not in run("inspect", data.path, "--doc", 0).stdout
    shuffled = tm.convert(data.path, tmp_path / "shuffled", shuffle=True, workers=1)
    assert {leak["item_text"] for leak in leaks(shuffled._split)} == {QUESTION, OTHER}


def test_a_second_run_keeps_the_first_ones_marks_unless_told_to_replace_them(tmp_path, data):
    first, second = questions(tmp_path / "a.jsonl", QUESTION), questions(tmp_path / "b.jsonl", OTHER)
    check(data, first)
    shown = run("decontaminate", data.path, "--benchmark", second, "--key", "question").stdout
    assert f"Kept 1 mark from an earlier run with {first}." in shown
    assert data.table()["benchmark_item"].to_pylist() == [None, f"{first}:1", f"{second}:1"]
    assert check(data, second, replace=True)["earlier_marks"] == {}
    assert marks(data) == [False, False, True]


def test_another_tools_shards_get_a_file_of_marks(tmp_path, data):
    (bare := tmp_path / "bare").mkdir()
    for file in (tmp_path / "data").glob("train_*"):
        shutil.copy(file, bare)
    check(bare, questions(tmp_path / "a.jsonl", QUESTION), tokenizer="bytes")
    report = check(bare, questions(tmp_path / "b.jsonl", OTHER), tokenizer="bytes", show=5)
    assert pq.read_table(report["marks"][0]["file"])["contaminated"].to_pylist() == [False, True, True]
    assert [leak["document"] for leak in report["leaks"]] == [2]


def test_the_same_columns_on_any_number_of_workers(tmp_path, monkeypatch):
    items = [sentence(12, seed) for seed in range(20)]
    texts = [f"{sentence(5, -seed - 100)} {items[seed % 20] if seed % 3 == 0 else ''}" for seed in range(200)]
    one = build(tmp_path, texts, shard_tokens=2000, val=0.2)
    three = shutil.copytree(one.path, tmp_path / "three")
    check(one, path := questions(tmp_path / "b.jsonl", *items))
    monkeypatch.setattr(corpus, "SCAN_DOCUMENTS", SizeLimit(1, 13, 13))
    assert check(three, path, workers=3)["marked"] == 67
    for split in (tm.open(three), tm.open(three, "val")):
        assert marks(split) == [(line - 1) % 3 == 0 for line in split.table()["record"].to_pylist()]
        assert split.table() == tm.open(one.path, split.split).table()
