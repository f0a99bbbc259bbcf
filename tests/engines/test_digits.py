"""The rewrite of SmolLM2's pipeline must give the ids of the pipeline as shipped."""

import random

import numpy as np
import pytest
import tokenizers

from tokenmill.tokenizer import resolve
from tokenmill.tokenizer.engines.base import Reference
from tokenmill.tokenizer.engines.fastokens import Fastokens, can_cut


@pytest.fixture(scope="module")
def smollm2():
    return resolve("HuggingFaceTB/SmolLM2-135M-Instruct")


def assert_same(tokenizer, texts, plain=True):
    engine = Fastokens(tokenizer, plain)
    assert engine._cutter
    risky = set(engine.risky(texts))
    texts = [text for number, text in enumerate(texts) if number not in risky]
    for ours, theirs in zip(engine.encode(texts), Reference(tokenizer, plain).encode(texts)):
        assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("plain", [True, False])
def test_random_texts_of_spaces_digits_and_their_neighbours(smollm2, plain):
    rng = random.Random(0)
    spaces = [*" \n\t\r\x0b\x0c\x1c\x85\xa0\u2003\u2028\u3000", "  ", "\n\n", "    "]
    others = [*"0123456789²½①٣３Ⅷ\U0001d7d8a.-é一", "'s", "12", "<|im_end|>", "<jupyter_start>", "\0"]
    texts = ["".join(rng.choices(spaces + others, k=rng.randrange(12))) for _ in range(20_000)]
    assert_same(smollm2, texts, plain)
    assert_same(smollm2, [text for text in texts if text.isascii()], plain)


def test_every_code_point_as_a_numeral_and_as_a_space(smollm2):
    # Planes 4 to 13 are unassigned and the last two private, so one point in 64 stands for those.
    points = [
        *range(0xD800),
        *range(0xE000, 0x40000),
        *range(0xE0000, 0xE1000),
        *range(0x40000, 0x110000, 64),
    ]
    # The vocabulary lacks a few bytes. The engine refuses those, and their documents go to the reference.
    reference = smollm2.reference(True)
    lacking = {b for c in map(chr, range(0x80)) if not reference(c) for b in c.encode()} | {0xF1, 0xF2}
    characters = [c for c in map(chr, points) if c != "\u180e" and lacking.isdisjoint(c.encode())]
    assert len(characters) > 250_000
    contexts = [f"  {c}{c}1 {c}2\n{c}" for c in characters]
    assert_same(smollm2, ["".join(contexts[at : at + 200]) for at in range(0, len(contexts), 200)])


def test_a_vocabulary_that_merges_digits_keeps_the_shipped_pipeline(tmp_path):
    library = tokenizers.Tokenizer.from_str(resolve("gpt2").model.decode())
    steps = [tokenizers.pre_tokenizers.Digits(individual_digits=True), library.pre_tokenizer]
    library.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = resolve(str(tmp_path / "tokenizer.json"))
    assert not can_cut(tokenizer)
    assert Fastokens(tokenizer, True).encode(["in 2024"])[0].tolist() == library.encode("in 2024").ids
