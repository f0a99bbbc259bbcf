"""`tokenmill.build`: raw files to a dataset.

The tokenizer comes first and the heavy imports after, so that they overlap the loading of its engine.
"""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from tokenmill.errors import UsageError, explain_os_errors
from tokenmill.executors.fresh import call_in_fresh_process
from tokenmill.options import Arrangement, Recipe, Run, check_names, parse
from tokenmill.values import PathLike, Sources, as_list, text

if TYPE_CHECKING:
    from tokenmill.mill.build_job import BuildJob

_SCHEME = re.compile(r"([\w+.-]+)://")
# Any other, such as memory://, may be a file system that only the caller's process has.
_SCHEMES_OF_ANY_PROCESS = {"file", "hf", "http", "https", "s3", "s3a", "gs", "gcs", "zip", "tar"}


def _check(recipe: Recipe, run: Run) -> None:
    for_chats = recipe.template or recipe.template_arg or recipe.map or recipe.train_on != Recipe.train_on
    if recipe.kind == "text" and for_chats:
        raise UsageError("--template, --template-arg, --map and --train-on are for chats. Give --kind chat.")
    if run.update and run.overwrite:
        raise UsageError("--update keeps what it can and --overwrite keeps nothing. Give one of them.")
    if run.executor != "slurm" and (run.jobs or run.slurm or run.detach):
        raise UsageError("--jobs, --slurm and --detach need --executor slurm.")
    if run.task and run.executor != "local":
        raise UsageError("--task does one share on this machine. Leave out --executor.")


def _job(inputs: Sources, output: PathLike, options: Mapping[str, Any]) -> "BuildJob":
    from tokenmill.engines.loading import resolve_and_load

    check_names(options, Recipe, Arrangement, Run)
    recipe, arrangement, run = parse(Recipe, options), parse(Arrangement, options), parse(Run, options)
    if recipe.tokenizer is None:
        raise UsageError("Say which tokenizer to use, such as --tokenizer gpt2.")
    _check(recipe, run)
    likely_done = os.path.exists(os.path.join(text(output, "-o"), "tokenmill.json")) and not (
        run.overwrite or run.update
    )
    tokenizer = resolve_and_load(
        recipe.tokenizer,
        None if likely_done else run.engine,
        plain=recipe.kind == "text" and recipe.special_text == "plain",
        as_transformers=recipe.kind != "text",  # a model should be tuned on the ids that it gets at inference
    )
    from tokenmill.mill.request import prepare

    return prepare(inputs, output, recipe, arrangement, run, tokenizer)


def build(inputs: Sources | None = None, output: PathLike | None = None, **options: Any) -> Any:
    """Tokenize files, folders or globs into a dataset at `output`, and return it open.

    The options are the command's, with underscores: `tokenizer="gpt2", max_bad="1%"`. Calling again
    resumes, or returns at once if all is done. With `dry_run=True` nothing is written, and the result is a
    dict of estimates. With `config=FILE` the result is a list if the file describes several datasets.
    With `detach=True` or `task=`, it is the build's status.
    """
    requests, dry_run = _requests(inputs, output, options)
    if any(map(needs_this_process, requests)):
        return _build_all(requests, dry_run)
    return call_in_fresh_process(_build_all, requests, dry_run)


def build_here(inputs: Sources | None = None, output: PathLike | None = None, **options: Any) -> Any:
    """`build`, for a process that runs nothing else."""
    return _build_all(*_requests(inputs, output, options))


def _requests(
    inputs: Sources | None, output: PathLike | None, options: dict[str, Any]
) -> tuple[list[dict[str, Any]], bool]:
    dry_run, config = options.pop("dry_run", False), options.pop("config", None)
    named = None if inputs is None else as_list(inputs, "input")
    request = {"inputs": named, "output": output and text(output, "-o"), **options}
    if config:
        from tokenmill.mill.config import read_config

        return read_config(config, request), dry_run
    if inputs is None or output is None:
        raise UsageError("Give the inputs and an output folder: tokenmill build corpus/ -o data/corpus.")
    for group in (Recipe, Arrangement, Run):  # A value of the wrong type might not survive being sent.
        parse(group, options)
    check_names(options, Recipe, Arrangement, Run)
    return [request], dry_run


def needs_this_process(request: Mapping[str, Any]) -> bool:
    """Whether the request names something that a new process would not have, or not in the same state."""
    filter_module = str(request.get("filter")).rpartition(":")[0].removesuffix(".py")
    schemes = {scheme for name in as_list(request["inputs"], "input") for scheme in _SCHEME.findall(name)}
    ray = sys.modules.get("ray")
    in_ray_session = request.get("executor") == "ray" and ray is not None and ray.is_initialized()
    return filter_module in sys.modules or in_ray_session or not schemes <= _SCHEMES_OF_ANY_PROCESS


def _build_all(requests: list[dict[str, Any]], dry_run: bool) -> Any:
    from tokenmill.engines.loading import finish_loading

    with explain_os_errors(), ExitStack() as stack:
        stack.callback(
            finish_loading
        )  # An engine that turned out not to be needed must leave no thread behind.
        jobs = [_job(request.pop("inputs"), request.pop("output"), request) for request in requests]
        from tokenmill.mill.request import preview

        for job in () if dry_run else jobs:  # so that a cluster gets every dataset before any is waited for
            job.start()
        results = [preview(job) if dry_run else job.finish() for job in jobs]
    return results if len(results) > 1 else results[0]
