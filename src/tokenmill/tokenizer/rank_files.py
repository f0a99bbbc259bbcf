"""Reads a rank file, in which each line has a token's bytes in base64 and its id."""

import hashlib
import re
from typing import NamedTuple

import msgspec
import tiktoken

from tokenmill.errors import TokenmillError, UsageError, choices
from tokenmill.tokenizer.configs import Configs
from tokenmill.tokenizer.ranks import RankModel, Tiktoken
from tokenmill.tokenizer.split_rules import RULES


def _markers(names: str) -> list[str]:
    """Spell out markers such as `eot_id`. One with a range, such as `extra_0..204`, stands for several."""
    spelled: list[str] = []
    for name in names.split():
        if numbered := re.fullmatch(r"(\D+)(\d+)\.\.(\d+)", name):
            stem, first, last = numbered.groups()
            spelled += [f"<|{stem}{number}|>" for number in range(int(first), int(last) + 1)]
        else:
            spelled.append(f"<|{name}|>")
    return spelled


class _Known(NamedTuple):
    """What a model's code says and its rank file does not. The markers' ids follow the last rank."""

    rule: str | None
    markers: str
    roles: dict[str, str]


_LLAMA_ROLES = {"bos": "<|begin_of_text|>", "eos": "<|end_of_text|>"}
_LLAMA_3 = _Known(
    "llama3",
    """begin_of_text end_of_text reserved_special_token_0..1 finetune_right_pad_id step_id start_header_id
    end_header_id eom_id eot_id python_tag image reserved_special_token_2..245""",
    _LLAMA_ROLES | {"pad": "<|finetune_right_pad_id|>"},
)
_LLAMA_4 = _Known(
    "o200k",
    """begin_of_text end_of_text fim_prefix fim_middle fim_suffix header_start header_end eom eot step
    text_post_train_reserved_special_token_0..5 python_start python_end finetune_right_pad
    text_post_train_reserved_special_token_8..68 image_start image_end vision_reserved_special_token_0..1
    tile_x_separator tile_y_separator vision_reserved_special_token_2..5 image vision_reserved_special_token_6
    patch vision_reserved_special_token_7..1047 reasoning_reserved_special_token_0..7 reasoning_thinking_start
    reasoning_thinking_end reserved_special_token_0..903""",
    _LLAMA_ROLES | {"pad": "<|finetune_right_pad|>"},
)
_QWEN = _Known(None, "endoftext im_start im_end extra_0..204", {"eos": "<|endoftext|>"})
# By the start of the file's SHA-256.
_KNOWN = {
    "82e9d31979e92ab929cd5444": _LLAMA_3,
    "d0bdbaf59b0762c8c807617e": _LLAMA_4,
    "b2b1b8dfb5cc5f024bafc373": _QWEN,
}
_EVERY_SORT = "".join(map(chr, range(256))) + " It's 12345 Привет 你好 e\u0301 😀\r\n\n  "
_EMPTY_WORD = 256


def read_ranks(name: str, data: bytes, configs: Configs, rule: str | None) -> Tiktoken:
    lines = data.replace(b"\r\n", b"\n").strip()
    known = _KNOWN.get(hashlib.sha256(lines + b"\n").hexdigest()[:24], _Known(None, "", {}))
    if known.rule and rule and RULES.get(rule, rule) != RULES[known.rule]:
        raise UsageError(f"{name} is known to have the split rule {known.rule}. Leave out --split-rule.")
    if not (rule := known.rule or rule):
        raise TokenmillError(
            f"{name} is a rank file, which lacks the rule that splits text before merging. Give --split-rule "
            f"one of {', '.join(RULES)} or the model's regular expression, or pass its tokenizer.json."
        )
    ranks = _parse(lines)
    listed = configs.tokenizer.get("added_tokens_decoder") or {}
    markers = {text: len(ranks) + place for place, text in enumerate(_markers(known.markers))}
    markers = markers or {entry["content"]: int(number) for number, entry in listed.items()}
    # Qwen's code normalizes a text before it splits it.
    model = RankModel(_pattern(rule), markers, ranks, nfc=rule == "qwen")
    return Tiktoken.of(name, model, configs, known.roles)


def _parse(lines: bytes) -> dict[bytes, int]:
    table = b'{"%s}' % re.sub(rb"\n\n+", b"\n", lines).replace(b" ", b'":').replace(b"\n", b',"')
    try:
        return msgspec.json.decode(table, type=dict[bytes, int])
    except msgspec.DecodeError:
        raise ValueError("each line of a rank file must be a token in base64, a space and an id") from None


def _pattern(rule: str) -> str:
    if (pattern := RULES.get(rule, rule)) in RULES.values():
        return pattern
    try:
        # tiktoken panics on an empty word, unless that is a token.
        tokens = {bytes([byte]): byte for byte in range(256)} | {b"": _EMPTY_WORD}
        trial = tiktoken.Encoding("trial", pat_str=rule, mergeable_ranks=tokens, special_tokens={})
    except ValueError as error:
        raise UsageError(f"--split-rule is not a valid regular expression ({error}). Correct it.") from None
    ids = trial.encode_ordinary(_EVERY_SORT)
    if _EMPTY_WORD in ids + trial.encode_ordinary(""):
        raise UsageError(
            f"--split-rule {rule!r} can match an empty text, which tiktoken cannot encode. Make each of its "
            "branches take at least one character."
        )
    if bytes(ids) != _EVERY_SORT.encode():
        raise UsageError(
            f"--split-rule {rule!r} is neither a rule's name nor an expression that matches all of a text. "
            f"{choices(rule, list(RULES))}"
        )
    return rule + r"|[\s\S]"  # tiktoken would drop a rare character that the rule misses.
