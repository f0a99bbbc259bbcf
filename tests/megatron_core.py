"""Importing Megatron-Core's dataset code on a machine with no GPU."""

import sys
import types
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path


def megatron(module):
    """A module of megatron.core.datasets, without the package's own imports, which need a GPU stack."""
    if "megatron.core" not in sys.modules:
        core = sys.modules["megatron.core"] = types.ModuleType("megatron.core")
        core.__path__ = [
            str(Path(path) / "core") for path in find_spec("megatron").submodule_search_locations
        ]
        import_module("megatron.core.parallel_state")
    return import_module(f"megatron.core.datasets.{module}")
