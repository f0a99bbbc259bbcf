"""Finding and reading the tokenizer that --tokenizer names, on a disk or on the Hugging Face Hub.

huggingface_hub downloads, locks and stores the files, and says where its cache is. Only the look-up of a pinned
commit is done here: the library's `try_to_load_from_cache` imports an HTTP client, which would slow the start
of every build that needs no network.
"""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from tokenmill.errors import TokenmillError, UsageError, is_library_failure
from tokenmill.tokenizer import configs
from tokenmill.tokenizer.base import KINDS, Tokenizer, class_of


def fetch(repo: str, revision: str, models: Sequence[str], configs: Sequence[str]) -> Path:
    """The path of the first of `models` that the repository has. Its `configs` are fetched beside it."""
    model = next(filter(None, (_file(repo, revision, file) for file in models)), None)
    if model is None:
        raise TokenmillError(
            f"Found none of {', '.join(models)} in {repo} on the Hub. Check the name. If it uses another "
            "format, save it with transformers' save_pretrained() and pass that folder as --tokenizer."
        )
    fetch_beside(repo, model, configs)
    return model


def fetch_beside(repo: str, model: Path, files: Sequence[str]) -> None:
    """Fetch those of some files that the repository has."""
    for file in files:
        # The folder is named after the commit, which keeps the files together if the branch moves.
        _file(repo, model.parent.name, file, optional=True)


def _file(repo: str, revision: str, file: str, optional: bool = False) -> Path | None:
    from huggingface_hub import constants

    cached = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    if re.fullmatch("[0-9a-f]{40}", revision):
        if (path := cached / "snapshots" / revision / file).is_file():
            return path
        if (cached / ".no_exist" / revision / file).exists():
            return None

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repo, file, revision=revision))
    except errors.GatedRepoError as error:
        raise TokenmillError(
            f"Tokenizer {repo} is gated. Accept its terms at https://huggingface.co/{repo}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise TokenmillError(f"{repo} has no revision {revision!r}. Name a branch, tag or commit.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise TokenmillError(
            f"Tokenizer {repo} is neither a local path nor on the Hub. Check the spelling; "
            "if it is private, run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # The HTTP client's own errors share no base with the Hub's.
        # Before version 1 the client has no class of its own for a file that the Hub says is absent.
        unreachable = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not unreachable:
            return None
        if isinstance(cause := error.__cause__, errors.HfHubHTTPError) and cause.response.status_code == 404:
            return None  # A mirror's 404 lacks the header that says what is missing.
        # Only a user who chose to be offline may do without a config: it could name another EOS.
        others = [
            path
            for name in ("*.model", "tekken.json", "vocab.json")
            for path in cached.glob(f"snapshots/*/{name}")
        ]
        if constants.HF_HUB_OFFLINE and (optional or others):
            return None
        raise TokenmillError(
            f"Cannot get {file} of tokenizer {repo} from the Hub ({type(error).__name__}). Check the name "
            "and the network, set HF_HUB_OFFLINE=1 to use a cached copy, or give --tokenizer a folder."
        ) from error


_MODELS = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "tiktoken.model",
    "qwen.tiktoken",
)
_GPT2 = ("openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e")
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?<!\.json)(?<!\.model)(?<!\.tiktoken)(?:@(.+))?")
_RANK_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
_TEKKEN_KEY = re.compile(
    rb'[{,]\s*"token_bytes"\s*:\s*"'
)  # In a tokenizer.json, that could only map to an id.
_Glimpse = Callable[[Tokenizer], object] | None


def resolve(name: str, glimpse: _Glimpse = None, split_rule: str | None = None) -> Tokenizer:
    """Built-in names come first, so that a folder called gpt2 changes nothing; then paths; then the Hub.

    For a BPE tokenizer.json, `glimpse` is called with a quick preview of the result before the slow parse,
    so that an engine can begin loading.
    """
    spellings = {key: kind.spelling for key, kind in KINDS.items() if kind.spelling}
    for key, spelling in spellings.items():
        prefix, colon, _ = spelling.partition(":")
        if name == spelling or (colon and name.startswith(prefix + colon)):
            _refuse_rule(name, split_rule)
            return class_of(key).from_name(name)
    if name == "gpt2":
        return _read(name, fetch(*_GPT2, _MODELS[:1], ["config.json"]), glimpse, split_rule)
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if name and os.path.exists(path):
        return _read(str(path), _model_in(path) if path.is_dir() else path, glimpse, split_rule)
    if match := _HUB_NAME.fullmatch(name):
        model = fetch(match[1], match[2] or "main", [*_MODELS, configs.VOCABULARY], configs.FILES)
        if model.name == configs.VOCABULARY:
            fetch_beside(match[1], model, [configs.MERGES, configs.ADDED_TOKENS])
        # Other templates are saved only beside the default one's file, so most tokenizers need no request.
        if (model.parent / configs.TEMPLATES["default"]).is_file():
            fetch_beside(match[1], model, [configs.TEMPLATES["tool_use"]])
        return _read(name, model, glimpse, split_rule)
    raise TokenmillError(
        f"Tokenizer {name!r} does not exist. Give --tokenizer a Hub name, a folder, a tokenizer.json, "
        f"a tekken.json, a .model, a rank file, gpt2, {' or '.join(spellings.values())}."
    )


def _model_in(folder: Path) -> Path:
    found = [folder / file for file in _MODELS if (folder / file).is_file()][:1]
    found = found or [*folder.glob("*.model")] or [*folder.glob("*.tiktoken")]
    if not found and (folder / configs.MERGES).is_file():
        found = [*folder.glob(configs.VOCABULARY)]
    if len(found) != 1:
        raise TokenmillError(
            f"{folder} has no tokenizer.json, no vocab.json with its merges.txt, and no single .model or "
            ".tiktoken. Name the file itself, or write a tokenizer.json with transformers' save_pretrained()."
        )
    return found[0]


def _refuse_rule(name: str, split_rule: str | None) -> None:
    if split_rule is not None:
        raise UsageError(f"--split-rule is for a rank file, and {name} has its own rule. Leave it out.")


def _by_content(
    name: str, path: Path, beside: configs.Configs, glimpse: _Glimpse, rule: str | None
) -> Tokenizer:
    if path.name == configs.VOCABULARY:
        from tokenmill.tokenizer.vocab_files import as_tokenizer_json

        data = as_tokenizer_json(path, beside)
    else:
        data = path.read_bytes()
    if _RANK_LINE.match(data):
        from tokenmill.tokenizer.ranks import read_ranks

        return read_ranks(name, data, beside, rule)
    _refuse_rule(name, rule)
    if path.suffix != ".json" and not data.startswith(b"{"):
        return class_of("pieces").read(name, data, beside)
    if b'"default_num_special_tokens"' in data and _TEKKEN_KEY.search(data):
        from tokenmill.tokenizer.ranks import read_tekken

        return read_tekken(name, data, beside)
    return class_of("huggingface").read(name, data, beside, glimpse)


def _read(name: str, path: Path, glimpse: _Glimpse, split_rule: str | None) -> Tokenizer:
    try:
        beside = configs.Configs(path.parent)
        tokenizer = _by_content(name, path, beside, glimpse, split_rule)
        beside.warn_of_absent(tokenizer)
        return tokenizer
    except BaseException as error:  # The libraries raise a bare Exception, or panic, on a malformed file.
        if isinstance(error, TokenmillError) or not is_library_failure(error):
            raise
        raise TokenmillError(
            f"Cannot read {path} as a tokenizer ({error}). "
            "--tokenizer needs a whole tokenizer.json, tekken.json, rank file or SentencePiece .model, "
            "or a vocab.json with its merges.txt."
        ) from error
