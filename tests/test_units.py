import pytest

from tokenmill.errors import UsageError
from tokenmill.values import parse_count, parse_share, parse_size, show_count, show_size, show_time

GOOD = {
    parse_count: {"10B": 10**10, "100M": 10**8, "1e9": 10**9, "1.5k": 1500, "1,000": 1000, 1e3: 1000},
    parse_size: {"64MiB": 64 << 20, "1GB": 10**9, "2500m": 2500 << 20, "1.5 kB": 1500, 7: 7},
    parse_share: {"10%": 0.1, "0.1": 0.1, 1: 1.0, "0 %": 0.0},
}
BAD = {parse_count: [0, "1.5", "1,5", "1e99"], parse_size: [0, "2b", "1XB"], parse_share: [2, "101%"]}


@pytest.mark.parametrize("parse", GOOD)
def test_what_people_type(parse):
    assert {text: parse(text, "--x") for text in GOOD[parse]} == GOOD[parse]


@pytest.mark.parametrize("parse", BAD)
def test_a_refusal_names_the_option(parse):
    for value in [*BAD[parse], "", "-1", "nan", True]:
        with pytest.raises(UsageError, match="--x takes"):
            parse(value, "--x")


def test_what_people_read():
    assert [show_count(n) for n in (0, 999, 999_999, 1.25e10)] == ["0", "999", "1M", "12.5B"]
    assert [show_size(n) for n in (12, 147e6, 2e15)] == ["12 B", "147 MB", "2,000 TB"]
    assert [show_time(n) for n in (0.24, 53, 600, 7200)] == ["0.2 s", "53 s", "10 min", "2.0 h"]
