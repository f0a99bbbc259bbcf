"""To be deleted, once nothing imports it."""

from tokenmill.columns.freshness import name_from as name_from
from tokenmill.columns.freshness import path_from as path_from


def warn_of_changed(path: str, column: object) -> None:
    pass
