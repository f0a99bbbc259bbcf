"""Finding what a template does with each part of a chat, by rendering a copy in which every text is marked.

The copy has the chat's own shape, so a template that checks the order of roles treats it alike. It counts only
if it renders to the very same text once the marks are taken out. A message cannot imitate a mark, because marks
are spelled with letters that the rendering does not hold.
"""

import json
import re
from collections.abc import Collection, Iterator
from copy import copy
from itertools import count
from typing import Any, NamedTuple

from tokenmill.chat.base import THOUGHT_FIELDS, Chat, Message, are_text_parts, as_parts
from tokenmill.chat.markers import Markers

NO_MESSAGE = -1  # What stands for a message's number where a passage is of a tool or a document.
_WORDS = re.compile(r"\w(?:.*\w)?", re.DOTALL)


class Marking(NamedTuple):
    """How boldly to mark. A template that looks at the very text that a mark touches needs a more careful one."""

    names: bool = True  # Mark the names of called functions.
    inside: bool = False  # Leave a text's outer punctuation outside its marks.
    others: bool = True  # Mark the system's messages.
    spaced: bool = False  # The template writes a space before an answer's words, but only if there are any.


MARKINGS = (
    Marking(),
    Marking(names=False),
    Marking(inside=True),
    Marking(names=False, inside=True, others=False),
)


class Passage(NamedTuple):
    """One marked text of a message."""

    message: int
    kind: str  # The message's role, or reasoning, tool_call, arguments, words (beside a call), tools or documents.
    part: int = 0  # Which call, text part, tool or document it belongs to.


class Anchor(NamedTuple):
    """Where one end of a passage lies in the text."""

    at: int
    passage: int
    closes: bool


class MarkedChat:
    def __init__(
        self, chat: Chat, text: str, markers: Markers, marking: Marking, silent: Collection[int] = ()
    ) -> None:
        """`text` is the real rendering. The messages in `silent` are marked even if they have no words."""
        self._silent, self._marking, self._thought_ends = silent, marking, markers.thought_ends
        self._stem = next(stem for n in count(1) if (stem := "qz" + "j" * n + "x") not in text)
        self._mark = re.compile(rf"{self._stem}(\d+)([ao])")
        self._tags = markers.tags
        self.passages: list[Passage] = []
        self.chat = chat._replace(
            messages=[self._message(*numbered) for numbered in enumerate(chat.messages)]
        )
        if chat.tools and marking.names:
            self.chat = self.chat._replace(
                tools=[self._tool(*numbered) for numbered in enumerate(chat.tools)]
            )
        if (documents := chat.variables.get("documents")) and marking.others:
            marked = [
                self._value(each, Passage(NO_MESSAGE, "documents", n)) for n, each in enumerate(documents)
            ]
            self.chat = self.chat._replace(variables={**chat.variables, "documents": marked})

    def _tool(self, number: int, tool: Any) -> Any:
        if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
            return tool | {"function": self._tool(number, tool["function"])}
        if isinstance(tool, dict) and isinstance(tool.get("name"), str):
            return tool | {"name": self._wrap(tool["name"], Passage(NO_MESSAGE, "tools", number))}
        return tool

    def _wrap(self, text: str, passage: Passage) -> str:
        """White space stays outside the marks, so that a template can still trim it."""
        if self._marking.inside:
            found = _WORDS.search(text)
            start, stop = found.span() if found else (0, 0)
        else:
            start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
        if start >= stop:
            return text
        return f"{text[:start]}{self._around(text[start:stop], passage)}{text[stop:]}"

    def _around(self, text: str, passage: Passage) -> str:
        self.passages.append(passage)
        mark = f"{self._stem}{len(self.passages) - 1}"
        return f"{mark}a{text}{mark}o"

    def _text(self, text: str, passage: Passage) -> str:
        """Tags stay outside the marks too, since templates cut a message at them."""
        if "<" not in text and "[" not in text:
            return self._wrap(text, passage)
        # The pattern has two groups, so each tag is followed by a copy or None.
        parts = self._tags.split(text)
        texts, tags = parts[:: self._tags.groups + 1], parts[1 :: self._tags.groups + 1]
        thought = max((n + 1 for n, tag in enumerate(tags) if tag in self._thought_ends), default=0)
        if passage.kind not in ("assistant", "words"):
            thought = 0
        kinds = [passage._replace(kind="reasoning")] * thought + [passage] * (len(texts) - thought)
        marked = "".join(self._wrap(each, kind) + tag for each, kind, tag in zip(texts, kinds, [*tags, ""]))
        return marked if marked != text else self._wrap(text, passage)

    def _value(self, value: Any, passage: Passage, keys: bool = False) -> Any:
        if isinstance(value, str):
            return self._text(value, passage)
        if isinstance(value, list):
            return [self._value(each, passage, keys) for each in value]
        if not isinstance(value, dict):
            return value
        if (
            isinstance(kind := value.get("type"), str) and passage.kind != "arguments"
        ):  # It is a content part.
            own = passage._replace(kind="reasoning") if kind in THOUGHT_FIELDS else passage
            return {k: each if k == "type" else self._value(each, own) for k, each in value.items()}
        return {
            self._wrap(k, passage) if keys else k: self._value(v, passage, keys) for k, v in value.items()
        }

    def _call(self, call: Message, passage: Passage) -> Message:
        function = dict(call["function"])
        if self._marking.names:
            function["name"] = self._wrap(function["name"], passage)
        if not isinstance(function["arguments"], str):  # A template may parse them from text.
            function["arguments"] = self._value(function["arguments"], passage._replace(kind="arguments"))
        return call | {"function": function}

    def _message(self, number: int, message: Message) -> Message:
        role, calls, marked = message["role"], message.get("tool_calls") or [], dict(message)
        if role in ("system", "developer") and not self._marking.others:
            return message
        thoughts: dict[str, str] = {}
        for field in THOUGHT_FIELDS:
            if isinstance(thought := message.get(field), str):  # One thought may stand under several names.
                if thought not in thoughts:
                    thoughts[thought] = self._text(thought, Passage(number, "reasoning"))
                marked[field] = thoughts[thought]
        content, passage = message["content"], Passage(number, "words" if calls else role)
        if are_text_parts(content):
            marked["content"] = [
                self._value(part, passage._replace(part=n)) for n, part in enumerate(content)
            ]
        else:
            marked["content"] = self._value(content, passage)
        if marked["content"] == content and role == "tool":  # A result of nothing but numbers.
            marked["content"] = self._value(content, passage, keys=True)
        if calls:
            marked["tool_calls"] = [
                self._call(c, Passage(number, "tool_call", n)) for n, c in enumerate(calls)
            ]
        if number in self._silent and isinstance(content, str) and not content.strip():
            marked["content"] = content + self._around("", Passage(number, "nothing"))
        return marked

    def with_last_word(self, number: int) -> "MarkedChat":
        """A copy in which one message surely ends in a marked word: in each call's arguments, or in its content."""
        other = copy(self)
        other.passages = list(self.passages)
        messages, passage = list(self.chat.messages), Passage(number, "nothing")
        message, content = messages[number], messages[number]["content"]
        if message.get("tool_calls"):
            calls = []
            for call in message["tool_calls"]:
                arguments: Any = {"k": other._around("x", passage)}
                if isinstance(call["function"]["arguments"], str):
                    arguments = json.dumps(arguments)
                calls.append(call | {"function": call["function"] | {"arguments": arguments}})
            messages[number] = message | {"tool_calls": calls}
        else:
            word = other._around("x", passage)
            messages[number] = message | {
                "content": content + word if isinstance(content, str) else content + as_parts([word])
            }
        other.chat = self.chat._replace(messages=messages)
        return other

    def find(self, rendered: str) -> tuple[str, list[Anchor]]:
        """A rendering of the marked messages without its marks, and where the first of each lay."""
        if self._marking.spaced:
            rendered = re.sub(rf"\s({self._stem}(\d+)a{self._stem}\2o)", r"\1", rendered)
        parts = self._mark.split(rendered)
        anchors: dict[tuple[int, bool], Anchor] = {}
        at = 0
        for before, passage, end in zip(parts[::3], parts[1::3], parts[2::3]):
            at += len(before)
            # A later copy belongs to someone else, as when a result's header repeats the function's name.
            anchors.setdefault((int(passage), end == "o"), Anchor(at, int(passage), end == "o"))
        return "".join(parts[::3]), list(anchors.values())

    def left_out(self, anchors: list[Anchor]) -> Iterator[Passage]:
        """The passages that a rendering does not show. A document counts as shown if any of it is."""
        shown = {anchor.passage for anchor in anchors}
        shown_parts = {self.passages[number] for number in shown}
        for number, passage in enumerate(self.passages):
            if number in shown or passage.kind == "nothing":
                continue
            if passage.kind == "arguments" and passage._replace(kind="tool_call") not in shown_parts:
                yield passage._replace(kind="tool_call")
            elif passage.kind != "documents" or passage not in shown_parts:
                yield passage
