"""`tokenmill.decontaminate`. It imports little, since the work is done in a new process."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, Literal

from tokenmill.curate.naming import Named, OneDataset, name_datasets
from tokenmill.errors import UsageError, explain_os_errors
from tokenmill.options import Foreign, Pairs, Recipe, RunOptions, parse
from tokenmill.pipeline.executors import process
from tokenmill.values import PathLike, Paths, as_list, each_of, switch, text

_FOREIGN = ("tokenizer", "dtype", "eos_id")


def decontaminate(
    datasets: OneDataset | Sequence[OneDataset],
    *,
    benchmark: Paths,
    key: str | Sequence[str] | None = None,
    replace: bool = False,
    show: int = 0,
    subset: str | None = None,
    hub_split: str | None = None,
    records_key: str | None = None,
    header: str | Sequence[str] | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    text_unit: Literal["file", "line", "paragraph"] | None = None,
    tokenizer: PathLike | None = None,
    dtype: str | None = None,
    eos_id: int | None = None,
    workers: int | None = None,
    executor: str | None = None,
    jobs: int | None = None,
    max_running: int | None = None,
    slurm: Pairs = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Mark the documents that hold an item of a benchmark, and return a report. Nothing is deleted.

    `benchmark` is one input or several, of any kind that `build` reads, and `key` names the fields that make an
    item. `where="not contaminated"` then applies the result. Earlier marks stay unless `replace` is true.
    The report's `leaks` has the first `show` matches in their context.
    """
    options = dict(locals())
    named = name_datasets(options.pop("datasets"), "decontaminate")
    options["benchmark"] = as_list(benchmark, "benchmark")
    return process.call_for(parse(RunOptions, options), decontaminate_here, named, options)


def decontaminate_here(datasets: list[Named], options: dict[str, Any]) -> dict[str, Any]:
    """Do the work in this process, which forks the workers. With --task or --detach, the result is the status."""
    from tokenmill.curate.decontaminate.benchmarks import read_benchmarks
    from tokenmill.curate.decontaminate.pipeline import Decontaminate, LeakSettings
    from tokenmill.curate.members import find_members
    from tokenmill.pipeline.executors.base import executor_for
    from tokenmill.pipeline.runner import run

    if not datasets:
        raise UsageError("Give at least one dataset.")
    if not isinstance(show := options["show"], int) or show < 0:
        raise UsageError(f"--show must be a count of matches, not {show!r}.")
    foreign = {name: options[name] for name in _FOREIGN if options.get(name) is not None}
    parse(Foreign, foreign)
    keys = [name.strip() for names in each_of(options["key"]) for name in text(names, "--key").split(",")]
    reading = {name: value for name, value in options.items() if name not in _FOREIGN}
    recipe = parse(Recipe, reading | {"tokenizer": "bytes", "text_unit": options.get("text_unit") or "line"})
    running = parse(RunOptions, options)
    executor = executor_for(running)
    with explain_os_errors():
        members = find_members(datasets, [], foreign)
        benchmarks = read_benchmarks(options["benchmark"], list(dict.fromkeys(keys)), recipe)
        settings = LeakSettings(benchmarks, switch(options["replace"], "--replace") or running.overwrite)
        pipeline = Decontaminate.of(members, settings, running)
        result = dict(run(pipeline, executor))
        if "benchmarks" in result:
            result["leaks"] = list(islice(pipeline.leaks(), show))
        return result
