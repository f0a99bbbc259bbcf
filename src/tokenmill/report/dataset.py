"""What the page shows of a dataset."""

from collections import defaultdict
from itertools import islice, pairwise
from typing import Any

from tokenmill.curate.decontaminate.leaks import leaks
from tokenmill.dataset.noted import noted_records
from tokenmill.dataset.overview import overview
from tokenmill.dataset.reading import Dataset, Origin
from tokenmill.dataset.spans import length_of
from tokenmill.report import attention
from tokenmill.report.charts import lengths_chart
from tokenmill.report.clusters import largest_clusters
from tokenmill.report.columns import column_tables
from tokenmill.report.excerpts import excerpt, passage, tokenizer_of
from tokenmill.report.languages import language_costs, spread

_SAMPLES, _LEAKS = 6, 10
_SAMPLE_TOKENS, _CLUSTER_TOKENS = 300, 80
_NOTES_READ = 50_000  # A build may have noted many millions of records.


def _first_noted(dataset: Dataset, repaired: bool) -> dict[str, Origin]:
    """For each reason, a record to look at."""
    first: dict[str, Origin] = {}
    counts = dataset.records.repaired if repaired else dataset.records.dropped
    if counts and not dataset.missing and not dataset.is_view:
        for each in islice(noted_records(dataset.folder, "", repaired), _NOTES_READ):
            first.setdefault(each.reason, Origin(each.file, each.record))
    return first


def _sample(dataset: Dataset, document: int) -> dict[str, Any]:
    length = length_of(dataset, document)
    names, edges = [""], [0, length]
    if dataset.contents.kind == "preference":
        names, edges = ["Chosen", "Rejected"], [0, len(dataset.pair(document)[0].ids), length]
    sides = {
        name: excerpt(dataset, document, *each, _SAMPLE_TOKENS) for name, each in zip(names, pairwise(edges))
    }
    return {"document": document, "origin": dataset.origin(document), "tokens": length, "sides": sides}


def _splits(summary: dict[str, Any]) -> dict[str, dict[str, int]]:
    totals: dict[str, dict[str, int]] = defaultdict(lambda: {"documents": 0, "tokens": 0})
    for shard in summary["shards"]:
        for key in ("documents", "tokens"):
            totals[shard["split"]][key] += shard[key]
    return totals


def describe_dataset(dataset: Dataset, with_text: bool) -> dict[str, Any]:
    summary, is_readable = overview(dataset), len(dataset) > 0 and not dataset.missing
    tokenizer = tokenizer_of(dataset) if is_readable else None
    tables = list(column_tables(dataset, with_text)) if is_readable else []
    costs = language_costs(dataset, tables) if tokenizer else []
    clusters = largest_clusters(dataset)
    if with_text:
        for cluster in clusters:
            document = cluster["document"]
            cluster["excerpt"] = excerpt(dataset, document, 0, length_of(dataset, document), _CLUSTER_TOKENS)
    findings = [*attention.of_marks(summary)]
    if dataset.manifest:
        findings += attention.of_accounts(dataset.manifest.records)
    if tokenizer:
        findings += attention.of_languages(costs, tokenizer.max_id)
    if dataset.missing:
        text = f"This copy has lost its hidden folder, and with it: {', '.join(dataset.missing)}."
        findings.append(attention.Concern("Incomplete", text, "request"))
    elif not dataset.knows_documents:
        text = "These files have no index, so each counts as one document. --eos-id finds the real ones."
        findings.append(attention.Concern("No index", text, "lengths"))
    has_lengths = summary["lengths"] and len(dataset)
    first_leaks = islice(leaks(dataset), _LEAKS) if summary.get("leaks", {}).get("marked") else ()
    return {
        "path": dataset.path,
        "summary": summary,
        "split": dataset.split,
        "splits": {} if dataset.is_view else _splits(summary),
        "findings": findings,
        "first_dropped": _first_noted(dataset, repaired=False),
        "first_repaired": _first_noted(dataset, repaired=True),
        "lengths_chart": lengths_chart(summary["lengths"]["histogram"]) if has_lengths else None,
        "columns": tables,
        "costs": costs,
        "clusters": clusters,
        "leaks": [(leak, passage(leak)) for leak in first_leaks],
        "decodes": tokenizer is not None,
        "samples": [_sample(dataset, n) for n in spread(len(dataset), _SAMPLES) if with_text and is_readable],
    }
