"""JSON Lines, and the decoding of every JSON record."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, TypedDict, cast

import msgspec

from tokenmill.inputs import json_document, stream
from tokenmill.inputs.base import Block, FileRange, Reading, Records, Reject, Row, bad_encoding, top_level

_SURROGATE = re.compile("[\ud800-\udfff]")
_FAILURES = (ValueError, msgspec.DecodeError, RecursionError)


def read(source: FileRange) -> Iterator[Block]:
    chunks, document = stream.lines(source, lambda head: json_document.is_document(head, source.kind.format))
    for part in json_document.as_lines(source, chunks) if document else stream.cut(chunks):
        yield JsonLines(len(part), part) if isinstance(part, bytes) else part


@cache
def _decoder(fields: tuple[str, ...] | None) -> Callable[[bytes], Row]:
    """With a TypedDict, msgspec skips the other fields without building them."""
    if fields is None:
        return msgspec.json.Decoder(dict).decode
    shape = cast(Any, TypedDict)("Needed", dict.fromkeys(top_level(fields), Any), total=False)
    return msgspec.json.Decoder(shape).decode


@dataclass
class JsonLines(Block):
    data: bytes

    def decode(self, reading: Reading) -> Records:
        # readlines finds line ends several times faster than split, and JSON ignores them.
        lines, fast = io.BytesIO(self.data).readlines(), _decoder(reading.fields)
        try:
            return Records(list(map(fast, lines)), range(len(lines)), len(lines))
        except _FAILURES:
            pass
        numbers: list[int] = []
        records = Records([], numbers, len(lines))
        for number, line in enumerate(lines):
            # Joining files with `cat` leaves byte-order marks in the middle.
            if not (line := line.removeprefix(codecs.BOM_UTF8)) or line.isspace():
                continue
            try:
                row: Row | Reject = fast(line)
            except _FAILURES:
                row = _lenient(line, number, reading, records.repaired)
            if isinstance(row, Reject):
                records.rejects.append(row)
            else:
                records.rows.append(row)
                numbers.append(number)
        return records

    def describe(self, number: int) -> tuple[list[str], str]:
        raw = self.data.split(b"\n", number + 1)[number].decode("utf-8-sig", "replace").rstrip("\r")
        try:
            value = json.loads(raw)
        except _FAILURES:
            return [], raw
        return (_repair(list(value)) if isinstance(value, dict) else []), raw


def _lenient(line: bytes, number: int, reading: Reading, repaired: dict[str, int]) -> Row | Reject:
    """Take what Python writes and msgspec refuses (NaN, lone surrogates), or say what is wrong."""
    try:
        value = json.loads(line.decode().rstrip("\n"))
        if not isinstance(value, dict):
            detail = 'The record is not a JSON object. Write it as {"text": ...}, or check --input-format.'
            return Reject(number, "not_an_object", detail)
        if reading.fields is not None:
            value = {key: value[key] for key in top_level(reading.fields) if key in value}
        if _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
            value = _repair(value)
            repaired["lone_surrogate"] = repaired.get("lone_surrogate", 0) + 1
        return cast(Row, value)
    except UnicodeDecodeError:
        return bad_encoding(number, reading)
    except RecursionError:
        return json_document.too_deep(number)
    except ValueError as error:
        cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        advice = "Write one JSON object a line, or check --input-format."
        return Reject(number, "bad_json", f"The record is not valid JSON ({cause}). {advice}")


def _repair(value: Any) -> Any:
    return json.loads(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))
