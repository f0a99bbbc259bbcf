"""Every option, declared once. The command line, TOML and Python all come from these classes."""

import codecs
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from tokenmill.errors import UsageError, choices
from tokenmill.units import parse_count, parse_share, parse_size

T = TypeVar("T")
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


@dataclass(frozen=True)
class Recipe:
    """How records become documents"""

    tokenizer: str | None = option(
        None,
        "NAME",
        text,
        "a Hub name, a folder, a tokenizer.json, a SentencePiece .model, gpt2, tiktoken:NAME or bytes",
    )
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
    piece_size: int | None = option(
        None, "SIZE", parse_size, "input bytes in one unit of work (32MiB to 2GiB, by the input's size)"
    )


@dataclass(frozen=True)
class Arrangement:
    """How documents become shards"""

    format: str | None = option(None, "NAME", text, "the shards' format (megatron)")
    dtype: str | None = option(
        None, "TYPE", one_of("uint16", "int32", "uint32"), "the type of an id (the narrowest that fits)"
    )


@dataclass(frozen=True)
class Run:
    """How the work is done; none of this changes a byte of the result"""

    workers: int | None = option(None, "N", parse_count, "worker processes (one for each usable core)")
    engine: str = option(
        "auto",
        "NAME",
        one_of("auto", "fastokens", "gigatoken", "reference"),
        "the tokenizer engine: fastokens, gigatoken or reference",
    )
    max_bad: int | float = option(0, "N|N%", _count_or_percent, "how many unreadable records may be skipped")
    update: bool = option(False, None, switch, "follow changed inputs, redoing only what changed")
    overwrite: bool = option(False, None, switch, "replace whatever dataset is there, and start afresh")
    quiet: bool = option(False, None, switch, "show no progress")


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
