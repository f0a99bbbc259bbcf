"""The options as typed keywords, for editors and type checkers. A test holds them in step with `options`."""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, signature
from typing import Any, Literal, TypedDict

from tokenmill.config.values import PathLike

Quantity = int | float | str | None  # A number, or its spelling with a unit, such as "10B", "64MiB" or "1%".
Pairs = Mapping[str, Any] | Sequence[str] | str | None  # A mapping, or KEY=VALUE texts.
Filter = str | Callable[..., object]  # A name such as "module:function", or the object itself.


class _SharedKeywords(TypedDict, total=False):
    tokenizer: PathLike | None
    input_format: str | None
    format: str | None
    name: str | None
    dtype: str | type | None
    shard_tokens: Quantity
    dedup: bool
    val: Quantity
    max_tokens: Quantity
    shuffle: bool
    seed: int
    workers: int | None
    executor: str
    jobs: int | None
    max_running: int | None
    slurm: Pairs
    max_downloads: int
    engine: Literal["auto", "fastokens", "gigatoken", "reference"]
    max_bad: Quantity
    update: bool
    overwrite: bool
    drop_missing: bool
    keep_pieces: bool
    quiet: bool


class ConvertKeywords(_SharedKeywords, total=False):
    eos_id: int | None
    where: str | Sequence[str] | None
    sample: Quantity


class BuildKeywords(_SharedKeywords, total=False):
    append: bool
    subset: str | None
    hub_split: str | None
    records_key: str | None
    header: str | Sequence[str] | None
    text_key: str
    text_unit: Literal["file", "line", "paragraph"]
    encoding: str
    split_rule: str | None
    bos: bool | None
    eos: bool | None
    bos_token: str | None
    eos_token: str | None
    special_text: Literal["plain", "token"]
    fim: Quantity
    fim_order: Literal["psm", "spm", "both"]
    fim_tokens: str | Sequence[str] | None
    kind: Literal["text", "chat", "preference"]
    template: PathLike | None
    template_arg: Pairs
    map: Pairs
    train_on: Literal["assistant", "last", "all"]
    each_turn: bool
    val_by: str | None
    where: str | Sequence[str] | None
    filter: Filter | Sequence[Filter] | None
    keep: Pairs
    sample: Quantity
    piece_size: Quantity


def show_keywords(function: Callable[..., Any], keywords: type) -> None:
    """List the keywords in the function's signature, where `help` and a notebook look for them."""
    declared = signature(function)
    named = [each for each in declared.parameters.values() if each.kind is not each.VAR_KEYWORD]
    for name, annotation in keywords.__annotations__.items():
        named.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    function.__signature__ = declared.replace(parameters=named)  # type: ignore[attr-defined]
