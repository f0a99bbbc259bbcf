"""The special ids that a build adds: BOS and EOS around a document, and the markers of fill in the middle."""

from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import TokenmillError, choices
from tokenmill.tokenizer.base import Tokenizer

_LONG = 512  # above this mean length, a copy for each document is quicker than a mask


def resolve_framing(
    tokenizer: Tokenizer, bos: bool | None, eos: bool | None, bos_token: str | None, eos_token: str | None
) -> tuple[int | None, int | None]:
    """The BOS and EOS ids that the options ask for; None where there is to be none."""
    if bos is None:
        bos = tokenizer.adds_bos or bos_token is not None
    return (
        _marker(tokenizer, "bos", bos_token, tokenizer.bos_id) if bos else None,
        _marker(tokenizer, "eos", eos_token, tokenizer.eos_id) if eos is not False else None,
    )


def _marker(tokenizer: Tokenizer, role: str, text: str | None, default: int | None) -> int:
    number = default if text is None else tokenizer.token_id(text)
    if number is not None:
        return number
    text = tokenizer.named_tokens.get(f"{role}_token") if text is None else text
    problem = f"does not say what its {role.upper()} is" if text is None else f"has no token {text!r}"
    hint = f" {choices(text or '', list(tokenizer.special_tokens)[:20])}" if tokenizer.special_tokens else ""
    raise TokenmillError(
        f"Tokenizer {tokenizer.name} {problem}. Name one of its tokens with --{role}-token, "
        f"or pass --no-{role}.{hint}"
    )


def frame(
    ids: NDArray[np.uint32], offsets: NDArray[np.int64], bos: int | None, eos: int | None
) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
    """Put `bos` before and `eos` after every document. `offsets` runs from 0 to len(ids)."""
    extra = (bos is not None) + (eos is not None)
    if not extra:
        return ids, offsets
    plain, offsets = offsets, offsets + extra * np.arange(len(offsets))
    if len(ids) > _LONG * len(offsets):
        before, after = (b"" if marker is None else np.uint32(marker).tobytes() for marker in (bos, eos))
        view = np.ascontiguousarray(ids, np.uint32).data
        parts: list[bytes | memoryview] = [after + before] * (2 * len(offsets) - 1)
        parts[1::2] = [view[start:stop] for start, stop in pairwise(plain.tolist())]
        parts[0], parts[-1] = before, after
        return np.frombuffer(b"".join(parts), np.uint32), offsets
    framed = np.empty(offsets[-1], np.uint32)
    is_text = np.ones(len(framed), np.bool_)
    for marker, places in ((bos, offsets[:-1]), (eos, offsets[1:] - 1)):
        if marker is not None:
            framed[places] = marker
            is_text[places] = False
    framed[is_text] = ids  # NumPy copies each run of True as one block.
    return framed, offsets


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
