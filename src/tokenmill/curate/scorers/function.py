"""`NAME=module:function`, or a Python callable. It is named, versioned and kept free of secrets as a filter is."""

import sys
from collections.abc import Iterable, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

import pyarrow as pa

from tokenmill.builder.filter_loading import LoadedFilter, load_anew
from tokenmill.core.tables import column_of
from tokenmill.curate.corpus import Block
from tokenmill.curate.scorers.base import Scorer, name_document
from tokenmill.curate.scorers.table import check_column_name
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.values import plural

_PLAIN = {type(None), bool, int, float, str, bytes}


class _Failure(Exception):
    """What the function did wrong, as the rest of a sentence that starts with its name."""


def _plain(value: Any) -> Any:
    """A value in Python's own types. NumPy, PyTorch, pandas and Arrow all convert theirs by `tolist`."""
    if type(value) in _PLAIN:
        return value
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, int | float | str | date | time | timedelta | Decimal):
        return value
    raise _Failure(f"returned a value of the type {type(value).__name__}, which a column cannot hold")


def _listed(values: Any, count: int) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | Set):
        raise _Failure(f"returned {type(values).__name__}, and not a list with a value for each text")
    listed = list(map(_plain, values))
    if len(listed) != count:
        raise _Failure(f"returned {plural(len(listed), 'value')} for {plural(count, 'text')}")
    return listed


class FunctionScorer(Scorer):
    """It takes a list of texts. A list that it returns is the column NAME, and a dict's keys name their own."""

    @cached_property
    def _function(self) -> LoadedFilter:
        return load_anew(self.argument, "--with")

    def settings(self) -> dict[str, Any]:
        return {"function": self._function.name, "version": self._function.version}

    def columns(self) -> list[str]:
        return []

    def portable_argument(self) -> str:
        return self._function.name

    def wants_one_process(self) -> bool:
        """A module that put its model on the GPU as it was imported cannot be used after a fork."""
        torch = sys.modules.get("torch")
        return bool(torch and torch.cuda.is_initialized())

    def _values(self, texts: list[str]) -> dict[str, list[Any]]:
        try:
            # It gets a copy, since other scorers read the same list.
            returned = self._function.judge(list(texts))
            columns = returned if isinstance(returned, Mapping) else {self.name: returned}
            if not columns:
                raise _Failure("returned an empty dict")
            return {name: _listed(values, len(texts)) for name, values in columns.items()}
        except (_Failure, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise _Failure(f"raised {type(error).__name__}: {error}") from None

    def _narrowed(self, texts: list[str], places: range, failure: _Failure) -> tuple[range, _Failure]:
        """The fewest documents on which the function still fails, found by halving."""
        middle = len(places) // 2
        if middle:
            for half in (places[:middle], places[middle:]):
                try:
                    self._values(texts[half.start : half.stop])
                except _Failure as own:
                    return self._narrowed(texts, half, own)
        return places, failure

    def __call__(self, block: Block) -> Any:
        try:
            values = self._values(block.texts)
        except _Failure as first_failure:
            places, failure = self._narrowed(block.texts, range(len(block)), first_failure)
            subject = name_document(block, places[0])
            if len(places) > 1:
                subject = f"a batch of {len(places):,} that starts with {subject}"
            raise TokenmillError(
                f"--with {self.name}: on {subject}, {self._function.label} {self._function.scrub(str(failure))}\n"
                "Finished work is kept, and the same command resumes. Only a function that has changed starts again."
            ) from None
        for name in values:
            try:
                check_column_name(name)
            except UsageError as error:
                raise UsageError(
                    f"--with {self.name} returned a dict, whose keys are columns. {error}"
                ) from None
        return pa.table({name: column_of(each) for name, each in values.items()})
