"""The manual's examples run as written, and every command explains itself."""

import argparse
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from run_command import run
from sample_data import texts, write_jsonl

from tokenmill import cli

ROOT = Path(__file__).parent.parent
ENV = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
PAGES = ["README.md", *(f"docs/{name}.md" for name in ("building", "formats", "serving", "chats"))]
TOML_NAMES = {"docs/building.md": "datasets.toml", "docs/serving.md": "mix.toml"}


def blocks(page):
    return re.findall(r"^```(sh|python|toml)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(script):
    lines = [shlex.split(line, comments=True) for line in script.replace("\\\n", " ").splitlines()]
    return [words for words in lines if words and words[0] not in ("make", "pip", "hf", "export")]


def parsers(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for child in action.choices.values():
                yield from parsers(child)


PARSER = cli.make_parser(list(cli.COMMANDS))


def succeed(*words):
    result = run(*words)
    assert result.returncode == 0, (words, result.stderr)


def test_the_examples_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = [{"text": text, "score": n % 6} for n, text in enumerate(texts(300))]
    write_jsonl(tmp_path / "corpus/web.jsonl", records)
    write_jsonl(tmp_path / "chats.jsonl", [{"prompt": text, "completion": "Yes."} for text in texts(20)])
    (tmp_path / "code/lib").mkdir(parents=True)
    (tmp_path / "code/lib/a.py").write_text("\n".join(texts(100, seed=1)))
    for page in PAGES:
        assert blocks(page), page
        for language, code in blocks(page):
            if language == "python":
                exec(compile(code, page, "exec"), {})
            elif language == "toml":
                Path(TOML_NAMES[page]).write_text(code)
                if "[[dataset]]" in code:
                    succeed("build", "--config", TOML_NAMES[page])
            else:
                for program, *words in commands(code):
                    assert program == "tokenmill"
                    succeed(*words)


@pytest.mark.parametrize("page", ["docs/clusters.md", "docs/migrating.md"])
def test_commands_that_need_a_cluster_or_the_hub_parse(page):
    scripts = [code for language, code in blocks(page) if language == "sh"]
    scripts += re.findall(r"`(tokenmill (?:build|split-lines) [^`]+)`", (ROOT / page).read_text())
    assert scripts
    for _, *words in commands("\n".join(scripts)):
        assert PARSER.parse_args(words).run


@pytest.mark.parametrize("parser", list(parsers(PARSER)), ids=lambda parser: parser.prog)
def test_help_has_an_example_and_describes_every_flag(parser, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.run([*parser.prog.split()[1:], "--help"])
    example = capsys.readouterr().out.partition("example:\n")[2].partition("\n\n")[0]
    assert parser.prog in example
    for program, *words in commands(example):
        assert program == "eval" or PARSER.parse_args(words).run
    flags = [action for action in parser._actions if not isinstance(action, argparse._SubParsersAction)]
    assert [action.dest for action in flags if not action.help] == []


def test_importing_and_help_load_nothing_heavy():
    code = """
import contextlib, sys
before = set(sys.modules)
import tokenmill, tokenmill.cli
for name in tokenmill.cli.COMMANDS:
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
        tokenmill.cli.run([name, "--help"])
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert set(result.stdout.split()) == {"tokenmill", "lazy_loader", "typing_extensions"}


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("spl", "split-lines"), ("build --shuf", "--shuffle"), ("preprocess mindspeed --neat", "--neat-pack")],
)
def test_bash_completes(typed, offered):
    script = f"""
eval "$(tokenmill completion bash)"
COMP_WORDS=(tokenmill {typed}) COMP_CWORD={len(typed.split())}
$(complete -p tokenmill | sed 's/.*-F \\([^ ]*\\).*/\\1/')
echo "${{COMPREPLY[@]}}"
"""
    result = subprocess.run(["bash", "-c", script], env=ENV, capture_output=True, text=True)
    assert result.stdout.split() == [offered], result.stderr


def test_mix_explains_that_a_dataset_is_not_a_mix_file(tmp_path):
    result = run("mix", tmp_path)
    assert result.returncode == 2 and "[[source]]" in result.stderr
