"""`tokenmill.build`: raw files to a dataset.

The tokenizer comes first and the heavy imports after, so that they overlap the loading of its engine.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tokenmill.engines.loading import resolve_and_load
from tokenmill.errors import UsageError, explain_os_errors
from tokenmill.options import Arrangement, Recipe, Run, check_names, parse
from tokenmill.values import PathLike, Sources, text

if TYPE_CHECKING:
    from tokenmill.mill.build_job import BuildJob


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
    dry_run, config = options.pop("dry_run", False), options.pop("config", None)
    requests = [{"inputs": inputs, "output": output, **options}]
    if config:
        from tokenmill.mill.config import read_config

        requests = read_config(config, requests[0])
    elif inputs is None or output is None:
        raise UsageError("Give the inputs and an output folder: tokenmill build corpus/ -o data/corpus.")
    with explain_os_errors():
        jobs = [_job(request.pop("inputs"), request.pop("output"), request) for request in requests]
        from tokenmill.mill.request import preview

        for job in () if dry_run else jobs:  # so that a cluster gets every dataset before any is waited for
            job.start()
        results = [preview(job) if dry_run else job.finish() for job in jobs]
    return results if len(results) > 1 else results[0]
