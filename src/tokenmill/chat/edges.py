"""Where an assistant's turn begins and ends, in the template's own text between two messages' words.

Both come from comparing that gap with what the template writes at the same place when the chat ends there.
"""

import re
from os.path import commonprefix

from tokenmill.chat.markers import Markers
from tokenmill.tokenizer.base import any_of

_UNFINISHED_TAG_OR_WORD = re.compile(r"(?:<[^<>\s]*|\[[^\[\]\s]*|\w+)\Z")


class Edges:
    def __init__(
        self, markers: Markers, eos: str | None, after_earlier: str, after_user: str, after_last: str
    ) -> None:
        """The last three are the template's text after an earlier answer, the last question and the last answer."""
        self.marker = re.compile(any_of(markers.all))
        self._thought_begun = re.compile(rf"{any_of(markers.thought_starts)}\w*\s*\Z")
        self._after_user = after_user
        self.last_stop = ""  # The one that ends a chat, after which a model writes nothing.
        self.stops = {eos} if eos else set()  # The markers that are known to end a turn.
        self.openers: set[str] = set()  # Those that are known to begin one.
        # A turn may have no closer, so that the next role's marker ends it.
        self.stops_at_next_role = not self.marker.search(after_last) and bool(
            self.marker.search(after_earlier)
        )
        if self.stops_at_next_role:
            return
        # Whatever follows the user's closer opens a turn, though some templates write it after the last too.
        between = self.marker.findall(after_user)
        self.openers = set(between[1:]) - set(between[:1]) - self.stops
        if after_earlier.startswith(after_last.rstrip()):  # All of this closes a turn, though a user's too.
            self.openers -= set(self.marker.findall(after_last)[-1:])
        # A closer that all turns share ends each of them, whatever the template adds after the last.
        shared = after_last[: self.shared(after_last, after_earlier)]
        closers = [shared] if self.end(shared, shared) else [after_earlier, after_last]
        for gap in closers:
            if end := self.end(gap, closers[-1]):
                self.last_stop = self.marker.findall(gap, 0, end)[-1]
                self.stops.add(self.last_stop)

    def shared(self, one: str, other: str) -> int:
        """The length of the beginning that two texts share, never ending inside a marker, a tag or a word."""
        length = len(commonprefix([one, other]))  # noqa: RUF071  # These are texts, not paths.
        if length in (len(one), len(other)):
            return length
        for text in (one, other):
            for found in self.marker.finditer(text):
                if found.start() < length < found.end():
                    return found.start()
        unfinished = _UNFINISHED_TAG_OR_WORD.search(one, max(length - 100, 0), length)
        return unfinished.start() if unfinished and not self._ends_in_marker(one[:length]) else length

    def first(self, among: set[str], text: str) -> re.Match[str] | None:
        return next((found for found in self.marker.finditer(text) if found[0] in among), None)

    def _ends_in_marker(self, text: str) -> bool:
        return any(found.end() == len(text) for found in self.marker.finditer(text))

    def start(self, gap: str, prompted: str, header: str) -> int:
        """Where the model takes over. `prompted` is the gap at inference, and `header` is the prompt's share."""
        shared = self.shared(prompted, gap)
        if prompted.endswith("\n") and gap.startswith(f"{prompted}\n") and gap[shared:].strip():
            # Line ends run together into one token, and no model writes a token that its prompt began.
            return len(gap) - len(gap[shared:].lstrip("\n"))
        if shared >= len(prompted) - len(header) + 1 or not header.strip():
            # Where the prompt begins a thought in one way and the turn in another, all of that thought counts.
            begun = self._thought_begun.search(gap, 0, shared) if shared < len(prompted) else None
            return begun.start() if begun else shared
        # The message before is closed in another way when it is the last, so look for the header itself.
        marker = self.marker.match(header.lstrip())
        opening = marker[0] if marker else header.split()[0]
        if (at := gap.find(opening, max(shared - len(opening), 0))) < 0:
            return shared
        return at + self.shared(header.lstrip(), gap[at:])

    def pause(self, gap: str) -> tuple[int, int] | None:
        """If the template ends the turn between two parts of one message: from there through the next header."""
        if not self.last_stop or (at := gap.find(self.last_stop)) < 0:
            return None
        stop = at + len(self.last_stop)
        opener = self.marker.search(gap, stop)
        if not opener or opener[0] not in self._after_user:
            return stop, stop
        header = self._after_user[self._after_user.index(opener[0]) :]
        return stop, opener.start() + self.shared(header, gap[opener.start() :])

    def end(self, gap: str, closing: str) -> int | None:
        """Where the stop token ends. `closing` is the gap when the turn is the last. None if there is no such token."""
        shared = self.shared(closing, gap)
        if stop := self.first(self.stops, gap[:shared]):
            return stop.end()
        if (opener := self.first(self.openers, gap[:shared])) and self.last_stop:
            shared = opener.start()  # The template begins another turn without closing this one.
        inside = [found for found in self.marker.finditer(gap, 0, shared) if found[0] not in self.openers]
        closes_on = set(self.marker.findall(closing, shared)) - self.openers
        if inside and not self.stops_at_next_role and not closes_on:
            return inside[-1].end()
        # The last turn ends otherwise than the others, or only the next role's marker ends a turn.
        beyond = self.marker.search(gap, shared)
        if beyond and beyond[0] not in self.openers:
            return beyond.end()
        return inside[-1].end() if inside and not self.stops_at_next_role else None
