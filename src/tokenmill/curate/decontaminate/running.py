"""`tokenmill.decontaminate` and its options. It imports little, since the work is done in a new process."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from typing import Any

from typing_extensions import Unpack

from tokenmill.curate.request import Named, OneDataset, name_datasets
from tokenmill.errors import UsageError, explain_os_errors
from tokenmill.keywords import DecontaminateKeywords
from tokenmill.options import WHERE_TO_RUN, Foreign, Recipe, RunOptions, only, option, parse, takes, without
from tokenmill.pipeline.executors import process
from tokenmill.values import Paths, as_list, comma_list, one_of, parse_count, switch, text


@dataclass(frozen=True)
class LeakOptions:
    """What is looked for, and where"""

    key: tuple[str, ...] = option(
        (), "FIELD", comma_list, "a field that is part of an item; repeatable", repeatable=True
    )
    hub_split: str | None = option(None, "NAME", text, "the split of a benchmark that has several (test)")
    text_unit: str = option(
        "line", "UNIT", one_of("file", "line", "paragraph"), "a text file's item: line, paragraph or file"
    )
    where: str | None = option(None, "EXPR", text, "check only the documents for which this holds")
    replace: bool = option(False, None, switch, "remove the marks of earlier runs")
    show: int = option(0, "N", partial(parse_count, least=0), "show so many matches in their context")


_READING = ("subset", "records_key", "header", "input_format", "encoding")
OPTIONS = (
    LeakOptions,
    only(Recipe, *_READING),
    without(Foreign, "input_format"),  # That option describes the benchmark here.
    only(RunOptions, *WHERE_TO_RUN, "overwrite"),
)


@takes(*OPTIONS)
def decontaminate(
    datasets: OneDataset | Sequence[OneDataset], *, benchmark: Paths, **options: Unpack[DecontaminateKeywords]
) -> dict[str, Any]:
    """Mark the documents that hold an item of a benchmark, and return a report. Nothing is deleted.

    `benchmark` is one input or several, of any kind that `build` reads, and `key` names the fields that make an
    item. `where="not contaminated"` then applies the result. Earlier marks stay unless `replace` is true, and a
    document is checked against each benchmark once. The report's `leaks` has the first `show` matches.
    """
    named, sources = name_datasets(datasets, "decontaminate"), as_list(benchmark, "benchmark")
    return process.call_for(parse(RunOptions, options), decontaminate_here, named, sources, options)


def decontaminate_here(datasets: list[Named], sources: list[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """Do the work in this process, which forks the workers. With --task or --detach, the result is the status."""
    from tokenmill.curate.corpus import find_members
    from tokenmill.curate.decontaminate.benchmarks import read_benchmarks
    from tokenmill.curate.decontaminate.pipeline import Decontaminate, LeakSettings
    from tokenmill.pipeline.executors.base import executor_for
    from tokenmill.pipeline.runner import run

    if not datasets:
        raise UsageError("Give at least one dataset.")
    own, running = parse(LeakOptions, given), parse(RunOptions, given)
    foreign = asdict(parse(Foreign, {**given, "input_format": None}))
    reading = {name: given.get(name) for name in _READING}
    recipe = parse(
        Recipe, reading | {"tokenizer": "bytes", "text_unit": own.text_unit, "hub_split": own.hub_split}
    )
    executor = executor_for(running)
    with explain_os_errors():
        members = find_members(
            datasets, [], {name: each for name, each in foreign.items() if each is not None}
        )
        settings = LeakSettings(read_benchmarks(sources, own.key, recipe), own.replace or running.overwrite)
        pipeline = Decontaminate.of(members, settings, running, own.where)
        result = dict(run(pipeline, executor))
        if "benchmarks" in result:
            result["leaks"] = list(islice(pipeline.leaks(), own.show))
        return result
