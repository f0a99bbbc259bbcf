"""Reads Mistral's tekken.json: ranks, their split rule, and markers that take the first ids."""

import msgspec

from tokenmill.tokenizer.configs import Configs
from tokenmill.tokenizer.ranks import RankModel, Tiktoken

# Files up to version 7 need not list their markers.
_EARLY_MARKERS = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT]
[/SYSTEM_PROMPT] [TOOL_CONTENT]"""
_LAST_EARLY_VERSION = 7


class _TekkenConfig(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int
    version: str


class _TekkenToken(msgspec.Struct, gc=False):
    rank: int
    token_bytes: bytes


class _TekkenMarker(msgspec.Struct):
    rank: int
    token_str: str


class _TekkenFile(msgspec.Struct):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenMarker] | None = None


def read_tekken(name: str, data: bytes, configs: Configs) -> Tiktoken:
    file = msgspec.json.decode(data, type=_TekkenFile)
    config, reserved = file.config, file.config.default_num_special_tokens
    if file.special_tokens is not None:
        markers = {marker.token_str: marker.rank for marker in file.special_tokens}
    elif int(config.version.removeprefix("v")) <= _LAST_EARLY_VERSION:
        markers = {text: number for number, text in enumerate(_EARLY_MARKERS.split())}
    else:
        raise ValueError(f"a tekken.json of version {config.version} must list its special_tokens")
    markers |= {f"<SPECIAL_{number}>": number for number in range(len(markers), reserved)}
    # The file has more tokens than the model does.
    used = file.vocab[: config.default_vocab_size - reserved]
    ranks = {token.token_bytes: token.rank + reserved for token in used}
    if len(ranks) + len(markers) != config.default_vocab_size:
        raise ValueError("its tokens do not add up to its default_vocab_size")
    roles = {"bos": "<s>", "eos": "</s>", "pad": "<pad>"}
    return Tiktoken.of(name, RankModel(config.pattern, markers, ranks), configs, roles)
