"""A chat, as it is between a record and a template."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

Message = dict[str, Any]
THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")


class BadChat(Exception):
    def __init__(self, reason: str, problem: str = "") -> None:
        """An empty `problem` means that the record is not at fault, so it is only dropped and counted."""
        self.reason, self.problem = reason, problem


class Chat(NamedTuple):
    """A message's content is text, a list of text parts, or the structure that a tool returned.

    A message with a thought has it as `reasoning_content`. One that is trained only in part has `untrained`,
    which lists the other parts, such as ("text", 1) or ("reasoning", 0).
    """

    messages: list[Message]
    learn: list[bool]  # For each message, whether it may be trained on.
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = {}  # What the record itself gives the template.
    repairs: tuple[str, ...] = ()  # The kinds of whatever was left out as the record was read.

    @property
    def settings(self) -> str:
        """The record's variables that can change the template's own text."""
        if not self.variables:
            return ""
        return repr([(name, name == "documents" or value) for name, value in self.variables.items()])

    @property
    def is_plain(self) -> bool:
        """Whether it is nothing but roles and their words, as most chats are."""
        for message in self.messages:
            if len(message) != 2 or type(message["content"]) is not str:
                return False
        return not self.tools and not self.variables

    def first(self, count: int) -> "Chat":
        return self._replace(messages=self.messages[:count], learn=self.learn[:count])


class PlainChat(Chat):
    """A chat that was found to be plain as it was read, which saves asking again at each step."""

    __slots__ = ()
    is_plain, settings = True, ""

    def _replace(self, **changes: Any) -> Chat:  # type: ignore[override]
        """A changed copy may no longer be plain."""
        return Chat(*self)._replace(**changes)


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


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def as_parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def are_text_parts(content: Any) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(
            isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] == "text"
            for part in content
        )
    )
