"""From a chat to the text that is encoded, with its trained spans and what the template left out of it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tokenmill.chat.base import BadChat, Chat
from tokenmill.chat.forms import FittedTemplate
from tokenmill.chat.markers import ESCAPE, Markers
from tokenmill.chat.rendering import Rendering, Span
from tokenmill.chat.template import Template
from tokenmill.chat.turns import Turns
from tokenmill.config.options import Recipe

# By the kind of a passage, the name under which its absence is counted.
_LEFT_OUT = {
    "reasoning": "reasoning_not_rendered",
    "tool_call": "tool_calls_not_rendered",
    "arguments": "arguments_not_rendered",
    "words": "words_beside_call_not_rendered",
    "tool": "tool_results_not_rendered",
    "tools": "tools_not_rendered",
    "documents": "documents_not_rendered",
    "system": "system_not_rendered",
    "developer": "developer_not_rendered",
    "user": "user_not_rendered",
    "assistant": "answer_not_rendered",
}


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    repairs: Collection[str] = ()  # The kinds of whatever was left out or changed.


class ChatRenderer:
    def __init__(
        self,
        recipe: Recipe,
        templates: Mapping[str, str],
        markers: Collection[str],
        variables: Mapping[str, Any],
    ) -> None:
        self._recipe = recipe
        named = [value for name, value in variables.items() if name.endswith("_token")]
        self._turns = {
            name: Turns(
                FittedTemplate(Template(source, variables)),
                Markers(markers, source, named),
                variables.get("eos_token"),
            )
            for name, source in templates.items()
        }
        self.markers = self._turns["default"].markers

    def never_stops(self) -> bool:
        """Whether no special token ends the assistant's turn."""
        with suppress(BadChat):  # Each record's own error will say what is wrong.
            return not self._turns["default"].stops_at_a_marker()
        return False

    def _wanted(self, chat: Chat) -> list[int]:
        """The numbers of the messages to train on."""
        answers = [number for number, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if self._recipe.train_on == "last":
            answers = answers[-1:]
        if not (wanted := answers if all(chat.learn) else [n for n in answers if chat.learn[n]]):
            raise BadChat("nothing_to_learn")
        return wanted

    def whole(self, chat: Chat) -> Rendered:
        return self._render(chat, None if self._recipe.train_on == "all" else self._wanted(chat))

    def each_turn(self, chat: Chat) -> list[Rendered]:
        return [self._render(chat.first(number + 1), [number]) for number in self._wanted(chat)]

    def _render(self, given: Chat, wanted: list[int] | None) -> Rendered:
        """With no `wanted`, every token is trained on."""
        turns = self._turns.get("tool_use" if given.tools else "default") or self._turns["default"]
        fitted = turns.template.fit(given)
        chat = turns.markers.escape(fitted, keep_markers=self._recipe.special_text == "token")
        repairs = [*chat.repairs, *(() if chat.is_plain else self._unheeded(chat, turns))]
        try:
            rendering = turns.render_last_turn(chat) if self._recipe.each_turn else turns.render(chat)
        except BadChat as error:
            if wanted or error.reason != "uncertain_mask":
                raise
            rendering = Rendering(turns.text(chat), [])
            repairs.append("not_checked_for_parts_left_out")
        if not rendering.text:
            raise BadChat("template_error", "The chat template renders it as nothing. Check --template.")
        if chat is not fitted:
            if turns.text(chat).replace(ESCAPE, "") != turns.text(fitted):
                problem = (
                    "The template acts on a control token that it spells out. Give --special-text token."
                )
                raise BadChat("uncertain_mask", problem)
            repairs.append("control_token_as_text")
        for passage in rendering.left_out:
            # With --each-turn, an earlier thought is trained in its own turn's document.
            if not (self._recipe.each_turn and passage.kind == "reasoning" and [passage.message] != wanted):
                repairs.append(_LEFT_OUT[passage.kind])
        if wanted:
            return Rendered(*rendering.trained(wanted), repairs)
        text = rendering.text + rendering.ending
        return Rendered(text, [(0, len(text))], repairs)

    def _unheeded(self, chat: Chat, turns: Turns) -> Iterator[str]:
        """What a record asks for that has no effect."""
        if any(name not in turns.template.source for name in chat.variables if name != "documents"):
            yield "template_kwargs_not_rendered"
        if any(message.get("train") for message in chat.messages) and self._recipe.train_on != "all":
            yield "train_flag_not_on_an_answer"
