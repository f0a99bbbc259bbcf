"""Reading a few fields of a SentencePiece model. The library's own reader needs protobuf, a large dependency."""

from collections.abc import Iterator
from typing import Any


def fields_of(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value in a protobuf message. The reference has read it, so it is well formed."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, at = _varint(message, at)
            yield number, value
        else:
            size, at = _varint(message, at) if wire_type == 2 else (8 if wire_type == 1 else 4, at)
            yield number, message[at : at + size]
            at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while message[at] > 127:
        value, shift, at = value | (message[at] - 128) << shift, shift + 7, at + 1
    return value | message[at] << shift, at + 1
