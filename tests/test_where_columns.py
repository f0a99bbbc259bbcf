"""A condition gives the answers of its plain, slow twin, on columns and on records."""

import random
import subprocess
import sys
from datetime import date, datetime, timezone
from decimal import Decimal

import pyarrow as pa
import pytest
from read_back import documents
from sample_data import write_jsonl

import tokenmill as tm
from tokenmill.columns.where import Where, values
from tokenmill.columns.where.syntax import NULL, Arithmetic, Element, Field, Length, Literal, Node
from tokenmill.errors import UsageError

BIG, NAN = 2**53, float("nan")
MOMENTS = [datetime(2024, 1, 2), datetime(2024, 1, 2, 3, 4, 5)]
COLUMNS = {
    "whole": (pa.int64(), [0, 1, 3, -2, BIG, BIG + 1, 2**63 - 1]),
    "small": (pa.int8(), [0, 1, 3]),
    "huge": (pa.uint64(), [1, BIG + 1, 2**64 - 1]),
    "real": (pa.float64(), [0.0, -0.0, 0.1, 3.0, NAN, float("inf"), float(BIG)]),
    "narrow": (pa.float32(), [0.1, 3.0, NAN, 2.0**24]),
    "money": (pa.decimal128(9, 2), [Decimal("0.10"), Decimal("3.00")]),
    "flag": (pa.bool_(), [True, False]),
    "word": (pa.string(), ["en", "de", "", "é", "😀", "3", "then"]),
    "coded": (pa.dictionary(pa.int32(), pa.string()), ["en", "3"]),
    "cell": (pa.large_string(), ["3", " 1 ", "0.1", "N/A", "", "TRUE", "1e2", "3.", "-nan", str(BIG + 1)]),
    "stamp": (pa.string(), ["2024-01-02", "2023-05-06T01:00", "NA", "2024-01-03 01:00:00", "2 Jan 2024"]),
    "day": (pa.date32(), [date(2024, 1, 2), date(2020, 1, 1)]),
    "naive": (pa.timestamp("s"), MOMENTS),
    "zoned": (pa.timestamp("us", "+02:00"), [each.replace(tzinfo=timezone.utc) for each in MOMENTS]),
    "tags": (pa.list_(pa.string()), [[], ["en"], ["de", None, "en"], ["3", "NA"], ["3", "x"]]),
    "marks": (pa.list_(pa.float64()), [[], [3.0, None], [NAN, 0.1], [float(BIG)]]),
    "meta": (pa.struct([("en", pa.int64())]), [{"en": 1}, {"en": None}]),
    "other": (pa.string(), ["3.0", "10", "9", "03", "+3", "", "na", "-0", str(BIG), "2024-01-02T00:00"]),
    "grid": (pa.list_(pa.list_(pa.int64())), [[], [[0, 3, 1]], [None, [BIG + 1]], [[], [3]]]),
    "spans": (pa.list_(pa.struct([("kind", pa.string())])), [[], [{"kind": "en"}, None], [{"kind": None}]]),
    "spelled": (pa.string(), ['[1, "en"]', '[[3], {"kind": 1}]', "", "[]", "[NaN]"]),
    "raw": (pa.binary(), [b"en", b""]),
    "nothing": (pa.null(), [None]),
}
LITERALS = f"""0 1 3 -0.0 0.1 3.0 {BIG} {BIG + 1} {BIG}.0 16777217 {2**64 - 1} 1e999 true false 'en' 'e' '' 'é' '3' 'NA'
'true' '2024-01-02' '2024-01-02T03:04:05' '2024-01-02T03:04:05.5' '2024-01-02T03:04:05Z'""".split()


PARTS = ["tags[0]", "tags[-1]", "marks[1]", "marks[-2]", "grid[0][2]", "grid[-1][0]", "grid[1]", "word[0]"]
PARTS += ["spans[0].kind", "spans[-1]", "spelled[0]", "spelled[1].kind", "nothing[0].a"]
NUMBERS = [
    "whole",
    "small",
    "huge",
    "real",
    "narrow",
    "money",
    "flag",
    "cell",
    "other",
    "nothing",
    "grid[1][0]",
]


def twin(node, record):
    """A value or an answer for one record. What cannot be used raises an error."""
    match node:
        case Literal(value):
            return value
        case Field(name):
            return values.or_null(record.get(name))
        case Length(of):
            return values.length(twin(of, record))
        case Element(of, key):
            return (values.item if isinstance(key, int) else values.member)(twin(of, record), key)
        case Arithmetic(first, steps):
            total = twin(first, record)
            for sign, operand in steps:
                total = values.calculate(sign, total, twin(operand, record))
            return total
        case Node("not", [operand]):
            answer = twin(operand, record)
            return None if answer is None else not answer
        case Node("and" | "or" as joint, operands):
            decisive, answers = joint == "or", []
            for operand in operands:
                answers.append(twin(operand, record))
                if answers[-1] is decisive:
                    return decisive
            return None if None in answers else not decisive
    left, right = (twin(operand, record) for operand in node.operands)
    if NULL in node.operands:
        return (left is None and right is None) == (node.operator == "==")
    return values.compare(node.operator, left, right)


def expected(where, records):
    """The answers for the records that have one, by their numbers."""
    answers = {}
    for number, record in enumerate(records):
        try:
            answers[number] = twin(where.tree, record)
        except values.UNUSABLE:
            continue
    return answers


def random_test(rng):
    def number(depth):
        if depth and rng.random() < 0.6:
            return f"{rng.choice(['', '-'])}({number(depth - 1)} {rng.choice('+-*/')} {number(depth - 1)})"
        return rng.choice(NUMBERS if rng.random() < 0.7 else [*LITERALS[:14], "1e308"])

    def field():
        if rng.random() < 0.25:
            return f"({rng.choice(NUMBERS)} {rng.choice('+-*/')} {number(1)})"
        name = rng.choice(PARTS if rng.random() < 0.25 else [*COLUMNS])
        return f"len({name})" if rng.random() < 0.1 else name

    def value():
        return field() if rng.random() < 0.3 else rng.choice(LITERALS)

    sign, negation = rng.choice(["==", "==", "!=", "<", "<=", ">", ">="]), rng.choice(["", "not "])
    return rng.choice(
        [
            f"{field()} {sign} {value()}",
            f"{value()} {sign} {field()}",
            f"{value()} <= {field()} {sign} {value()}",
            f"{rng.choice(['cell', 'other', 'stamp'])} {sign} {rng.choice(['cell', 'other', 'word'])}",
            f"{field()} is {negation}null",
            f"{field()} {negation}in ({', '.join(rng.sample(LITERALS, rng.randrange(4)))})",
            f"{value()} {negation}in {rng.choice(['tags', 'marks', 'word', *rng.sample([*COLUMNS], 1)])}",
            rng.choice([*COLUMNS]),
        ]
    )


def random_condition(rng, depth=2):
    if not depth or rng.random() < 0.5:
        return random_test(rng)
    left, right = random_condition(rng, depth - 1), random_condition(rng, depth - 1)
    return f"{rng.choice(['', 'not '])}({left} {rng.choice(['and', 'or'])} {right})"


def check_records(condition, records):
    where = Where(condition)
    answers, (kept, problems) = expected(where, records), where.evaluate(records)
    assert set(problems) == set(range(len(records))) - set(answers), condition
    assert kept[[*answers]].tolist() == [answer is True for answer in answers.values()], condition
    return answers


@pytest.mark.parametrize("seed", range(4))
def test_records_and_columns_agree_with_the_twin(seed):
    rng, known = random.Random(seed), {}
    whole = pa.table(
        {name: pa.array(rng.choices([*own, None], k=43), kind) for name, (kind, own) in COLUMNS.items()}
    )
    table = pa.concat_tables([whole.slice(3, 17), whole.slice(20)])
    records = table.to_pylist()
    for _ in range(400):
        where = Where(condition := random_condition(rng))
        answers = check_records(condition, records)
        if len(answers) == len(records):
            assert where.answers(table, known).to_pylist() == [*answers.values()], condition
            continue
        with pytest.raises(UsageError, match="--where cannot"):
            where.answers(table, known)
        if answers:
            assert where.answers(table.take([*answers])).to_pylist() == [*answers.values()], condition


def test_records_of_mixed_kinds_agree_with_the_twin():
    rng = random.Random(0)
    kinds = [own for _, own in COLUMNS.values()] + [[10**400, 1]]
    for _ in range(30):
        pools = {name: own + rng.choice(kinds) for name, (_, own) in COLUMNS.items()}
        records = [{name: rng.choice(pool) for name, pool in pools.items()} for _ in range(12)]
        for _ in range(20):
            check_records(random_condition(rng), records)


@pytest.mark.parametrize(
    ("condition", "record", "answer"),
    [
        ("q[0][2] == 0.9", {"q": [[0, 3, 0.9]]}, True),
        ("q[-1] == 2 and q[-2] == 1", {"q": [1, 2]}, True),
        ("q[2] > 0 or q[-3] > 0", {"q": [1, 2]}, None),
        ("q[0][1] == 3", {"q": "[[0, 3]]"}, True),
        ("pii[0].kind == 'ip' and len(pii) > 0", {"pii": [{"kind": "ip"}]}, True),
        ("q[0].a.b[1] == len(q[0].`c d`)", {"q": [{"a": {"b": [1, 2]}, "c d": "xy"}]}, True),
        ("a / b == 0.5", {"a": 1, "b": 2}, True),
        ("a / b > 0", {"a": 1, "b": 0}, None),
        ("a / b is null", {"a": 1.5, "b": 0.0}, True),
        ("a + b * 2 == 7 and (a + b) * 2 == 8 and a-b-1 == -3 and -a == -1", {"a": 1, "b": 3}, True),
        ("(a) / b / 2 == 1", {"a": "8", "b": "4"}, True),
        (f"a * a == {2**124}", {"a": 2**62}, True),
        (f"-a == {2**63}", {"a": -(2**63)}, True),
        ("a + 1 > a", {"a": str(BIG)}, True),
        ("a + 1 > 0", {"a": "N/A"}, None),
        ("a > b", {"a": "10", "b": "9"}, True),
        ("a > '9'", {"a": "10"}, False),
        ("a > b", {"a": "9", "b": ""}, None),
        ("a == b", {"a": "1.0", "b": "1"}, True),
        ("a == b", {"a": "007", "b": "7"}, False),
        ("a == b", {"a": str(BIG), "b": str(BIG + 1)}, False),
        ("a < b", {"a": "10", "b": "9 lives"}, True),
    ],
)
def test_answers_worked_out_by_hand(condition, record, answer):
    where = Where(condition)
    assert where.answers(pa.Table.from_pylist([record])).to_pylist() == [answer]
    kept, problems = where.evaluate([record])
    assert (kept.tolist(), problems) == ([answer is True], {})


@pytest.mark.parametrize(
    ("condition", "record", "message"),
    [
        ("a * a > 0", {"a": 1e200}, "too large"),
        ("a + 1 > 0", {"a": "many"}, r"'many' \+ 1, in \(a \+ 1\). Arithmetic needs numbers"),
        ("a[0] > 0", {"a": 3}, r"a\[0\] of 3. Only a list"),
        ("a[0].knd == 1", {"a": [{"kind": 1}]}, "Did you mean 'kind'"),
        ("a > 3", {"a": "1,234"}, "cannot tell whether '1,234' > 3"),
        ("a > 2024-01-02", {"a": 1}, "a date in quotes"),
        ("a + 1", {"a": 1}, "expected a comparison"),
        ("a + null > 1", {"a": 1}, "null"),
        ("(a > 1) + 1 > 1", {"a": 1}, "where a value belongs"),
        ("a[1.5] > 1", {"a": 1}, "a whole number"),
        ("-" * 5000 + "a > 1", {"a": 1}, "nested"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_what_has_no_answer_is_refused(condition, record, message):
    with pytest.raises(UsageError, match=message):
        Where(condition).answers(pa.Table.from_pylist([record]))


USUAL = ["n > 2.5", "cell >= 3", "cell in (1, 2)", "'1' in cell", "3 in list", "n == cell", "cell <= cell"]
USUAL += [
    "list[0] / n > 0.5",
    "len(list) - cell * 2 < -n",
    "cell in ('1', '2')",
    "cell == '1' or cell == '2'",
]


@pytest.mark.parametrize("condition", [*USUAL, "day < '1970-02-01'"])
def test_ordinary_columns_never_reach_python(condition, monkeypatch):
    numbers = pa.array(range(100))
    days, lists = numbers.cast(pa.int32()).cast(pa.date32()), [[n] for n in range(100)]
    table = pa.table({"n": numbers, "cell": numbers.cast(pa.string()), "list": lists, "day": days})
    where = Where(condition)
    answers = expected(where, table.to_pylist())
    for rule in ("compare", "calculate", "item", "length"):
        monkeypatch.setattr(values, rule, lambda *_, **__: pytest.fail("A single value was looked at."))
    assert where.answers(table).to_pylist() == [*answers.values()]


def test_a_condition_on_records_does_not_import_pandas():
    script = f"""
import sys
from tokenmill.columns.where import Where
records = [{{"n": n or None, "cell": str(n or "NA"), "list": [n], "day": "2024-01-30"}} for n in range(5)]
for condition in {[*USUAL, "day > '2024-01-02'", "day > 3", "n is null"]}:
    Where(condition).evaluate(records)
    assert "pandas" not in sys.modules, condition
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def build(source, output, **options):
    return tm.build(source, output, tokenizer="bytes", workers=1, quiet=True, **options)


@pytest.mark.parametrize(
    ("condition", "kept"),
    [("attributes.quality[0][2] > 0.5", "a"), ("pii[-1].kind == 'ip'", "b"), ("len(pii) / n >= 0.5", "b")],
)
def test_elements_and_arithmetic_in_a_build_a_view_and_convert(tmp_path, condition, kept):
    records = [
        {"text": "a", "attributes": {"quality": [[0, 3, 0.9]]}, "pii": [], "n": 1},
        {"text": "b", "attributes": {"quality": [[0, 1, 0.1]]}, "pii": [{"kind": "ip"}], "n": 2},
        {"text": "c", "attributes": {"quality": []}, "pii": [{"kind": "email"}], "n": 0},
    ]
    write_jsonl(source := tmp_path / "in.jsonl", records)
    assert documents(build(source, tmp_path / "some", where=condition)) == [*kept]
    whole = build(source, tmp_path / "all", keep="attributes,pii,n")
    assert documents(whole.where(condition)) == [*kept]
    assert documents(tm.convert(tmp_path / "all", tmp_path / "less", where=condition, workers=1)) == [*kept]


@pytest.mark.parametrize(
    ("condition", "kept"), [("score > 3", "ac"), ("score > votes", "c"), ("score * 2 == 7", "a")]
)
def test_a_semicolon_csv_has_decimal_commas(tmp_path, condition, kept):
    source = tmp_path / "in.csv"
    source.write_text("text;score;votes;pages\na;3,5;10;1,2\nb;1,125;9;1,2,3\nc;10;9,5;iv\nd;;1;\n")
    assert documents(build(source, tmp_path / "some", where=condition)) == [*kept]
    whole = build(source, tmp_path / "all", keep="score,votes,pages")
    assert documents(whole.where(condition)) == [*kept]
    assert whole.table(["score", "pages"]).to_pylist()[0] == {"score": "3.5", "pages": "1,2"}
