"""The Python functions' keywords are the declared options, and type checkers see them."""

import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import tokenmill as tm
from tokenmill import keywords
from tokenmill.options import Arrangement, Foreign, Recipe, RunOptions, Selection, declarations


@pytest.mark.parametrize(
    ("function", "groups"),
    [
        (tm.build, (Recipe, Arrangement, RunOptions)),
        (tm.convert, (Selection, Foreign, Arrangement, RunOptions)),
    ],
    ids=["build", "convert"],
)
def test_every_option_is_a_keyword_in_the_signature(function, groups):
    parameters = inspect.signature(function).parameters
    named = {name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    assert named - {"config", "dry_run", "append"} == declarations(*groups).keys() - {"append"}
    assert "engine: Literal['auto', 'fastokens', 'gigatoken', 'reference']" in str(
        inspect.signature(function)
    )


def test_an_unknown_keyword_is_refused_with_the_nearest():
    with pytest.raises(tm.UsageError, match=r"no option 'shufle'. Did you mean 'shuffle'"):
        tm.build("in", "out", shufle=True)


def test_the_keywords_for_type_checkers_are_current():
    tool = runpy.run_path(str(Path(__file__).parents[1] / "tools/keywords.py"))
    assert Path(keywords.__file__).read_text() == tool["source"](tool["declared_types"]()), (
        "Run tools/keywords.py."
    )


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
