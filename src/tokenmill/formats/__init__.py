"""Shard formats. Adding one is a module with its writer and reader, and a line in this table."""

from tokenmill.errors import UsageError, choices
from tokenmill.formats.base import Format
from tokenmill.formats.megatron import Megatron

FORMATS: dict[str, Format] = {format.name: format for format in (Megatron(),)}


def find_format(name: str) -> Format:
    if name.lower() not in FORMATS:
        raise UsageError(f"There is no format {name!r}. {choices(name, FORMATS)}")
    return FORMATS[name.lower()]
