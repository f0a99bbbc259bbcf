import json
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
import tiktoken
import tokenizers
from huggingface_hub import errors
from tiny_tokenizers import BOS, EOS, FAMILIES, train

from tokenmill.errors import TokenmillError
from tokenmill.tokenizer import Tokenizer, resolve
from tokenmill.tokenizer.engines import choose


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("gpt2", (50256, 50256, 50256, None, False)),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", (49151, 1, 2, 2, False)),
        ("google-t5/t5-small@main", (32099, None, 1, 0, False)),
        ("FacebookAI/roberta-base", (50264, 0, 2, 1, True)),
        ("bytes", (256, None, 256, None, False)),
    ],
)
def test_real_tokenizers(name, facts):
    found = resolve(name)
    assert (found.max_id, found.bos_id, found.eos_id, found.pad_id, found.adds_bos) == facts
    assert (found.name, bool(found.chat_template)) == (name, "Instruct" in name)


def test_a_cached_gpt2_needs_no_hub_client():
    expected = resolve("openai-community/gpt2").hash
    code = "import sys, tokenmill.tokenizer as t\n"
    code += "print(t.resolve('gpt2').hash, 'huggingface_hub.file_download' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [expected, "False"]


@pytest.mark.parametrize("family", [*FAMILIES, "bytes"])
def test_a_dump_is_the_whole_tokenizer(tmp_path, family):
    first, second = (resolve(family if family == "bytes" else str(train(family, tmp_path / d))) for d in "ab")
    loaded = Tokenizer.load(first.dump(), "copy")
    assert loaded.dump() == first.dump() == second.dump()
    assert isinstance(json.loads(first.dump()), dict)
    for fact in "hash", "vocabulary_hash", "max_id", "eos_id", "adds_bos", "special_tokens", "named_tokens":
        assert getattr(loaded, fact) == getattr(first, fact)
    ids = choose(loaded, "plain").encode(["naïve 你好"]).ids
    assert loaded.decode(ids) == "naïve 你好"
    assert loaded.decode([*ids.tolist(), loaded.eos_id]) == "naïve 你好" + loaded.named_tokens["eos_token"]


def test_a_damaged_dump():
    with pytest.raises(TokenmillError, match="damaged"):
        Tokenizer.load(resolve("bytes").dump()[:-1], "bytes")


def test_hashes_follow_content(tmp_path, monkeypatch):
    file = train("llama3", tmp_path) / "tokenizer.json"
    before, config = resolve(str(tmp_path)), json.loads(file.read_bytes())
    monkeypatch.chdir(tmp_path)
    file.write_text(json.dumps(config | {"post_processor": None}, indent=3, sort_keys=True))
    assert (resolve("tokenizer.json").name, resolve(".").hash) == (str(file), before.hash)
    file.write_text(json.dumps(config | {"normalizer": {"type": "NFC"}}))
    assert resolve(".").hash != before.hash
    assert resolve(".").vocabulary_hash == before.vocabulary_hash
    assert resolve(str(train("qwen", tmp_path))).vocabulary_hash != before.vocabulary_hash


@pytest.mark.parametrize(
    ("numbers", "added", "largest"),
    [(range(65_536), [], 65_535), (range(65_536), ["<new>"], 65_536), ([0, 70_000], [], 70_000)],
)
def test_the_largest_id(tmp_path, numbers, added, largest):
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in numbers}, "w0"))
    library.add_special_tokens(added)
    library.save(str(tmp_path / "tokenizer.json"))
    assert resolve(str(tmp_path)).max_id == largest


def test_sibling_configs(tmp_path):
    file = str(train("qwen", tmp_path) / "tokenizer.json")
    config = {
        "added_tokens_decoder": {"1004": {"content": "<pad>", "special": True}},
        "pad_token": "<pad>",
        "chat_template": [{"name": "default", "template": "A"}],
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": EOS}}))
    (tmp_path / "config.json").write_text(json.dumps({"bos_token_id": [1000, 5], "eos_token_id": 7}))
    found = resolve(file)
    assert found.named_tokens == {"bos_token": BOS, "eos_token": EOS, "pad_token": "<pad>"}
    assert (found.bos_id, found.eos_id, found.pad_id) == (1000, 1001, 1004)
    assert found.chat_template == {"default": "A"}
    (tmp_path / "chat_template.jinja").write_text("B")
    assert resolve(file).chat_template == "B"


def test_tiktoken(monkeypatch):
    gpt2 = resolve("gpt2")
    alphabet = [*range(33, 127), *range(161, 173), *range(174, 256)]
    unspell = dict(enumerate((byte for byte in range(256) if byte not in alphabet), 256))
    ranks = {
        text.translate(unspell).encode("latin-1"): n for n, text in gpt2.vocabulary().items() if n < 50256
    }
    pattern = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    encoding = tiktoken.Encoding(
        "mine", pat_str=pattern, mergeable_ranks=ranks, special_tokens=gpt2.special_tokens
    )
    monkeypatch.setattr(tiktoken, "list_encoding_names", lambda: ["mine"])
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "mine", encoding)
    found = Tokenizer.load(resolve("tiktoken:mine").dump(), "tiktoken:mine")
    assert (found.eos_id, found.max_id, found.vocabulary_hash) == (50256, 50256, gpt2.vocabulary_hash)
    batch = ["It's naïve <|endoftext|> 你好  123\n", ""]
    for special_text in "plain", "token":
        ids = choose(found, special_text).encode(batch).ids
        assert ids.tolist() == choose(gpt2, special_text, "reference").encode(batch).ids.tolist()
        assert found.decode(ids) == batch[0]
    with pytest.raises(TokenmillError, match="Did you mean 'mine'"):
        resolve("tiktoken:mnie")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", "rank file"),
        ("tokenizer.model", b"\x80\x04junk", "Cannot read"),
        ("tokenizer.model", b"", "Cannot read"),
        ("tokenizer.json", b'{"model": ', "Cannot read"),
        ("vocab.json", b"{}", "has no tokenizer.json"),
    ],
)
def test_files_that_are_no_tokenizer(tmp_path, file, content, message):
    (tmp_path / file).write_bytes(content)
    with pytest.raises(TokenmillError, match=message):
        resolve(str(tmp_path))


@pytest.mark.parametrize("name", ["./nowhere", "/no/where", "some/tokenizer.json", ""])
def test_a_missing_path_is_not_sought_on_the_hub(name):
    with pytest.raises(TokenmillError, match="does not exist"):
        resolve(name)


RESPONSE = SimpleNamespace(status_code=403, headers={}, request=None)  # each Hub client has its own class


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (errors.GatedRepoError("", response=RESPONSE), "Accept its terms"),
        (errors.RepositoryNotFoundError("", response=RESPONSE), "Check the spelling"),
        (errors.RevisionNotFoundError("", response=RESPONSE), "no revision"),
        (errors.LocalEntryNotFoundError(""), "network"),
    ],
)
def test_hub_failures_say_what_to_do(monkeypatch, error, advice):
    def download(*args, **kwargs):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(TokenmillError, match=advice):
        resolve("someone/model")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda file: file["model"]["vocab"].update(twin=5), "have the same id"),
        (
            lambda file: file.update(normalizer={"type": "Precompiled", "precompiled_charsmap": None}),
            "Cannot read",
        ),
    ],
    ids=["one id twice", "a panic"],
)
def test_a_file_that_the_library_mishandles_is_refused(tmp_path, edit, words):
    path = train("qwen", tmp_path) / "tokenizer.json"
    edit(file := json.loads(path.read_bytes()))
    path.write_text(json.dumps(file))
    with pytest.raises(TokenmillError, match=words):
        resolve(str(path))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen", {"additional_special_tokens": ["<tool>"]}),
        ("sentencepiece", {"added_tokens_decoder": {"800": {"content": "<tool>", "special": True}}}),
    ],
)
def test_a_token_that_only_the_config_has_is_warned_of(tmp_path, caplog, family, config):
    resolve(str(train(family, tmp_path)))
    assert not caplog.text
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert resolve(str(tmp_path)).token_id("<tool>") is None
    assert "1 token(s) that its model lacks, such as '<tool>'" in caplog.text
