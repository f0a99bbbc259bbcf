"""Raw text and chats in, training batches out.

Names are imported on first use, so `import tokenmill` costs next to nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenmill.errors import TokenmillError, UsageError

if TYPE_CHECKING:
    from tokenmill.dataset.reading import Dataset
    from tokenmill.dataset.reading import open_dataset as open
    from tokenmill.dataset.verifying import verify
    from tokenmill.mill.building import build
    from tokenmill.mill.converting import convert
    from tokenmill.mill.splitting import split_lines
    from tokenmill.mill.status import status
    from tokenmill.serve.layouts import collate
    from tokenmill.serve.loader import Loader
    from tokenmill.serve.mix import Mix
    from tokenmill.serve.source import Source

__version__ = "0.1.0"
__all__ = [
    "Dataset",
    "Loader",
    "Mix",
    "Source",
    "TokenmillError",
    "UsageError",
    "build",
    "collate",
    "convert",
    "open",
    "split_lines",
    "status",
    "verify",
]

_HOMES = {
    "Dataset": "dataset.reading:Dataset",
    "Loader": "serve.loader:Loader",
    "Mix": "serve.mix:Mix",
    "Source": "serve.source:Source",
    "build": "mill.building:build",
    "collate": "serve.layouts:collate",
    "convert": "mill.converting:convert",
    "open": "dataset.reading:open_dataset",
    "split_lines": "mill.splitting:split_lines",
    "status": "mill.status:status",
    "verify": "dataset.verifying:verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
    module, attribute = _HOMES[name].split(":")
    return getattr(import_module(f"tokenmill.{module}"), attribute)


def __dir__() -> list[str]:
    return __all__
