"""The tokenizer.json that gives the ids of a tiktoken vocabulary."""

import re
from collections.abc import Collection
from typing import Any

import msgspec

from tokenmill.engines.twins import Twin, twin_json
from tokenmill.tokenizer.cache import remembered
from tokenmill.tokenizer.merges import applied, as_written, ways_to_join
from tokenmill.tokenizer.ranks import RankModel, Tiktoken
from tokenmill.tokenizer.split_rules import RULES

# tiktoken's own spellings of two rules. The engines are fast only with the usual ones.
_R50K = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
_CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
# tests/engines/sweep.py finds no difference between tiktoken and the engines under these.
SWEPT_RULES = {name: RULES[name] for name in ("gpt2", "llama3", "qwen", "o200k", "tekken")}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def rank_twin(tokenizer: Tiktoken) -> Twin:
    twin = Twin(tokenizer.name, remembered("ranks", tokenizer.model, lambda: _convert(tokenizer)))
    twin.normalize = tokenizer.normalize
    first = twin.steps("pre_tokenizer")[0]
    pattern = first["pattern"]["Regex"] if first["type"] == "Split" else RULES["gpt2"]
    twin.has_swept_rule = pattern in SWEPT_RULES.values()
    twin.witness = rank_witness(pattern, nfc=twin.normalize is not None)
    return twin


def rank_witness(pattern: str, nfc: bool = False) -> Tiktoken:
    """A small vocabulary whose ids show every cut between a neighbour and a character outside ASCII."""
    pairs = [(near, byte) for near in b"aA1!' \n" for byte in range(128, 256)]
    tokens = [*([byte] for byte in range(256)), *pairs, *(pair[::-1] for pair in pairs)]
    ranks = {bytes(token): number for number, token in enumerate(tokens)}
    return Tiktoken("witness", msgspec.json.encode(RankModel(pattern, {}, ranks, nfc)))


def _convert(tokenizer: Tiktoken) -> bytes:
    ranks = dict(sorted(tokenizer.spelled_ranks().items(), key=lambda entry: entry[1]))
    ways = ways_to_join(list(ranks), ranks)
    merges = applied(ranks, ways, [ranks[left + right] for left, right in ways])
    # The engines allow no gap among the ids. No text holds the byte 0xFF, so none becomes a filler.
    gaps = set(range(max(ranks.values()))).difference(ranks.values())
    vocabulary = ranks | {f"\xff{number}": number for number in sorted(gaps)}
    # As in tiktoken, a word that is a token is not merged, since some tokens cannot be reached by merging.
    model = {"ignore_merges": True, "vocab": vocabulary, "merges": as_written(merges)}
    pattern = _usual_spelling(tokenizer.pattern, ranks, all_reached=len(ranks) == 256 + len(merges))
    return twin_json(model, tokenizer.special_tokens, True, _pre_tokenizer(pattern))


def _usual_spelling(pattern: str, tokens: Collection[str], all_reached: bool) -> str:
    if pattern == _R50K:
        return RULES["gpt2"]
    # Llama 3's rule cuts the white space that ends a text after its last line break, and this one does not.
    # That changes nothing where no token reaches past a line break, which is spelled as one of these letters.
    if pattern == _CL100K and all_reached and not any(map(re.compile("[Ċč][^Ċč]+$").search, tokens)):
        return RULES["llama3"]
    return pattern


def _pre_tokenizer(pattern: str) -> dict[str, Any]:
    if pattern == RULES["gpt2"]:
        return _BYTE_LEVEL
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL | {"use_regex": False}]}
