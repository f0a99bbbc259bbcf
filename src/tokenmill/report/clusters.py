"""The largest clusters of near-duplicates that `dedup` found."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.dataset.overview import marks
from tokenmill.dataset.reading import Dataset

_MOST_CLUSTERS = 5
_MOST_COPIES = 3  # that are named for each cluster


def _largest(dataset: Dataset) -> list[tuple[int, int]]:
    """The kept document of each, with the cluster's size."""
    found: list[tuple[int, int]] = []
    for first, table in dataset.column_reader().chunks(["copies"]):
        sizes = table["copies"].fill_null(0).to_numpy()
        kept = (sizes > 1).nonzero()[0]
        largest = kept[(-sizes[kept]).argsort(kind="stable")[:_MOST_CLUSTERS]]
        found += zip((first + largest).tolist(), sizes[largest].tolist())
    return sorted(found, key=lambda each: -each[1])[:_MOST_CLUSTERS]


def _copies(dataset: Dataset, kept: list[int]) -> dict[int, list[dict[str, Any]]]:
    """The first copies of each kept document that lie in the same split."""
    copies: dict[int, list[dict[str, Any]]] = {document: [] for document in kept}
    column, names = marks(dataset, "duplicate_of", "dedup"), ["duplicate_of", "duplicate_in", "similarity"]
    # The column counts among all stored documents, and a view has numbers of its own.
    if not kept or not column or dataset.is_view or not all(marks(dataset, name, "dedup") for name in names):
        return copies
    homes = [f"{name}:{dataset.split}" for name, own in column.compared.items() if own == dataset.fingerprint]
    for first, table in dataset.column_reader().chunks(names):
        is_here = pc.is_in(table["duplicate_in"], pa.array(homes, pa.string()))
        for document, found in copies.items():
            is_copy = pc.and_(is_here, pc.equal(table["duplicate_of"], document)).combine_chunks()
            for place in pc.indices_nonzero(is_copy)[: _MOST_COPIES - len(found)].to_pylist():
                similarity = table["similarity"][place].as_py()
                found.append({"origin": dataset.origin(first + place), "similarity": similarity})
        if all(len(found) == _MOST_COPIES for found in copies.values()):
            break
    return copies


def largest_clusters(dataset: Dataset) -> list[dict[str, Any]]:
    if not (column := marks(dataset, "copies", "dedup")) or column.stale:
        return []
    largest = _largest(dataset)
    copies = _copies(dataset, [document for document, _ in largest])
    return [
        {"document": document, "origin": dataset.origin(document), "size": size, "copies": copies[document]}
        for document, size in largest
    ]
