"""What becomes of a dataset's columns when it grows or is converted."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from tokenmill.shards.manifest import Column

_OF_ONE_DOCUMENT = ("keep", "annotate")  # Other commands work their columns out from all documents.


def _made_stale(column: Column, reason: str) -> Column:
    return replace(column, stale=column.stale or reason)


def after_append(columns: Mapping[str, Column]) -> dict[str, Column]:
    return {
        name: column if column.made_by == "keep" else _made_stale(column, "documents were appended later")
        for name, column in columns.items()
    }


def in_any(datasets: Sequence[Mapping[str, Column]]) -> dict[str, Column]:
    """Where datasets describe one column differently, the description that needs the most care counts."""
    return {
        name: max(
            (columns[name] for columns in datasets if name in columns),
            key=lambda each: (each.made_by not in _OF_ONE_DOCUMENT, bool(each.stale), each.made_by != "keep"),
        )
        for name in dict.fromkeys(name for columns in datasets for name in columns)
    }


def after_convert(datasets: Sequence[Mapping[str, Column]], renumbers: bool) -> dict[str, Column]:
    merged = in_any(datasets)
    for name, column in merged.items():
        if column.made_by not in _OF_ONE_DOCUMENT and len(datasets) > 1:
            merged[name] = _made_stale(column, "several datasets were merged later")
        elif column.made_by == "annotate" and not all(name in columns for columns in datasets):
            merged[name] = _made_stale(column, "a dataset without it was merged in")
        elif column.holds_numbers and renumbers:
            merged[name] = _made_stale(column, "convert gave the documents other numbers")
    return merged
