"""What a message says, in any of the usual spellings: words, a thought and calls, and which are trained."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenmill.chat.base import BadChat, Message, as_list, from_json

TRAIN_FLAGS = (
    "weight",
    "train",
    "training",
    "trainable",
    "loss",
    "loss_mask",
    "step_loss_mask",
    "loss_weight",
)
_MEDIA = ("image", "video", "audio")
MEDIA_FIELDS = (
    *(
        kind + end
        for kind in _MEDIA
        for end in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files")
    ),
    "attachments",
)
_MEDIA_TYPES = (*MEDIA_FIELDS, "input_image", "input_audio", "input_file")
YES_OR_NO = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_TEXT_TYPES = (None, "text", "input_text", "output_text")
_THOUGHT_TYPES = ("thinking", "reasoning", "thought", "reasoning_text")
_CALL_TYPES = ("tool_call", "tool_use", "function_call")
_THOUGHT_FIRST = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_CALL_TAGS = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class Said(NamedTuple):
    texts: list[str]
    thought: str = ""
    calls: Sequence[Message] = ()
    untrained: Sequence[tuple[str, int]] = ()  # See `Chat`.
    learn: bool = True  # False if every part is marked as not to be trained.


def not_text(what: str, advice: str = "") -> BadChat:
    problem = f"{what}, and only text can be trained on. Drop such chats with --max-bad or --filter{advice}."
    return BadChat("not_text", problem)


def is_media(part: Any) -> bool:
    """Whether a part of a tool's result is itself an image or the like, and not just data about one."""
    if not isinstance(part, dict) or part.get("type") not in _MEDIA_TYPES:
        return False
    return len(part) == 1 or not part.keys().isdisjoint([*_MEDIA_TYPES, "source", "data"])


def train_flag(given: Mapping[str, Any], names: Sequence[str] = TRAIN_FLAGS) -> bool | None:
    """Whether a message or a part says that it is to be trained on. None if it does not say."""
    if not names:
        return None
    flags = []
    for name in (*names, "masked"):
        if (value := given.get(name)) is None:
            continue
        if (flag := YES_OR_NO.get(str(value).strip().lower())) is None:
            advice = "Mend it, or give --map train= to train on every answer."
            raise BadChat(
                "bad_chat", f"A message has the {name} {value!r}. A mask can only honour 0 or 1. {advice}"
            )
        flags.append(not flag if name == "masked" else flag)
    if given.get("train_detail") or given.get("training_detail"):
        advice = 'Write its content as parts, each with "train": true or false.'
        raise BadChat("bad_chat", f"A message marks ranges of its characters for training. {advice}")
    return all(flags) if flags else None


def read_call(call: Any) -> Message:
    """Arguments that are given as JSON text stay text here, since some templates take them so."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadChat("bad_chat", 'A tool call has no name. Write it as {"name": ..., "arguments": {...}}.')
    arguments = function.get("arguments", function.get("parameters"))
    if from_json(arguments, "tool call's `arguments`") is None:
        arguments = {}
    around = call if "function" in call else {"type": "function"}
    return around | {"function": function | {"arguments": arguments}}


def read_function_call(value: Any) -> Said:
    """ShareGPT's `function_call` turn. LLaMA-Factory lets a thought come first, and puts calls in tags."""
    thought = ""
    if isinstance(value, str) and (found := _THOUGHT_FIRST.fullmatch(value)):
        thought, value = found[1].strip("\n"), found[2]
    words, written = "", [value]
    if isinstance(value, str) and not value.lstrip().startswith(("{", "[")) and _CALL_TAGS.search(value):
        words, written = _CALL_TAGS.sub("", value).strip(), _CALL_TAGS.findall(value)
    calls = [read_call(call) for each in written for call in as_list(from_json(each, "function call"))]
    return Said([words], thought, calls)


def _text_of(part: Any) -> str:
    if isinstance(part, list):
        return "".join(map(_text_of, part))
    if isinstance(part, dict):
        names = ("text", "value", "content", *_THOUGHT_TYPES)
        return _text_of(next((part[name] for name in names if part.get(name) is not None), None))
    if isinstance(part, bool) or not isinstance(part, str | int | float):
        raise not_text("A message has content that is not text, such as an image")
    return str(part)


def is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in (*_TEXT_TYPES[1:], *_THOUGHT_TYPES, *_CALL_TYPES)


def _call_in(part: dict[str, Any]) -> Message:
    if part["type"] == "tool_use":
        return read_call(
            {
                "id": part.get("id"),
                "type": "function",
                "function": {"name": part.get("name"), "arguments": part.get("input")},
            }
        )
    return read_call(from_json(part.get("value", part.get("tool_call", part)), "tool call"))


def read_content(content: Any, flags: Sequence[str] = TRAIN_FLAGS) -> Said:
    if isinstance(content, str):
        return Said([content])
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[Message] = []
    marked: dict[tuple[str, int], bool] = {}
    for part in as_list(content):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _TEXT_TYPES:
            place = "text", len(texts)
            texts.append(_text_of(part))
        elif kind in _THOUGHT_TYPES:
            place = "reasoning", 0
            thoughts.append(_text_of(part))
        elif kind in _CALL_TYPES:
            place = "tool_call", len(calls)
            calls.append(_call_in(part))
        else:
            named = json.dumps(kind, default=str)[:50]
            raise not_text(f"A message has a part of type {named}")
        trained = not isinstance(part, dict) or train_flag(part, flags) is not False
        marked[place] = marked.get(place, True) and trained
    untrained = [place for place, trained in marked.items() if not trained]
    if untrained and len(untrained) == len(marked):
        return Said(texts, "\n".join(thoughts), calls, learn=False)
    if any(kind == "tool_call" for kind, _ in untrained):
        raise BadChat(
            "bad_chat",
            "A call is marked as not to be trained, but its message is trained. Mark all of the message.",
        )
    return Said(texts, "\n".join(thoughts), calls, untrained)


def as_text(content: Any) -> str:
    return _text_of(content)
