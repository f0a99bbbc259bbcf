"""From what the user typed after --tokenizer to a Tokenizer."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tokenmill.errors import TokenmillError, is_library_failure
from tokenmill.tokenizer import configs, hub
from tokenmill.tokenizer.base import Tokenizer

_MODELS = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_GPT2 = ("openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e")
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?<!\.json)(?<!\.model)(?<!\.tiktoken)(?:@(.+))?")
_RANK_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")


def resolve(name: str, glimpse: Callable[[Tokenizer], object] | None = None) -> Tokenizer:
    """Built-in names come first, so that a folder called gpt2 changes nothing; then paths; then the Hub.

    `glimpse` is shown a forecast of the result, where there is one, before the slow parse.
    """
    if name == "bytes":
        from tokenmill.tokenizer.raw import Bytes

        return Bytes.create()
    if name.startswith("tiktoken:"):
        from tokenmill.tokenizer.ranks import Tiktoken

        return Tiktoken.fetch(name)
    if name == "gpt2":
        return _read(name, hub.fetch(*_GPT2, _MODELS[:1], ["config.json"]), glimpse)
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if name and os.path.exists(path):
        return _read(str(path), _model_in(path) if path.is_dir() else path, glimpse)
    if match := _HUB_NAME.fullmatch(name):
        return _read(name, hub.fetch(match[1], match[2] or "main", _MODELS, configs.FILES), glimpse)
    raise TokenmillError(
        f"Tokenizer {name!r} does not exist. Give --tokenizer a Hub name, a folder, a tokenizer.json, "
        "a SentencePiece .model, gpt2, tiktoken:NAME or bytes."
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
        if path.suffix == ".json" or data.startswith(b"{"):
            from tokenmill.tokenizer.huggingface import HuggingFace

            if glimpse:
                with suppress(Exception):  # It is not BPE, or `read` says what is wrong.
                    glimpse(HuggingFace.skim(name, data, beside))
            tokenizer: Tokenizer = HuggingFace.read(name, data, beside)
        else:
            from tokenmill.tokenizer.pieces import SentencePiece

            tokenizer = SentencePiece.read(name, data, beside)
        beside.warn_of_absent(tokenizer)
        return tokenizer
    except BaseException as error:  # The libraries raise a bare Exception, or panic, on a malformed file.
        if isinstance(error, TokenmillError) or not is_library_failure(error):
            raise
        raise TokenmillError(
            f"Cannot read {path} as a tokenizer ({error}). "
            "--tokenizer needs a whole tokenizer.json or SentencePiece .model."
        ) from error
