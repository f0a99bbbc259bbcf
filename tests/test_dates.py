import pytest

from tokenmill.core.fields import parse_moment


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("2024-03-05", "2024-03-05T00:00:00"),
        ("20240305", "2024-03-05T00:00:00"),
        ("2024-W10-2", "2024-03-05T00:00:00"),
        ("2024-03-05T06:07:08Z", "2024-03-05T06:07:08+00:00"),
        ("2024-03-05 06:07:08.5-0330", "2024-03-05T06:07:08.500000-03:30"),
        ("20240305T060708,123456789+01", "2024-03-05T06:07:08.123456+01:00"),
    ],
)
def test_every_python_reads_the_same_dates(text, meaning):
    assert parse_moment(text).isoformat() == meaning


@pytest.mark.parametrize("text", ["", "yesterday", "2024-13-01", "2024-03-05T25:00"])
def test_what_is_not_a_date_is_refused(text):
    with pytest.raises(ValueError):
        parse_moment(text)
