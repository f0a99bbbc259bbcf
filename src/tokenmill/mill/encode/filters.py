"""Choosing among records one batch at a time: --where, --filter and --sample."""

import inspect
import os
import sys
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from typing import Any

import numpy as np
import xxhash

from tokenmill.errors import UsageError
from tokenmill.mill.encode.batch import RecordBatch, RecordError
from tokenmill.mill.plan.model import Plan
from tokenmill.mill.ranks import ranks, threshold

Filter = Callable[[dict[str, Any]], object]


def load_filter(name: str) -> Filter:
    """The module is looked for on Python's path and then in the working directory."""
    module, _, function = name.rpartition(":")
    if not module or not function:
        raise UsageError(f"--filter takes module:function, such as filters:is_english, not {name!r}.")
    here = os.getcwd()
    sys.path.append(here)
    try:
        found: Any = reduce(getattr, function.split("."), import_module(module.removesuffix(".py")))
        if not callable(found):
            raise TypeError(f"{function} is not a function")
        return found
    except (Exception, SystemExit) as error:
        raise UsageError(f"--filter {name} cannot be loaded: {type(error).__name__}: {error}") from None
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(here)]


def filter_version(name: str) -> str:
    """A hash of the source file of the filter, so that an edit does not reuse what the old one chose."""
    function = load_filter(name)
    # A notebook has no file, but its cells have source.
    for source in (inspect.getmodule(function), function):
        try:
            return xxhash.xxh3_64_hexdigest(inspect.getsource(source).encode())  # type: ignore[arg-type]
        except (OSError, TypeError):
            continue
    return ""


class Filters:
    def __init__(self, plan: Plan) -> None:
        self._recipe, self._arrangement = plan.recipe, plan.arrangement
        self._filter = load_filter(plan.recipe.filter) if plan.recipe.filter else None
        self.where = None
        if plan.recipe.where:
            from tokenmill.query import Where

            self.where = Where(plan.recipe.where)

    def fields_with(self, own: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """The fields to read. A filter sees the whole record."""
        if own is None or self._filter:
            return None
        return tuple(dict.fromkeys([*own, *(self.where.fields if self.where else ())]))

    def by_record(self, batch: RecordBatch) -> None:
        if self.where:
            keep, problems = self.where.evaluate(batch.rows)
            comparable = batch.reject({row: ("bad_field", problem) for row, problem in problems.items()})
            batch.select(keep[comparable], "where")
        if self._filter:
            verdicts: list[bool] = []
            try:
                verdicts.extend(bool(self._filter(row)) for row in batch.rows)
            except (Exception, SystemExit) as error:
                problem = (
                    f"--filter {self._recipe.filter} raised {type(error).__name__}: {error}. Mend the filter."
                )
                raise RecordError(len(verdicts), problem) from None
            batch.select(np.array(verdicts, bool), "filter")

    def by_content(self, batch: RecordBatch, content: Callable[[Any], bytes]) -> None:
        if not (self._recipe.sample or self._arrangement.compares):
            return
        digests = b"".join(map(xxhash.xxh3_128_digest, map(content, batch.rows)))
        keys = np.frombuffer(digests, "<u8").reshape(-1, 2)
        batch.keys = keys if self._arrangement.compares else None
        if self._recipe.sample:
            keep = ranks(keys, self._arrangement.seed, "sample") <= threshold(self._recipe.sample)
            batch.select(keep, "sample")
