"""Reading the small files that people write: settings in TOML, and templates.

Keys are checked here and not by msgspec, which accepts one spelling of a key and suggests no correction.
"""

import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

from tokenmill.errors import UsageError, choices
from tokenmill.values import PathLike

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LARGEST = 16 << 20


def read_text(path: PathLike) -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(_LARGEST + 1)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > _LARGEST:
        raise UsageError(
            f"{path} is over 16 MiB, too large for settings or a template. Is it the right file?"
        )
    return text


def read_toml(path: PathLike) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a settings file.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None


def table_of(
    table: object, where: str, known: Collection[str], synonyms: Mapping[str, str] = {}
) -> dict[str, Any]:
    """A table with its keys in one spelling. An unknown key is refused, since it is usually a typing slip."""
    if not isinstance(table, dict):
        raise UsageError(f"Write {where} as a table of keys and values.")
    keyed: dict[str, Any] = {}
    for spelled, value in table.items():
        plain = spelled.strip().lower().replace("-", "_")
        key = synonyms.get(plain, plain)
        if key not in known:
            raise UsageError(f"There is no option {spelled!r} in {where}. {choices(key, known)}")
        if key in keyed:
            raise UsageError(f"`{key}` is given twice, in two spellings, in {where}.")
        keyed[key] = value
    return keyed
