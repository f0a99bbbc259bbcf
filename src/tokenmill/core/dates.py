"""Dates in ISO 8601 and in the other usual forms. Python 3.10 reads only what its own `isoformat` writes."""

import re
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache

_MOMENT = re.compile(
    r"""(?P<year>\d{4})-?(?:(?P<month>\d\d)-?(?P<day>\d\d)|W(?P<week>\d\d)(?:-?(?P<weekday>\d))?)
    (?:.(?P<hour>\d\d)(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?
    \ ?(?:(?P<utc>Z)|(?P<zone_hour>[-+]\d\d)(?::?(?P<zone_minute>\d\d))?)?)?""",
    re.VERBOSE | re.ASCII,
)


# How a date begins, in a pattern that Arrow can match too.
DATE_START = (
    r"^ *([0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}"
    r"|([0-9]{1,2}[-/.][0-9]{1,2}[-/.]|[0-9]{1,2}[- ][A-Za-z]{3,9}[- ]|[A-Za-z]{3,9} [0-9]{1,2},? )[0-9]{4})"
)
_DATE_START = re.compile(DATE_START)
_ORDERS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")


@lru_cache(1 << 14)
def _days(spelling: str) -> frozenset[date]:
    """Each day that a text can mean."""
    days = set()
    for order in _ORDERS:
        with suppress(ValueError):
            days.add(datetime.strptime(re.sub("[-/.,]", " ", spelling), order).date())
    return frozenset(days)


def is_date(text: str) -> bool:
    """Whether a text is written as a date, perhaps with a time. It may still mean two days."""
    start = _DATE_START.match(text)
    if not start or not (days := _days(start[1])):
        return False
    return bool(_MOMENT.fullmatch(f"{min(days)}{text[start.end() :].rstrip()}"))


def is_ambiguous(text: str) -> bool:
    start = _DATE_START.match(text)
    return start is not None and len(_days(start[1])) > 1


def _in_iso(text: str) -> str:
    start = _DATE_START.match(text)
    if not start or len(days := _days(start[1])) != 1:
        raise ValueError(f"{text!r} is not one date")
    return f"{min(days)}{text[start.end() :].rstrip()}"


def parse_moment(text: str) -> datetime:
    """Raises ValueError for what is not a date, and for one such as 01/02/2024, which could be two."""
    if not (match := _MOMENT.fullmatch(text) or _MOMENT.fullmatch(_in_iso(text))):
        raise ValueError(f"{text!r} is not a date")
    part = match.groupdict("00")
    if match["week"]:
        day = date.fromisocalendar(int(part["year"]), int(part["week"]), int(match["weekday"] or 1))
    else:
        day = date(int(part["year"]), int(part["month"]), int(part["day"]))
    clock = f"{part['hour']}:{part['minute']}:{part['second']}.{part['fraction']:0<6.6}"
    zone_hour = "+00" if match["utc"] else match["zone_hour"]
    zone = f"{zone_hour}:{part['zone_minute']}" if zone_hour else ""
    return datetime.fromisoformat(f"{day}T{clock}{zone}")
