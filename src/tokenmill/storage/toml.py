"""Reading the TOML files that people write."""

import tomllib
from typing import Any

from tokenmill.errors import UsageError
from tokenmill.storage import PathLike

_LARGEST = 16 << 20


def read_toml(path: PathLike) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_LARGEST + 1)
        if len(text) > _LARGEST:
            raise UsageError(f"{path} is over 16 MiB, too large for a settings file. Is it the right file?")
        return tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text, which TOML requires. Save it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a settings file.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
