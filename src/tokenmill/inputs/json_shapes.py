"""JSON records that are not plain objects: bare strings, bare chats, and records under a key."""

import json
from typing import Any

from tokenmill.inputs.base import Reading, Reject, Row

_DEEPEST_ADVISED = 4


def is_message(value: Any, reading: Reading) -> bool:
    """Whether a value is one turn of a chat, and not a record that holds a whole chat."""
    if not isinstance(value, dict):
        return False
    names, keys = dict(reading.names), {key.lower() for key in value}
    roles = {"role", "from", names.get("role", "role").lower()}
    contents = {"content", "value", names.get("content", "content").lower()}
    holders = {"messages", "conversations", "conversation", "prompt", "instruction", "chosen"}
    return bool(keys & roles and keys & contents and not keys & holders)


def begins_chat(raw: bytes, reading: Reading) -> bool:
    """Whether chats are wanted and this JSON is a message, or a list that begins with one."""
    if not reading.chats:
        return False
    try:
        value = json.loads(raw)
    except (ValueError, RecursionError):
        return False
    return is_message(value[0] if value and isinstance(value, list) else value, reading)


def as_row(value: Any, number: int, reading: Reading) -> Row | Reject:
    """A bare string is the record's text, and a bare list of objects is its messages."""
    listed = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    if isinstance(value, dict):
        return value
    if isinstance(value, str) and not reading.chats:
        return {reading.text_key: value}
    if listed and reading.chats:
        return {dict(reading.names).get("messages", "messages"): value}
    if listed and value:
        advice = "If it is a chat, give --kind chat."
    elif isinstance(value, str):
        advice = "If it is plain text, leave out --kind."
    else:
        advice = 'Write it as {"text": ...}, or check --input-format.'
    return Reject(number, "not_an_object", f"The record is not a JSON object. {advice}")


def key_of_records(value: Any, alone: bool, depth: int = 0) -> str | None:
    """The dotted key of a list that may be the true records. Strings count only in a lone record."""
    if not isinstance(value, dict) or depth > _DEEPEST_ADVISED:
        return None
    shapes = (dict, list, str) if alone else (dict, list)
    lists = {
        key: len(item)
        for key, item in value.items()
        if isinstance(item, list) and item and isinstance(item[0], shapes)
        if not is_message(item[0], Reading())
    }
    if lists:
        return str(max(lists, key=lists.__getitem__))
    for key, item in value.items():
        if inner := key_of_records(item, alone, depth + 1):
            return f"{key}.{inner}"
    return None
