"""Finds and reads the tokenizer that --tokenizer names."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tokenmill.errors import TokenmillError, is_library_failure
from tokenmill.tokenizer import configs, hub
from tokenmill.tokenizer.base import Tokenizer
from tokenmill.tokenizer.kinds import KINDS, class_of

_MODELS = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_GPT2 = ("openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e")
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?<!\.json)(?<!\.model)(?<!\.tiktoken)(?:@(.+))?")
_RANK_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")


def resolve(name: str, glimpse: Callable[[Tokenizer], object] | None = None) -> Tokenizer:
    """Built-in names come first, so that a folder called gpt2 changes nothing; then paths; then the Hub.

    For a BPE tokenizer.json, `glimpse` is called with a quick preview of the result before the slow parse,
    so that an engine can begin loading.
    """
    spellings = {key: kind.spelling for key, kind in KINDS.items() if kind.spelling}
    for key, spelling in spellings.items():
        prefix, colon, _ = spelling.partition(":")
        if name == spelling or (colon and name.startswith(prefix + colon)):
            return class_of(key).from_name(name)
    if name == "gpt2":
        return _read(name, hub.fetch(*_GPT2, _MODELS[:1], ["config.json"]), glimpse)
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if name and os.path.exists(path):
        return _read(str(path), _model_in(path) if path.is_dir() else path, glimpse)
    if match := _HUB_NAME.fullmatch(name):
        model = hub.fetch(match[1], match[2] or "main", _MODELS, configs.FILES)
        # Other templates are saved only beside the default one's file, so most tokenizers need no request.
        if (model.parent / configs.TEMPLATES["default"]).is_file():
            hub.fetch_beside(match[1], model, [configs.TEMPLATES["tool_use"]])
        return _read(name, model, glimpse)
    raise TokenmillError(
        f"Tokenizer {name!r} does not exist. Give --tokenizer a Hub name, a folder, a tokenizer.json, "
        f"a SentencePiece .model, gpt2, {' or '.join(spellings.values())}."
    )


def _model_in(folder: Path) -> Path:
    found = [folder / file for file in _MODELS if (folder / file).is_file()][:1] or [*folder.glob("*.model")]
    if len(found) != 1:
        raise TokenmillError(
            f"{folder} has no tokenizer.json and no single SentencePiece .model. Name the file itself, "
            "or write a tokenizer.json with transformers' save_pretrained()."
        )
    return found[0]


def _read(name: str, path: Path, glimpse: Callable[[Tokenizer], object] | None) -> Tokenizer:
    try:
        data = path.read_bytes()
        if _RANK_LINE.match(data):
            raise TokenmillError(
                f"{path} is a tiktoken rank file, which lacks the rule that splits text before merging. "
                "Pass the model's tokenizer.json, or tiktoken:NAME."
            )
        beside = configs.Configs(path.parent)
        is_json = path.suffix == ".json" or data.startswith(b"{")
        kind = class_of("huggingface" if is_json else "pieces")
        if glimpse and is_json:
            with suppress(Exception):  # Either it is not BPE, or `read` will say what is wrong.
                glimpse(kind.skim(name, data, beside))
        tokenizer = kind.read(name, data, beside)
        beside.warn_of_absent(tokenizer)
        return tokenizer
    except BaseException as error:  # The libraries raise a bare Exception, or panic, on a malformed file.
        if isinstance(error, TokenmillError) or not is_library_failure(error):
            raise
        raise TokenmillError(
            f"Cannot read {path} as a tokenizer ({error}). "
            "--tokenizer needs a whole tokenizer.json or SentencePiece .model."
        ) from error
