"""A mix's summary, as a notebook shows it."""

from typing import Any

from tokenmill.config.units import plural
from tokenmill.core.notebook import html_table

_MOST_ROWS = 10


def _short_table(title: str, rows: list[list[object]], header: tuple[str, ...] = ()) -> str:
    if len(rows) > _MOST_ROWS:
        rows = [*rows[:_MOST_ROWS], [f"and {len(rows) - _MOST_ROWS:,} more"]]
    return html_table(title, rows, header) if rows else ""


def summary_html(summary: dict[str, Any]) -> str:
    sources = [
        [row["name"], f"{row['share']:.1%}", row["tokens"], f"{row['epochs']:,.2f}"]
        for row in sorted(summary["sources"], key=lambda row: -row["share"])
    ]
    stages = [
        [stage["start"], stage["end"] - stage["start"], stage["seq_len"], len(stage["sources"])]
        for stage in summary["stages"]
    ]
    title = f"Mix of {plural(summary['samples'], 'sample')} and {plural(summary['tokens'], 'token')}"
    return (
        _short_table(title, sources, ("Source", "Share", "Tokens", "Epochs"))
        + _short_table("Stages", stages, ("From sample", "Samples", "Length", "Sources"))
        + _short_table("Warnings", [[warning] for warning in summary["warnings"]])
    )
