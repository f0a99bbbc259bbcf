"""What many tests share: making inputs, running the command, and reading a dataset back."""

import contextlib
import io
import json
import random
import subprocess
import sys
import types
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from tokenmill import cli

COMMAND = [sys.executable, "-m", "tokenmill"]
EOS = 256  # of the `bytes` tokenizer


def texts(count, seed=0, words=40):
    """Distinct documents of uneven length."""
    rng = random.Random(seed)
    return [
        " ".join([f"doc{seed}.{n}", *(f"w{rng.randrange(5000)}" for _ in range(rng.randrange(words)))])
        for n in range(count)
    ]


def write_jsonl(path, records):
    """A string stands for {"text": string}."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = ({"text": record} if isinstance(record, str) else record for record in records)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(*arguments):
    """The command, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.run([str(argument) for argument in arguments])
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def documents(dataset):
    return [dataset.text(number) for number in range(len(dataset))]


def published(folder):
    """The bytes of every file but the bookkeeping that names the inputs' paths and versions."""
    files = {str(path.relative_to(folder)): path for path in Path(folder).rglob("*") if path.is_file()}
    private = (".tokenmill/built.json", ".tokenmill/inputs.json")
    return {name: path.read_bytes() for name, path in files.items() if name not in private}


def megatron(module):
    """A module of megatron.core.datasets, without the package's own imports, which need a GPU stack."""
    if "megatron.core" not in sys.modules:
        core = sys.modules["megatron.core"] = types.ModuleType("megatron.core")
        core.__path__ = [
            str(Path(path) / "core") for path in find_spec("megatron").submodule_search_locations
        ]
        import_module("megatron.core.parallel_state")
    return import_module(f"megatron.core.datasets.{module}")
