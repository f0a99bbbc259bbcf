"""JSON Lines, and the decoding of every JSON record."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypedDict, cast

import msgspec

from tokenmill.inputs import base, stream
from tokenmill.inputs.base import FileRange, Kind, RawBlock, Reading, Records, Reject, Row
from tokenmill.inputs.json import as_lines, as_row, is_document, key_of_records, too_deep

_SURROGATE = re.compile("[\ud800-\udfff]")
_FAILURES = (ValueError, msgspec.DecodeError, RecursionError)
_LINE_START = re.compile(rb"(.{0,65536}).*\n?")
_LARGE_BLOCK = 16 << 20


def splittable(kind: Kind, reading: Reading) -> bool:
    return kind.format == "jsonl" and reading.utf8 and not reading.records_key


def read(source: FileRange) -> Iterator[RawBlock]:
    head_test = partial(is_document, format=source.kind.format, reading=source.reading)
    chunks, document = stream.lines(source, head_test)
    runs = as_lines(source, chunks) if document else stream.cut(chunks)
    # A loop's variable would keep the bytes that `abridge` lets go.
    yield from map(lambda run: JsonLines(len(run), run) if isinstance(run, bytes) else run, runs)  # noqa: C417


@cache
def _decoder(fields: tuple[str, ...] | None) -> "msgspec.json.Decoder[Any]":
    """With a TypedDict, msgspec skips the other fields without building them."""
    if fields is None:
        return msgspec.json.Decoder(dict)
    shape = cast(Any, TypedDict)("Needed", dict.fromkeys(base.top_level(fields), Any), total=False)
    return msgspec.json.Decoder(shape)


def _braced_lines(data: bytes) -> int:
    """The number of lines if each break between two lies between } and {, and otherwise 0.

    `decode_lines` copies no line, but takes no notice of where they end. No JSON value has only white space
    between } and {, so none spans two such lines, and as many values as lines means one on each.
    """
    count, end, last = 1, 0, len(data) - 1
    while (end := data.find(b"\n", end + 1, last)) > 0:
        if not data.endswith((b"}\n{", b"}\r\n{"), 0, end + 2):
            return 0
        count += 1
    return count if data.startswith(b"{") else 0


@dataclass
class JsonLines(RawBlock):
    data: bytes

    def decode(self, reading: Reading) -> Records:
        decoder = _decoder(reading.fields)
        if count := _braced_lines(self.data):
            with suppress(*_FAILURES):
                if len(rows := decoder.decode_lines(self.data)) == count:
                    return Records(rows, range(count), count)
        # readlines finds line ends several times faster than split, and JSON ignores them.
        lines, fast = io.BytesIO(self.data).readlines(), decoder.decode
        outcomes: dict[int, Row | Reject] = {}
        repaired: dict[str, list[int]] = {}
        for number, line in enumerate(lines):
            # Joining files with `cat` leaves byte-order marks in the middle.
            line = line.removeprefix(codecs.BOM_UTF8)
            if line and not line.isspace():
                try:
                    if line.startswith((b'"', b"[")):
                        outcomes[number] = as_row(msgspec.json.decode(line), number, reading)
                    else:
                        outcomes[number] = fast(line)
                except _FAILURES:
                    outcomes[number] = _lenient(line, number, reading, repaired)
        return replace(base.gather(outcomes.items(), len(lines)), repaired=repaired)

    def abridge(self) -> None:
        if self.size > _LARGE_BLOCK:
            self.data = b"\n".join(_LINE_START.findall(self.data))

    def describe(self, number: int) -> tuple[list[str], str]:
        raw = self.data.split(b"\n", number + 1)[number].decode("utf-8-sig", "replace").rstrip("\r")
        try:
            value = json.loads(raw)
        except _FAILURES:
            return [], raw
        return (_repair(list(value)) if isinstance(value, dict) else []), raw

    def advice(self, number: int) -> str:
        try:
            value = json.loads(self.describe(number)[1])
        except _FAILURES:
            return ""
        key = key_of_records(value, alone=b"\n" not in self.data.strip())
        return f" If the records are the list in {key!r}, give that as --records-key." if key else ""


def _lenient(line: bytes, number: int, reading: Reading, repaired: dict[str, list[int]]) -> Row | Reject:
    """Take what Python writes and msgspec refuses (NaN, lone surrogates), or say what is wrong."""
    try:
        value = as_row(json.loads(line.decode().rstrip("\n")), number, reading)
        if isinstance(value, Reject):
            return value
        if reading.fields is not None:
            value = {key: value[key] for key in base.top_level(reading.fields) if key in value}
        if _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
            value = _repair(value)
            repaired.setdefault("lone_surrogate", []).append(number)
        return cast(Row, value)
    except UnicodeDecodeError:
        return base.bad_encoding(number, reading)
    except RecursionError:
        return too_deep(number)
    except ValueError as error:
        cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        advice = "Write one JSON object a line, or check --input-format."
        return Reject(number, "bad_json", f"The record is not valid JSON ({cause}). {advice}")


def _repair(value: Any) -> Any:
    """The value with U+FFFD in place of each lone surrogate, which UTF-8 cannot hold."""
    return json.loads(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))
