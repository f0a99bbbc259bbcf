"""The Digits step, made to split alike in every version of `tokenizers`.

It takes its table of numerals from the compiler that built the library. Older builds lack the thirteen that
Unicode 17 added, so there the step is replaced with a pattern that has them.
"""

from typing import Any

from tokenizers import Regex, pre_tokenizers

_NUMERAL = "[\\p{N}\U00011de0-\U00011de9\U00016ff4-\U00016ff6]"


def _is_current() -> bool:
    return len(pre_tokenizers.Digits().pre_tokenize_str("a\U00011de0")) == 2


def digits_step(individual: bool) -> Any:
    if _is_current():
        return pre_tokenizers.Digits(individual)
    return pre_tokenizers.Split(Regex(_NUMERAL if individual else f"{_NUMERAL}+"), "isolated")


def with_current_numerals(library: Any) -> Any:
    """Change a loaded tokenizer in place. What is saved and hashed must be taken from it before this."""
    if _is_current():
        return library
    whole = library.pre_tokenizer
    steps = list(whole) if isinstance(whole, pre_tokenizers.Sequence) else [whole]  # type: ignore[call-overload]
    places = [at for at, step in enumerate(steps) if isinstance(step, pre_tokenizers.Digits)]
    for at in places:
        steps[at] = digits_step(steps[at].individual_digits)
    if places:
        library.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return library
