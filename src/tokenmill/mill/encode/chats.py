"""Records that are chats or preference pairs. A pair is one document, so that nothing can part it."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tokenmill.chat.markers import ESCAPE, Markers, refuse_private_marks
from tokenmill.chat.masks import encode_escaped, mask_batch
from tokenmill.chat.messages import BadChat, Chat, any_case, without_nulls
from tokenmill.chat.records import ChatReader
from tokenmill.chat.template import Template
from tokenmill.chat.turns import Span, Turns
from tokenmill.config.options import Recipe
from tokenmill.core.arrays import Array, Documents, gather, offsets_of
from tokenmill.engines import Encoder, EngineMismatch
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.mill.encode.batch import RecordBatch, RecordError
from tokenmill.mill.plan.model import Plan
from tokenmill.storage.toml import read_text
from tokenmill.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def find_templates(recipe: Recipe, tokenizer: Tokenizer) -> dict[str, str]:
    """The template's source, as `default`, and any other that the tokenizer has for chats with tools."""
    if recipe.bos is not None or recipe.eos is not None:
        raise UsageError(
            "A chat's template decides its BOS and EOS. Leave out --bos, --eos and their opposites."
        )
    if tokenizer.kind == "pieces":
        raise UsageError("A loss mask needs offsets, so chats need a tokenizer.json rather than a .model.")
    if recipe.template:
        return {"default": read_text(recipe.template)}
    own = tokenizer.chat_template
    named = {"default": own} if isinstance(own, str) else own or {}
    if "default" not in named:
        raise TokenmillError(
            f"Tokenizer {tokenizer.name} has no chat template. Give one with --template FILE, or use the "
            "tokenizer of an instruction-tuned model."
        )
    return {name: named[name] for name in ("default", "tool_use") if name in named}


def _value(given: Any) -> Any:
    """`enable_thinking=false` means false, not the text."""
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            return json.loads(given.lower() if given in ("True", "False") else given)
    return given


class Rendered(NamedTuple):
    text: str
    spans: list[Span]


class ChatKind:
    fields: tuple[str, ...] | None = None  # Records are recognised by whichever fields they have.

    def __init__(self, plan: Plan, tokenizer: Tokenizer, encoder: Callable[[], Encoder]) -> None:
        self._recipe = recipe = plan.recipe
        self._tokenizer, self.encoder = tokenizer, encoder
        self._reader, self._markers = ChatReader(dict(recipe.map)), Markers(tokenizer.special_tokens)
        self.required = self._reader.fields
        self._sides = 2 if recipe.kind == "preference" else 1
        tokens = {"bos_token": recipe.bos_token, "eos_token": recipe.eos_token}
        variables = tokenizer.named_tokens | {name: token for name, token in tokens.items() if token}
        variables |= {name: _value(value) for name, value in recipe.template_arg}
        self._turns = {
            name: Turns(Template(source, variables), tokenizer.special_tokens)
            for name, source in plan.templates.items()
        }

    def check(self) -> None:
        with suppress(BadChat):  # Each record's own error will say what is wrong.
            if self._recipe.train_on != "all" and not self._turns["default"].stops_at_a_marker():
                log.warning("The template does not end the assistant's turn with a special token to stop at.")

    def _render(self, chat: Chat, batch: RecordBatch, row: int) -> Rendered:
        wanted = [
            learn for message, learn in zip(chat.messages, chat.learn) if message["role"] == "assistant"
        ]
        if self._recipe.train_on == "last":
            wanted[:-1] = [False] * (len(wanted) - 1)
        everything = self._recipe.train_on == "all"
        if not everything and not any(wanted):
            raise BadChat("nothing_to_learn")
        refuse_private_marks(chat)
        turns = self._turns.get("tool_use" if chat.tools else "default") or self._turns["default"]
        escaped = chat if self._recipe.special_text == "token" else self._markers.escape(chat)
        if everything:
            text = turns.text(escaped)
            spans = [(0, len(text))]
        else:
            text, spans = turns.render(escaped, wanted)
        if not text:
            raise BadChat("template_error", "The chat template renders it as nothing. Check --template.")
        if escaped is not chat and text.replace(ESCAPE, "") != turns.text(chat):
            problem = "The template acts on a control token that it spells out. Give --special-text token."
            raise BadChat("uncertain_mask", problem)
        if chat.tools or any(len(message) > 2 for message in chat.messages):
            for kind in _left_out(chat, text.replace(ESCAPE, "")):
                batch.repair(row, kind)
        return Rendered(text, spans)

    def extract(self, batch: RecordBatch) -> None:
        verdicts, tables = {}, batch.from_tables()
        for number, row in enumerate(batch.rows):
            try:
                if tables[number]:
                    row = {key: without_nulls(value) for key, value in row.items()}
                row = any_case(row)
                chats = self._reader.pair(row) if self._sides == 2 else (self._reader.chat(row),)
                batch.rows[number] = [self._render(chat, batch, number) for chat in chats]
            except BadChat as error:
                verdicts[number] = error.reason, error.problem
            except RecursionError:
                verdicts[number] = "too_deep", "It is nested too deeply. Flatten it."
        batch.reject(verdicts)

    def content(self, row: Sequence[Rendered]) -> bytes:
        return "\0".join(side.text for side in row).encode(errors="replace")

    def _encode(self, sides: Sequence[Rendered]) -> tuple[Array, Array, Array, dict[int, str]]:
        escaped = [number for number, side in enumerate(sides) if ESCAPE in side.text]
        texts = [side.text for side in sides]
        for number in escaped:
            texts[number] = ""
        try:
            ids, offsets, failed = self.encoder().encode(texts)
        except EngineMismatch as error:
            raise RecordError(error.index // self._sides, str(error)) from None
        mask = mask_batch(self._tokenizer, texts, [side.spans for side in sides], ids, offsets)
        if escaped:
            own, masks = zip(*(encode_escaped(self._tokenizer, self._markers, *sides[n]) for n in escaped))
            lengths = np.diff(offsets)
            lengths[escaped] = [len(each) for each in own]
            places = np.repeat(offsets[escaped], lengths[escaped])
            ids = np.insert(ids, places, np.concatenate(own))
            mask = np.insert(mask, places, np.concatenate(masks))
            offsets = offsets_of(lengths)
        return ids, offsets, mask, failed

    def encode(self, batch: RecordBatch) -> Documents:
        ids, offsets, mask, failed = self._encode([side for row in batch.rows for side in row])
        trained = np.flatnonzero(mask).searchsorted(offsets)
        untrained = np.flatnonzero(np.diff(trained) == 0) // self._sides
        verdicts = dict.fromkeys(untrained.tolist(), ("nothing_to_learn", ""))
        for side, why in failed.items():
            verdicts[side // self._sides] = "untokenizable", f"The tokenizer fails on it: {why}"
        if self._sides == 2:
            batch.origins["pivot"] = np.diff(offsets)[::2]
        keep, bounds = batch.reject(verdicts), offsets[:: self._sides]
        starts, stops = bounds[:-1][keep], bounds[1:][keep]
        return Documents(
            gather(ids, starts, stops), offsets_of(stops - starts), batch.origins, gather(mask, starts, stops)
        )


def _left_out(chat: Chat, text: str) -> list[str]:
    """What the record has and the template does not show. Earlier reasoning is often left out on purpose."""
    calls = [call["function"]["name"] for message in chat.messages for call in message.get("tool_calls", ())]
    tools = [tool.get("function", tool) for tool in chat.tools or () if isinstance(tool, dict)]
    parts = {
        "tool_calls_not_rendered": calls,
        "tools_not_rendered": [str(tool.get("name", "")) for tool in tools if isinstance(tool, dict)],
        "reasoning_not_rendered": [str(chat.messages[-1].get("reasoning_content", "")).strip()],
    }
    return [reason for reason, words in parts.items() if not all(word in text for word in words)]
