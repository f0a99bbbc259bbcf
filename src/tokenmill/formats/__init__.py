"""Shard formats. Adding one is a module with its writer and reader, and a line in this table."""

from tokenmill.errors import UsageError, choices
from tokenmill.formats.base import Format
from tokenmill.formats.datatrove import Datatrove
from tokenmill.formats.llmc import Llmc
from tokenmill.formats.megatron import Megatron
from tokenmill.formats.nanogpt import NanoGpt
from tokenmill.formats.npy import Npy
from tokenmill.formats.olmo import Olmo
from tokenmill.formats.parquet import Parquet

# Of two with the same suffix, the one that can be recognised comes first.
FORMATS: dict[str, Format] = {
    format.name: format for format in (Megatron(), Llmc(), NanoGpt(), Npy(), Olmo(), Datatrove(), Parquet())
}


def find_format(name: str) -> Format:
    if name.lower() not in FORMATS:
        raise UsageError(f"There is no format {name!r}. {choices(name, FORMATS)}")
    return FORMATS[name.lower()]
