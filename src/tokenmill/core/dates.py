"""ISO 8601 dates, read alike on every Python. 3.10 reads only what its own `isoformat` writes."""

import re
from datetime import date, datetime

_MOMENT = re.compile(
    r"""(?P<year>\d{4})-?(?:(?P<month>\d\d)-?(?P<day>\d\d)|W(?P<week>\d\d)(?:-?(?P<weekday>\d))?)
    (?:.(?P<hour>\d\d)(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?
    \ ?(?:(?P<utc>Z)|(?P<zone_hour>[-+]\d\d)(?::?(?P<zone_minute>\d\d))?)?)?""",
    re.VERBOSE | re.ASCII,
)


def parse_moment(text: str) -> datetime:
    """Raises ValueError for what is not a date."""
    if not (match := _MOMENT.fullmatch(text)):
        return datetime.fromisoformat(text)
    part = match.groupdict("00")
    if match["week"]:
        day = date.fromisocalendar(int(part["year"]), int(part["week"]), int(match["weekday"] or 1))
    else:
        day = date(int(part["year"]), int(part["month"]), int(part["day"]))
    clock = f"{part['hour']}:{part['minute']}:{part['second']}.{part['fraction']:0<6.6}"
    zone_hour = "+00" if match["utc"] else match["zone_hour"]
    zone = f"{zone_hour}:{part['zone_minute']}" if zone_hour else ""
    return datetime.fromisoformat(f"{day}T{clock}{zone}")
