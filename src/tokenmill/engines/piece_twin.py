"""The tokenizer.json that gives the ids of a SentencePiece BPE model."""

import struct
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from tokenmill.engines.twins import Twin, twin_json
from tokenmill.tokenizer.cache import remembered
from tokenmill.tokenizer.merges import applied, as_written, ways_to_join
from tokenmill.tokenizer.pieces import SentencePiece

# The numbers of fields and values in sentencepiece_model.proto, by message.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _SPACE_IS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_CHARACTER_MAP, _ADDS_SPACE, _TRIMS_SPACES, _ESCAPES_SPACES = 2, 3, 4, 5
_NORMAL, _UNKNOWN, _USER_DEFINED, _UNUSED = 1, 2, 4, 5
_BPE = 2
_SPACE = "▁"


def piece_twin(tokenizer: SentencePiece) -> Twin:
    fields = list(_fields(tokenizer.proto))
    messages = dict(fields)
    trainer, normalizer = (dict(_fields(messages.get(number, b""))) for number in (_TRAINER, _NORMALIZER))
    if trainer.get(_MODEL_TYPE) != _BPE or not trainer.get(_BYTE_FALLBACK):
        raise ValueError("it needs a BPE model with byte fallback")
    if trainer.get(_SPACE_IS_SUFFIX) or not normalizer.get(_ESCAPES_SPACES, True):
        raise ValueError(f"it needs a model that begins each word with {_SPACE}")
    pieces = (dict(_fields(value)) for number, value in fields if number == _PIECES)
    twin = Twin(tokenizer.name, remembered("pieces", tokenizer.model, lambda: _convert(list(pieces))))
    twin.normalize, twin.knows_markers = _normalizer(tokenizer, normalizer), False
    twin.only_spaces_change = not normalizer.get(_CHARACTER_MAP)
    # fastokens takes the name of a piece for the piece itself, where the vocabulary cannot spell that name.
    names = [*tokenizer.special_tokens, *(f"<0x{byte:02X}>" for byte in range(256))]
    absent = {letter for letter in set("".join(names)) if tokenizer.token_id(letter) is None}
    twin.routed = [name for name in names if not absent.isdisjoint(name)]
    return twin


def _normalizer(tokenizer: SentencePiece, settings: dict[int, Any]) -> Callable[[str], str]:
    if settings.get(_CHARACTER_MAP) or settings.get(_TRIMS_SPACES, True):
        return tokenizer.normalizer()
    # Only spaces change, as in Llama 2 and Mistral, and this is several times faster than the library.
    start = _SPACE if settings.get(_ADDS_SPACE, True) else ""
    return lambda text: text and start + text.replace(" ", _SPACE)


def _convert(pieces: list[dict[int, Any]]) -> bytes:
    texts = [piece[_TEXT].decode() for piece in pieces]
    types = [piece.get(_TYPE, _NORMAL) for piece in pieces]

    def of_type(wanted: int) -> dict[str, int]:
        return {text: number for number, text in enumerate(texts) if types[number] == wanted}

    normal, whole = of_type(_NORMAL), of_type(_USER_DEFINED)
    if _UNUSED in types or not set("".join(normal)) <= normal.keys() | whole.keys():
        raise ValueError("it cannot follow merges through pieces that are unused or absent")
    if any(" " in text for text in whole):
        raise ValueError("it cannot match a user-defined symbol that holds a space")
    cost = {text: -struct.unpack("<f", pieces[n].get(_SCORE, bytes(4)))[0] for text, n in normal.items()}
    # Of equal scores the leftmost goes first, which a list of merges cannot say. In a run of spaces the
    # leftmost is also the longest, so only there can the list make up for it.
    words = sorted((text for text in normal if len(text) > 1), key=lambda text: (cost[text], -len(text)))
    sharing = Counter(map(cost.get, words))
    if any(sharing[cost[text]] > 1 and text.strip(_SPACE) for text in words):
        raise ValueError("it cannot order pieces that have the same score")
    ways = ways_to_join(words, normal)
    model = {
        "unk_token": next(iter(of_type(_UNKNOWN))),
        "byte_fallback": True,
        "vocab": {text: number for number, text in enumerate(texts)},
        "merges": as_written(applied(normal, ways, [cost[left + right] for left, right in ways])),
    }
    return twin_json(model, whole, False, None)


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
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
