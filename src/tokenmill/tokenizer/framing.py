"""The ids that go before and after each document."""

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
