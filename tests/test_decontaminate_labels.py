"""Items that have several fields: labels between them change nothing, and a further key loses no leak."""

import random
from itertools import combinations, permutations

import pytest
from sample_data import write_jsonl
from test_decontaminate import INSTRUCTION, build, check, marks, sentence

BIRDS = {
    "question": "Which of these birds cannot fly at all?",
    "choices": ["the grey heron", "the emperor penguin", "the barn owl", "the common swift"],
}
CAPITAL = {"question": "The capital of Peru is?", "choices": ["Lima", "Quito", "La Paz", "Bogotá"]}
NUMBERS = {"question": "What is 6 over 3?", "choices": [1, 2, 3, 4]}
LABELS = [
    ["A.", "B.", "C.", "D."],
    ["(a)", "(b)", "(c)", "(d)"],
    ["1)", "2)", "3)", "4)"],
    ["i.", "ii.", "iii.", "iv."],
    ["•"] * 4,
    ["Options:\nOption 1:", "Option 2:", "Option 3:", "Option 4:"],
    ["甲、", "乙、", "丙、", "丁、"],
]


def quiz(item, labels):
    return "\n".join(
        [item["question"], *(f"{label} {choice}" for label, choice in zip(labels, item["choices"]))]
    )


@pytest.mark.parametrize("item", [BIRDS, CAPITAL, NUMBERS])
def test_an_item_is_found_however_its_choices_are_labelled(tmp_path, item):
    leaks = [f"Quiz time. {quiz(item, labels)}\nAnswer: B" for labels in LABELS]
    data = build(tmp_path, [*leaks, quiz(item | {"question": "What else?"}, LABELS[0][:2])])
    report = check(data, write_jsonl(tmp_path / "b.jsonl", [item]), ["question", "choices"], show=1)
    assert marks(data) == [True] * len(leaks) + [False]
    assert [report["benchmarks"][0][name] for name in ("items", "found", "too_short")] == [1, 1, 0]
    assert report["leaks"][0]["match"] == quiz(item, LABELS[0])


@pytest.mark.parametrize(
    "choices",
    [
        {"text": CAPITAL["choices"], "label": list("ABCD")},
        [{"label": label, "text": text} for label, text in zip("ABCD", CAPITAL["choices"])],
        [f"{label}) {text}" for label, text in zip("ABCD", CAPITAL["choices"])],
        quiz(CAPITAL | {"question": ""}, LABELS[0]),
    ],
)
def test_the_benchmarks_own_labels_need_not_be_the_documents(tmp_path, choices):
    data = build(tmp_path, [quiz(CAPITAL, labels) for labels in LABELS])
    check(data, write_jsonl(tmp_path / "b.jsonl", [CAPITAL | {"choices": choices}]), ["question", "choices"])
    assert all(marks(data))


def test_a_short_question_needs_its_own_choices_close_by_and_in_one_document(tmp_path):
    whole = quiz(CAPITAL, LABELS[0])
    far = quiz(CAPITAL, ["as we all know it is", *LABELS[0][1:]])
    data = build(
        tmp_path, [CAPITAL["question"], whole.replace("Quito", "Cusco"), far, whole[:38], whole[38:], whole]
    )
    check(data, write_jsonl(tmp_path / "b.jsonl", [CAPITAL]), ["question", "choices"])
    assert marks(data) == [False] * 5 + [True]


def test_a_further_key_never_finds_fewer_leaks(tmp_path):
    rng, keys = random.Random(0), ("question", "hint", "answer")
    items = [{key: sentence(rng.choice([2, 5, 9, 30]), f"{key}{n}") for key in keys} for n in range(12)]
    orders = [order for size in (1, 2, 3) for order in permutations(keys, size)]
    texts = [" ".join(item[key] for key in order) for item in items for order in orders]
    data, benchmark, found = build(tmp_path, texts), write_jsonl(tmp_path / "b.jsonl", items), {}
    for chosen in (each for size in (1, 2, 3) for each in combinations(keys, size)):
        check(data, benchmark, chosen, replace=True)
        found[chosen] = {number for number, is_marked in enumerate(marks(data)) if is_marked}
        assert all(found[fewer] < found[chosen] for fewer in found if set(fewer) < set(chosen))
    whole = {
        n
        for n, text in enumerate(texts)
        for item in items
        if item["question"].count(" ") >= 7 and item["question"] in text
    }
    assert whole and whole <= found[keys]


def test_stock_choices_and_an_instruction_are_no_leak_by_themselves(tmp_path):
    stock = ["True, True", "False, False", "True, False", "False, True"]
    items = [
        {"task": INSTRUCTION, "question": sentence(9, n), "choices": stock if n < 5 else [sentence(3, -n)]}
        for n in range(12)
    ]
    data = build(
        tmp_path, [quiz({"question": "So?", "choices": stock}, LABELS[0]), INSTRUCTION, sentence(9, 0)]
    )
    check(data, write_jsonl(tmp_path / "b.jsonl", items), ["task", "question", "choices"])
    assert marks(data) == [False, False, True]
