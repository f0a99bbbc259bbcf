"""A record's field by its dotted name: `a.b` is in `a`, or is itself a key."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final

MISSING: Final[Any] = object()


class Verbatim(dict[str, Any]):
    """An object from a table's JSON column. Its nulls were written, where a table's own are only filled in."""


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
