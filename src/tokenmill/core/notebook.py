"""The small tables that a notebook shows. They take the notebook's own style, and users' text stays text."""

from collections.abc import Iterable, Sequence
from html import escape

from tokenmill.core.progress import printable

# Without these classes, a notebook would typeset whatever stands between two dollar signs.
_NO_MATHS = "tex2jax_ignore mathjax_ignore"


def _shown(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else escape(printable(str(value)))


def _row(cells: Sequence[object], tag: str) -> str:
    return (
        "<tr>"
        + "".join(f'<{tag} style="text-align: left">{_shown(cell)}</{tag}>' for cell in cells)
        + "</tr>"
    )


def html_table(title: str, rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> str:
    head = _row(header, "th") if header else ""
    body = "".join(_row(cells, "td") for cells in rows)
    return f'<div class="{_NO_MATHS}"><strong>{_shown(title)}</strong><table>{head}{body}</table></div>'
