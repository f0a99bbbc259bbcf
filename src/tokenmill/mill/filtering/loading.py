"""Filters made ready to run, each with a version, so that a change does not reuse what the old one chose."""

import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import xxhash

from tokenmill.core.schema import digest
from tokenmill.errors import UsageError
from tokenmill.mill.filtering.identity import identity
from tokenmill.mill.filtering.names import construct, find, parse_name, working_directory_on_path
from tokenmill.mill.filtering.opened import files_opened


@dataclass(frozen=True)
class LoadedFilter:
    name: str  # As the plan has it.
    label: str  # As the accounts have it.
    judge: Any  # A function of a record, or one of datatrove's filters.
    version: str


# A plan holds only names. A build keeps its filters here by holding on to them, and forked workers inherit them.
_in_use: WeakValueDictionary[str, LoadedFilter] = WeakValueDictionary()
# By module, which import of it was first seen, and the hashes that its files had then.
_first_seen: dict[str, tuple[object, list[str]]] = {}


def is_callable_name(name: str) -> bool:
    """Whether the name stands for an object that was passed in Python."""
    return name.startswith("<")


def adopt(function: Any) -> LoadedFilter:
    """Name a Python callable after its code and values. The name works while the result is held."""
    inner = getattr(function, "func", function)
    label = getattr(inner, "__name__", type(inner).__name__).strip("<>")
    try:
        judge = construct(function)
        version = identity(judge)
    except Exception as error:
        raise UsageError(
            f"The filter {label} cannot be used as an object, since its values cannot be compared with an "
            f"earlier build's ({type(error).__name__}: {error}). Put it in a module and give 'module:{label}'."
        ) from None
    name = f"<{label} {version}>"
    return _in_use.setdefault(name, LoadedFilter(name, label, judge, version))


def load_anew(name: str) -> LoadedFilter:
    """The module is looked for on Python's path and then in the working directory."""
    if is_callable_name(name):
        if name not in _in_use:
            raise UsageError(f"The filter {name} was a Python object. Pass that object to tm.build again.")
        return _in_use[name]
    parsed = parse_name(name)
    try:
        with working_directory_on_path():
            found = find(parsed)
            judge = construct(found, parsed.arguments)
    except (Exception, SystemExit) as error:
        raise UsageError(f"--filter {name} cannot be loaded: {type(error).__name__}: {error}") from None
    version = _source_hash(found)
    if files := _file_hashes(name, parsed.module):
        version = digest([version, files])
    loaded = _in_use[name] = LoadedFilter(name, parsed.attribute, judge, version)
    return loaded


def load_filters(names: Sequence[str]) -> list[LoadedFilter]:
    return [_in_use.get(name) or load_anew(name) for name in names]


def joint_version(filters: Sequence[LoadedFilter]) -> str:
    return " ".join(each.version for each in filters)


def _source_hash(found: Any) -> str:
    # A notebook has no file, but its cells have source.
    for source in (inspect.getmodule(found), found):
        try:
            return xxhash.xxh3_64_hexdigest(inspect.getsource(source).encode())  # type: ignore[arg-type]
        except (OSError, TypeError):
            continue
    return ""


def _file_hash(path: str) -> str:
    hasher = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def _file_hashes(name: str, module: str) -> list[str]:
    """They go by content alone, so that a list may move or be touched."""
    if module == "__main__" or module in sys.builtin_module_names:  # A script must not be run a second time.
        return []
    opened, spec = files_opened(name), getattr(sys.modules.get(module), "__spec__", None)
    at_import = sorted(map(_file_hash, set(opened.at_import)))
    earlier_spec, earlier = _first_seen.get(module, (None, at_import))
    if spec is earlier_spec and earlier != at_import:
        raise UsageError(
            f"--filter {name}: a file that {module} read has changed since this process imported it "
            f"({', '.join(opened.at_import[:3])}). Call importlib.reload({module}), or start Python again."
        )
    _first_seen[module] = spec, at_import
    return at_import + sorted(map(_file_hash, set(opened.at_construction)))
