"""Every option, declared once. The command line, TOML and Python all come from these classes."""

import codecs
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, TypeVar

from tokenmill.errors import UsageError, choices
from tokenmill.units import parse_count, parse_share, parse_size

T = TypeVar("T")
ALL = 2**62
PathLike = str | os.PathLike[str]
Sources = PathLike | Iterable[PathLike]
Parser = Callable[[Any, str], Any]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def option(default: T, metavar: str | None, parse: Parser, help: str) -> T:
    """A field that is also an option. Without a metavar it is a switch."""
    return field(default=default, metadata={"metavar": metavar, "parse": parse, "help": help})


def text(value: object, name: str) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value or "\0" in value:
        raise UsageError(f"{name} takes some text, not {value!r}.")
    return value


def switch(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} is either true or false, not {value!r}.")
    return value


def one_of(*known: str) -> Parser:
    def parse(value: object, name: str) -> str:
        if (chosen := str(value).strip().lower()) not in known:
            raise UsageError(f"{name} cannot be {value!r}. {choices(chosen, known)}")
        return chosen

    return parse


def dtype_name(value: object) -> str:
    """Python callers may pass numpy.uint16 itself."""
    return getattr(value, "__name__", str(value))


def _dtype(*known: str) -> Parser:
    return lambda value, name: one_of(*known)(dtype_name(value), name)


def _encoding(value: object, name: str) -> str:
    try:
        "a".encode(text(value, name))  # unlike a lookup, this refuses codecs such as base64
        return codecs.lookup(str(value)).name.removesuffix("-sig")
    except (LookupError, UnicodeError):
        raise UsageError(f"{name} {value!r} is unknown. Try utf-8, utf-16, cp1252 or gb18030.") from None


def _count_or_percent(value: object, name: str) -> int | float:
    if str(value).endswith("%"):
        return parse_share(value, name)
    return parse_count(value, name, least=0)


def _fraction(value: object, name: str) -> float:
    if not (share := parse_share(value, name)):
        raise UsageError(f"{name} must be above 0.")
    return share


def _share_or_count(value: object, name: str) -> int | float:
    with suppress(UsageError):
        if 0 < (share := parse_share(value, name)) < 1:
            return share
    with suppress(UsageError):
        return parse_count(value, name, least=2)
    raise UsageError(
        f"{name} takes a share between 0 and 1, or a number of tokens such as 100M, not {value!r}."
    )


def _count_or_all(value: object, name: str) -> int:
    return ALL if str(value).lower() == "all" else parse_count(value, name)


def pairs(value: object, name: str) -> tuple[tuple[str, Any], ...]:
    """From a mapping, or from KEY=VALUE texts. A KEY alone has an empty value."""
    if isinstance(value, Mapping):
        return tuple((text(key, name), each) for key, each in value.items())
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(text(item, name).partition("=")[::2] for item in items)


def _sorted_pairs(value: object, name: str) -> tuple[tuple[str, Any], ...]:
    if not isinstance(value, Mapping) and (
        bare := [each for each, _ in pairs(value, name) if f"{each}=" not in str(value)]
    ):
        raise UsageError(f"{name} takes KEY=VALUE, not {bare[0]!r}.")
    return tuple(sorted(dict(pairs(value, name)).items()))


def _names(value: object, name: str) -> tuple[tuple[str, str], ...]:
    """Several may come in one text, with commas between."""
    if not isinstance(value, Mapping):
        value = [part.strip() for item in as_list(value, name) for part in item.split(",")]  # type: ignore[arg-type]
    return tuple((ours.lower(), theirs and text(theirs, name)) for ours, theirs in _sorted_pairs(value, name))


def _text_pairs(value: object, name: str) -> tuple[tuple[str, str], ...]:
    given = [
        (key, "" if each is True else str(each)) for key, each in pairs(value, name) if each is not False
    ]
    return tuple((key.removeprefix("--"), each and text(each, name)) for key, each in given)


def parse_task(value: object, name: str) -> tuple[int, int]:
    spelled = "/".join(map(str, value)) if isinstance(value, tuple | list) else str(value).strip()
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", spelled)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"{name} takes I/N with I from 0 to N - 1, such as 0/8, not {value!r}.")
    return int(match[1]), int(match[2])


def _prefix(value: object, name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", prefix := text(value, name)):
        raise UsageError(f"{name} becomes part of a file's name: use letters, digits, '_', '-' and '.'.")
    return prefix


@dataclass(frozen=True)
class Recipe:
    """How records become documents"""

    tokenizer: str | None = option(
        None,
        "NAME",
        text,
        "a Hub name, a folder, a tokenizer.json, a SentencePiece .model, gpt2, tiktoken:NAME or bytes",
    )
    subset: str | None = option(None, "NAME", text, "a Hub dataset's configuration, such as sample-10BT")
    hub_split: str | None = option(None, "NAME", text, "a Hub dataset's split (train)")
    text_key: str = option("text", "FIELD", text, "the field that holds the text, dotted for a nested one")
    text_unit: str = option(
        "file", "UNIT", one_of("file", "line", "paragraph"), "a document in plain text: file, line, paragraph"
    )
    input_format: str | None = option(None, "NAME", text, "the files' format, where their names do not say")
    encoding: str = option("utf-8", "NAME", _encoding, "the files' encoding")
    bos: bool | None = option(None, None, switch, "put BOS before each document (if the tokenizer does)")
    eos: bool | None = option(None, None, switch, "put EOS after each document (yes)")
    bos_token: str | None = option(None, "TOKEN", text, "the BOS, in place of the tokenizer's own")
    eos_token: str | None = option(None, "TOKEN", text, "the EOS, in place of the tokenizer's own")
    special_text: str = option(
        "plain", "plain|token", one_of("plain", "token"), "what a marker such as <|endoftext|> in a text is"
    )
    kind: str = option(
        "text", "KIND", one_of("text", "chat", "preference"), "a record is text, a chat or a preference"
    )
    template: str | None = option(None, "FILE", text, "a Jinja chat template, in place of the tokenizer's")
    template_arg: tuple[tuple[str, Any], ...] = option(
        (), "KEY=VALUE", _sorted_pairs, "a variable of the template"
    )
    map: tuple[tuple[str, Any], ...] = option(
        (), "OURS=THEIRS", _names, "another name for a chat's field or role"
    )
    train_on: str = option("assistant", "TURNS", one_of("assistant", "last", "all"), "assistant, last or all")
    where: str | None = option(None, "EXPR", text, "keep records for which this holds: 'score>=3'")
    filter: str | None = option(None, "MODULE:FUNCTION", text, "keep records for which this returns true")
    sample: float | None = option(None, "SHARE", _fraction, "keep this share of documents, by their hash")
    piece_size: int | None = option(
        None, "SIZE", parse_size, "input bytes in one unit of work (32MiB to 2GiB, by the input's size)"
    )


@dataclass(frozen=True)
class Arrangement:
    """How documents become shards"""

    format: str | None = option(
        None, "NAME", text, "megatron (default), npy, nanogpt, llmc, datatrove, olmo or parquet"
    )
    name: str | None = option(None, "PREFIX", _prefix, "a prefix for the shards' names")
    dtype: str | None = option(
        None, "TYPE", _dtype("uint16", "int32", "uint32"), "the type of an id (the narrowest that fits)"
    )
    shard_tokens: int | None = option(None, "N|all", _count_or_all, "the most tokens in a shard")
    dedup: bool = option(False, None, switch, "drop exact copies of an earlier document")
    val: int | float | None = option(
        None, "SHARE|N", _share_or_count, "hold out a share of documents, or N tokens, for validation"
    )
    max_tokens: int | None = option(None, "N", parse_count, "stop before the training split passes N tokens")
    shuffle: bool = option(False, None, switch, "shuffle all documents")
    seed: int = option(0, "N", partial(parse_count, least=0), "for --sample, --val and --shuffle")

    @property
    def compares(self) -> bool:
        """Whether documents are told apart by what they say."""
        return bool(self.dedup or self.val)

    @property
    def regroups(self) -> bool:
        return bool(self.compares or self.shard_tokens or self.max_tokens or self.shuffle)


@dataclass(frozen=True)
class Run:
    """How the work is done; none of this changes a byte of the result"""

    workers: int | None = option(None, "N", parse_count, "worker processes (one for each usable core)")
    executor: str = option("local", "NAME", one_of("local", "slurm", "ray"), "local, slurm or ray")
    jobs: int | None = option(None, "N", parse_count, "tasks in a Slurm array (32)")
    max_running: int | None = option(None, "N", parse_count, "tasks at once (16 that read the Hub; else all)")
    slurm: tuple[tuple[str, str], ...] = option((), "KEY=VALUE", _text_pairs, "any sbatch option; repeatable")
    detach: bool = option(False, None, switch, "return once the Slurm jobs are submitted")
    task: tuple[int, int] | None = option(None, "I/N", parse_task, "tokenize share I of N, from 0, and stop")
    max_downloads: int = option(4, "N", parse_count, "transfers at once on one machine")
    engine: str = option(
        "auto",
        "NAME",
        one_of("auto", "fastokens", "gigatoken", "reference"),
        "the tokenizer engine: fastokens, gigatoken or reference",
    )
    max_bad: int | float = option(0, "N|N%", _count_or_percent, "how many unreadable records may be skipped")
    update: bool = option(False, None, switch, "follow changed inputs, redoing only what changed")
    overwrite: bool = option(False, None, switch, "replace whatever dataset is there, and start afresh")
    keep_pieces: bool = option(
        False, None, switch, "keep the tokenized pieces of a regrouped dataset, for a later --update"
    )
    quiet: bool = option(False, None, switch, "show no progress")


@dataclass(frozen=True)
class Foreign:
    """What another tool's files do not record"""

    dtype: str | None = option(
        None,
        "TYPE",
        _dtype("uint8", "uint16", "int32", "uint32", "int64", "uint64"),
        "the type of an id, such as uint16",
    )
    tokenizer: str | None = option(None, "NAME", text, "the tokenizer that made them")
    eos_id: int | None = option(
        None, "ID", partial(parse_count, least=0), "the id between documents, where there is no index"
    )
    input_format: str | None = option(None, "NAME", text, "their format, in a folder that has several")


def as_list(sources: Sources, what: str) -> list[str]:
    one = isinstance(sources, str | os.PathLike) or not isinstance(sources, Iterable)
    if not (names := [text(source, what) for source in ([sources] if one else sources)]):  # type: ignore[union-attr]
        raise UsageError(f"Give at least one {what}.")
    return names


def check_names(given: Mapping[str, object], *groups: type[Any]) -> None:
    known = {declared.name for group in groups for declared in fields(group)}
    for name in given:
        if name not in known:
            raise UsageError(f"There is no option {name!r}. {choices(name, known)}")


def parse(group: type[T], given: Mapping[str, object]) -> T:
    """One group's options out of `given`, each checked. None stands for the default."""
    values = {
        declared.name: declared.metadata["parse"](given[declared.name], flag(declared.name))
        for declared in fields(group)  # type: ignore[arg-type]
        if given.get(declared.name) is not None
    }
    return group(**values)
