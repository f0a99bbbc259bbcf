"""The manual's examples run as written, and every command explains itself."""

import argparse
import os
import shlex
import subprocess
import sys

import pytest
from manual import ENV, PAGES, run_page
from run_command import run

from tokenmill import cli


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


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_print_what_the_page_shows(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize(
    "block",
    [
        "console\n$ echo one\ntwo\n",
        "console\n$ false\n",
        "sh\nfalse\ntrue\n",
        "pycon\n>>> 1\n2\n",
        "toml\na = 1\n",
    ],
)
def test_a_wrong_example_is_noticed(block, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```{block}```\n")
    with pytest.raises(AssertionError, match="1 examples"):
        run_page(str(page), tmp_path)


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
    result = subprocess.run(["bash", "-c", script], env=os.environ | ENV, capture_output=True, text=True)
    assert result.stdout.split() == [offered], result.stderr


def test_mix_explains_that_a_dataset_is_not_a_mix_file(tmp_path):
    result = run("mix", tmp_path)
    assert result.returncode == 2 and "[[source]]" in result.stderr
