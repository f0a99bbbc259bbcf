"""A `vocab.json` with its `merges.txt`, as the `tokenizer.json` that `transformers` makes of them.

The two files do not say how a text is split into words, or which tokens are markers. In `transformers` that is
the work of the tokenizer's class, so each class that is known here has a row in a table.
"""

from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.configs import ADDED_TOKENS, MERGES, Configs, read_json
from tokenmill.tokenizer.huggingface import added_token
from tokenmill.tokenizer.ranks import RULES

_END = "<|endoftext|>"
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # New tokens get their ids in this order.


class _Class(NamedTuple):
    tokens: dict[str, str]  # By role, where no config names another.
    model_types: str  # The models that take this class where no config names one.
    nfc: bool = False
    rule: str | None = None  # Without one, it is GPT-2's.


_GPT2 = _Class(
    {"bos": _END, "eos": _END, "unk": _END}, "gpt2 gpt_neo gptj opt phi codegen starcoder2 gpt_bigcode dbrx"
)
_ROBERTA = _Class(
    dict(zip(_ROLES, ["<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"])),
    "roberta bart longformer led data2vec-text",
)
_CLASSES = {
    "GPT2Tokenizer": _GPT2,
    "CodeGenTokenizer": _GPT2,
    "GPTNeoXTokenizer": _Class(
        _GPT2.tokens | {"pad": "<|padding|>"}, "gpt_neox mamba mamba2 mpt olmo olmoe rwkv", nfc=True
    ),
    "Qwen2Tokenizer": _Class(
        {"eos": _END, "unk": _END, "pad": _END}, "qwen2 qwen2_moe qwen3 qwen3_moe", nfc=True, rule="qwen"
    ),
    "RobertaTokenizer": _ROBERTA,
    "BartTokenizer": _ROBERTA,
    "LongformerTokenizer": _ROBERTA,
}


def _class_by_vocabulary(vocabulary: dict[str, int]) -> _Class | None:
    """With no config, a byte-level vocabulary is GPT-2's kind, unless it has tokens which that never makes."""
    is_byte_level = any(token.startswith("Ġ") for token in vocabulary)
    # The first is CLIP's end of a word. The second is a full stop and a newline, which Qwen's rule keeps together.
    if not is_byte_level or "a</w>" in vocabulary or ".Ċ" in vocabulary:
        return None
    if vocabulary.keys() >= set(_ROBERTA.tokens.values()):
        return _ROBERTA
    return _GPT2 if _END in vocabulary else _GPT2._replace(tokens={})


def _class_of(path: Path, configs: Configs, vocabulary: dict[str, int]) -> _Class:
    named = configs.tokenizer.get("tokenizer_class") or configs.model.get("tokenizer_class")
    model_type = configs.model.get("model_type")
    if model_type == "qwen2":  # transformers overrules the class that these name.
        named = None
    if named:
        found = _CLASSES.get(str(named).removesuffix("Fast"))
    elif model_type:
        found = next((each for each in _CLASSES.values() if model_type in each.model_types.split()), None)
    else:
        found = _class_by_vocabulary(vocabulary)
    if found is None:
        raise TokenmillError(
            f"{path} does not say how a text is split into words, and no config beside it names one of "
            f"{', '.join(_CLASSES)}. Write a tokenizer.json with transformers' save_pretrained()."
        )
    return found


def _add_tokens(library: Any, folder: Path, configs: Configs) -> None:
    """No file has given these tokens their ids yet, so the order is that of `transformers`."""
    roles = dict.fromkeys([*(f"{role}_token" for role in _ROLES), *configs.named_tokens])
    named = [role for role in roles if role in configs.named_tokens]
    special = [*(configs.named_tokens[role] for role in named), *configs.extra_tokens]
    tokens = [added_token(entry["content"], entry) for entry in configs.added_tokens]
    if "added_tokens_decoder" not in configs.tokenizer:
        ids = read_json(folder / ADDED_TOKENS)
        tokens = [
            added_token(text, {"special": text in special}) for text in sorted(ids, key=ids.__getitem__)
        ]
        written = configs.tokenizer | configs.token_map
    else:
        written = configs.tokenizer
    with_flags = {each["content"]: each for role in named if isinstance(each := written.get(role), dict)}
    listed = {token.content for token in tokens}
    tokens += [
        added_token(text, with_flags.get(text, {}) | {"special": True})
        for text in special
        if text not in listed
    ]
    library.add_tokens(tokens)


def _framing(library: Any, configs: Configs, is_roberta: bool) -> Any:
    """The step that puts markers around a text."""
    config = configs.tokenizer
    if is_roberta and config.keys().isdisjoint(["add_bos_token", "add_eos_token"]):
        roles = ["cls", "sep"]
    else:
        roles = [role if config.get(f"add_{role}_token") else "" for role in ("bos", "eos")]
    texts = [configs.named_tokens.get(f"{role}_token") for role in roles]
    ids = {name: library.token_to_id(text) for name, text in zip(["first", "last"], texts) if text}
    single = [name for name in ("first", "$A", "last") if name in ids or name == "$A"]
    return processors.TemplateProcessing(single=single, special_tokens=list(ids.items()))


def as_tokenizer_json(path: Path, configs: Configs) -> bytes:
    """`configs` gains the names of the tokens that the class has by default."""
    if not path.with_name(MERGES).is_file():
        raise TokenmillError(f"{path} has no {MERGES} beside it. Add that, or give a tokenizer.json.")
    library: Any = tokenizers.Tokenizer(
        tokenizers.models.BPE.from_file(str(path), str(path.with_name(MERGES)))
    )
    kind = _class_of(path, configs, library.get_vocab())
    library.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(configs.tokenizer.get("add_prefix_space")), use_regex=not kind.rule
    )
    if kind.rule:
        split = pre_tokenizers.Split(tokenizers.Regex(RULES[kind.rule]), "isolated")
        library.pre_tokenizer = pre_tokenizers.Sequence([split, library.pre_tokenizer])
    if kind.nfc:
        library.normalizer = normalizers.NFC()
    library.decoder = tokenizers.decoders.ByteLevel()
    for role, text in kind.tokens.items():
        if f"{role}_token" not in configs.tokenizer:  # A null there says that it has no such token.
            configs.named_tokens.setdefault(f"{role}_token", text)
    _add_tokens(library, path.parent, configs)
    library.post_processor = _framing(library, configs, kind is _ROBERTA)
    return str(library.to_str()).encode()
