"""Runs a page of the manual from top to bottom, and compares what it prints with what the page shows.

A `console` block has commands after `$ `, each followed by its output, in which `...` stands for anything.
`sh` and `python` blocks must succeed, and `pycon` blocks are doctests. A block is a file if its first line is a comment
with a file's name, or if the text before it ends with that name in backticks and a colon.
The inputs that a page takes for granted are made by `prepare` in `manual_inputs/<page>.py`.
"""

import contextlib
import doctest
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
ENV = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
NEEDS_SERVICES = ["docs/hub.md", "docs/clusters.md"]
# test_recipes.py follows the recipes of the first, and the second has only the benchmarks' tables.
_RUN_ELSEWHERE = ["docs/contributing.md", "docs/performance.md"]
PAGES = [
    page
    for page in ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
    if page not in NEEDS_SERVICES + _RUN_ELSEWHERE and "```" in (ROOT / page).read_text()
]

_NAME = r"[\w./-]+\.\w+"
_BLOCK = re.compile(rf"(?:`({_NAME})`:\n\n)?^```(\w*)\n(.*?)^```", re.M | re.S)
_SET_UP = re.compile(r"^(make|pip|git clone|cd tokenmill)\b.*", re.M)  # CI itself runs these.
_TIME = re.compile(r"\b\d[\d.,]* (?:ms|s|min)\b")
_PROGRESS = re.compile(r"^[A-Z][\w ]*: \d+% of .*/s\b.*\n", re.M)  # Only a slow moment prints one.
_LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def _bash(script):
    command = ["bash", "-e", "-o", "pipefail", "-c", _SET_UP.sub("", script)]
    environment = os.environ | ENV | {"PYTHONUNBUFFERED": "1"}
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return done.returncode, _PROGRESS.sub("", done.stdout).replace(os.getcwd(), "/home/you")


def _console(block):
    for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
        code, printed = _bash(command)
        is_alike = doctest.OutputChecker().check_output(
            _TIME.sub("TIME", shown), _TIME.sub("TIME", printed), _LOOSELY
        )
        if bool(code) != ("error:" in shown) or (shown.strip() and not is_alike):
            yield f"$ {command}\nThe page shows:\n{shown}It ended with {code}, and printed:\n{printed}"


def _pycon(block, names, page):
    test = doctest.DocTestParser().get_doctest(block.replace("/home/you", os.getcwd()), names, page, page, 0)
    reports = []
    doctest.DocTestRunner(verbose=False, optionflags=_LOOSELY).run(
        test, out=reports.append, clear_globs=False
    )
    names |= test.globs
    return reports


def _mismatches(page):
    names = {"__name__": "__main__"}
    for named_before, language, block in _BLOCK.findall((ROOT / page).read_text()):
        named_within = re.match(rf"# ({_NAME})\n", block)
        name = named_within[1] if named_within else named_before
        if name and language not in ("console", "sh", "pycon", "text"):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(block)
        elif language == "console":
            yield from _console(block)
        elif language == "sh":
            code, printed = _bash(block)
            if code:
                yield f"{block}It ended with {code}, and printed:\n{printed}"
        elif language == "python":
            exec(compile(block, page, "exec"), names)
        elif language == "pycon":
            yield from _pycon(block, names, page)
        elif language != "text":
            yield f"Nothing runs this {language} block. Give it a file's name.\n{block}"


def run_page(page, folder):
    (folder / "examples").symlink_to(ROOT / "examples")
    inputs, found = ROOT / "tests/manual_inputs" / f"{Path(page).stem.lower()}.py", []
    with contextlib.chdir(folder):
        if inputs.exists():
            runpy.run_path(str(inputs))["prepare"](folder)
        try:
            for mismatch in _mismatches(page):
                found.append(mismatch)
        finally:  # An error in a later block may follow from these, so they are shown in any case.
            print(*found, sep="\n\n")
    assert not found, f"{len(found)} examples of {page} differ. The captured output has them."
