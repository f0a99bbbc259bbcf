"""The engine loads from a forecast of the tokenizer, which must serve only where it is right."""

import json

import fastokens
import pytest
from tiny_tokenizers import EOS, train

import tokenmill as tm
from tokenmill.builder.request import make_requests
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer import resolve
from tokenmill.tokenizer.engines import choose, preload
from tokenmill.tokenizer.engines.base import Reference
from tokenmill.tokenizer.engines.preload import resolve_and_load

TEXTS = [f"def parse(self, args):\n  return 1  2 {EOS} <new> naïve 你好 " * 9, "", EOS]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def loads(monkeypatch):
    """Each configuration that the engine is loaded with."""
    seen, real = [], fastokens.Tokenizer

    class Counted:
        @staticmethod
        def from_json_str(config):
            seen.append(config)
            return real.from_json_str(config)

    preload.finish_loading()
    monkeypatch.setattr(preload, "_begun", [])
    monkeypatch.setattr(fastokens, "Tokenizer", Counted)
    return seen


def edited(folder, edit):
    path = train("llama3", folder) / "tokenizer.json"
    edit(content := json.loads(path.read_text("utf-8")))
    path.write_text(json.dumps(content))
    return str(folder)


def assert_exact(tokenizer, plain):
    encoded = choose(tokenizer, "plain" if plain else "token", "fastokens").encode_unchecked(TEXTS)
    ids, offsets = Reference(tokenizer, plain).encode(TEXTS)
    assert (encoded.ids.tolist(), encoded.offsets.tolist()) == (ids.tolist(), offsets.tolist())


@pytest.mark.parametrize("name", ["gpt2", SMOLLM2])
@pytest.mark.parametrize("for_chats", [False, True])
def test_published_tokenizers_load_once(loads, name, for_chats):
    assert_exact(
        resolve_and_load(name, "auto", plain=not for_chats, as_transformers=for_chats), not for_chats
    )
    assert len(loads) == 1


@pytest.mark.parametrize("option", [None, "append", "update", "overwrite"])
def test_a_finished_dataset_loads_the_engine_early_only_where_work_is_expected(loads, tmp_path, option):
    corpus, out = tmp_path / "a.jsonl", tmp_path / "out"
    corpus.write_text('{"text": "a"}\n')
    tm.build(corpus, out, tokenizer="bytes", quiet=True)
    [request] = make_requests(corpus, out, None, {"tokenizer": "gpt2"} | ({option: True} if option else {}))
    request.resolve_tokenizer()
    preload.finish_loading()
    assert len(loads) == (1 if option else 0)


def as_saved_after_training(content):
    content["truncation"] = {"max_length": 8, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    content["model"] |= {"dropout": 0.5, "merges": [" ".join(pair) for pair in content["model"]["merges"]]}


def with_a_repeated_merge(content):
    content["model"]["merges"] += content["model"]["merges"][:40]


@pytest.mark.parametrize("edit", [as_saved_after_training, with_a_repeated_merge])
@pytest.mark.parametrize("plain", [False, True])
def test_the_file_means_to_the_engine_what_it_does_to_the_reference(loads, tmp_path, edit, plain):
    assert_exact(resolve_and_load(edited(tmp_path, edit), "auto", plain=plain, as_transformers=False), plain)
    assert len(loads) == 1


@pytest.mark.parametrize("plain", [False, True])
def test_a_wrong_forecast_is_not_used(loads, tmp_path, plain):
    def with_a_gap(content):  # which the reference closes
        content["added_tokens"].append(
            content["added_tokens"][0] | {"id": 5000, "content": "<new>", "special": False}
        )

    assert_exact(
        resolve_and_load(edited(tmp_path, with_a_gap), "auto", plain=plain, as_transformers=False), plain
    )
    assert len(loads) == 2


def test_another_vocabulary_with_the_same_pipeline_is_not_used(loads, tmp_path):
    resolve_and_load(str(train("llama3", tmp_path / "a", 600)), "auto", plain=True, as_transformers=False)
    assert_exact(resolve(str(train("llama3", tmp_path / "b"))), True)
    assert len(loads) == 2


def test_a_damaged_table_is_reported_by_the_reference(tmp_path):
    name = edited(tmp_path, lambda content: content["model"]["merges"].append(["no", "such"]))
    with pytest.raises(TokenmillError, match=r"Cannot read .* as a tokenizer"):
        resolve_and_load(name, "auto", plain=True, as_transformers=False)
