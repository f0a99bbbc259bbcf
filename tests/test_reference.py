"""The reference is current, and has every public name. Names come from the running code, not from the generator."""

import re
from importlib import import_module
from pathlib import Path

import pytest

import tokenmill as tm
from tokenmill import cli
from tools import reference

SOURCE = Path(tm.__file__).parent
RELEASED = Path(__file__).parent / "data/released/0.1.0"


def page(name):
    return (reference.FOLDER / name).read_text(encoding="utf-8")


def section(name, heading):
    """What stands under a heading, up to the next one of its level or above."""
    found = re.search(rf"^(#+) {re.escape(heading)}\n(.*?)(?=^(?!\1#)#+ |\Z)", page(name), re.M | re.S)
    assert found, f"{name} has no heading {heading}."
    return found[2]


def missing(names, text):
    return {name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text)}


def parsers(parser):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for child in action.choices.values():
                yield child
                yield from parsers(child)


@pytest.mark.parametrize("width", ["30", "300"])
def test_the_pages_are_current(width, monkeypatch):
    monkeypatch.setenv("COLUMNS", width)
    stale = [name for name, text in reference.pages().items() if text != page(name)]
    assert not stale, "Run `make reference`, and commit the result."


def test_every_command_and_flag_is_listed():
    for parser in parsers(cli.make_parser(list(cli.COMMANDS))):
        flags = parser._option_string_actions.keys() - {"-h", "--help"}
        assert not missing(flags, section("commands.md", parser.prog)), parser.prog


def test_every_environment_variable_is_listed():
    pattern = r'(?:environ\.get\(|environ\.setdefault\(|environ\[|getenv\()"(\w+)"|\b(TOKENMILL_[A-Z_]+)'
    found = {"".join(m) for path in SOURCE.rglob("*.py") for m in re.findall(pattern, path.read_text())}
    assert {"TOKENMILL_URLS", "NO_COLOR"} <= found
    assert not missing(found, section("commands.md", "Environment variables"))


@pytest.mark.parametrize("name", ["tokenmill", "tokenmill.compat.megatron", "tokenmill.compat.mindspeed"])
def test_every_exported_name_has_an_entry(name):
    assert "`tm.errors`" in page("python.md")
    for exported in set(import_module(name).__all__) - {"errors"}:
        assert section("python.md", exported).strip()


def test_every_method_and_attribute_is_listed():
    dataset, mix = tm.open(RELEASED / "text"), tm.Mix(RELEASED / "text", seq_len=8)
    match = tm.search(dataset, dataset.text(0), quiet=True)[0]
    for value in (dataset, mix, match, tm.Loader(mix, 1), tm.Source("path"), tm.UsageError()):
        names = {name for name in dir(value) if name[0] != "_"} - set(dir(Exception))
        assert names and not missing(names, section("python.md", type(value).__name__))
