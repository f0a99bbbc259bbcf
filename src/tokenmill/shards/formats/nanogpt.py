"""nanoGPT's `.bin`: bare ids, with nothing to say how wide they are or where documents end."""

from collections.abc import Mapping
from typing import ClassVar

from tokenmill.shards.formats.base import Format
from tokenmill.storage.blob import Blob


class NanoGpt(Format):
    name = "nanogpt"
    trainer = "nanoGPT"
    suffixes: ClassVar = {"tokens": ".bin"}
    dtypes = ("uint16",)  # its loader reads nothing else

    def records_width(self, files: Mapping[str, Blob]) -> bool:
        return False
