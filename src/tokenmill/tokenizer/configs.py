"""The files beside a model that name its BOS and EOS and hold its chat template."""

import json
import logging
from pathlib import Path
from typing import Any

from msgspec import UNSET, UnsetType, structs

from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.base import Settings, Tokenizer

log = logging.getLogger(__name__)

FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json", "chat_template.jinja")
# transformers picks no other template by itself: it takes `tool_use` for a chat with tools.
TEMPLATES = {"default": FILES[3], "tool_use": "additional_chat_templates/tool_use.jinja"}
VOCABULARY, MERGES, ADDED_TOKENS = "vocab.json", "merges.txt", "added_tokens.json"


class Configs:
    def __init__(self, folder: Path) -> None:
        self.tokenizer, self.token_map, self.model = (read_json(folder / file) for file in FILES[:3])
        self.templates = {name: folder / file for name, file in TEMPLATES.items()}
        self.named_tokens = _named_tokens(self.token_map) | _named_tokens(self.tokenizer)
        listed = self.tokenizer.get("added_tokens_decoder") or {}
        self.added_tokens: list[dict[str, Any]] = [listed[number] for number in sorted(listed, key=int)]
        self.extra_tokens = _extra_tokens(self.tokenizer) or _extra_tokens(self.token_map)

    def warn_of_absent(self, tokenizer: Tokenizer) -> None:
        """Warn of tokens that only a config lists. transformers would give them ids that a model may lack."""
        declared = [*(token["content"] for token in self.added_tokens), *self.extra_tokens]
        if absent := [text for text in dict.fromkeys(declared) if tokenizer.token_id(text) is None]:
            log.warning(
                "The config of tokenizer %s lists %d token(s) that its model lacks, such as %r. They stay "
                "ordinary text. To give them ids, use a tokenizer.json from transformers' save_pretrained().",
                tokenizer.name,
                len(absent),
                absent[0],
            )

    def behaviour(self) -> Settings:
        """The settings that say how transformers departs from the model file. They need no vocabulary."""
        named_class = str(self.tokenizer.get("tokenizer_class") or "")
        return Settings(transformers_class=named_class, prepend_scheme=self._prepend_scheme())

    def settings(self, tokenizer: Tokenizer, own: dict[str, int], adds_bos: bool = False) -> Settings:
        """`own` holds the ids that the model file itself gives to "bos", "eos" and "pad"."""
        ids = {role: self._id(tokenizer, role, own.get(role)) for role in ("bos", "eos", "pad")}
        if adds_bos:
            ids["bos"] = own["bos"]
        texts = {number: text for text, number in tokenizer.special_tokens.items()}
        implied = {f"{role}_token": texts[number] for role, number in ids.items() if number in texts}
        return structs.replace(
            self.behaviour(),
            bos_id=ids["bos"],
            eos_id=ids["eos"],
            pad_id=ids["pad"],
            adds_bos=adds_bos or (self.tokenizer.get("add_bos_token") is True and ids["bos"] is not None),
            chat_template=self._chat_template(),
            named_tokens=dict(sorted((implied | self.named_tokens).items())),
        )

    def _id(self, tokenizer: Tokenizer, role: str, own: int | None) -> int | None:
        if text := self.named_tokens.get(f"{role}_token"):
            return tokenizer.token_id(text)
        if own is not None:
            return own
        # config.json comes last, because it often keeps its architecture's default ids.
        number = self.model.get(f"{role}_token_id")
        if isinstance(number, list) and number:
            number = number[0]
        return number if type(number) is int and 0 <= number <= tokenizer.max_id else None

    def _prepend_scheme(self) -> str | UnsetType:
        """Mistral's and Phi-3's configs name LlamaTokenizer too, but transformers takes their files as they are."""
        is_llama = str(self.tokenizer.get("tokenizer_class")).removesuffix("Fast") == "LlamaTokenizer"
        if not is_llama or self.model.get("model_type") not in (None, "llama", "idefics", "idefics2"):
            return UNSET
        if self.tokenizer.get("add_prefix_space") is False:
            return "never"
        return "always" if self.tokenizer.get("legacy") else "first"

    def _chat_template(self) -> str | dict[str, str] | None:
        if files := {
            name: path.read_text("utf-8") for name, path in self.templates.items() if path.is_file()
        }:
            return files if "tool_use" in files else files["default"]
        template = self.tokenizer.get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}
        return template if isinstance(template, str | dict) else None


def read_json(path: Path) -> dict[str, Any]:
    try:
        # Not msgspec: these files may hold Infinity.
        content = json.loads(path.read_bytes()) if path.is_file() else {}
        if not isinstance(content, dict):
            raise ValueError("expected an object")
    except ValueError as error:
        raise TokenmillError(f"{path} is not a valid config ({error}). Repair or remove it.") from error
    return content


def _extra_tokens(config: dict[str, Any]) -> list[str]:
    listed = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    tokens = listed.values() if isinstance(listed, dict) else listed
    return [token["content"] if isinstance(token, dict) else token for token in tokens if token]


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {
        key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str) and text
    }
