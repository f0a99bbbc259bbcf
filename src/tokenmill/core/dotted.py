"""A record's field by its dotted name: `a.b` is in `a`, or is itself a key."""

from collections.abc import Sequence
from typing import Any, Final

MISSING: Final[Any] = object()


class Verbatim(dict[str, Any]):
    """An object from a table's JSON column. Its nulls were written, where a table's own are only filled in."""


def lookup(value: Any, dotted: str) -> Any:
    if not isinstance(value, dict):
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
