"""A column's values and a build's request in words, as both `inspect` and `report` show them."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from tokenmill.options import flag

_LONGEST_VALUE = 80  # characters
_INPUTS_SHOWN = 10


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def label(row: Mapping[str, Any]) -> str:
    """What a row of a breakdown stands for."""
    if "other" in row:
        return "(other values)"
    if "value" not in row:
        low, high = row["from"], row["below"]
        if low is None:
            return "(numbers)" if high is None else f"under {high}"
        return f"{low} and over" if high is None else f"{low} to under {high}"
    value = row["value"]
    if isinstance(value, str) and value.isprintable() and value.strip() == value != "":
        return value if len(value) <= _LONGEST_VALUE else f"{value[:30]}...{value[33 - _LONGEST_VALUE :]}"
    return "(null)" if value is None else shortened(json.dumps(value, ensure_ascii=False))


def _flags(name: str, value: Any) -> list[str]:
    """An option as it would be typed."""
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if name == "fim_tokens":
        value = ",".join(value)
    words = []
    values = value if isinstance(value, list) else [value]
    for each in values:
        if isinstance(each, list):
            key, given = each
            each = f"{key}={given if isinstance(given, str) else json.dumps(given)}"
        words.append(f"{flag(name)} {shlex.quote(str(each))}")
    return words


def as_typed(request: Mapping[str, Any]) -> dict[str, str]:
    """A request's inputs and options, as they would be typed."""
    names = request["inputs"]
    more = f" and {len(names) - _INPUTS_SHOWN:,} more" if len(names) > _INPUTS_SHOWN else ""
    options = [words for name, value in request["options"].items() for words in _flags(name, value)]
    return {
        "inputs": f"{shlex.join(names[:_INPUTS_SHOWN])}{more} ({request['files']:,} in all)",
        "options": " ".join(options),
    }
