"""The three tokens that mark the parts of a fill-in-the-middle document."""

from collections.abc import Collection, Sequence

from tokenmill.errors import TokenmillError, choices
from tokenmill.tokenizer.base import Tokenizer

# Each has the markers of the prefix, the suffix and the middle, as a vocabulary spells them.
USUAL_MARKERS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite, Stable Code
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, OLMo, cl100k_base
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),  # Codestral, Tekken
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)


def resolve_markers(
    tokenizer: Tokenizer, named: Sequence[str] | None, framing: Collection[int | None]
) -> tuple[int, int, int]:
    """The ids of the markers that are named, or else of the usual ones that the tokenizer has."""
    usual = (names for names in USUAL_MARKERS if None not in map(tokenizer.token_id, names))
    if not (names := named or next(usual, None)):
        raise TokenmillError(
            f"Tokenizer {tokenizer.name} has none of the usual markers for --fim. Name three of its tokens "
            "with --fim-tokens PREFIX,SUFFIX,MIDDLE, or use a tokenizer that has them."
        )
    prefix, suffix, middle = (_marker_id(tokenizer, name, framing) for name in names)
    return prefix, suffix, middle


def _marker_id(tokenizer: Tokenizer, name: str, framing: Collection[int | None]) -> int:
    number = tokenizer.token_id(name)
    if number is None:
        hint = choices(name, list(tokenizer.special_tokens)[:20]) if tokenizer.special_tokens else ""
        raise TokenmillError(
            f"--fim-tokens: {name!r} is not one token of {tokenizer.name}. Add it to the tokenizer, or name "
            f"another. {hint}".strip()
        )
    if number in framing:
        raise TokenmillError(
            f"--fim-tokens: {name!r} already begins or ends each document. Name another token."
        )
    if len(spelling(tokenizer, number)) < 2:
        raise TokenmillError(
            f"--fim-tokens: ordinary text needs the token {name!r}, so it cannot be a marker. Name another."
        )
    return number


def spelling(tokenizer: Tokenizer, marker: int) -> str:
    """The text that could become a marker."""
    return tokenizer.decode([marker]).strip()
