"""An option that is given twice adds up or is refused. The second never replaces the first."""

import argparse

import pytest
from run_command import run

from tokenmill import cli
from tokenmill.errors import UsageError
from tokenmill.options import Recipe, parse


def parsers(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from parsers(command)


def test_no_option_of_any_command_forgets_its_first_value():
    checked = 0
    for parser in parsers(cli.make_parser([*cli.COMMANDS, "task"])):
        for action in parser._actions:
            if not action.option_strings or action.nargs == 0:
                continue
            parser.given, found, name = {}, argparse.Namespace(), action.option_strings[0]
            try:
                for value in ("first", "second"):
                    action(parser, found, [value] if action.nargs in ("+", "*") else value, name)
                assert getattr(found, action.dest) == ["first", "second"], f"{parser.prog} {name}"
            except UsageError as error:
                assert name in str(error)
            checked += 1
    assert checked > 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--seed", "1", "--seed", "2"], "--seed is given twice"),
        (["-o", "another"], "-o is given twice"),
        (["--eos", "--no-eos"], "contradict"),
        (["--template-arg", "a=1", "--template-arg", "a=2"], "gives a twice"),
        (["--map", "user=a", "--map", "USER=b"], "gives user twice"),
        (["--template-arg", "enable_thinking=false", "--template-arg", "thinking"], "not 'thinking'"),
    ],
)
def test_a_contradiction_is_refused(tmp_path, options, message):
    done = run("build", tmp_path, "-o", tmp_path / "out", "--tokenizer", "bytes", *options)
    assert done.returncode == 2
    assert message in done.stderr


def test_a_template_argument_may_have_any_name():
    recipe = parse(Recipe, {"tokenizer": "bytes", "kind": "chat", "template_arg": ["a\\b=1", "c=", "c="]})
    assert recipe.template_arg == (("a\\b", "1"), ("c", ""))
