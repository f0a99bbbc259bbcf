"""A condition gives the same answers on columns as on records."""

import random
from datetime import date, datetime, timezone
from decimal import Decimal

import pyarrow as pa
import pytest

from tokenmill.columns.where import Where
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
    "raw": (pa.binary(), [b"en", b""]),
    "nothing": (pa.null(), [None]),
}
LITERALS = f"""0 1 3 -0.0 0.1 3.0 {BIG} {BIG + 1} {BIG}.0 16777217 {2**64 - 1} 1e999 true false 'en' 'e' '' 'é' '3' 'NA'
'true' '2024-01-02' '2024-01-02T03:04:05' '2024-01-02T03:04:05.5' '2024-01-02T03:04:05Z'""".split()


def random_test(rng):
    def field():
        return ("len({})" if rng.random() < 0.1 else "{}").format(rng.choice([*COLUMNS]))

    def value():
        return field() if rng.random() < 0.3 else rng.choice(LITERALS)

    sign, negation = rng.choice(["==", "==", "!=", "<", "<=", ">", ">="]), rng.choice(["", "not "])
    return rng.choice(
        [
            f"{field()} {sign} {value()}",
            f"{value()} {sign} {field()}",
            f"{value()} <= {field()} {sign} {value()}",
            f"{field()} is {negation}null",
            f"{field()} {negation}in ({', '.join(rng.sample(LITERALS, rng.randrange(4)))})",
            f"{value()} {negation}in {rng.choice(['tags', 'marks', 'word', field()])}",
            rng.choice([*COLUMNS]),
        ]
    )


def random_condition(rng, depth=2):
    if not depth or rng.random() < 0.5:
        return random_test(rng)
    left, right = random_condition(rng, depth - 1), random_condition(rng, depth - 1)
    return f"{rng.choice(['', 'not '])}({left} {rng.choice(['and', 'or'])} {right})"


@pytest.mark.parametrize("seed", range(4))
def test_records_and_columns_agree(seed):
    rng, known = random.Random(seed), {}
    whole = pa.table(
        {name: pa.array(rng.choices([*values, None], k=43), kind) for name, (kind, values) in COLUMNS.items()}
    )
    table = pa.concat_tables([whole.slice(3, 17), whole.slice(20)])
    rows = table.to_pylist()
    for _ in range(500):
        where = Where(condition := random_condition(rng))
        kept, problems = where.evaluate(rows)
        if not problems:
            assert where.on_columns(table, known).to_pylist() == kept.tolist(), condition
            continue
        with pytest.raises(UsageError) as refusal:
            where.on_columns(table, known)
        assert str(refusal.value) == problems[min(problems)], condition
        if good := [row for row in range(len(rows)) if row not in problems]:
            assert where.on_columns(table.take(good)).to_pylist() == kept[good].tolist(), condition


@pytest.mark.parametrize(
    "condition",
    ["n > 2.5", "cell >= 3", "cell in (1, 2)", "'1' in cell", "3 in list", "day < '1970-02-01'", "n == cell"],
)
def test_ordinary_values_never_reach_python(condition, monkeypatch):
    numbers = pa.array(range(100))
    days, lists = numbers.cast(pa.int32()).cast(pa.date32()), [[n] for n in range(100)]
    table = pa.table({"n": numbers, "cell": numbers.cast(pa.string()), "list": lists, "day": days})
    monkeypatch.delattr("tokenmill.columns.where.columns.compare_pair")
    where = Where(condition)
    assert where.on_columns(table).to_pylist() == where.evaluate(table.to_pylist())[0].tolist()
