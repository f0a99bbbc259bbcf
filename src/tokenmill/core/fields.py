"""A record's fields: finding one by its dotted name, and reading a date or a decimal comma in one."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache
from typing import Any, Final

MISSING: Final[Any] = object()


class Verbatim(dict[str, Any]):
    """An object from a table's JSON column. Its nulls were written, where a table's own are only filled in."""


class SemicolonRow(dict[str, Any]):
    """A row of a CSV file with semicolons between its cells, which is how one with decimal commas is saved."""


class DecimalComma(str):
    """A cell such as `3,5` in such a row. Anywhere else, a comma may mark thousands or separate two numbers."""

    @property
    def with_point(self) -> str:
        return self.replace(",", ".")


_DECIMAL_COMMA = re.compile(r" *[-+]?(0|[1-9][0-9]*)?,[0-9]+([eE][-+]?[0-9]{1,2})? *")


def as_object(value: Any) -> Any:
    """The object that a text spells in JSON, as tables often store one. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            found = json.loads(value)
            if "\\ud" in value or "\\uD" in value:  # UTF-8 cannot hold half of a surrogate pair.
                return json.loads(json.dumps(found, ensure_ascii=False).encode(errors="replace"))
            return found
    return value


def lookup(value: Any, dotted: str) -> Any:
    if not isinstance(value := as_object(value), dict):
        return None if value is None else MISSING
    if dotted in value:
        return value[dotted]
    cut = len(dotted)
    while (cut := dotted.rfind(".", 0, cut)) >= 0:
        if dotted[:cut] in value:
            found = lookup(value[dotted[:cut]], dotted[cut + 1 :])
            if found is not MISSING:
                return found
    return MISSING


def column(rows: Sequence[dict[str, Any]], dotted: str) -> list[Any]:
    """One field of every row, MISSING where it is absent."""
    if "." not in dotted:
        return [row.get(dotted, MISSING) for row in rows]
    return [lookup(row, dotted) for row in rows]


def typed_column(rows: Sequence[dict[str, Any]], dotted: str) -> list[Any]:
    """As `column`, but a cell that is a number with a decimal comma is a DecimalComma."""
    values = column(rows, dotted)
    if SemicolonRow in set(map(type, rows)):
        for at, (row, value) in enumerate(zip(rows, values)):
            if isinstance(row, SemicolonRow) and isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value):
                values[at] = DecimalComma(value)
    return values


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
