"""A stored file as chunks of its uncompressed bytes."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

from tokenmill.errors import TokenmillError
from tokenmill.inputs.base import FileRange


def decompressed(source: FileRange) -> Iterator[bytes]:
    file, compression, step = source.file, source.kind.compression, source.reading.block_size
    file.seek(0)
    if compression is None:
        yield from iter(partial(file.read, step), b"")
        return
    damage: tuple[Any, ...] = (OSError, EOFError)
    if compression == "gzip":
        from isal import igzip, isal_zlib

        damage += (isal_zlib.error,)
        chunks = iter(partial(cast(Any, igzip).IGzipFile(fileobj=file, mode="rb").read, step), b"")
    elif compression == "zstd":
        import pyarrow as pa

        # Arrow closes what it wraps, and the file is the caller's.
        lent = pa.PythonFile(SimpleNamespace(read=file.read, close=lambda: None, closed=False), "r")
        chunks = iter(partial(pa.CompressedInputStream(lent, "zstd").read, step), b"")
    elif compression == "bz2":
        import bz2

        chunks = _streams(file, bz2.BZ2Decompressor, step)
    else:
        import lzma

        damage += (lzma.LZMAError,)
        chunks = _streams(file, lzma.LZMADecompressor, step)
    try:
        if not source.size:
            raise EOFError("the file is empty")
        yield from chunks
    except damage as error:
        if getattr(error, "errno", None):  # the disk's fault, not the data's
            raise
        if "requires too much memory" in str(error):
            raise TokenmillError(
                f"{source.name} was compressed with a window of over 128 MiB. Unpack it with "
                "`zstd -d --long=31`, or compress it again without --long."
            ) from error
        raise TokenmillError(
            f"{source.name}: the {compression} data is damaged or cut short by byte {file.tell():,} "
            f"({error}). Fetch the file again or, if it is not {compression}, correct its suffix."
        ) from error


def _streams(file: BinaryIO, decompressor: Any, step: int) -> Iterator[bytes]:
    """Read concatenated streams. BZ2File and LZMAFile would silently take a damaged later one for padding."""
    data = b""
    while data := data or file.read(1 << 16):
        data = data.lstrip(b"\0")
        if not data:
            continue
        stream = decompressor()
        while not stream.eof:
            if stream.needs_input and not data:
                data = file.read(1 << 16)
                if not data:
                    raise EOFError("it ends in mid-stream")
            if chunk := stream.decompress(data, step):
                yield chunk
            data = b""
        data = stream.unused_data
