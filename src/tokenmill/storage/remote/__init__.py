"""Storage behind a URL: the Hub, HTTP, and S3 or anything else that fsspec reaches.

Each of `hub`, `web` and `filesystem` offers `list_files(url)` and `fetcher(input)`.
"""

from importlib import import_module
from typing import Any


def transport(url: str) -> Any:
    module = {"hf": "hub", "http": "web", "https": "web"}.get(url.partition("://")[0], "filesystem")
    return import_module(f"{__name__}.{module}")
