"""Tokenizers that have only a vocab.json and a merges.txt."""

import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub import errors
from sample_data import write_jsonl
from tiny_tokenizers import train
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import tokenmill as tm
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer import resolve

TEXTS = [
    "It's 12345, isn't it?\n\n  def f(x):\n",
    "WE'LL cafe\u0301 你好",
    "a<|endoftext|> b <mask> <new> <tool>c",
]
FLAGGED = {"content": "<mask>", "lstrip": True}
LISTED = {
    "1000": {"content": "<|endoftext|>", "special": True},
    "1001": {"content": "<new>", "special": False},
}


def write(folder, family="qwen", **configs):
    trained = Tokenizer.from_file(str(train(family, folder / "trained") / "tokenizer.json"))
    trained.model.save(str(folder))
    for name, content in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def named(name, **more):
    return {"tokenizer_config": {"tokenizer_class": f"{name}Tokenizer", **more}}


@pytest.mark.parametrize(
    "configs",
    [
        *map(named, ["GPT2", "CodeGen", "GPTNeoX", "Qwen2", "Roberta", "Bart", "Longformer"]),
        *({"config": {"model_type": kind}} for kind in ["gpt2", "opt", "gpt_neox", "qwen3", "bart"]),
        named("GPT2") | {"config": {"model_type": "qwen2"}},
        named("GPT2", add_prefix_space=True),
        named("GPT2", add_bos_token=True, bos_token="</s>", eos_token="</s>", pad_token="<pad>"),
        named("Qwen2", added_tokens_decoder=LISTED, additional_special_tokens=["<tool>"], unk_token=None),
        named("GPT2") | {"added_tokens": {"<tool>": 1001, "<new>": 1000}},
        named("Roberta") | {"special_tokens_map": {"mask_token": FLAGGED}},
    ],
    ids=str,
)
def test_the_ids_are_those_of_transformers(tmp_path, configs):
    folder = write(tmp_path, **configs)
    ours, theirs = resolve(str(folder)), AutoTokenizer.from_pretrained(folder)
    assert (ours.eos_id, ours.pad_id, ours.max_id) == (
        theirs.eos_token_id,
        theirs.pad_token_id,
        len(theirs) - 1,
    )
    assert ours.adds_bos == (theirs.encode("a")[0] == theirs.bos_token_id)
    for text in TEXTS:
        assert ours.reference(False)(text) == theirs.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("repo", ["openai-community/gpt2", "FacebookAI/roberta-base"])
def test_the_two_files_alone_build_what_the_whole_tokenizer_does(tmp_path, repo):
    for name in "vocab.json", "merges.txt":
        shutil.copy(huggingface_hub.hf_hub_download(repo, name), tmp_path)
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in TEXTS])
    ours, whole = (
        tm.build(source, tmp_path / out, tokenizer=name, workers=1)
        for out, name in [("ours", str(tmp_path)), ("whole", repo)]
    )
    assert [ids.tolist() for ids in ours] == [ids.tolist() for ids in whole]


def test_they_are_fetched_from_the_hub(tmp_path, monkeypatch):
    remote, local = (
        write(tmp_path / "remote", **named("Qwen2"), added_tokens={"<new>": 1000}),
        tmp_path / "cache",
    )
    local.mkdir()

    def download(repo, file, revision):
        if not (remote / file).is_file():
            raise errors.EntryNotFoundError(file)
        return shutil.copy(remote / file, local)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert resolve("someone/model").dump() == resolve(str(remote / "vocab.json")).dump()


@pytest.mark.parametrize("configs", [named("CLIP"), {"config": {"model_type": "ctrl"}}, {}], ids=str)
def test_a_split_that_is_not_known_is_not_guessed(tmp_path, configs):
    vocabulary = json.loads((write(tmp_path, **configs) / "vocab.json").read_bytes())
    (tmp_path / "vocab.json").write_text(json.dumps({".Ċ": len(vocabulary)} | vocabulary))
    with pytest.raises(TokenmillError, match="how a text is split"):
        resolve(str(tmp_path))
