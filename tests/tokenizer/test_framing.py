from itertools import accumulate, chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_tokenizers import BOS, EOS, train

from tokenmill.errors import TokenmillError
from tokenmill.tokenizer import resolve
from tokenmill.tokenizer.framing import frame, resolve_framing

MARKERS = st.sampled_from([None, 0, 70_000])


@settings(deadline=None)
@given(
    st.lists(st.lists(st.integers(0, 2**32 - 1), max_size=5), max_size=5),
    MARKERS,
    MARKERS,
    st.sampled_from([1, 1000]),
)
def test_frame(documents, bos, eos, repeats):
    documents = [document * repeats for document in documents]  # long ones take another path

    def flat(lists):
        return [*chain(*lists)], [0, *accumulate(map(len, lists))]

    ids, offsets = flat(documents)
    ids, offsets = frame(np.array(ids, np.uint32), np.array(offsets), bos, eos)
    framed = [[number for number in (bos, *document, eos) if number is not None] for document in documents]
    assert (ids.tolist(), offsets.tolist()) == flat(framed)


@pytest.mark.parametrize("family", ["llama3", "qwen"])
@pytest.mark.parametrize("bos", [None, True, False])
@pytest.mark.parametrize("eos", [None, True, False])
def test_bos_and_eos_are_independent(tmp_path, family, bos, eos):
    tokenizer = resolve(str(train(family, tmp_path)))
    assert resolve_framing(tokenizer, bos, eos, None, None) == (
        tokenizer.token_id(BOS) if bos or (bos is None and family == "llama3") else None,
        None if eos is False else tokenizer.token_id(EOS),
    )


def test_named_markers():
    assert resolve_framing(resolve("bytes"), None, None, "<|endoftext|>", "\n") == (256, 10)


@pytest.mark.parametrize(
    ("config", "eos_token", "message"),
    [
        ("{}", None, "does not say what its EOS is.*--eos-token"),
        ('{"eos_token": "<gone>"}', None, "has no token '<gone>'.*--eos-token"),
        ("{}", "<|ned|>", "has no token.*--eos-token.*Did you mean"),
    ],
)
def test_an_unknown_eos_is_refused(tmp_path, config, eos_token, message):
    (train("qwen", tmp_path) / "tokenizer_config.json").write_text(config)
    with pytest.raises(TokenmillError, match=message):
        resolve_framing(resolve(str(tmp_path)), None, None, None, eos_token)


def test_a_missing_bos_is_refused():
    with pytest.raises(TokenmillError, match="--bos-token"):
        resolve_framing(resolve("bytes"), True, None, None, None)
