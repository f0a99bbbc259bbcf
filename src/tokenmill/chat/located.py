"""One rendered chat, with the places in it of each message's own words."""

import re
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from itertools import product
from os.path import commonprefix

from tokenmill.chat.anchors import MARKINGS, NO_MESSAGE, Anchor, MarkedChat, Marking, Passage
from tokenmill.chat.base import BadChat, Chat, Message
from tokenmill.chat.forms import FittedTemplate
from tokenmill.chat.markers import Markers
from tokenmill.chat.template import CLOSE, OPEN

SLOT = "\ufdd4"
TAGS = re.compile(f"{OPEN}|{CLOSE}")
_MOST_RENDERINGS = 400  # For one chat. Each gap that has not been met before takes two or three.


def uncertain(why: str) -> BadChat:
    advice = (
        "Give a --template with {% generation %} tags around the assistant's turns. "
        "The trl package has such a one for many models."
    )
    return BadChat("uncertain_mask", f"It is not certain which tokens are the assistant's: {why}. {advice}")


def say(role: str) -> Message:
    return {"role": role, "content": SLOT}


class LocatedChat:
    def __init__(self, template: FittedTemplate, chat: Chat, text: str, markers: Markers) -> None:
        self._template, self.chat, self._renderings = template, chat, 0
        for marking in MARKINGS:
            self.marked = MarkedChat(chat, text, markers, marking)
            try:
                self.text, self.anchors = self.render(self.marked.chat)
            except BadChat:
                continue
            if self.text == text:
                self._mark_silent_turns(markers, marking)
                if not marking.names:
                    self._place_wordless_calls()
                return
        raise uncertain("the template changes its own text according to what the messages say")

    def _mark_silent_turns(self, markers: Markers, marking: Marking) -> None:
        """An empty answer still has a stop token to train, and an empty question still has a place."""
        unspoken = set(range(len(self.chat.messages))) - set(map(self.speaker, self.anchors))
        silent = frozenset(n for n in unspoken if self.role(n) in ("assistant", "user"))
        answers = frozenset(n for n in silent if self.role(n) == "assistant")
        before = self.marked
        # Some templates take an empty question, or an empty last answer, for no turn at all.
        choices = filter(None, dict.fromkeys([silent, answers, answers - {len(self.chat.messages) - 1}]))
        for chosen, spaced in product(choices, (False, True)):
            self.marked = MarkedChat(self.chat, self.text, markers, marking._replace(spaced=spaced), chosen)
            with suppress(BadChat):
                text, anchors = self.render(self.marked.chat)
                if text == self.text:
                    self.anchors = anchors
                    return
        self.marked = before

    def _place_wordless_calls(self) -> None:
        """A call may have nothing that can be marked. It lies where other arguments would change the text."""
        spoken = set(map(self.speaker, self.anchors))
        for number, message in enumerate(self.chat.messages):
            if number in spoken or message["role"] != "assistant" or not message.get("tool_calls"):
                continue
            if (other := self.with_last_word(number)) and other.text != self.text:
                at = len(commonprefix([self.text, other.text]))  # noqa: RUF071  # These are texts, not paths.
                self.anchors.append(Anchor(at, len(self.marked.passages), closes=True))
                self.marked.passages.append(Passage(number, "nothing"))
        self.anchors.sort(key=lambda anchor: anchor.at)

    def with_last_word(self, number: int) -> "LocatedChat | None":
        """The same chat, in which one message ends in a marked word. None if the template refuses that."""
        self._count_a_rendering()
        other = copy(self)
        other.marked = self.marked.with_last_word(number)
        try:
            other.text, other.anchors = other.render(other.marked.chat)
        except BadChat:
            return None
        return other

    def _count_a_rendering(self) -> None:
        self._renderings += 1
        if self._renderings > _MOST_RENDERINGS:
            raise uncertain("it has too many turns that the template writes each in its own way")

    def render(self, marked: Chat, prompt: bool = False) -> tuple[str, list[Anchor]]:
        return self.marked.find(TAGS.sub("", self._template.render(marked, prompt)))

    def speaker(self, anchor: Anchor) -> int:
        return self.marked.passages[anchor.passage].message

    def role(self, number: int) -> str:
        return "" if number == NO_MESSAGE else self.chat.messages[number]["role"]

    def tail(
        self, after: Anchor | None, count: int, prompt: bool = False, then: str = "", wordless: bool = False
    ) -> str | None:
        """The text from an anchor to the next, in a rendering of the first messages and `then` one of that role.

        With `wordless`, the last of them keeps only its calls. The result is None if the template refuses those
        messages, or does not show the anchor.
        """
        self._count_a_rendering()
        messages = self.marked.chat.messages[:count] + ([say(then)] if then else [])
        if wordless:
            messages[-1] = messages[-1] | {"content": ""}
        try:
            text, anchors = self.render(self.marked.chat._replace(messages=messages), prompt)
        except BadChat:
            return None
        places = [0, *(anchor.at for anchor in anchors), len(text)]
        marks = [None, *(anchor[1:] for anchor in anchors)]
        if (mark := after and after[1:]) not in marks:
            return None
        number = marks.index(mark)
        return text[places[number] : places[number + 1]].partition(SLOT)[0]

    def untrained(self) -> Iterator[tuple[int, int]]:
        """Where the parts lie that their messages mark as not to be trained."""
        if not any("untrained" in message for message in self.chat.messages):
            return
        places: dict[tuple[int, str, int], list[int]] = {}
        for anchor in self.anchors:
            number, kind, part = self.marked.passages[anchor.passage]
            places.setdefault((number, "text" if kind in ("assistant", "words") else kind, part), []).append(
                anchor.at
            )
        for (number, kind, part), own in places.items():
            message = self.chat.messages[number]
            if number == NO_MESSAGE or (kind, part) not in message.get("untrained", ()):
                continue
            # The marks leave out a part's outer white space and tags, so the whole of it is looked for.
            whole = message["reasoning_content"] if kind == "reasoning" else message["content"][part]["text"]
            start, stop = own[0], own[-1]
            for form in (whole, whole.strip()):
                if (at := self.text.find(form, max(stop - len(form), 0), start + len(form))) >= 0:
                    start, stop = at, at + len(form)
                    break
            yield start, stop
