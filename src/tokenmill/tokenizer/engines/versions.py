"""Which versions of the libraries are in use, and which have had their faults listed."""

from importlib import import_module
from pathlib import Path
from typing import Any

from tokenmill.tokenizer import Tokenizer

# tests/engines/sweep.py finds no difference among these references, nor with these engines behind their routing.
SWEPT = {
    "tokenizers": {"0.22.0", "0.22.1", "0.22.2", "0.23.1", "0.23.2", "0.23.3"},
    "tiktoken": {"0.14.0"},
    "sentencepiece": {"0.2.3"},  # It normalizes for the engines too, so no table of theirs is involved.
    "fastokens": {"0.3.5"},
    "gigatoken": {"0.10.0"},
}
# The other normalizers have Unicode tables of their own, which the sweep does not reach.
_SWEPT_NORMALIZERS = {"NFC", "Prepend", "Replace"}


def version_of(library: str) -> str:
    module = import_module(library)
    if version := getattr(module, "__version__", None):
        return str(version)
    # importlib.metadata would slow every start, and may describe another copy than the one imported.
    records = list(Path(str(module.__file__)).parents[1].glob(f"{library}-*.dist-info"))
    return records[0].stem.removeprefix(f"{library}-") if len(records) == 1 else "unknown"


def versions_used(tokenizer: Tokenizer, engine: str, templates: bool) -> dict[str, str]:
    """The versions of the libraries that turn records into ids: the reference, the engine and Jinja."""
    fast_engine = None if engine == "reference" else engine
    libraries = [tokenizer.library, fast_engine, "jinja2" if templates else None]
    return {library: version_of(library) for library in libraries if library}


def is_swept(engine: str, normalizers: list[dict[str, Any]], reference: str = "tokenizers") -> bool:
    """Whether the sweep covers these normalizers and the installed engine and reference."""
    if any(step["type"] not in _SWEPT_NORMALIZERS for step in normalizers):
        return False
    return all(version_of(library) in SWEPT.get(library, ()) for library in (reference, engine))
