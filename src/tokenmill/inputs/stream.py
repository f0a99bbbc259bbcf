"""A text file as chunks of UTF-8, and those chunks cut at the ends of records."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

from tokenmill.errors import TokenmillError
from tokenmill.inputs import base
from tokenmill.inputs.base import FileRange, Gap

# Where the first and the last record of a chunk end; 0 if none does.
Ends = Callable[[bytes], tuple[int, int]]
HeadTest = Callable[[bytes], bool]

_HEAD = 1 << 16
_WIDE = re.compile(rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|\0[^\0]\0[^\0]|[^\0]\0[^\0]\0")
_BINARY = re.compile(rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY&SY|PAR1\x15|ARROW1\0|PK\x03\x04")
_TAR = re.compile(rb".{257}ustar[\0 ][0 ][0\0]", re.DOTALL)
_TAR_HEADER = 512
_WARC = re.compile(rb"WARC/[01]\.\d+\r")
_WIKIEXTRACTOR = re.compile(rb'<doc id="\d+"[^>\n]* (url|title)="')

# Undecodable bytes stay invalid in UTF-8, so that they cost their own record and no other.
codecs.register_error("tokenmill.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def take(chunks: Iterator[bytes], count: int) -> bytes:
    """Take chunks until they make `count` bytes or run out."""
    head = b""
    while len(head) < count and (chunk := next(chunks, None)) is not None:
        head += chunk
    return head


def whole_file(source: FileRange) -> Iterator[bytes]:
    """The whole file as chunks of UTF-8, whatever its compression and encoding."""
    chunks = _not_an_archive(source, source.decompressed())
    return _checked(source, chunks if source.reading.utf8 else _transcoded(source, chunks))


def lines(source: FileRange, is_document: HeadTest | None = None) -> tuple[Iterator[bytes], bool]:
    """The lines whose first byte is in the source's range, and what `is_document` says of the file's head.

    Every range judges by the same head, so they cannot disagree. A file that cannot be cut at LF goes
    whole to its first range.
    """
    probe = source if source.whole else replace(source, reading=replace(source.reading, block_size=_HEAD))
    rest, step = whole_file(probe), source.reading.block_size
    taken = take(rest, _HEAD)
    head = taken[:_HEAD]
    chunks: Iterator[bytes] = chain((taken[at : at + step] for at in range(0, len(taken), step)), rest)
    # Old Macs end lines with CR. In any other file a lone CR is text.
    mac = b"\r" in head[:-1] and b"\n" not in head
    if mac:
        decode = io.IncrementalNewlineDecoder(None, translate=True).decode
        head = head.replace(b"\r", b"\n")
        chunks = (decode(chunk.decode("latin-1")).encode("latin-1") for chunk in chunks)
    document = is_document is not None and is_document(head)
    if source.whole:
        return chunks, document
    if mac or document:
        return chunks if source.end and not source.start else iter(()), document
    return _range(source) if source.start else _checked(source, _range(source)), False


def _range(source: FileRange) -> Iterator[bytes]:
    """The lines that begin in the range, including the rest of one that ends beyond it."""
    # Only the byte before the range tells whether a line begins on its first byte.
    position, begun, ended = max(source.start - 1, 0), not source.start, True
    source.file.seek(position)
    while position < source.end:
        chunk = source.file.read(min(source.reading.block_size, source.end - position))
        if not chunk:
            return
        position += len(chunk)
        if not begun:
            _, newline, chunk = chunk.partition(b"\n")
            begun = bool(newline)
        if chunk:
            ended = chunk.endswith(b"\n")
            yield chunk
    while not ended and (chunk := source.file.read(1 << 16)):
        rest, newline, _ = chunk.partition(b"\n")
        ended = bool(newline)
        yield rest + newline


def _not_an_archive(source: FileRange, chunks: Iterator[bytes]) -> Iterator[bytes]:
    first: list[bytes] = []  # They are passed on as they came, so that blocks end where they would have.
    while sum(map(len, first)) < _TAR_HEADER and (chunk := next(chunks, None)) is not None:
        first.append(chunk)
    if _TAR.match(b"".join(chunk[:_TAR_HEADER] for chunk in first)):
        raise TokenmillError(
            f"{source.name} is a tar archive, not {source.kind.format}. To have its members read, end its "
            "name with .tar, or with .tar.gz or the like. Unpack an archive that lies inside another."
        )
    return chain(first, chunks)


def _transcoded(source: FileRange, chunks: Iterator[bytes]) -> Iterator[bytes]:
    if (head := take(chunks, 3)).startswith(codecs.BOM_UTF8):
        raise TokenmillError(
            f"{source.name}: line 1 begins with UTF-8's byte-order mark, so it is not "
            f"{source.reading.encoding}. Leave out --encoding, or save all the inputs in one encoding."
        )
    try:
        for text in codecs.iterdecode(chain([head], chunks), source.reading.encoding, "tokenmill.mark"):
            yield text.encode("utf-8", "surrogatepass")
    except UnicodeError as error:
        raise TokenmillError(
            f"{source.name}: line 1 is not {source.reading.encoding} ({error}). "
            "Name the file's encoding with --encoding, such as utf-8 or utf-16-le."
        ) from error


def _checked(source: FileRange, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Drop a byte-order mark, and refuse at once a file in which every record would be bad."""
    head = take(chunks, 10)
    if _WIDE.match(head):
        raise TokenmillError(
            f"{source.name}: line 1 looks like UTF-16 or UTF-32, not {source.reading.encoding}. "
            "Name the file's encoding with --encoding, such as utf-16."
        )
    if _BINARY.match(head):
        raise TokenmillError(
            f"{source.name}: line 1 is compressed or binary data, not {source.kind.format}. "
            "Give the file its true suffix, such as .gz, .zst or .parquet, or check --input-format."
        )
    head = head.removeprefix(codecs.BOM_UTF8)
    if _WARC.match(head):
        raise TokenmillError(
            f"{source.name} is a WARC or WET file, not {source.kind.format}. Give --input-format wet."
        )
    if _WIKIEXTRACTOR.match(head):
        raise TokenmillError(
            f"{source.name} holds wikiextractor's <doc> elements, whose tags would be trained on. "
            "Run wikiextractor with --json, and read its files with --input-format jsonl."
        )
    return chain([head], chunks)


def line_ends(chunk: bytes) -> tuple[int, int]:
    return chunk.find(b"\n") + 1, chunk.rfind(b"\n") + 1


def cut(chunks: Iterator[bytes], ends: Ends = line_ends) -> Iterator[bytes | Gap]:
    """Runs of whole records. One that is too large is refused at the limit, and then passed over."""
    # It grows in place and gives up its bytes with no copy, so a long record is held only once.
    held, skipping = io.BytesIO(), False
    for chunk in chunks:
        first, last = ends(chunk)
        if not skipping and held.tell() + (first - 1 if first else len(chunk)) > base.MAX_RECORD:
            skipping = True
            yield Gap(held.tell(), _drain(held).count(b"\n"), base.too_large(0))
        if skipping:
            passed = first or len(chunk)
            yield Gap(passed, chunk.count(b"\n", 0, passed))
            chunk, last, skipping = chunk[passed:], max(last - passed, 0), not first
        if last:
            held.write(memoryview(chunk)[:last])
            yield _drain(held)
        held.write(memoryview(chunk)[last:])
    if held.tell():
        yield _drain(held)


def _drain(buffer: io.BytesIO) -> bytes:
    data = buffer.getvalue()
    buffer.seek(0)
    buffer.truncate()
    return data
