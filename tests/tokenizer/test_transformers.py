import json

import pytest
from sample_data import write_jsonl
from tiny_tokenizers import EOS, train
from transformers import AutoTokenizer

import tokenmill as tm
from tokenmill.tokenizer import resolve

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_chats_follow_transformers_and_text_follows_the_file_where_the_two_differ(tmp_path):
    words, theirs = "Steps:\n\n1. Go", AutoTokenizer.from_pretrained(SMOLLM2)
    messages = [{"role": "user", "content": "How?"}, {"role": "assistant", "content": words}]
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "text": words}])
    chats = tm.build(source, tmp_path / "chats", tokenizer=SMOLLM2, kind="chat")
    text = tm.build(source, tmp_path / "text", tokenizer=SMOLLM2, eos=False)
    assert chats[0].tolist() == theirs.apply_chat_template(messages, return_dict=False)
    assert text[0].tolist() == text.tokenizer.reference(True)(words) != theirs.encode(words)
    assert chats._split.contents.tokenizer.vocabulary == text._split.contents.tokenizer.vocabulary


@pytest.mark.parametrize(
    "config",
    [
        {"added_tokens_decoder": {"1001": {"content": EOS, "lstrip": True, "rstrip": True, "special": True}}},
        {"additional_special_tokens": ["er"]},
        {"extra_special_tokens": {"image_token": "er"}},
    ],
    ids=str,
)
def test_a_config_alters_tokens_as_it_does_in_transformers(tmp_path, config):
    words = f"a {EOS} other parser"
    before = resolve(str(train("qwen", tmp_path))).reference(False)(words)
    config = config | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    theirs = AutoTokenizer.from_pretrained(tmp_path).encode(words)
    assert resolve(str(tmp_path)).reference(False)(words) == theirs != before
