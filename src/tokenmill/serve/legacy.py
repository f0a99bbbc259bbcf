"""What older releases stored in mix files and loader states. The rest of serving knows only today's forms."""

from collections.abc import Mapping
from typing import Any

# In a state, the number of the step follows the skipped ranges: "100-200 500-600 @12". It has no key of its own,
# since `torch.distributed.checkpoint` could not load a checkpoint of release 0.1.0, which would lack that key.
_STEP_MARK = "@"


def with_step(skipped: list[str], step: int) -> str:
    return " ".join([*skipped, f"{_STEP_MARK}{step}"])


def split_step(stored: str) -> tuple[list[str], int | None]:
    """The skipped ranges and the step. Release 0.1.0 stored no step."""
    skipped, has_step, step = stored.partition(_STEP_MARK)
    return skipped.split(), int(step) if has_step else None


def hashed_stages(starts: list[int], lengths: list[int], max_seq_len: int | None, align: int) -> list[Any]:
    """What a state hashes of the stages. Options count only where a mix uses them, so older states still match."""
    if align > 1:
        return [starts, lengths, max_seq_len, align]
    return [starts, lengths, max_seq_len] if max_seq_len or len(set(lengths)) > 1 else starts


def may_have_idle_chat_options(mix_file: Mapping[str, Any]) -> bool:
    """Release 0.1.0 saved `pack` and `overlong` even for a mix of text, which today refuses them."""
    return {"version", "pack", "overlong"} <= mix_file.keys()
