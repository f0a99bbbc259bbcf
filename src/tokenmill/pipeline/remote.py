"""Work on another machine, which knows nothing but the folder and the plan's id."""

import os
from functools import lru_cache
from typing import Any

from tokenmill.config.options import RunOptions
from tokenmill.core.paths import PENDING, RUN_OPTIONS
from tokenmill.errors import TokenmillError, explain_os_errors
from tokenmill.executors.stage import Item
from tokenmill.pipeline.base import Pipeline, restore
from tokenmill.pipeline.workspace import Pending
from tokenmill.storage import open_folder


def take_over(url: str, plan_id: str) -> Pipeline[Any]:
    """The pipeline that was handed over in a folder."""
    folder = open_folder(url)
    pending, options = folder.read_json(PENDING, Pending), folder.read_json(RUN_OPTIONS, RunOptions)
    if pending and options and (pipeline := restore(folder, pending, options)).plan.id == plan_id:
        return pipeline
    raise TokenmillError(
        f"This task's work is not in {folder.url}. Either it has ended or been replaced, or this machine "
        f"({os.uname().nodename}) does not share that folder: put -o on a shared disk or in S3."
    )


@lru_cache(1)
def _kept_pipeline(url: str, plan_id: str, run_id: str, stage: str) -> Pipeline[Any]:
    """A worker lives on, and keeps its engine. A new run or stage must not go by receipts read earlier."""
    return take_over(url, plan_id)


def run_item(url: str, plan_id: str, run_id: str, stage_name: str, item: Item) -> tuple[Any, int]:
    """Do one item. Return what its stage's `run` returned, and its count of tokens."""
    tokens: list[int] = []
    with explain_os_errors():
        stages = _kept_pipeline(url, plan_id, run_id, stage_name).stages
        stage = next(stage for stage in stages if stage.name == stage_name)
        return stage.run(item, lambda _, count: tokens.append(count)), sum(tokens)
