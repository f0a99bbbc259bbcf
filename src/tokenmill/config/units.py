"""Counts, sizes and shares as people type them, and as they like to read them."""

import re
from decimal import Decimal

from tokenmill.errors import UsageError

_QUANTITY = re.compile(r"((?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][+-]?\d{1,2})?) ?([A-Za-z]*)", re.ASCII)
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+", re.ASCII)
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
# As in GNU tools: a bare letter or "iB" is a power of 1024, and "B" a power of 1000.
_SIZE_UNITS = {"": 1, "b": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmgt", 1)
    for ending, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_LARGEST = 2**62


def _quantity(value: object, units: dict[str, int]) -> Decimal | None:
    text = str(value).strip().replace("_", "")
    match = _QUANTITY.fullmatch(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
    if not match or match[2].lower() not in units:
        return None
    return Decimal(match[1]) * units[match[2].lower()]


def parse_count(value: object, option: str, least: int = 1) -> int:
    """A whole number such as 4096, 100M, 10B or 1e9."""
    count = _quantity(value, _COUNT_UNITS)
    if count is None or not least <= count <= _LARGEST or count != int(count):
        raise UsageError(
            f"{option} takes a whole number from {least} to 2^62, such as 4096, 100M, 10B or 1e9, "
            f"not {value!r}."
        )
    return int(count)


def parse_size(value: object, option: str) -> int:
    """A number of bytes such as 64MiB, 1GB or GNU's 2500m."""
    size = _quantity(value, _SIZE_UNITS)
    # GNU reads a lone "b" as 512 bytes and everyone else as one, so neither is assumed.
    if size is None or not 1 <= size <= _LARGEST or re.search(r"\d ?b$", str(value).strip()):
        raise UsageError(f"{option} takes a size such as 64MiB, 1GB or 2500m, not {value!r}.")
    return int(size)


def parse_share(value: object, option: str) -> float:
    """A share from 0 to 1, written as 0.1 or 10%."""
    text = str(value).strip()
    number = _quantity(text.removesuffix("%").strip(), {"": 1})
    if number is None or (share := number / (100 if text.endswith("%") else 1)) > 1:
        raise UsageError(f"{option} takes a share from 0 to 1, such as 0.1 or 10%, not {value!r}.")
    return float(share)


def _scaled(number: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:,.{0 if number >= 100 else 1}f}{units[-1]}"


def show_count(count: float) -> str:
    return _scaled(count, ("", "k", "M", "B", "T"))


def show_size(size: float) -> str:
    return _scaled(size, (" B", " kB", " MB", " GB", " TB"))


def show_time(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
