"""Messages in any of the usual spellings, as a chat template takes them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tokenmill.core.dotted import MISSING, Verbatim, lookup
from tokenmill.errors import UsageError, choices

Message = dict[str, Any]

# What --map can rename, with the names that are recognised without it.
FIELDS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question"),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chosen": ("chosen", "response_chosen", "chosen_response"),
    "rejected": ("rejected", "response_rejected", "rejected_response"),
}
_PARTS = {"role": ("role", "from"), "content": ("content", "value", "text")}
_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
    "function_call": ("function_call", "tool_call"),
}
_SYNONYMS = {"output": "completion", "response": "completion", "conversations": "messages", "query": "input"}


class BadChat(Exception):
    def __init__(self, reason: str, problem: str = "") -> None:
        """An empty `problem` means that the record is not at fault, so it is only dropped and counted."""
        self.reason, self.problem = reason, problem


class Chat(NamedTuple):
    messages: list[Message]
    learn: list[bool]  # for each message, whether it may be trained on
    tools: list[Any] | None


def from_json(value: Any, what: str) -> Any:
    """Lists and objects are often stored as JSON text, and always are in a CSV."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise BadChat(
            "bad_chat", f"Its {what} is text, but not JSON ({error}). Mend it, or check --map."
        ) from None


def as_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(each, str) for each in texts):
        raise BadChat(
            "bad_chat", "A message has content that is not text, such as an image. Drop it with --filter."
        )
    return "".join(texts)


def _call(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadChat("bad_chat", 'A tool call has no name. Write it as {"name": ..., "arguments": {...}}.')
    arguments = from_json(function.get("arguments"), "tool call's `arguments`")
    around = call if "function" in call else {"type": "function"}
    return around | {"function": function | {"arguments": {} if arguments is None else arguments}}


def _is_text_block(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "text"


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def without_nulls(value: Any) -> Any:
    """A table gives every object all the keys that any other has, filling them with nulls."""
    if isinstance(value, dict) and not isinstance(value, Verbatim):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def any_case(row: dict[str, Any]) -> dict[str, Any]:
    """Fields can be found whatever their letter case, as a spreadsheet's often need."""
    return row if "".join(row).islower() else {key.strip().lower(): value for key, value in row.items()} | row


class MessageReader:
    def __init__(self, mapping: Mapping[str, str]) -> None:
        known = FIELDS | _PARTS | _ROLES
        self._names = dict(known)
        for ours, theirs in mapping.items():
            if (name := _SYNONYMS.get(ours, ours)) not in known:
                raise UsageError(f"--map takes OURS=THEIRS, and {ours!r} is not ours. {choices(ours, known)}")
            self._names[name] = (theirs, *known[name]) if name in _ROLES else (theirs,) if theirs else ()
        in_order = sorted(_ROLES, key=lambda role: role in mapping)  # the user's word wins
        self._roles = {spelled.lower(): role for role in in_order for spelled in self._names[role]}
        self._mapped = {_SYNONYMS.get(ours, ours) for ours in mapping}
        self.fields = tuple(name for field in FIELDS for name in self._names[field])
        self._plain = not self._mapped & {*_PARTS, *_ROLES}

    def get(self, row: Mapping[str, Any], field: str) -> Any:
        """The value under the first of the field's names that has one. None if all are null, or MISSING."""
        found = MISSING
        for name in self._names[field]:
            value = lookup(row, name) if "." in name else row.get(name, MISSING)
            if value is None:
                found = None
            elif value is not MISSING:
                return value
        return found

    def message(self, given: Any) -> tuple[Message, bool]:
        if not isinstance(given, dict):
            raise BadChat(
                "bad_chat", 'A message is not an object. Write it as {"role": ..., "content": ...}.'
            )
        plain = self._plain and len(given) == 2 and type(given.get("content")) is str
        if plain and given.get("role") in ("user", "assistant", "system"):  # nearly every message
            return given, True
        given = any_case(given)
        spelled, content = self.get(given, "role"), self.get(given, "content")
        if not isinstance(spelled, str):
            raise BadChat(
                "bad_chat", f"A message has no role, only {', '.join(given)}. Give --map role=FIELD."
            )
        if (role := self._roles.get(spelled.strip().lower())) is None:
            advice = f"Say what it stands for, such as --map user={spelled} or --map assistant={spelled}."
            raise BadChat("unknown_role", f"A message has the unknown role {spelled!r}. {advice}")
        used = {*self._names["role"], *self._names["content"], "weight", "function_call"}
        message = {
            key: value
            for key, value in given.items()
            if key not in used and key.lower() not in used and value is not None
        }
        calls = from_json(message.pop("tool_calls", None) or given.get("function_call"), "`tool_calls`")
        if role == "function_call":
            calls = from_json(None if content is MISSING else content, "function call")
            role, content = "assistant", ""
        if calls:
            message["tool_calls"] = [_call(call) for call in as_list(calls)]
        if reasoning := message.get("reasoning") or message.get("thinking"):
            message.setdefault("reasoning_content", reasoning)
        if content is MISSING or content is None:
            if not calls:
                advice = "Mend it, or give --map content=FIELD."
                raise BadChat("missing_turn", f"A turn of the {role} has no content. {advice}")
            content = ""
        elif role == "tool" and isinstance(content, dict):
            content = json.dumps(content, ensure_ascii=False)
        if (weight := given.get("weight")) not in (None, 0, 1):
            raise BadChat("bad_chat", f"A message has the weight {weight!r}. A mask can only honour 0 or 1.")
        return {"role": role, "content": as_text(content)} | message, weight != 0

    def unpacked(self, value: Any) -> Any:
        """Parse messages that are stored as JSON text, as in a CSV. Any other text is returned as it is."""
        if isinstance(value, str) and value.startswith(("[", "{")):
            with suppress(BadChat):
                parsed = from_json(value, "text")
                if [self.message(message) for message in as_list(parsed)]:
                    return parsed
        return value

    def turns(self, value: Any, role: str) -> list[tuple[Message, bool]]:
        """Read text as one turn of `role`, and anything else as messages. Each says if it may be trained on."""
        value = self.unpacked(value)
        is_content = isinstance(value, list) and value and all(map(_is_text_block, value))
        if is_content or not isinstance(value, list | dict):
            return [({"role": role, "content": as_text(value)}, True)]
        return [self.message(message) for message in as_list(value)]
