"""A short cut for plain chats: most are a known skeleton with their contents put in.

A skeleton is the template's own text for one sequence of roles, with how far each turn reaches around its
words. It is used only if it gives the very text that the template does, and saves a second rendering.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate

from tokenmill.chat.base import BadChat, Chat
from tokenmill.chat.located import SLOT
from tokenmill.chat.rendering import Rendering, Run


class Skeletons:
    def __init__(self, render_fully: Callable[[Chat], Rendering]) -> None:
        self._render_fully = render_fully
        self._skeleton = lru_cache(1024)(self._make)

    def _make(self, roles: tuple[str, ...]) -> tuple[list[str], Rendering] | None:
        """The text between the contents, and runs that count from the ends of their message's words."""
        chat = Chat([{"role": role, "content": f"{SLOT}{n}{SLOT}"} for n, role in enumerate(roles)], [])
        try:
            rendering = self._render_fully(chat)
        except BadChat:
            return None
        parts = rendering.text.split(SLOT)
        if parts[1::2] != [str(number) for number in range(len(roles))]:
            return None
        ends = [end + number for number, end in enumerate(accumulate(map(len, parts)))]
        reaches: list[Run] = []
        for number, start, stop in rendering.runs:
            begins, ends_at = ends[2 * number], ends[2 * number + 1] + 1
            if (
                not start <= begins < stop
            ):  # A second generation block lies wholly in the template's own text.
                return None
            reaches.append((number, start - begins, stop - ends_at))
        return parts[::2], rendering._replace(runs=reaches)

    def match(self, chat: Chat, text: str) -> Rendering | None:
        if (skeleton := self._skeleton(tuple([message["role"] for message in chat.messages]))) is None:
            return None
        contents = [message["content"] for message in chat.messages]
        parts = [""] * (2 * len(contents) + 1)
        parts[::2], shape = skeleton
        for trimmed in (False, True):
            parts[1::2] = map(str.strip, contents) if trimmed else contents
            if "".join(parts) == text:
                ends = list(accumulate(map(len, parts)))
                runs = [(n, ends[2 * n] + before, ends[2 * n + 1] + after) for n, before, after in shape.runs]
                return Rendering(text, runs, shape.ending)
        return None
