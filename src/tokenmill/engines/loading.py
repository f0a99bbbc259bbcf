"""Loading fastokens, which takes a third of a second and releases the GIL, while the rest of a build starts.

So this module imports nothing heavy.
"""

import os
import threading
from contextlib import suppress
from typing import Any

from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.huggingface import HuggingFace

_early: dict[bytes, tuple[threading.Thread, list[Any]]] = {}


def splits_digits(tokenizer: HuggingFace) -> bool:
    """Whether the pipeline is SmolLM2's: each digit by itself, and then GPT-2's step."""
    steps = tokenizer.steps("pre_tokenizer")
    return (
        [step["type"] for step in steps] == ["Digits", "ByteLevel"]
        and steps[0]["individual_digits"]
        and steps[1]["use_regex"]
        and not steps[1]["add_prefix_space"]
        and not tokenizer.steps("normalizer")
    )


def without_digit_step(tokenizer: HuggingFace) -> bytes:
    return tokenizer.edited(pre_tokenizer=tokenizer.steps("pre_tokenizer")[1])


def _wait() -> None:
    for thread, _ in list(_early.values()):
        thread.join()


# A load that nobody has claimed yet may hold a lock that the child would need.
os.register_at_fork(before=_wait)


def begin_loading(tokenizer: Tokenizer) -> None:
    if not isinstance(tokenizer, HuggingFace) or tokenizer.pipeline["model"].get("byte_fallback"):
        return  # another engine comes first
    import fastokens

    def work() -> None:
        with suppress(BaseException):  # `load` meets the same failure, and reports it
            loaded.append(fastokens.Tokenizer.from_json_str(model.decode()))

    loaded: list[Any] = []
    model = without_digit_step(tokenizer) if splits_digits(tokenizer) else tokenizer.model
    if model in _early:  # several datasets with one tokenizer
        return
    _wait()
    _early.clear()
    _early[model] = (thread := threading.Thread(target=work)), loaded
    thread.start()


def load(model: bytes) -> Any:
    import fastokens

    thread, loaded = _early.pop(model, (None, []))
    if thread:
        thread.join()
    return loaded[0] if loaded else fastokens.Tokenizer.from_json_str(model.decode())
