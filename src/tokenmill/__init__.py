"""Raw text and chats in, training batches out.

Names are imported on first use, so `import tokenmill` costs next to nothing.
"""

from typing import TYPE_CHECKING

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.lazy import exports

if TYPE_CHECKING:
    from tokenmill.dataset.reading import Dataset
    from tokenmill.dataset.reading import open_dataset as open
    from tokenmill.dataset.verifying import verify
    from tokenmill.lines.splitting import split_lines
    from tokenmill.mill.building import build
    from tokenmill.mill.converting import convert
    from tokenmill.pipeline.status import status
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
__getattr__ = exports(
    __name__,
    {
        "Dataset": "dataset.reading",
        "Loader": "serve.loader",
        "Mix": "serve.mix",
        "Source": "serve.source",
        "build": "mill.building",
        "collate": "serve.layouts",
        "convert": "mill.converting",
        "open": "dataset.reading:open_dataset",
        "split_lines": "lines.splitting",
        "status": "pipeline.status",
        "verify": "dataset.verifying",
    },
)


def __dir__() -> list[str]:
    return __all__
