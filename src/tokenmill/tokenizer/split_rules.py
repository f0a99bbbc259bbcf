"""The rules that split a text into words before they are merged. A rank file does not hold its own."""

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(ending: str = "", limit: str = "") -> str:
    upper, lower = f"[{_UPPER}{limit}]", f"[{_LOWER}{limit}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_WITHOUT_HAN = _cased_words(f"{_CONTRACTION}?", r"&&[^\p{Han}]")

# fastokens has a fast path for each of these, which it knows by its exact spelling.
RULES = {
    "gpt2": rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+",
    "llama3": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",
    "qwen": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",
    "o200k": rf"{_cased_words(f'{_CONTRACTION}?')}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}",
    "tekken": rf"{_cased_words()}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",
    "kimi": rf"[\p{{Han}}]+|{_WITHOUT_HAN}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",
}
