"""A chat gets the template and the ids that `AutoTokenizer` gives it."""

import json

import huggingface_hub
import pytest
from huggingface_hub import errors
from model_templates import TEMPLATES, chat, make_tokenizer, untagged
from sample_data import write_jsonl
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import tokenmill as tm
from tokenmill.tokenizer import resolve

RECORDS = [chat("the question", "an answer"), chat(" é 7", "你好 ", "the\n", " the end")]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def build(folder, records, **options):
    path = write_jsonl(folder / "in.jsonl", records)
    return tm.build(
        path, folder / "out", tokenizer=folder / "tokenizer", workers=1, overwrite=True, **options
    )


@pytest.mark.parametrize(
    ("family", "settings", "model_type"),
    [
        ("llama2", {}, None),
        ("llama2", {"legacy": False}, "llama"),
        ("llama2", {"legacy": True}, "llama"),
        ("llama2", {"legacy": True, "add_prefix_space": False}, "llama"),
        ("llama2", {"legacy": False}, "mistral"),
        ("llama2", {"legacy": False}, "phi3"),
        ("metaspace", {"legacy": True, "add_prefix_space": True}, "llama"),
    ],
)
def test_chats_follow_llama_tokenizer_and_text_follows_the_file(tmp_path, family, settings, model_type):
    folder = make_tokenizer(tmp_path, family)
    config, tagged = folder / "tokenizer_config.json", TEMPLATES["llama"]
    settings = settings | {"tokenizer_class": "LlamaTokenizer", "chat_template": untagged(tagged)}
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours, theirs = build(tmp_path, RECORDS, kind="chat"), AutoTokenizer.from_pretrained(folder)
    for number, record in enumerate(RECORDS):
        expected = theirs.apply_chat_template(
            record["messages"], chat_template=tagged, return_assistant_tokens_mask=True
        )
        assert ours[number].tolist() == expected["input_ids"]
        assert ours.loss_mask(number).tolist() == expected["assistant_masks"]
    file = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = build(tmp_path, [{"text": " the end"}], bos=False, eos=False)
    assert text[0].tolist() == file.encode(" the end", add_special_tokens=False).ids


@pytest.fixture
def two_templates(tmp_path):
    folder = make_tokenizer(tmp_path)
    saved = AutoTokenizer.from_pretrained(folder)
    plain, for_tools = untagged(TEMPLATES["llama"]), "{{ tools | tojson }}" + untagged(TEMPLATES["llama"])
    saved.chat_template = {"default": plain, "tool_use": for_tools, "rag": "unused"}
    saved.save_pretrained(folder)
    return folder


def test_a_chat_with_tools_takes_the_additional_template(tmp_path, two_templates):
    records = [RECORDS[0] | {"tools": tools} for tools in (None, TOOLS)]
    ours, theirs = build(tmp_path, records, kind="chat"), AutoTokenizer.from_pretrained(two_templates)
    expected = [theirs.apply_chat_template(r["messages"], tools=r["tools"])["input_ids"] for r in records]
    assert [ours[0].tolist(), ours[1].tolist()] == expected
    assert expected[0] != expected[1]


def test_the_additional_template_is_fetched_from_the_hub(tmp_path, two_templates, monkeypatch):
    def download(repo, file, revision):
        if not (two_templates / file).is_file():
            raise errors.EntryNotFoundError(file)
        (path := tmp_path / "snapshot" / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((two_templates / file).read_bytes())
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert resolve("someone/model").chat_template.keys() == {"default", "tool_use"}
