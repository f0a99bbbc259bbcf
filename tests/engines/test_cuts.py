"""A long text is encoded a part at a time, with the ids that the reference gives it whole."""

import json
import random
import re
from base64 import b64encode
from itertools import pairwise

import pytest
import sentencepiece
from tiny_tokenizers import BOS, SPLITS, train

from tokenmill.tokenizer import resolve
from tokenmill.tokenizer.engines import ENGINES, EngineMismatch, choose
from tokenmill.tokenizer.engines import encoder as guards
from tokenmill.tokenizer.engines.fastokens import Fastokens

ATOMS = [
    *("the", "it", "s", "A", "self", "привет", "你好", "가", "\u11a8", "e\u0301", "\u0301", "ſ", "\u180e"),
    *(" ", " ", " ", "   ", "\n", "\n\n", "\r\n", "\t", "▁", "'", "'s", "'LL", "1", "2345", "½"),
    *(",", ".", "。", "/", "=", BOS, "<think>"),
]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
DIGITS = {"type": "Digits", "individual_digits": True}


@pytest.fixture(autouse=True)
def tiny_parts(monkeypatch):
    monkeypatch.setattr(guards, "_PART", 3)


def texts():
    draw = random.Random(5)
    return ["".join(draw.choices(ATOMS, k=draw.choice([0, 1, 2, 60]))) for _ in range(60)]


def edited(folder, family, **sections):
    # Learnt from these texts, so that a wrong cut would break a merge.
    file = train(family, folder, lines=tuple(text.replace(BOS, "") for text in texts())) / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | sections))
    return resolve(str(file))


def assert_exact(tokenizer, special_text="plain", engine="auto"):
    ids, offsets, failed = choose(tokenizer, special_text, engine).encode(texts())
    whole = tokenizer.reference(special_text == "plain")
    assert not failed
    assert [ids[a:b].tolist() for a, b in pairwise(offsets)] == [list(whole(t)) for t in texts()]


def is_cut(tokenizer):
    cut_points = choose(tokenizer, "plain").cut_points
    return bool(cut_points) and len(list(cut_points.parts("one two three four", 3))) > 1


@pytest.mark.parametrize("family", [*SPLITS, "llama2", "metaspace"])
@pytest.mark.parametrize(("special_text", "engine"), [("plain", "auto"), ("token", "reference")])
def test_parts_give_the_ids_of_the_whole(tmp_path, family, special_text, engine):
    tokenizer = edited(tmp_path, family)
    assert is_cut(tokenizer)
    assert_exact(tokenizer, special_text, engine)


@pytest.mark.parametrize("special_text", ["plain", "token"])
def test_a_sentencepiece_model_is_cut_unless_it_maps_characters(tmp_path, special_text):
    assert not is_cut(resolve(str(train("sentencepiece", tmp_path / "mapping"))))
    with open(tmp_path / "own.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts()),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            normalization_rule_name="identity",
            bos_piece=BOS,
            minloglevel=2,
        )
    tokenizer = resolve(file.name)
    assert is_cut(tokenizer)
    assert_exact(tokenizer, special_text)


@pytest.mark.parametrize("rule", ["gpt2", "qwen", "tekken"])
def test_a_rank_file_is_cut(tmp_path, rule):
    words = sorted({word.encode() for text in texts() for word in re.findall("(?s)(?=([ -~\n]{2}))", text)})
    tokens = [bytes([byte]) for byte in range(256)] + words
    path = tmp_path / "own.tiktoken"
    path.write_bytes(b"".join(b"%s %d\n" % (b64encode(token), rank) for rank, token in enumerate(tokens)))
    tokenizer = resolve(str(path), split_rule=rule)
    assert is_cut(tokenizer)
    assert_exact(tokenizer)


@pytest.mark.parametrize(
    "steps", [[BYTE_LEVEL], [BYTE_LEVEL | {"add_prefix_space": True}], [DIGITS, BYTE_LEVEL]]
)
def test_the_pipelines_of_gpt2_and_smollm2(tmp_path, steps):
    tokenizer = edited(tmp_path, "qwen", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    assert is_cut(tokenizer)
    assert_exact(tokenizer, "token")


@pytest.mark.parametrize(
    "sections",
    [
        {"pre_tokenizer": BYTE_LEVEL | {"use_regex": False}},
        {"normalizer": {"type": "Strip", "strip_left": True, "strip_right": True}},
    ],
)
def test_an_unknown_pipeline_is_not_cut(tmp_path, sections):
    tokenizer = edited(tmp_path, "llama3", **sections)
    assert not is_cut(tokenizer)
    assert_exact(tokenizer, engine="reference")


@pytest.mark.parametrize("token", ["s =", "t1,", "=the"])
def test_no_cut_falls_in_or_after_an_added_token(tmp_path, token):
    tokenizer = edited(tmp_path, "qwen", pre_tokenizer=BYTE_LEVEL | {"add_prefix_space": True})
    text = f"a few words {token}, and {token}\nso {token} on"
    tokenizer = tokenizer.with_special([token], None)
    assert choose(tokenizer, "token").encode([text]).ids.tolist() == tokenizer.reference(False)(text)


def test_a_token_that_joins_a_letter_to_a_space_forbids_cuts(tmp_path):
    model = json.loads(edited(tmp_path, "llama2").model)["model"]
    model["vocab"]["e▁"] = len(model["vocab"])
    model["merges"].insert(0, ["e", "▁"])
    tokenizer = edited(tmp_path, "llama2", model=model)
    assert not is_cut(tokenizer)
    assert_exact(tokenizer)


def test_merges_that_build_on_a_marker_forbid_cuts(tmp_path):
    tokenizer = resolve(str(train("llama2", tmp_path, lines=tuple(texts()))))
    assert not is_cut(tokenizer)
    assert_exact(tokenizer)


def test_a_part_that_fails_costs_its_document_alone(tmp_path):
    encoder = choose(edited(tmp_path, "llama3"), "plain")
    ids, offsets, failed = encoder.encode(["it", "one two three \ud83d four", "five six seven"])
    assert list(failed) == [1]
    assert offsets[1] == offsets[2]
    assert ids.tolist() == encoder.encode_unchecked(["it", "five six seven"]).ids.tolist()


def test_a_mismatch_in_a_part_names_its_document(monkeypatch, tmp_path):
    class Planted(Fastokens):
        def encode(self, texts):
            return super().encode([text.replace("zebra", "horse") for text in texts])

    monkeypatch.setitem(ENGINES, "fastokens", Planted)
    with pytest.raises(EngineMismatch) as caught:
        choose(edited(tmp_path, "llama3"), "plain", "fastokens").encode(["", "", "zebra zebra zebra"])
    assert caught.value.index == 2
