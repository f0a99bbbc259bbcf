"""Records in any of the usual spellings, as the messages and tools that a chat template takes."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

from tokenmill.errors import UsageError, choices

Message = dict[str, Any]
MISSING: Any = object()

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
    "chosen": ("chosen", "response_chosen", "chosen_response"),
    "rejected": ("rejected", "response_rejected", "rejected_response"),
}
_PARTS = {"role": ("role", "from"), "content": ("content", "value", "text")}
_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
    "function_call": ("function_call", "tool_call"),
}
_SYNONYMS = {"output": "completion", "response": "completion", "conversations": "messages", "query": "input"}
_TRANSCRIPT = re.compile(r"\n\n(Human|Assistant): ?")
MOST_MESSAGES = 10_000


class BadChat(Exception):
    def __init__(self, reason: str, problem: str = "") -> None:
        """With no problem, the record is not at fault: it is dropped and counted."""
        self.reason, self.problem = reason, problem


class Chat(NamedTuple):
    messages: list[Message]
    learn: list[bool]  # for each message, whether it may be trained on
    tools: list[Any] | None


def _parsed(value: Any, what: str) -> Any:
    """Lists and objects are often stored as JSON text, and always are in a CSV."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise BadChat(
            "bad_chat", f"Its {what} is text, but not JSON ({error}). Mend it, or check --map."
        ) from None


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(each, str) for each in texts):
        raise BadChat(
            "bad_chat", "A message has content that is not text, such as an image. Drop it with --filter."
        )
    return "".join(texts)


def _call(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadChat("bad_chat", 'A tool call has no name. Write it as {"name": ..., "arguments": {...}}.')
    arguments = _parsed(function.get("arguments"), "tool call's `arguments`")
    around = call if "function" in call else {"type": "function"}
    return around | {"function": function | {"arguments": {} if arguments is None else arguments}}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def without_nulls(value: Any) -> Any:
    """A table gives every object all the keys that any other has, filling them with nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def any_case(row: dict[str, Any]) -> dict[str, Any]:
    """Fields can be found whatever their letter case, as a spreadsheet's often need."""
    return row if "".join(row).islower() else {key.strip().lower(): value for key, value in row.items()} | row


class Reader:
    def __init__(self, mapping: Mapping[str, str]) -> None:
        known = FIELDS | _PARTS | _ROLES
        self._names = dict(known)
        for ours, theirs in mapping.items():
            if (name := _SYNONYMS.get(ours, ours)) not in known:
                raise UsageError(f"--map takes OURS=THEIRS, and {ours!r} is not ours. {choices(ours, known)}")
            self._names[name] = (theirs, *known[name]) if name in _ROLES else (theirs,) if theirs else ()
        in_order = sorted(_ROLES, key=lambda role: role in mapping)  # the user's word wins
        self._roles = {spelled.lower(): role for role in in_order for spelled in self._names[role]}
        self._mapped = {_SYNONYMS.get(ours, ours) for ours in mapping}
        self._plain = not self._mapped & {*_PARTS, *_ROLES}
        self._extras = [
            key
            for name in (*self._names["system"], *self._names["tools"])
            for key in (name, name.split(".")[0])
        ]
        self.fields = tuple(name for field in FIELDS for name in self._names[field])

    def _get(self, row: Mapping[str, Any], field: str) -> Any:
        """The first of the field's names that has a value; else None if any is there, else MISSING."""
        found = MISSING
        for name in self._names[field]:
            value = row.get(name, MISSING)
            if value is MISSING and "." in name:
                value = reduce(
                    lambda at, key: at.get(key, MISSING) if isinstance(at, dict) else MISSING,
                    name.split("."),
                    row,
                )
            if value is not MISSING and (found := value) is not None:
                break
        return found

    def _message(self, given: Any) -> tuple[Message, bool]:
        if not isinstance(given, dict):
            raise BadChat(
                "bad_chat", 'A message is not an object. Write it as {"role": ..., "content": ...}.'
            )
        plain = self._plain and len(given) == 2 and type(given.get("content")) is str
        if plain and given.get("role") in ("user", "assistant", "system"):  # nearly every message
            return given, True
        given = any_case(given)
        spelled, content = self._get(given, "role"), self._get(given, "content")
        if not isinstance(spelled, str):
            raise BadChat(
                "bad_chat", f"A message has no role, only {', '.join(given)}. Give --map role=FIELD."
            )
        if (role := self._roles.get(spelled.strip().lower())) is None:
            advice = f"Say what it stands for, such as --map user={spelled} or --map assistant={spelled}."
            raise BadChat("unknown_role", f"A message has the unknown role {spelled!r}. {advice}")
        used = {*self._names["role"], *self._names["content"], "weight", "function_call"}
        message = {
            key: value
            for key, value in given.items()
            if key not in used and key.lower() not in used and value is not None
        }
        calls = _parsed(message.pop("tool_calls", None) or given.get("function_call"), "`tool_calls`")
        if role == "function_call":
            role, calls, content = (
                "assistant",
                _parsed(None if content is MISSING else content, "function call"),
                "",
            )
        if calls:
            message["tool_calls"] = [_call(call) for call in _as_list(calls)]
        if reasoning := message.get("reasoning") or message.get("thinking"):
            message.setdefault("reasoning_content", reasoning)
        if content is MISSING or content is None:
            if not calls:
                raise BadChat(
                    "missing_turn",
                    f"A turn of the {role} has no content. Mend it, or give --map content=FIELD.",
                )
            content = ""
        elif role == "tool" and isinstance(content, dict):
            content = json.dumps(content, ensure_ascii=False)
        if (weight := given.get("weight")) not in (None, 0, 1):
            raise BadChat("bad_chat", f"A message has the weight {weight!r}. A mask can only honour 0 or 1.")
        return {"role": role, "content": _text(content)} | message, weight != 0

    def _unpacked(self, value: Any) -> Any:
        """Messages that are stored as JSON text, as in a CSV. Any other JSON is just what was said."""
        if isinstance(value, str) and value.startswith(("[", "{")):
            with suppress(BadChat):
                parsed = _parsed(value, "text")
                if [self._message(message) for message in _as_list(parsed)]:
                    return parsed
        return value

    def _turns(self, value: Any, role: str) -> list[tuple[Message, bool]]:
        """Text is one turn of the role; anything else is messages."""
        value = self._unpacked(value)
        texts = (
            isinstance(value, list)
            and value
            and all(isinstance(v, dict) and v.get("type") == "text" for v in value)
        )
        if texts or not isinstance(value, list | dict):
            return [({"role": role, "content": _text(value)}, True)]
        return [self._message(message) for message in _as_list(value)]

    def _prompt(self, row: Mapping[str, Any]) -> list[tuple[Message, bool]] | None:
        """The turns before the answer, where the record keeps the two apart."""
        order = ("prompt", "instruction") if "prompt" in self._mapped else ("instruction", "prompt")
        asked = [self._get(row, field) for field in (*order, "input")]
        if all(value is MISSING for value in asked):
            return None
        *leads, extra = (None if value is MISSING or value == "" else value for value in asked)
        if not (parts := [part for part in (leads[0] or leads[1], extra) if part is not None]):
            raise BadChat("empty")
        turns = []
        history = self._get(row, "history")
        for pair in _as_list(None if history is MISSING else _parsed(history, "history")):
            if isinstance(pair, dict):
                turns.append(self._message(pair))
            elif isinstance(pair, list) and len(pair) == 2 and None not in pair:
                turns += [*self._turns(pair[0], "user"), *self._turns(pair[1], "assistant")]
            else:
                raise BadChat(
                    "missing_turn",
                    "Its history is not pairs of question and answer. Mend it, or check --map.",
                )
        if isinstance(
            self._unpacked(parts[0]), list
        ):  # messages that are given as the prompt are not to be learnt
            return turns + [
                (message, message["role"] != "assistant") for message, _ in self._turns(parts[0], "user")
            ]
        return turns + self._turns("\n".join(map(_text, parts)), "user")

    def _listed(self, row: Mapping[str, Any]) -> list[tuple[Message, bool]] | None:
        listed = self._get(row, "messages")
        if (
            listed is MISSING
            or listed in (None, "")
            or ("messages" not in self._mapped and {"prompt", "instruction"} & self._mapped)
        ):
            return None
        return [self._message(message) for message in _as_list(_parsed(listed, "list of messages"))]

    def _chat(self, row: Mapping[str, Any], turns: list[tuple[Message, bool]]) -> Chat:
        if not turns:
            raise BadChat("empty")
        if len(turns) > MOST_MESSAGES:
            raise BadChat("too_large", f"It has over {MOST_MESSAGES:,} messages. Split it.")
        if row.keys().isdisjoint(self._extras):  # the usual case
            return Chat([message for message, _ in turns], [learn for _, learn in turns], None)
        system, tools = self._get(row, "system"), self._get(row, "tools")
        if system is not MISSING and system and turns[0][0]["role"] != "system":
            turns = self._turns(system, "system") + turns
        tools = (
            None
            if tools is MISSING
            else [_parsed(t, "tool") for t in _as_list(_parsed(tools, "list of tools"))]
        )
        return Chat([message for message, _ in turns], [learn for _, learn in turns], tools or None)

    def chat(self, row: Mapping[str, Any]) -> Chat:
        if (turns := self._listed(row)) is not None:
            return self._chat(row, turns)
        prompt, answer = self._prompt(row), self._get(row, "completion")
        if prompt is None and self._get(row, "messages") in (None, ""):
            raise BadChat("empty")
        if answer is MISSING and self._get(row, "chosen") is not MISSING:
            raise BadChat("missing_field", "It has a chosen answer, so it is a pair. Give --kind preference.")
        if prompt is None:
            advice = (
                "Name its fields with --map messages=FIELD, or --map prompt=FIELD --map completion=FIELD."
            )
            raise BadChat("missing_field", f"It is not a chat in any known spelling. {advice}")
        if answer is MISSING:
            raise BadChat(
                "missing_field", "It has a prompt but no answer. Name that with --map completion=FIELD."
            )
        if answer is None or answer == "":
            raise BadChat("empty")
        return self._chat(row, prompt + self._turns(answer, "assistant"))

    def _answer(self, value: Any) -> list[tuple[Message, bool]]:
        if isinstance(value, str) and value.startswith("\n\nHuman:"):  # a whole transcript, as in HH-RLHF
            _, *parts = _TRANSCRIPT.split(value)
            return [
                ({"role": self._roles[who.lower()], "content": said}, True)
                for who, said in zip(parts[::2], parts[1::2])
            ]
        return self._turns(value, "assistant")

    def pair(self, row: Mapping[str, Any]) -> tuple[Chat, Chat]:
        """Two whole chats, in which only what follows the shared prompt may be trained on."""
        values = [self._get(row, side) for side in ("chosen", "rejected")]
        for side, value in zip(("chosen", "rejected"), values):
            if value is MISSING:
                raise BadChat("missing_field", f"It has no {side} answer. Name that with --map {side}=FIELD.")
        if None in values or "" in values:
            raise BadChat("empty")
        chosen, rejected = map(self._answer, values)
        if chosen == rejected:
            raise BadChat("same_answers")
        if not chosen or not rejected:
            raise BadChat("empty")
        if chosen[0][0]["role"] == "assistant":
            if not (prompt := self._listed(row) or self._prompt(row)):
                raise BadChat(
                    "missing_field", "It has two answers but no prompt. Name that with --map prompt=FIELD."
                )
            chosen, rejected = prompt + chosen, prompt + rejected
        shared = next((n for n, (a, b) in enumerate(zip(chosen, rejected)) if a != b), None)
        if shared is None or not chosen[shared][0]["role"] == rejected[shared][0]["role"] == "assistant":
            raise BadChat(
                "missing_turn", "Its two sides are not two answers to one prompt. Mend it, or check --map."
            )
        first, second = (
            self._chat(row, [(message, learn and n >= shared) for n, (message, learn) in enumerate(side)])
            for side in (chosen, rejected)
        )
        return first, second
