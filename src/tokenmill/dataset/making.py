"""The request that made a dataset, as `inspect` shows it."""

import logging
import re
from dataclasses import fields
from typing import Any

import msgspec
from msgspec import Struct

from tokenmill.core.paths import BUILT
from tokenmill.core.schema import Input
from tokenmill.errors import TokenmillError
from tokenmill.options import Arrangement, Recipe
from tokenmill.secrecy import scrub
from tokenmill.storage.folder import Folder
from tokenmill.storage.secrets import hide_recipe

log = logging.getLogger(__name__)

_ADDRESS = re.compile(r"""https?://[^\s'"]+""")


class Addition(Struct):
    """The request of one --append."""

    names: list[str]
    files: int
    recipe: Recipe
    arrangement: Arrangement

    def __post_init__(self) -> None:
        self.recipe = hide_recipe(self.recipe)  # An older release stored it as it was typed.


class _PlanAsked(Struct):
    recipe: Recipe
    arrangement: Arrangement
    inputs: list[Input]
    names: list[str] = []  # A conversion has none, and neither has a dataset of the first release.
    converts: bool = False
    conversion: "_PlanAsked | None" = None


class _BuiltAsked(Struct):
    plan: _PlanAsked
    additions: list[Addition] = []


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_secrets(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_secrets, value))
    if isinstance(value, str):
        return _ADDRESS.sub(lambda found: scrub(found[0]), value)
    return value


def _describe(request: Addition) -> dict[str, Any]:
    options = {
        declared.name: getattr(group, declared.name)
        for group in (request.recipe, request.arrangement)
        for declared in fields(group)
        if getattr(group, declared.name) != declared.default
    }
    for repeatable in options.keys() & {"where", "filter"}:
        if isinstance(options[repeatable], str):
            options[repeatable] = [options[repeatable]]
    described = {"inputs": request.names, "files": request.files, "options": msgspec.to_builtins(options)}
    return _without_secrets(described)


def describe_request(folder: Folder) -> dict[str, Any] | None:
    """The command, its inputs as they were named, each option that is not the default, and the appends."""
    try:
        built = folder.read_json(BUILT, _BuiltAsked)
    except TokenmillError as error:
        # The documents do not depend on this file, so they can still be described.
        log.warning("How this dataset was made cannot be shown. %s", error)
        return None
    if built is None:
        return None
    plan = built.plan.conversion or built.plan
    appended = 0 if plan.converts else sum(addition.files for addition in built.additions)
    files = plan.inputs[: len(plan.inputs) - appended]
    first = Addition(plan.names or [file.url for file in files], len(files), plan.recipe, plan.arrangement)
    return {
        "command": "convert" if plan.converts else "build",
        **_describe(first),
        "appends": list(map(_describe, built.additions)),
    }
