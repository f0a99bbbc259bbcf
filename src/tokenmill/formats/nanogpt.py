"""nanoGPT's `.bin`: bare ids, with nothing to say how wide they are or where documents end."""

from typing import ClassVar

from tokenmill.formats.base import Format


class NanoGpt(Format):
    name = "nanogpt"
    suffixes: ClassVar = {"tokens": ".bin"}
    dtypes = ("uint16",)  # its loader reads nothing else
