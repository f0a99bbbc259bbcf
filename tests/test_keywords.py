"""The typed keywords of `build` and `convert` are the declared options, and type checkers see them."""

import inspect
import re
import subprocess
import sys
from dataclasses import fields
from typing import Literal, get_args, get_origin, get_type_hints

import pytest

import tokenmill as tm
from tokenmill.options import (
    Arrangement,
    BuildKeywords,
    ConvertKeywords,
    Foreign,
    Recipe,
    RunOptions,
    Selection,
)

INTERFACES = pytest.mark.parametrize(
    ("function", "keywords", "groups"),
    [
        (tm.build, BuildKeywords, (Recipe, Arrangement, RunOptions)),
        (tm.convert, ConvertKeywords, (Selection, Foreign, Arrangement, RunOptions)),
    ],
    ids=["build", "convert"],
)


def parsers(groups):
    return {option.name: option.metadata["parse"] for group in groups for option in fields(group)}


@INTERFACES
def test_every_option_is_a_keyword_in_the_signature(function, keywords, groups):
    options = parsers(groups).keys() - ({"append"} if function is tm.convert else set())  # It refuses that.
    # These two change the type of the result, so the overloads name them.
    assert get_type_hints(keywords).keys() == options - {"detach", "task"}
    parameters = inspect.signature(function).parameters
    named = {name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    assert named - {"config", "dry_run"} == options


@INTERFACES
def test_a_literal_lists_exactly_the_options_choices(function, keywords, groups):
    declared = {name: set(parse.known) for name, parse in parsers(groups).items() if hasattr(parse, "known")}
    hints = get_type_hints(keywords)
    typed = {name: set(get_args(hint)) for name, hint in hints.items() if get_origin(hint) is Literal}
    assert typed == declared != {}


def test_mypy_knows_the_result_and_catches_a_misspelt_keyword(tmp_path):
    pytest.importorskip("mypy")
    lines = [
        "import tokenmill as tm",
        'reveal_type(tm.build("in", "out", tokenizer="gpt2", shuffle=True, max_tokens="1B"))',
        'reveal_type(tm.convert(["a", "b"], "out", format="npy", val=0.1))',
        'tm.build("in", "out", shufle=True)',
        'tm.convert("a", "out", shufle=True)',
        'tm.build("in", "out", kind="chats")',
    ]
    (tmp_path / "use.py").write_text("\n".join(lines))
    # Other libraries' types are not needed here, and reading them takes most of mypy's time.
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {tm.__path__[0]}/..\nfollow_imports = silent\nno_site_packages = True\n"
    )
    said = subprocess.run(
        [sys.executable, "-m", "mypy", "use.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert re.findall(r'use.py:(\d): note: Revealed type is "tokenmill.*\.(\w+)"', said.stdout) == [
        ("2", "Dataset"),
        ("3", "Dataset"),
    ], said
    assert set(re.findall(r"use.py:(\d): error", said.stdout)) == {"4", "5", "6"}, said
