"""Shard formats. Adding one is a module with its writer and reader, and a line in this table."""

from tokenmill.errors import UsageError, choices
from tokenmill.shards.formats.base import Format
from tokenmill.shards.formats.datatrove import Datatrove
from tokenmill.shards.formats.llmc import Llmc
from tokenmill.shards.formats.megatron import Megatron
from tokenmill.shards.formats.nanogpt import NanoGpt
from tokenmill.shards.formats.npy import Npy
from tokenmill.shards.formats.olmo import Olmo
from tokenmill.shards.formats.parquet import Parquet

# Of two with the same suffix, the one that can be recognised comes first.
FORMATS: dict[str, Format] = {
    format.name: format for format in (Megatron(), Llmc(), NanoGpt(), Npy(), Olmo(), Datatrove(), Parquet())
}


def find_format(name: str) -> Format:
    if name.lower() not in FORMATS:
        raise UsageError(f"There is no format {name!r}. {choices(name, FORMATS)}")
    return FORMATS[name.lower()]
