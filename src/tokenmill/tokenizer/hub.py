"""Fetches a tokenizer's files from the Hugging Face Hub into the cache of `huggingface_hub`.

The library downloads, locks and stores the files, and says where its cache is. Only the look-up of a pinned
commit is done here: the library's `try_to_load_from_cache` imports an HTTP client, which would slow the start
of every build that needs no network.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from tokenmill.errors import TokenmillError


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
