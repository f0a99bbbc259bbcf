"""The vocabularies that their makers ship in llama-models, mistral-common and qwen-agent."""

import base64
import json
from importlib.util import find_spec
from pathlib import Path


def _shipped(package: str, file: str) -> Path:
    """The package is not imported, since it is installed without its dependencies."""
    return Path(find_spec(package).submodule_search_locations[0], file)


def llama3() -> Path:
    return _shipped("llama_models", "llama3/tokenizer.model")


def llama4() -> Path:
    return _shipped("llama_models", "llama4/tokenizer.model")


def tekken() -> Path:
    return _shipped("mistral_common", "data/tekken_240911.json")


def mistral(version: str = "tokenizer.model.v1") -> Path:
    return _shipped("mistral_common", f"data/{version}")


def qwen() -> Path:
    return _shipped("qwen_agent", "utils/qwen.tiktoken")


def llama3_json(folder: Path) -> Path:
    """Write Llama 3 as the Hub has it: a tokenizer.json that lists every way to merge each token."""
    from llama_models.llama3.tokenizer import Tokenizer
    from tokenizers import Regex, decoders, models, pre_tokenizers, processors
    from tokenizers import Tokenizer as Library

    path = folder / "tokenizer.json"
    if path.exists():
        return path
    own = Tokenizer(llama3())
    spelling = {byte: 256 + place for place, byte in enumerate([*range(33), *range(127, 161), 173])}
    ranks = {
        base64.b64decode(token).decode("latin-1").translate(spelling): int(rank)
        for token, rank in map(bytes.split, llama3().read_bytes().splitlines())
    }
    merges = []
    for token in ranks:
        halves = [(token[:cut], token[cut:]) for cut in range(1, len(token))]
        known = [(left, right) for left, right in halves if left in ranks and right in ranks]
        merges += sorted(known, key=lambda pair: ranks[pair[0]])
    library = Library(models.BPE(ranks, merges, ignore_merges=True))
    library.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(own.pat_str), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    library.decoder = decoders.ByteLevel()
    library.add_special_tokens(list(own.special_tokens))
    bos, eos = "<|begin_of_text|>", "<|end_of_text|>"
    library.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, own.bos_id)])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": bos, "eos_token": eos}))
    library.save(str(path))
    return path
