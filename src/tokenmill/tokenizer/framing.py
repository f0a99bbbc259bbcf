"""The ids that go before and after each document."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import TokenmillError, choices
from tokenmill.tokenizer.base import Tokenizer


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
    offsets = offsets + extra * np.arange(len(offsets))
    framed = np.empty(offsets[-1], np.uint32)
    is_text = np.ones(len(framed), np.bool_)
    for marker, places in ((bos, offsets[:-1]), (eos, offsets[1:] - 1)):
        if marker is not None:
            framed[places] = marker
            is_text[places] = False
    framed[is_text] = ids  # NumPy copies each run of True as one block.
    return framed, offsets
