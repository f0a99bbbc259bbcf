"""Common Crawl's WET files, in which each `conversion` record is the text of one page."""

from collections.abc import Iterator
from typing import Any

from warcio.archiveiterator import WARCIterator
from warcio.exceptions import ArchiveLoadFailed

from tokenmill.errors import TokenmillError
from tokenmill.inputs import base
from tokenmill.inputs.base import FileRange, RawBlock, Reading, Reject, Row

_FIELDS = {
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "id": "WARC-Record-ID",
    "language": "WARC-Identified-Content-Language",
}


class _Chunks:
    """Decompressed chunks as a file, since warcio itself takes only gzip with a member for each record."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)

    def read(self, size: int) -> bytes:
        """warcio buffers whatever it is given, so a chunk need not have the size that it asks for."""
        return next(self._chunks, b"")


def _damaged(source: FileRange, pages: int, problem: str) -> TokenmillError:
    return TokenmillError(
        f"{source.name}, near record {pages + 1}: the file is damaged, cut short or not WET ({problem}). "
        "Fetch it again, or check --input-format."
    )


def _page(record: Any, content: bytes, reading: Reading) -> Row | Reject:
    try:
        text = content.decode(reading.encoding)
    except UnicodeError:
        return base.bad_encoding(0, reading)
    fields = {name: record.rec_headers.get_header(header) for name, header in _FIELDS.items()}
    return {reading.text_key: text} | fields


def _pages(source: FileRange) -> Iterator[tuple[int, Row | Reject]]:
    records, pages = WARCIterator(_Chunks(source.decompressed()), no_record_parse=True), 0
    try:
        for record in records:
            if record.length is None or record.rec_type is None:
                raise _damaged(source, pages, "a record's header is incomplete")
            if record.rec_type not in ("conversion", "warcinfo"):
                raise TokenmillError(
                    f"{source.name} is a WARC file of raw HTML or of metadata: it has a {record.rec_type!r} "
                    "record. Give the crawl's WET files, or extract the pages' text first."
                )
            content = record.raw_stream.read(base.MAX_RECORD)
            records.read_to_end()
            if record.raw_stream.tell() < record.length or records.err_count:
                raise _damaged(source, pages, "a record does not have its Content-Length")
            if record.rec_type == "conversion":
                pages += 1
                too_large = record.length > base.MAX_RECORD
                yield (
                    record.length,
                    base.too_large(0) if too_large else _page(record, content, source.reading),
                )
    except ArchiveLoadFailed:
        raise _damaged(source, pages, "a record does not begin with WARC/1.0") from None


def read(source: FileRange) -> Iterator[RawBlock]:
    return base.in_blocks(_pages(source), source.reading)
