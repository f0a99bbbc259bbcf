"""Messages in any of the usual spellings, as a chat template takes them."""

from collections.abc import Mapping
from typing import Any

from tokenmill.chat.base import THOUGHT_FIELDS, BadChat, Message, as_list, as_parts, from_json
from tokenmill.chat.content import (
    MEDIA_FIELDS,
    TRAIN_FLAGS,
    Said,
    as_text,
    is_media,
    is_part,
    not_text,
    read_call,
    read_content,
    read_function_call,
    train_flag,
)
from tokenmill.core.dotted import MISSING, Verbatim, lookup
from tokenmill.errors import UsageError, choices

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
    "chosen": ("chosen", "response_chosen", "chosen_response", "chosen_messages"),
    "rejected": ("rejected", "response_rejected", "rejected_response", "rejected_messages"),
    "documents": ("documents",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "label": ("label", "kto_tag"),
}
_PARTS = {
    "role": ("role", "from"),
    "content": ("content", "value", "text"),
    "train": TRAIN_FLAGS,
    "thought": THOUGHT_FIELDS[:4],
}
_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
    "function_call": ("function_call", "tool_call"),
}
_SYNONYMS = {
    "output": "completion",
    "response": "completion",
    "conversations": "messages",
    "query": "input",
    "weight": "train",
    "reasoning_content": "thought",
}
_NO_MEDIA: tuple[Any, ...] = (None, False, "", {}, "[]", "null")  # The last two are as a CSV has them.


def without_nulls(value: Any) -> Any:
    """A table gives every object all the keys that any other has, filling them with nulls."""
    if isinstance(value, dict) and not isinstance(value, Verbatim):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def any_case(row: dict[str, Any]) -> dict[str, Any]:
    """Fields can be found whatever their letter case, as a spreadsheet's often need."""
    return row if "".join(row).islower() else {key.strip().lower(): value for key, value in row.items()} | row


def _message(role: str, said: Said) -> Message:
    content = as_parts(said.texts) if len(said.texts) > 1 or said.untrained else "".join(said.texts)
    message: Message = {"role": role, "content": content or ""}
    if said.calls:
        message["tool_calls"] = said.calls
    if said.thought:
        message["reasoning_content"] = message["thinking"] = said.thought  # transformers fills both.
    if said.untrained:
        message["untrained"] = said.untrained
    return message


class MessageReader:
    def __init__(self, mapping: Mapping[str, str]) -> None:
        # `system` is both a role and a field, which has more names. A record or a message may have media.
        known = _ROLES | _PARTS | FIELDS | {"media": MEDIA_FIELDS}
        self._names = dict(known)
        for ours, theirs in mapping.items():
            if (name := _SYNONYMS.get(ours, ours)) not in known:
                raise UsageError(f"--map takes OURS=THEIRS, and {ours!r} is not ours. {choices(ours, known)}")
            self._names[name] = (theirs, *known[name]) if name in _ROLES else (theirs,) if theirs else ()
        in_order = sorted(_ROLES, key=lambda role: role in mapping)  # the user's word wins
        self._roles = {spelled.lower(): role for role in in_order for spelled in self._names[role]}
        self._mapped = {_SYNONYMS.get(ours, ours) for ours in mapping}
        others = {theirs for ours, theirs in mapping.items() if ours != "media"}
        self._media = [name for name in self._names["media"] if name not in others]
        self._media_roots = {*self._media, *(name.split(".")[0] for name in self._media)}
        self.fields = tuple(name for field in FIELDS for name in self._names[field])
        # A message's other keys go to the template, but must not stand in for those that we write.
        self._read = {name for part in _PARTS for name in self._names[part]}
        self._read |= {"role", "content", "train", "reasoning_content", "function_call", "untrained"}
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

    def refuse_media(self, given: Mapping[str, Any], whose: str) -> None:
        """Without its image, a chat would teach the model to describe what it cannot see."""
        if self._media_roots.isdisjoint(given):
            return
        for name in self._media:
            value = lookup(given, name)
            if value is not MISSING and any(each not in _NO_MEDIA for each in as_list(value)):
                advice = ", or give --map media= if the text does not need it"
                raise not_text(f"{whose} has media in `{name}`", advice)

    def are_plain(self, messages: list[Any]) -> bool:
        """Whether a template can take them as they are, as it can nearly all."""
        for each in messages:
            if type(each) is not dict or len(each) != 2 or type(each.get("content")) is not str:
                return False
            if each.get("role") not in ("user", "assistant", "system"):
                return False
        return self._plain

    def message(self, given: Any) -> tuple[Message, bool]:
        if not isinstance(given, dict):
            raise BadChat(
                "bad_chat", 'A message is not an object. Write it as {"role": ..., "content": ...}.'
            )
        if self.are_plain([given]):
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
        self.refuse_media(given, "A message")
        for part in as_list(content):
            if role == "tool" and is_media(part):
                raise not_text(f"A tool's result has a part of type {part['type']}")
            if isinstance(part, dict) and (role != "tool" or is_part(part)):
                self.refuse_media(part, "A message")
        message = {
            key: value
            for key, value in given.items()
            if key not in self._read and key.lower() not in self._read and value is not None
        }
        listed = from_json(message.pop("tool_calls", None) or given.get("function_call"), "`tool_calls`")
        calls = [read_call(call) for call in as_list(listed)]
        thought = self.get(given, "thought")
        if content is MISSING or content is None:
            if not calls:
                advice = "Mend it, or give --map content=FIELD."
                raise BadChat("missing_turn", f"A turn of the {role} has no content. {advice}")
            content = ""
        flag = train_flag(given, self._names["train"])
        if flag and role not in ("assistant", "function_call"):
            message["train"] = True  # Only answers are trained, so this is counted later.
        if (
            role == "tool"
            and isinstance(content, dict | list)
            and not (content and all(map(is_part, as_list(content))))
        ):
            return {"role": role, "content": content} | message, True
        if role == "function_call":
            role, said = "assistant", read_function_call(content)
        else:
            said = read_content(content, self._names["train"])
        if thought is not MISSING and thought:
            said = said._replace(thought="\n".join(filter(None, [as_text(thought), said.thought])))
        message = _message(role, said._replace(calls=[*calls, *said.calls])) | message
        return message, said.learn and flag is not False

    def unpacked(self, value: Any) -> Any:
        """Parse messages that are stored as JSON text, as in a CSV. Any other text is returned as it is."""
        if isinstance(value, str) and value.startswith(("[", "{")):
            try:
                parsed = from_json(value, "text")
                if [self.message(message) for message in as_list(parsed)]:
                    return parsed
            except BadChat as error:
                if error.reason == "not_text":  # They are messages, and must not pass as text.
                    raise
        return value

    def unpacked_list(self, value: Any) -> Any:
        """As `unpacked`, where one object is more likely to be the text itself than a message."""
        return self.unpacked(value) if isinstance(value, str) and value.startswith("[") else value

    def turns(self, value: Any, role: str) -> list[tuple[Message, bool]]:
        """Read text as one turn of `role`, and anything else as messages. Each says if it may be trained on."""
        is_content = isinstance(value, list) and value and all(map(is_part, value))
        if is_content or not isinstance(value, list | dict):
            for part in value if is_content else ():
                self.refuse_media(part, "A message")
            said = read_content(value, self._names["train"])
            return [(_message(role, said), said.learn)]
        return [self.message(message) for message in as_list(value)]
