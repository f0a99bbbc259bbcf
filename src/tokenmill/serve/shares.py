"""How a source with `by` divides itself among its cells: by the values that it names, or by their sizes."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from decimal import ROUND_HALF_EVEN, Context, Decimal
from fractions import Fraction
from typing import Any

Values = tuple[Any, ...]  # One for each column of `by`.

_DIGITS = 20


def _spelled(value: object) -> str:
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def label(values: object) -> str:
    """A cell's values as its name and a mix file have them: "en", "true", or "en/4" for two columns."""
    return "/".join(map(_spelled, values if isinstance(values, tuple) else (values,)))


def _respelled(part: str) -> str:
    if part.lower() in ("true", "false", "null"):
        return part.lower()
    with suppress(ValueError):
        return _spelled(int(part) if part.isdecimal() else float(part))
    return part


def _loose(name: str) -> str:
    return "/".join(map(_respelled, name.split("/")))


def match(keys: Mapping[Any, Any], cells: Collection[Values]) -> dict[Any, Values]:
    """The cell that each key names, where there is one. 4, 4.0 and "4" name the same, since TOML's keys are text."""
    # Nulls come first, so that the text "null" keeps its own name.
    labelled = {label(values): values for values in sorted(cells, key=lambda values: None not in values)}
    # A column that was kept from a CSV file is text, with values such as "True" and "4.0".
    alike: dict[str, list[Values]] = {}
    for name, values in labelled.items():
        alike.setdefault(_loose(name), []).append(values)
    labelled = {name: same[0] for name, same in alike.items() if len(same) == 1} | labelled
    found = {}
    for key in keys:
        if (values := key if isinstance(key, tuple) else (key,)) in cells:
            found[key] = values
        elif cell := labelled.get(label(key)) or labelled.get(_loose(label(key))):
            found[key] = cell
    return found


def tempered(tokens: Sequence[int], alpha: Fraction) -> list[Fraction]:
    """Weights that go as tokens ** alpha.

    The order of a run depends on their last digit. Decimal's ln and exp are correctly rounded on every machine,
    and the power of a float is not.
    """
    context, most = Context(_DIGITS, ROUND_HALF_EVEN, -999, 999, traps=[]), Decimal(max(tokens))
    power = context.divide(Decimal(alpha.numerator), Decimal(alpha.denominator))
    logs = (context.ln(context.divide(Decimal(count), most)) for count in tokens)
    return [Fraction(context.exp(context.multiply(power, log))) for log in logs]
