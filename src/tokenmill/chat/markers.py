"""A message that spells out a control token must not become one.

Such text is broken with an escape before rendering, so that the template's own markers can be told from it.
"""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from tokenmill.chat.messages import BadChat, Chat
from tokenmill.tokenizer.base import any_of

ESCAPE = "\ufdd0\ufdd5\ufdd0"
# The assistant does write these, and templates look for them.
_THOUGHT = ("<think>", "</think>")


def refuse_private_marks(chat: Chat) -> None:
    """Our own marks in a rendering all hold U+FDD0, so a message with it could move its mask."""
    texts = [message["content"] for message in chat.messages]
    rest = [message for message in chat.messages if len(message) > 2] + (chat.tools or [])
    if "\ufdd0" in "".join(texts) or (rest and "\ufdd0" in json.dumps(rest, ensure_ascii=False, default=str)):
        raise BadChat("bad_chat", "It holds the noncharacter U+FDD0, which masks are made with. Remove it.")


class Markers:
    def __init__(self, markers: Collection[str]) -> None:
        words = [marker for marker in markers if len(marker) > 1]
        self._pattern = re.compile(any_of(words))
        self._first_characters = {word[0] for word in words}

    def _occur_in(self, text: str) -> bool:
        for character in self._first_characters:  # far quicker than the pattern, and usually enough
            if character in text:
                return self._pattern.search(text) is not None
        return False

    def _escaped(self, value: Any, allowed: Collection[str]) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(
                lambda m: m[0] if m[0] in allowed else m[0][0] + ESCAPE + m[0][1:], value
            )
        if isinstance(value, dict):
            return {self._escaped(key, allowed): self._escaped(each, allowed) for key, each in value.items()}
        return [self._escaped(each, allowed) for each in value] if isinstance(value, list) else value

    def escape(self, chat: Chat) -> Chat:
        """The chat with each spelled-out marker escaped. A chat that has none is returned as it is."""
        texts = [message["content"] if len(message) == 2 else repr(message) for message in chat.messages]
        if not self._occur_in("\n".join([*texts, repr(chat.tools)] if chat.tools else texts)):
            return chat
        messages = [self._escaped(m, _THOUGHT if m["role"] == "assistant" else ()) for m in chat.messages]
        return Chat(messages, chat.learn, self._escaped(chat.tools, ()))

    def split(self, text: str) -> Iterator[tuple[str, bool]]:
        """The text without its escapes, in segments. Each says whether it is a real marker."""
        for number, segment in enumerate(self._pattern.split(text)):
            if segment:
                yield segment.replace(ESCAPE, ""), number % 2 == 1
