"""What a trainer reads is what the tokenizer's own library gives."""

import json
from pathlib import Path

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from megatron_core import megatron
from sample_data import texts, write_jsonl
from tiny_tokenizers import BOS, EOS, FAMILIES, train
from tokenizers import Tokenizer

import tokenmill as tm
from tokenmill.tokenizer.engines import ENGINES
from tokenmill.tokenizer.engines.fastokens import Fastokens

GOLDEN = Path(__file__).parents[1] / "data" / "engine-mismatches.jsonl"
TEXTS = [
    *(json.loads(line)["text"] for line in GOLDEN.read_bytes().splitlines()),
    "e\u0301 👩‍👩‍👧 你好" + " " * 500 + "x",
    *texts(50),
]


@pytest.fixture
def build(tmp_path):
    def build(items, tokenizer, **options):
        source = write_jsonl(tmp_path / "a.jsonl", items)
        return tm.build(source, tmp_path / "out", tokenizer=tokenizer, workers=2, **options)

    return build


def as_megatron_reads(dataset):
    reader, found = megatron("indexed_dataset").IndexedDataset, []
    for index in sorted(Path(dataset.path).glob("*.idx")):
        shard = reader(str(index.with_suffix("")))
        assert shard.document_indices.tolist() == list(range(len(shard) + 1))
        found += [shard[number].tolist() for number in range(len(shard))]
    return found


def plain_ids(file, items):
    library = Tokenizer.from_file(str(file))
    library.encode_special_tokens = True
    return [library.encode(text, add_special_tokens=False).ids for text in items]


@pytest.mark.parametrize(
    ("name", "eos"),
    [("openai-community/gpt2", 50256), ("HuggingFaceTB/SmolLM2-135M-Instruct", 2), ("google-t5/t5-small", 1)],
)
def test_megatron_reads_the_ids_of_real_tokenizers(build, name, eos):
    expected = [[*ids, eos] for ids in plain_ids(hf_hub_download(name, "tokenizer.json"), TEXTS) if ids]
    assert as_megatron_reads(build(TEXTS, name, piece_size="4KiB")) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_megatron_reads_the_ids_of_each_pipeline(build, tmp_path, family):
    folder = train(family, tmp_path / family)
    if family == "sentencepiece":
        library = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
        bodies, eos = library.encode(TEXTS), library.eos_id()
    else:
        bodies = plain_ids(folder / "tokenizer.json", TEXTS)
        eos = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(EOS)
    dataset = build(TEXTS, folder, bos=False, piece_size="4KiB")
    assert as_megatron_reads(dataset) == [[*ids, eos] for ids in bodies if ids]


@pytest.fixture
def llama(tmp_path):
    return train("llama3", tmp_path / "llama") / "tokenizer.json"


def test_a_wrong_engine_stops_the_build(build, llama, tmp_path, monkeypatch):
    class Planted(Fastokens):
        def encode(self, texts):
            return super().encode([text.replace("zebra", "horse") for text in texts])

    monkeypatch.setitem(ENGINES, "fastokens", Planted)
    with pytest.raises(tm.TokenmillError, match=r"a\.jsonl, line 2: The fastokens engine gave other ids"):
        build(["", "a zebra"], llama)
    assert not list(tmp_path.glob("out/*.bin"))
    dataset = build(["", "a zebra"], llama, engine="reference", overwrite=True)
    assert dataset.text(0) == "a zebra"


@pytest.mark.parametrize("eos", [None, True, False])
@pytest.mark.parametrize("bos", [None, True, False])
def test_bos_and_eos_are_independent(build, llama, bos, eos):
    first, last = map(Tokenizer.from_file(str(llama)).token_to_id, (BOS, EOS))
    expected = [first] * (bos is not False) + plain_ids(llama, ["a b"])[0] + [last] * (eos is not False)
    assert build(["a b"], llama, bos=bos, eos=eos)[0].tolist() == expected


def test_an_unknown_eos_is_refused_before_any_work(build, llama, tmp_path):
    with pytest.raises(tm.TokenmillError, match="<nothing>"):
        build(["a"], llama, eos_token="<nothing>")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("special_text", "count"), [(None, 1), ("token", 2)])
def test_a_marker_in_a_document_is_text_unless_asked(build, llama, special_text, count):
    ids = build([f"a{EOS}b"], llama, special_text=special_text)[0].tolist()
    assert ids.count(ids[-1]) == count


def test_saved_truncation_and_padding_are_ignored(build, llama):
    items = ["word " * 100, "a"]
    expected, library = plain_ids(llama, items), Tokenizer.from_file(str(llama))
    library.enable_truncation(16)
    library.enable_padding(length=16)
    library.save(str(llama))
    assert [ids[1:-1].tolist() for ids in build(items, llama)] == expected


def test_a_million_copies_of_one_symbol(build, llama):
    assert build(["=" * 10**6], llama)[0][1:-1].tolist() == plain_ids(llama, ["=" * 10**6])[0]
