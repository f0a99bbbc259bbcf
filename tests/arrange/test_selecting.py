"""--where, --filter and --sample, and what is refused before any work."""

import csv
import json
import operator
import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fault_injection import command
from read_back import documents
from run_command import run
from sample_data import texts, write_jsonl

import tokenmill as tm
from tokenmill.columns.where import Where
from tokenmill.errors import UsageError

ROWS = [
    {"text": "a", "score": 2, "lang": "en", "ok": True},
    {"text": "b", "score": 10, "lang": "de", "ok": False},
    {"text": "c", "score": None, "lang": "fr", "ok": None},
    {"text": "d", "score": 3, "lang": "en", "ok": True},
]


def build(source, out, **options):
    return tm.build(source, out, tokenizer="bytes", workers=1, **options)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("score >= 3", "bd"),
        ("not score >= 3", "a"),
        ("2 < score < 10", "d"),
        ("score in (2, 10)", "ab"),
        ("score not in (2, 10)", "d"),
        ("lang in ['de', 'fr'] or ok and score = 2", "abc"),
        ("not ok", "b"),
        ("'e' in `lang`", "abd"),
    ],
)
def test_where_means_the_same_in_every_input_format(tmp_path, suffix, where, kept):
    source = tmp_path / f"in.{suffix}"
    if suffix == "jsonl":
        write_jsonl(source, ROWS)
    elif suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), source)
    else:
        with source.open("w", newline="") as file:
            csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS)])
    assert documents(build(source, tmp_path / "out", where=where)) == list(kept)
    assert json.loads((tmp_path / "out/tokenmill.json").read_text())["records"]["dropped"] == {
        "where": 4 - len(kept)
    }


def test_a_null_in_a_records_list_is_only_another_item():
    keep, problems = Where("'spam' not in tags").evaluate([{"tags": ["a", None]}, {"tags": [None, "spam"]}])
    assert (keep.tolist(), problems) == ([True, False], {})


def test_any_expression_is_evaluated_or_refused():
    rng, parsed = random.Random(0), 0
    words = [
        "a",
        "b",
        "a.b",
        "`a`",
        "1",
        "-2.5",
        "1e999",
        "'x'",
        "'1'",
        "null",
        "true",
        "==",
        "!=",
        "<",
        ">=",
        "in",
        "in",
        "not",
        "is",
        "and",
        "or",
        "(",
        ")",
        "[",
        "]",
        ",",
        "'",
        "\\",
        "é",
    ]
    values = [None, 1, 10**400, float("nan"), "x", "", "1", True, [], [1, "x", None], {"b": 1}, b"x"]
    rows = [{}, *({"a": a, "b": b} for a in values for b in values[::2])]
    for _ in range(30_000):
        try:
            where = Where(" ".join(rng.choices(words, k=rng.randrange(2, 7))))
        except UsageError as error:
            assert "--where" in str(error)
        else:
            parsed += 1
            assert len(where.evaluate(rows)[0]) == len(rows)
    assert parsed > 100


def expression(rng, rows, depth):
    """Its source, and its truth for each row: 0 false, 1 unknown, 2 true."""
    if depth and (joint := rng.choice(["and", "or", "not", None])):
        (left, lefts), (right, rights) = (expression(rng, rows, depth - 1) for _ in range(2))
        if joint == "not":
            return f"not ({left})", [2 - truth for truth in lefts]
        return f"({left}) {joint} ({right})", list(map(min if joint == "and" else max, lefts, rights))
    field, number = rng.choice("ab"), rng.randrange(4)
    source, test = rng.choice(
        [
            (f"< {number}", operator.lt),
            (f">= {number}", operator.ge),
            (f"!= {number}", operator.ne),
            (f"in ({number}, 1)", lambda value, number: value in (number, 1)),
        ]
    )
    values = [row.get(field) for row in rows]
    return f"{field} {source}", [1 if v in (None, "") else 2 * test(float(v), number) for v in values]


@pytest.mark.parametrize("values", [[None, 0, 1, 2.5, 3], [None, "", "1", "10", 2]])
def test_where_agrees_with_three_valued_logic(values):
    rng, rows = random.Random(0), [{}, *({"a": a, "b": b} for a in values for b in values)]
    for _ in range(300):
        source, truths = expression(rng, rows, 3)
        keep, problems = Where(source).evaluate(rows)
        assert (keep.tolist(), problems) == ([truth == 2 for truth in truths], {}), source


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--where", "score >", "found the end"),
        ("--where", "abs(text) > 3", "character 4"),
        ("--where", "(" * 5000, "nested"),
        ("--where", "lang in ('en', null)", "compare with null"),
        ("--where", "scor > 3", "Did you mean 'score'"),
        ("--filter", "absent_module:keep", "No module named"),
        ("--filter", "json:absent", "no attribute"),
        ("--filter", "json", "module:function"),
    ],
    ids=range(8),
)
def test_a_bad_selection_is_refused_before_any_work(tmp_path, option, value, cause):
    result = run(*command(write_jsonl(tmp_path / "in.jsonl", ROWS), tmp_path / "out", option, value))
    assert result.returncode == 2
    assert cause in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_filter_sees_whole_records_and_its_failure_names_the_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "high_scores.py").write_text("def keep(record):\n    return record['score'] > 2\n")
    source, name = write_jsonl(tmp_path / "in.jsonl", ROWS), "high_scores:keep"
    assert documents(build(source, "good", filter=name, where="score != null")) == ["b", "d"]
    with pytest.raises(tm.TokenmillError, match=r"line 3: --filter high_scores:keep raised TypeError"):
        build(source, "bad", filter=name)


def test_a_sample_has_its_share_and_follows_the_seed(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", texts(2000, words=2))
    small, large, other = (
        set(documents(build(source, tmp_path / f"{share}-{seed}", sample=share, seed=seed)))
        for share, seed in [(0.1, 0), (0.5, 0), (0.5, 1)]
    )
    assert 150 < len(small) < 250
    assert small < large
    assert 400 < len(large & other) < 600
