"""The start-up probe: texts on which engines have gone wrong, or easily could."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tokenmill.engines.base import Engine
from tokenmill.engines.encoder import Encoder

_TEXTS = (
    "",
    " ",
    "a",
    "The quick brown fox doesn't jump; I'LL say they've 1234567 or 3.14, naïve CamelCaseWords.",
    "def f(x):\n\treturn {'a': x ** 2}  # note\r\n\r\n\n        y = [10,  200]\n\n1  2\n",
    "\n\na",
    "  leading and trailing   ",
    "a" * 70 + " " * 70 + "=" * 70 + "\n" * 9,
    "Привет, мир! Γειά σου. مرحبا ١٢٣ שלום नमस्ते १२३ สวัสดี",
    "你好，世界。こんにちはカタカナ 안녕하세요 １２３ ½ Ⅷ ﬁ",
    "e\u0301 a\u0323\u0307 \u1100\u1161 \u212b İß 😀 👩\u200d👩\u200d👧 🇫🇷 ❤\ufe0f",
    "\0\x1c\x7f\x85 \xa0\u2003\u2028\u3000\u200b\ufeff\ufffd\ue000",
    "▁",
    *(f"{' ' * length}a{' ' * length}" for length in range(2, 50)),
    "▁a ▁▁b Ġc <0x41>",
    # Known faults, which routing must hide.
    "t'\u017f'D'\u017f",
    "\u180e' \u180e\u180ea",
    "\u1df6\u1ac0 \u088f's \u20c1'E \ua7ce'e",
    "3\U00011de012 \U00016ea0'm \U000323b0't",
)
_TOKENS_IN_CONTEXT = 48


def probe(encoder: Encoder, reference: Engine, added_tokens: Sequence[str]) -> None:
    """Raise ValueError unless the encoder gives the reference's ids."""
    # Some models reserve thousands of tokens. All are tried once, and an even sample in each context.
    sample = added_tokens[:: len(added_tokens) // _TOKENS_IN_CONTEXT + 1]
    texts = [*_TEXTS, *sample, *(f"a{token}b {token} c" for token in sample)]
    texts += [f"{one}{other} {one}" for one, other in pairwise(sample)]
    # In short runs, since a long text can start threads, and the workers are yet to be forked.
    texts += [" x".join(added_tokens[at : at + 256]) for at in range(0, len(added_tokens), 256)]
    ids, offsets, _ = encoder.encode_unchecked(texts)
    right, right_offsets = reference.encode(texts)
    for at, text in enumerate(texts):
        given = ids[offsets[at] : offsets[at + 1]]
        if not np.array_equal(given, right[right_offsets[at] : right_offsets[at + 1]]):
            raise ValueError(f"its ids differ from the reference's on {text[:40]!a}")
