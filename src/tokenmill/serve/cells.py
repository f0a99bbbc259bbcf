"""Opening a stage's sources. One with `where` is a view, and one with `by` is a view for each value: its cells."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from tokenmill.dataset.split import DatasetSplit
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.serve.chats import Chats
from tokenmill.serve.fit import FittedRows
from tokenmill.serve.rows import NoSamplesError
from tokenmill.serve.source import Source, Values, exact, label, match, some, tempered, title
from tokenmill.serve.windows import Windows
from tokenmill.values import plural

# A dataset cut into `count` numbered samples. Its `identity` covers everything that decides what each sample
# holds, and its `figures` go into the summary.
Samples = Windows | FittedRows | Chats
Views = dict[Values, DatasetSplit]

_MOST_NAMED = 8  # values in one message


class StageSource(NamedTuple):
    """One source of a stage, once `by` is spelled out."""

    source: Source
    is_named: bool  # by the user
    samples: Samples | None = None  # A whole dataset is opened only if no earlier stage has it.


def _open_views(sources: Sequence[Source]) -> dict[int, Views]:
    """The views of each source that has any, by its place. A dataset is opened, and its columns read, once."""
    by_dataset: dict[object, list[int]] = {}
    for place, source in enumerate(sources):
        if source.where or source.by:
            by_dataset.setdefault((source.path, source.split), []).append(place)
    found: dict[int, Views] = {}
    for places in by_dataset.values():
        choices = [(sources[place].where or (), sources[place].by or ()) for place in places]
        found.update(zip(places, sources[places[0]].open().views(choices)))
    return found


def _described(views: Views, cells: Sequence[Values]) -> str:
    documents, tokens = sum(len(views[c]) for c in cells), sum(views[c].num_tokens for c in cells)
    return f"{some([label(c) for c in cells])} ({plural(documents, 'document')}, {plural(tokens, 'token')})"


def _named_cells(
    source: Source, keys: Mapping[Any, Any], views: Views, notes: list[str]
) -> dict[Values, Any]:
    """The weight or the epochs of each cell that the source names, in the order of the cells."""
    found = match(keys, views)
    if absent := [label(key) for key in keys if key not in found]:
        problem = (
            f"{title(source)} has no document whose {'/'.join(source.by or ())} is {some(absent)}. "
            f"It has {some([label(values) or repr('') for values in views])}."
        )
        if source.split != "val":  # A small validation split may well lack a rare value.
            raise UsageError(problem)
        notes.append(problem)
    numbers = {values: keys[key] for key, values in found.items()}
    if len(numbers) < len(found):
        raise UsageError(f"{title(source)} names one value twice, among {some([repr(key) for key in keys])}.")
    if others := [values for values in views if values not in numbers]:
        notes.append(
            f"{title(source)} leaves out the values that it does not name: {_described(views, others)}."
        )
    return {values: numbers[values] for values in views if values in numbers}


def _weights(source: Source, cells: Mapping[Values, Samples], named: Mapping[Values, Any]) -> Sequence[Any]:
    """Together the cells have the source's weight, or without one, the share that their size gives them."""
    counts = [Fraction(samples.count) for samples in cells.values()]
    if source.weights is not None:
        parts = [exact(named[values], "A weight") for values in cells]
    elif source.alpha is not None:
        parts = tempered([each.dataset.num_tokens for each in cells.values()], exact(source.alpha, "alpha"))
    elif source.weight is not None:
        parts = counts
    else:
        return [None] * len(cells)
    whole = sum(counts) if source.weight is None else exact(source.weight, "A weight")
    total = sum(parts) or 1
    return [whole * part / total for part in parts]


def _cells(
    source: Source, views: Views, cut: Callable[[DatasetSplit], Samples], notes: list[str]
) -> list[StageSource]:
    if not any(map(len, views.values())):
        notes.append(f"{title(source)} is empty, and is left out.")
        return []
    keys = source.named_values
    named = dict.fromkeys(views) if keys is None else _named_cells(source, keys, views, notes)
    cells: dict[Values, Samples] = {}
    for values in named:
        try:
            cells[values] = cut(views[values])
        except NoSamplesError:
            continue
    if small := [values for values in named if values not in cells]:
        notes.append(
            f"{title(source)} leaves out what cannot fill one sample: {_described(views, small)}."
            if source.by
            else f"{title(source)} cannot fill one sample ({plural(views[()].num_tokens, 'token')}), and is left out."
        )
    if keys is None and (nulls := [values for values in cells if None in values]):
        notes.append(f"{title(source)} serves documents with no value as a cell: {_described(views, nulls)}.")
    if not cells:
        return []
    members = []
    for (values, samples), weight in zip(cells.items(), _weights(source, cells, named)):
        cell = replace(
            source,
            name=title(source, label(values)) if source.by else source.name,
            where=samples.dataset.conditions,
            weight=weight,
            epochs=named[values] if isinstance(source.epochs, Mapping) else source.epochs,
            by=None,
            weights=None,
            alpha=None,
        )
        members.append(StageSource(cell, source.name is not None, samples))
    return members


def members_of(
    sources: Sequence[Source], cut: Callable[[DatasetSplit], Samples]
) -> tuple[list[StageSource], list[str]]:
    """A stage's members, and a note on everything that they leave out. `cut` turns a view into samples."""
    views = _open_views(sources)
    members: list[StageSource] = []
    notes: list[str] = []
    for place, source in enumerate(sources):
        if place in views:
            members += _cells(source, views[place], cut, notes)
        else:
            members.append(StageSource(source, source.name is not None))
    if not members:
        raise TokenmillError(f"There is nothing to serve. {' '.join(notes[:_MOST_NAMED])}")
    return members, notes
