"""All that `inspect --json` says of a dataset. `report` shows the same figures."""

from typing import Any

from tokenmill.dataset.making import describe_request
from tokenmill.dataset.split import DatasetSplit, length_statistics
from tokenmill.shards.bare import BOUNDARIES, SIDES
from tokenmill.shards.manifest import Column


def marks(dataset: DatasetSplit, name: str, command: str) -> Column | None:
    """The column of this name, if that command made it. A record's own field may have the name too."""
    column = dataset.manifest.columns.get(name) if dataset.manifest and not dataset.missing else None
    return column if column and column.made_by == command else None


def count_marked(dataset: DatasetSplit, name: str, command: str) -> dict[str, Any] | None:
    """How many documents of the open split are marked, or why that is not known."""
    if (column := marks(dataset, name, command)) is None:
        return None
    if column.stale:
        return {"stale": column.stale}
    import pyarrow.compute as pc

    chunks = dataset.column_reader().chunks([name])
    marked = sum(pc.sum(table[name]).as_py() or 0 for _, table in chunks if len(table))
    return {"split": dataset.split, "marked": marked, "documents": len(dataset)}


def count_curated(dataset: DatasetSplit) -> dict[str, Any]:
    """The counts of `duplicates` and of `leaks`, each only if its command has been run."""
    counts = {
        "duplicates": count_marked(dataset, "duplicate", "dedup"),
        "leaks": count_marked(dataset, "contaminated", "decontaminate"),
    }
    return {name: found for name, found in counts.items() if found}


def _column_types(dataset: DatasetSplit) -> dict[str, Any]:
    if not (dataset.manifest and dataset.manifest.columns) or dataset.missing:
        return {}
    from tokenmill.columns.breakdown import column_types

    return {"column_types": column_types(dataset.column_reader())}


def overview(dataset: DatasetSplit) -> dict[str, Any]:
    measurable = not {BOUNDARIES, SIDES} & {*dataset.missing}
    return {
        **dataset.summary(),
        "lengths": length_statistics(dataset.lengths()) if measurable else None,
        "request": describe_request(dataset.folder) if dataset.manifest else None,
        **_column_types(dataset),
        **count_curated(dataset),
    }
