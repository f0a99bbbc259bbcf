"""Spans in texts that --fim has cut, and the condition that `score` suggests."""

import json

import pytest
import tiny_tokenizers
from run_command import run
from tokenizers import Tokenizer

import tokenmill as tm

KEY = "ghp_" + "d53gNM04ca5L3aM2g87aaO8kfLafLNggfMha"


def build(tmp_path, texts, *options):
    (source := tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    result = run("build", source, "-o", tmp_path / "data", "--workers", 1, *options)
    assert result.returncode == 0, result.stderr
    return tmp_path / "data"


@pytest.mark.parametrize("order", ["psm", "spm"])
def test_a_key_that_fim_has_cut_is_marked_in_every_part(tmp_path, order):
    folder = tiny_tokenizers.train("llama3", tmp_path / "tokenizer")
    library = Tokenizer.from_file(file := str(folder / "tokenizer.json"))
    library.add_special_tokens(["<p>", "<s>", "<m>"])
    library.save(file)
    texts = [f"Où est la clé {number}? {KEY} Voilà." for number in range(40)]
    fim = ("--fim", 0.9, "--fim-order", order, "--fim-tokens", "<p>,<s>,<m>")
    path = build(tmp_path, texts, "--tokenizer", folder, *fim)
    result = run("score", path, "--with", "pii", "--with", r"key=regex:ghp_\w{36}", "--workers", 1)
    assert result.returncode == 0, result.stderr
    dataset = tm.open(path)
    for name in ("pii", "key"):
        column = dataset.table(name)[name].to_pylist()
        for text, spans in zip(dataset.texts(), column, strict=True):
            parts = [text[span["start"] : span["end"]] for span in spans]
            assert all(part in KEY for part in parts) and sorted("".join(parts)) == sorted(KEY)
            assert spans == sorted(spans, key=lambda span: span["start"])
        assert {1, 2} <= set(map(len, column))


def test_no_condition_chooses_the_texts_of_unknown_language(tmp_path):
    english = "The teacher walked to the market in the morning, because the village had no bread."
    path = build(tmp_path, ["1", "2", "3", english], "--tokenizer", "bytes")
    result = run("score", path, "--with", "language", "--workers", 1, "--json")
    assert json.loads(result.stdout)["where"] == 'language == "en"'
