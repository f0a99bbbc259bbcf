"""A hash of a Python callable: its code, and every value that the code can reach by name.

It is the same in every process, so it has no address, line number or order of a set in it. An installed
package's code counts by its name and the package's version.
"""

import copyreg
import io
import sys
import threading
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

import xxhash

from tokenmill.mill.filtering.installed import is_installed
from tokenmill.mill.filtering.names import is_datatrove_filter

_PLAIN = {str, int, float, complex, bool, type(None), type(...)}
_WITHOUT_VALUE = (io.IOBase, MemberDescriptorType, type(threading.Lock()), type(threading.RLock()))


def identity(function: object) -> str:
    """Raises TypeError if it reaches an object that does not show its state."""
    return _Hasher().hash(function)


def _is_library(module_name: str | None) -> bool:
    if module_name is None or module_name == "__main__":
        return False
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return is_installed(file) if file else module_name.partition(".")[0] in sys.stdlib_module_names


def _release(module_name: str) -> str:
    package = sys.modules.get(module_name.partition(".")[0])
    return f"{module_name} {getattr(package, '__version__', '')}"


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)


def _captured(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            yield None


def _reached(value: Any, names: list[str], within: tuple[ModuleType, ...] = ()) -> Any:
    """Of a user's own module, code reaches only the attributes whose names it has."""
    if not isinstance(value, ModuleType) or _is_library(value.__name__) or value in within:
        return value
    own = vars(value)
    return {name: _reached(own[name], names, (*within, value)) for name in names if name in own}


def _function_parts(function: FunctionType) -> list[Any]:
    module, names = function.__globals__.get("__name__"), sorted(_names_in(function.__code__))
    if module and _is_library(module):
        return [_release(module), function.__qualname__, list(_captured(function))]
    used = {
        name: _reached(function.__globals__[name], names) for name in names if name in function.__globals__
    }
    captured = [_reached(value, names) for value in _captured(function)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), captured, used]


def _class_parts(kind: type) -> list[Any]:
    if _is_library(kind.__module__):
        return [_release(kind.__module__), kind.__qualname__]
    own = {
        name: value
        for name, value in vars(kind).items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
    }
    return [kind.__bases__, own]


def _object_parts(value: Any) -> list[Any]:
    """An object's state, as it would hand it to `copy`."""
    if is_datatrove_filter(type(value)):
        # Its statistics decide nothing, and FineWeb's stop characters have another order in each process.
        stops = frozenset(getattr(value, "stop_chars", None) or ())
        return [type(value), {**vars(value), "stats": None, "stop_chars": stops}]
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # It is known by a name. A cached function is, and wraps the real one.
        return [reduced, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


class _Hasher:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, str]] = {}  # Holding the object keeps its id from being reused.

    def hash(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if type(value) in (bytes, bytearray):
            return xxhash.xxh3_64_hexdigest(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"  # This is what a value that contains itself finds.
            parts = [self.hash(part) for part in self._parts(value)]
            if isinstance(value, set | frozenset):
                parts.sort()
            text = repr([type(value).__name__, parts])
            self._seen[id(value)] = value, xxhash.xxh3_64_hexdigest(text.encode())
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple) or isinstance(value, set | frozenset):
            return list(value)
        if type(value) in (dict, MappingProxyType):
            # A table made from a set has another order in each process.
            return sorted(f"{self.hash(key)}: {self.hash(each)}" for key, each in value.items())
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_freevars]
        if isinstance(value, FunctionType):
            return _function_parts(value)
        if isinstance(value, type):
            return _class_parts(value)
        if isinstance(value, ModuleType):
            return [_release(value.__name__)]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, cached_property):
            return [value.func]
        return [] if isinstance(value, _WITHOUT_VALUE) else _object_parts(value)
