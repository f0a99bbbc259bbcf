"""Options from TOML."""

import json

import pytest
from read_back import documents
from run_command import run
from sample_data import write_jsonl

import tokenmill as tm

ONE = 'tokenizer = "bytes"\n[[dataset]]\ninputs = ["*.jsonl"]\noutput = "one"\n'
TWO = ONE + '[[dataset]]\ninput = "a.jsonl"\noutput = "two"\n'


@pytest.fixture
def config(tmp_path):
    folder = tmp_path / "job [1]"
    write_jsonl(folder / "a.jsonl", [{"text": "a", "title": "b"}])
    return folder / "build.toml"


def test_several_datasets_with_paths_from_the_files_folder(config):
    config.write_text(TWO + 'text-key = "title"\n', "utf-8-sig", newline="\r\n")
    assert len(json.loads(run("build", "--config", config, "--json").stdout)["datasets"]) == 2
    assert [documents(tm.open(config.parent / name)) for name in ("one", "two")] == [["a"], ["b"]]


def test_the_call_overrides_the_file(config):
    config.write_text(ONE + "eos = true\n")
    assert tm.build(config=config, eos=False)[0].tolist() == [*b"a"]


def test_a_dry_run_writes_nothing(config):
    config.write_text(TWO)
    assert run("build", "--config", config, "--dry-run").stdout.count("Nothing was written") == 2
    assert not (config.parent / "one").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TWO + 'text_kee = "a"', "text_key"),
        (TWO + 'eos = "no"', "true or false"),
        (TWO + "workers = ", "not valid TOML"),
        (TWO + "max_bad = 1\nmax-bad = 2", "given twice"),
        (TWO.replace("two", "one"), "same `output`"),
        (TWO.replace('output = "two"', ""), "Dataset 2 has no `output`"),
        (TWO.replace('"a.jsonl"', "[]"), "Dataset 2 has no `inputs`"),
    ],
)
def test_a_mistake_is_found_before_the_first_build(config, text, message):
    config.write_text(text)
    result = run("build", "--config", config)
    assert result.returncode == 2
    assert "build.toml" in result.stderr and message in result.stderr
    assert not (config.parent / "one").exists()
