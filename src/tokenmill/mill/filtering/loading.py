"""Filters made ready to run, each with a version, so that a change does not reuse what the old one chose."""

import inspect
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import xxhash

from tokenmill.core.schema import digest
from tokenmill.errors import UsageError
from tokenmill.mill.filtering.identity import identity
from tokenmill.mill.filtering.names import construct, find, parse_name, working_directory_on_path
from tokenmill.mill.filtering.opened import files_opened
from tokenmill.secrecy import Scrubber, masked_call, named_secrets, texts_in
from tokenmill.storage.secrets import hide_call, reveal_argument


@dataclass(frozen=True)
class LoadedFilter:
    name: str  # As the plan has it.
    label: str  # As the accounts have it.
    judge: Any  # A function of a record, or one of datatrove's filters.
    version: str
    scrub: Scrubber  # Whatever the filter says may quote its key.


# A plan holds only names. A build keeps its filters here by holding on to them, and forked workers inherit them.
_in_use: WeakValueDictionary[str, LoadedFilter] = WeakValueDictionary()
# By module and kind of file, which import of it was first seen, and the hashes that its files had then.
_first_seen: dict[tuple[str, str], tuple[object, list[str]]] = {}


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
    return _in_use.setdefault(name, LoadedFilter(name, label, judge, version, Scrubber(_held_secrets(judge))))


def _held_secrets(judge: Any) -> list[str]:
    """The arguments of a `functools.partial`, and the credentials that an object or a function holds by name."""
    variables = list(getattr(getattr(judge, "__self__", judge), "__dict__", {}).items())
    if inspect.isfunction(judge):
        variables += judge.__globals__.items()
        with suppress(ValueError):  # A captured variable has no value yet.
            variables += inspect.getclosurevars(judge).nonlocals.items()
    arguments = [judge.args, judge.keywords] if isinstance(judge, partial) else []
    return texts_in(arguments) + named_secrets(variables)


def load_anew(name: str) -> LoadedFilter:
    """The module is looked for on Python's path and then in the working directory."""
    if is_callable_name(name):
        if name not in _in_use:
            raise UsageError(f"The filter {name} was a Python object. Pass that object to tm.build again.")
        return _in_use[name]
    typed = reveal_argument(name)
    parsed, name = parse_name(typed), hide_call(typed)
    given = texts_in(parsed.arguments)
    try:
        with working_directory_on_path():
            found = find(parsed)
            judge = construct(found, parsed.arguments)
    except (Exception, SystemExit) as error:
        said = Scrubber(given)(str(error))
        raise UsageError(
            f"--filter {masked_call(typed)} cannot be loaded: {type(error).__name__}: {said}"
        ) from None
    version, scrub = _version(typed, parsed.module, found), Scrubber(given + _held_secrets(judge))
    loaded = _in_use[name] = LoadedFilter(name, parsed.attribute, judge, version, scrub)
    return loaded


def load_filters(names: Sequence[str]) -> list[LoadedFilter]:
    return [_in_use.get(hide_call(name)) or load_anew(name) for name in names]


def joint_version(filters: Sequence[LoadedFilter]) -> str:
    return " ".join(each.version for each in filters)


def is_same_code(recorded: str, version: str) -> bool:
    """Whether two joint versions agree. Older releases recorded nothing of the modules that a filter imports."""
    return recorded in (version, re.sub(r"\+\w+", "", version))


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


def _as_imported(name: str, module: str, kind: str, files: Sequence[str]) -> list[str]:
    """The hashes of the files that made a module what it is. By content, so that a list may move or be touched."""
    hashes, spec = sorted(map(_file_hash, set(files))), getattr(sys.modules.get(module), "__spec__", None)
    earlier_spec, earlier = _first_seen.get((module, kind), (None, hashes))
    if spec is earlier_spec and earlier != hashes:
        raise UsageError(
            f"--filter {name}: a file of {module} has changed since this process imported it "
            f"({', '.join(files[:3])}). Call importlib.reload({module}), or start Python again."
        )
    _first_seen[module, kind] = spec, hashes
    return hashes


def _version(typed: str, module: str, found: Any) -> str:
    """A hash of the filter's module and the files that it reads, and after a + one of the modules it imports."""
    version, name = _source_hash(found), masked_call(typed)
    if module == "__main__" or module in sys.builtin_module_names:  # A script must not be run a second time.
        return version
    opened = files_opened(typed)
    at_import = _as_imported(name, module, "data", opened.at_import)
    if files := at_import + sorted(map(_file_hash, set(opened.at_construction))):
        version = digest([version, files])
    imported = [_as_imported(name, other, "source", [file]) for other, file in opened.modules.items()]
    return f"{version}+{digest(imported)}" if imported else version
