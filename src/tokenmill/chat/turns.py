"""Where in a rendered chat the assistant speaks: from the end of its header to the end of its terminator.

Generation tags say so outright. Without them, the chat is rendered again with a placeholder for each of the
assistant's turns. What surrounds the placeholders is the template's and the user's, and whatever lies between
those same stretches in the real text is the assistant's. Nothing is searched for that a message could imitate,
and a template that rewrites earlier turns is judged by its final rendering.
"""

import re
from collections.abc import Collection
from functools import cached_property, lru_cache
from itertools import accumulate, compress, takewhile
from typing import NamedTuple

from tokenmill.chat.messages import BadChat, Chat, Message
from tokenmill.chat.template import CLOSE, OPEN, Template
from tokenmill.tokenizer.base import any_of

Span = tuple[int, int]  # characters

_SLOT = "\ufdd0\ufdd3\ufdd0"
_MOST_PREFIXES = 200  # The most turns for `_by_prefixes`, which renders the chat twice for each.


def uncertain(why: str) -> BadChat:
    advice = "Give a --template with {% generation %} tags around the assistant's turns, or --train-on all."
    return BadChat("uncertain_mask", f"It is not certain which tokens are the assistant's: {why}. {advice}")


def _say(role: str, content: str = _SLOT) -> Message:
    return {"role": role, "content": content}


class Habits(NamedTuple):
    """What a template puts next to the assistant's words."""

    lead_ins: list[str]  # after the header and before the words, such as an empty thought
    prompted: str  # a lead-in that the generation prompt supplies, so the model never writes it
    terminators: list[str]


class Turns:
    def __init__(self, template: Template, markers: Collection[str]) -> None:
        self._template = template
        self._marker = re.compile(rf"\s*{any_of(markers)}")
        self._skeleton = lru_cache(1024)(self._make_skeleton)

    @cached_property
    def habits(self) -> Habits:
        render, question = self._template.render, [_say("user")]
        prompt, bare = (render(question, prompt=flag).rpartition(_SLOT)[2] for flag in (True, False))
        parts = self.text(Chat([*question, _say("assistant")] * 2, [], None)).split(_SLOT)
        if len(parts) != 5:
            raise uncertain("the template does not show each message once")
        _, before_earlier, after_earlier, before_last, after_last = parts
        columns = zip(prompt, before_earlier, before_last)
        header = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
        lead_ins = [before_last[header:], before_earlier[header:]]
        if prompt == bare:  # with no generation prompt, all but a space before the words is header
            lead_ins = [lead_in[len(lead_in.rstrip(" ")) :] for lead_in in lead_ins]
        last, earlier, users = (self._marker.match(gap) for gap in (after_last, after_earlier, before_last))
        terminators = [last[0] if last else after_last.rstrip() or after_last]
        if earlier and users and earlier[0] == users[0]:  # it closes turns; it does not open the next
            terminators.append(earlier[0])
        return Habits(sorted(lead_ins, key=len)[::-1], prompt[header:], terminators)

    def _terminator(self, gap: str) -> str:
        return next((each for each in self.habits.terminators if gap.startswith(each)), "")

    def _after_prompt(self, text: str, start: int) -> int:
        prompted = self.habits.prompted
        return start + len(prompted) if text.startswith(prompted, start) else start

    def _by_placeholders(self, chat: Chat, text: str) -> list[Span] | None:
        messages = [
            _say("assistant") if message["role"] == "assistant" else message for message in chat.messages
        ]
        gaps = self._template.render(messages, chat.tools).split(_SLOT)
        if len(gaps) - 1 != sum(message["role"] == "assistant" for message in messages):
            return None
        ends = ["", *map(self._terminator, gaps[1:])]
        cores = [gap[len(end) :] for gap, end in zip(gaps, ends)]
        for number, core in enumerate(cores[:-1]):
            cores[number] = core.removesuffix(next((x for x in self.habits.lead_ins if core.endswith(x)), ""))
        if not text.startswith(cores[0]) or not text.endswith(cores[-1]):
            return None
        # Matched from the left and from the right. If the two disagree, a turn imitates what follows it.
        starts, stops, limit = [len(cores[0])], [], len(text) - len(cores[-1])
        for core in cores[1:-1]:
            if (at := text.find(core, starts[-1], limit)) < 0:
                return None
            stops.append(at)
            starts.append(at + len(core))
        stops.append(limit)
        for core, stop, later in zip(cores[1:-1], stops, stops[1:]):
            if text.rfind(core, 0, later) != stop:
                return None
        return [(self._after_prompt(text, start), stop) for start, stop in zip(starts, stops)]

    def _by_prefixes(self, chat: Chat, text: str) -> list[Span] | None:
        """Find turns by rendering ever longer prefixes. Some templates refuse a placeholder for a tool call."""
        spans: list[Span] = []
        render = self._template.render
        for number, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                before = render(chat.messages[:number], chat.tools, prompt=True)
                through = render(chat.messages[: number + 1], chat.tools)
                are_prefixes = text.startswith(through) and through.startswith(before)
                if len(spans) == _MOST_PREFIXES or not are_prefixes:
                    return None
                if len(through.rstrip()) <= len(before):  # the turn is not shown
                    return None
                spans.append((len(before), len(through.rstrip())))
        return spans

    def _infer(self, chat: Chat, text: str) -> list[Span]:
        for method in (self._by_placeholders, self._by_prefixes):
            try:
                if (spans := method(chat, text)) is not None:
                    return spans
            except BadChat:
                continue
        raise uncertain("the template changes other text according to what the assistant says")

    def _make_skeleton(self, roles: tuple[str, ...]) -> tuple[list[str], list[tuple[int, int, int]]] | None:
        """The template's own text for these roles, and how far each turn reaches around its words."""
        fill = "\ufdd4"
        chat = Chat([_say(role, f"{fill}{number}{fill}") for number, role in enumerate(roles)], [], None)
        try:
            text = self._template.render(chat.messages)
            spans = self._infer(chat, text)
        except BadChat:
            return None
        parts = text.split(fill)
        if parts[1::2] != [str(number) for number in range(len(roles))]:
            return None
        reaches = []
        for number, (start, stop) in zip((n for n, role in enumerate(roles) if role == "assistant"), spans):
            at = text.index(words := chat.messages[number]["content"])
            reaches.append((number, start - at, stop - at - len(words)))
        return parts[::2], reaches

    def _by_skeleton(self, chat: Chat, text: str) -> list[Span] | None:
        """Most chats are a known skeleton with their contents put in, which saves a second rendering."""
        roles = tuple([message["role"] for message in chat.messages])
        skeleton = None if chat.tools else self._skeleton(roles)
        if skeleton is None:
            return None
        contents = [message["content"] for message in chat.messages]
        parts = [""] * (2 * len(contents) + 1)
        parts[::2], reaches = skeleton
        for trimmed in (False, True):
            parts[1::2] = map(str.strip, contents) if trimmed else contents
            if "".join(parts) == text:
                ends = list(accumulate(map(len, parts)))
                return [(ends[2 * n] + before, ends[2 * n + 1] + after) for n, before, after in reaches]
        return None

    def stops_at_a_marker(self) -> bool:
        return any(map(self._marker.match, self.habits.terminators))

    def text(self, chat: Chat) -> str:
        return self._template.render(chat.messages, chat.tools).replace(OPEN, "").replace(CLOSE, "")

    def render(self, chat: Chat, wanted: list[bool]) -> tuple[str, list[Span]]:
        """The text, and the spans of those of the assistant's turns that are wanted."""
        text = self._template.render(chat.messages, chat.tools)
        if OPEN in text:
            parts = re.split(f"{OPEN}|{CLOSE}", text)
            text, ends = "".join(parts), list(accumulate(map(len, parts)))
            spans = list(zip(ends[::2], ends[1::2]))
            if all(wanted):
                return text, spans
            if len(spans) != len(wanted):
                raise uncertain("its generation blocks are not one to a turn, so turns cannot be picked")
        else:
            spans = self._by_skeleton(chat, text) or self._infer(chat, text)
        return text, list(compress(spans, wanted))
