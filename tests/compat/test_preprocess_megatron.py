"""`preprocess megatron` against a plain loop over Megatron-Core's own tokenizers and builder."""

import gzip
import os
import signal
from importlib import import_module

import pytest
import tokenizers
from fault_injection import Child, Gate
from megatron_core import megatron
from run_command import run
from sample_data import texts, write_jsonl
from tiny_tokenizers import EOS, train

NULL = "--tokenizer-type", "NullTokenizer", "--vocab-size", 100
ODD = ["", " ", "two  spaces ", f"a{EOS}b", "naïve 你好\n", [], [""], ["one", "", "two", ""], ["", "x"]]
RECORDS = [{"text": text, "title": ODD[n % len(ODD)]} for n, text in enumerate(ODD[::-1] + texts(20))]


def library(module, name):
    megatron("indexed_dataset")
    return getattr(import_module(f"megatron.core.tokenizers.text.libraries.{module}_tokenizer"), name)


def command(source, folder, *flags):
    return ["preprocess", "megatron", "--input", source, "--output-prefix", folder / "p", *flags]


def pairs(folder):
    return {path.name: path.read_bytes() for path in folder.glob("p_*")}


def ours(source, folder, *flags):
    done = run(*command(source, folder, *flags))
    assert done.returncode == 0, done.stderr
    return pairs(folder)


def twin(folder, records, tokenizer, eod, keys=("text",)):
    indexed = megatron("indexed_dataset")
    folder.mkdir()
    for key in keys:
        prefix = f"{folder}/p_{key}_document"
        dtype = indexed.DType.optimal_dtype(tokenizer.vocab_size)
        builder = indexed.IndexedDatasetBuilder(f"{prefix}.bin", dtype)
        for value in (record[key] for record in records):
            parts = [
                ids
                for t in (value if isinstance(value, list) else [value])
                if (ids := tokenizer.text_to_ids(t))
            ]
            if parts and eod is not None:
                parts[-1].append(eod)
            builder.add_document([each for part in parts for each in part], [len(part) for part in parts])
        builder.finalize(f"{prefix}.idx")
    return pairs(folder)


@pytest.mark.parametrize(
    ("family", "special", "eod", "workers"),
    [
        ("llama3", True, True, 1),
        ("llama3", False, True, 2),
        ("qwen", True, True, 3),
        ("qwen", True, False, 1),
    ],
)
def test_hugging_face(tmp_path, family, special, eod, workers):
    model, source = train(family, tmp_path / "model"), write_jsonl(tmp_path / "in.jsonl", RECORDS)
    theirs = library("huggingface", "HuggingFaceTokenizer")(str(model), include_special_tokens=special)
    flags = ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", model, "--workers", workers]
    flags += ["--append-eod"] * eod + ["--tokenizer-hf-no-include-special-tokens"] * (not special)
    expected = twin(tmp_path / "twin", RECORDS, theirs, theirs.eod if eod else None, ("text", "title"))
    assert ours(source, tmp_path, *flags, "--json-keys", "text", "title") == expected


@pytest.mark.parametrize("kind", ["SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer"])
def test_sentencepiece(tmp_path, kind):
    model = train("sentencepiece", tmp_path / "model") / "tokenizer.model"
    theirs = library("sentencepiece", "SentencePieceTokenizer")(str(model))
    flags = "--tokenizer-type", kind, "--tokenizer-model", model, "--append-eod"
    expected = twin(tmp_path / "twin", RECORDS, theirs, theirs.eos_id)
    assert ours(write_jsonl(tmp_path / "in.jsonl", RECORDS), tmp_path, *flags) == expected


def test_gpt2_files(tmp_path):
    model, learner = tmp_path / "model", tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(texts(50), 400, show_progress=False, special_tokens=["<|endoftext|>"])
    model.mkdir()
    vocabulary, merges = learner.save_model(str(model))
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    theirs = library("huggingface", "HuggingFaceTokenizer")(str(model))
    records = [*RECORDS, {"text": "a<|endoftext|> b"}]
    flags = "--tokenizer-type", "GPT2BPETokenizer", "--vocab-file", vocabulary, "--merge-file", merges
    expected = twin(tmp_path / "twin", records, theirs, theirs.eod)
    assert ours(write_jsonl(tmp_path / "in.jsonl", records), tmp_path, *flags, "--append-eod") == expected


@pytest.mark.parametrize("size", [65499, 65500, 200_000])
def test_the_width_of_ids_follows_the_vocabulary(tmp_path, size):
    records, theirs = [{"text": f"0 7 {size - 2}"}, {"text": "3"}], library("null", "NullTokenizer")(size)
    expected = twin(tmp_path / "twin", records, theirs, theirs.eod)
    source = write_jsonl(tmp_path / "in.jsonl", records)
    assert ours(source, tmp_path, *NULL[:3], size, "--append-eod") == expected


@pytest.mark.parametrize("sequential", [False, True])
def test_partitions_deal_lines_across_files(tmp_path, sequential):
    records = [{"text": [f"{n} {n}"] * (n % 4)} for n in range(23)]
    write_jsonl(tmp_path / "in/a.jsonl", records[:10])
    (tmp_path / "in/b.jsonl.gz").write_bytes(
        gzip.compress(write_jsonl(tmp_path / "b", records[10:]).read_bytes())
    )
    order = records if sequential else records[0::3] + records[1::3] + records[2::3]
    flags = [*NULL, "--append-eod", "--partitions", 3, "--workers", 3] + [
        "--keep-sequential-samples"
    ] * sequential
    expected = twin(tmp_path / "twin", order, library("null", "NullTokenizer")(100), 99)
    assert ours(tmp_path / "in/*", tmp_path, *flags) == expected


def test_a_rerun_works_only_if_something_changed(tmp_path):
    source, made = write_jsonl(tmp_path / "in.jsonl", ["1 2"]), tmp_path / "p_text_document.bin"
    first = ours(source, tmp_path, *NULL)
    assert "up to date" in run(*command(source, tmp_path, *NULL, "--workers", 2)).stdout
    made.unlink()
    assert ours(source, tmp_path, *NULL) == first
    write_jsonl(source, ["1 2 3"])
    assert ours(source, tmp_path, *NULL)[made.name] == b"\1\0\2\0\3\0"
    assert ours(source, tmp_path, *NULL, "--append-eod")[made.name] == b"\1\0\2\0\3\0\x63\0"


def test_a_killed_run_does_not_tokenize_again(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", ["1 2", "3"])
    expected = ours(source, tmp_path / "clean", *NULL)
    with Gate(tmp_path / "tally", "p_text_document") as gate:
        child = Child(command(source, tmp_path, *NULL, "--workers", 1), gate)
        os.kill(gate.reached(), signal.SIGKILL)
        child.wait()
    monkeypatch.delattr("tokenmill.compat.preprocess.Texts.encode")
    assert ours(source, tmp_path, *NULL, "--workers", 1) == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--split-sentences",
        "--lang german",
        "--find-optimal-num-workers",
        "--tokenizer-sentencepiece-legacy",
        "--special-tokens x",
        "--tokenizer-type TikTokenizer",
        "--partitions 0",
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, flags):
    done = run(*command(write_jsonl(tmp_path / "in.jsonl", ["1"]), tmp_path, *NULL, *flags.split()))
    assert done.returncode == 2 and flags.split()[0] in done.stderr
    assert not pairs(tmp_path)


@pytest.mark.parametrize("line", ['{"text": "1', '{"body": "1"}', '{"text": 1}', '{"text": "x"}', "[1]"])
def test_a_bad_line_is_named(tmp_path, line):
    (source := tmp_path / "in.jsonl").write_text(f'{{"text": "1"}}\n{line}\n{{"text": "2"}}\n')
    done = run(*command(source, tmp_path, *NULL))
    assert done.returncode == 1 and "in.jsonl" in done.stderr and "line 2" in done.stderr
    assert not pairs(tmp_path)
