"""Datasets on the Hugging Face Hub: listed once at one commit, and then read from the cache or by ranged requests.

huggingface_hub supplies the endpoint and the user's token. Its HfApi and HfFileSystem are not used: they do
not retry every route after a rate limit, and the latter lists a folder again in every process that
opens a file there.
"""

import glob
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import msgspec
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tokenmill.config.units import plural
from tokenmill.core.schema import Input
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.storage.remote import card, hub_cache, web
from tokenmill.storage.remote.cdn import ResolvedFile
from tokenmill.storage.remote.retry import Fetch, GaveUp, Transient
from tokenmill.storage.sources import Listing

log = logging.getLogger(__name__)
T = TypeVar("T")
_URL = re.compile(r"(hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?)(?:/(.*))?")
_WEBSITE = "https://huggingface.co"
_MISSING = {"EntryNotFound": "path", "RevisionNotFound": "revision"}
_RATE_LIMIT = (
    "The Hub counts the requests of each account, or of each address without one. Run `hf auth login` or set "
    "HF_TOKEN, run fewer tasks at once (--max-running), or fetch the files ahead with `hf download`."
)
_NO_INTERNET = (
    "If this machine has no internet, fetch the files ahead with `hf download`, and set HF_HUB_OFFLINE=1."
)


class _Repository(msgspec.Struct):
    sha: str
    cardData: dict[str, Any] | None = None


def _parse(url: str) -> tuple[str, str, str | None, str]:
    """The URL of the repository, its name, the revision, and the path inside it."""
    if not (match := _URL.fullmatch(url)):
        raise UsageError(f"{url} is not a Hub dataset. Write hf://datasets/OWNER/NAME[@REVISION][/PATH].")
    return match[1], match[2], match[3] and unquote(match[3]), (match[4] or "").strip("/")


def _headers() -> dict[str, str]:
    return build_hf_headers(library_name="tokenmill")


@contextmanager
def _explained(url: str, repository: str) -> Iterator[None]:
    try:
        yield
    except GaveUp as error:
        if error.last.status == 429:
            raise TokenmillError(f"{error} {_RATE_LIMIT}") from None
        if not error.last.outage:
            raise TokenmillError(f"{error} {_NO_INTERNET}") from None
        raise
    except web.Refused as error:
        login = "run `hf auth login` or set HF_TOKEN"
        if error.code == "GatedRepo":
            advice = f"is gated. Accept its terms at {_WEBSITE}/datasets/{repository}, then {login}"
        elif error.code in _MISSING:
            advice = f"has no such {_MISSING[error.code]}. Check the spelling"
        else:
            advice = f"does not exist, or is private or gated. Check the name, and {login}"
        raise TokenmillError(f"{url}: the Hub answered {error.status}. {repository} {advice}.") from None


def _api(what: str, url: str, shape: type[T]) -> tuple[T, str | None]:
    """The answer, and the URL of its next page."""

    def parse(response: web.Response) -> tuple[T, str | None]:
        next_page = response.links.get("next", {}).get("url")
        try:
            return msgspec.json.decode(response.content, type=shape), next_page
        except msgspec.DecodeError as error:
            raise Transient(f"the answer is not what the Hub sends ({error})") from None

    # The token goes to the Hub alone, wherever a link may point.
    return web.get(what, url, _headers() if url.startswith(f"{constants.ENDPOINT}/") else {}, parse)


def _resolve_url(repository: str, commit: str, path: str) -> str:
    return f"{constants.ENDPOINT}/datasets/{repository}/resolve/{commit}/{quote(path)}"


def _start_of(pattern: str) -> str:
    """The folder that holds all that a pattern can match."""
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


class _Snapshot:
    """A repository at one commit. Each of its folders is listed at most once."""

    def __init__(self, root: str, repository: str, revision: str | None) -> None:
        self._root, self._repository = root, repository
        self._api = f"{constants.ENDPOINT}/api/datasets/{repository}"
        at = f"/revision/{quote(revision, safe='')}" if revision else ""
        info = _api(root, self._api + at, _Repository)[0]
        self.commit, self._card_data = info.sha, info.cardData
        self._trees: dict[str, list[card.Entry]] = {}

    def card_data(self) -> dict[str, Any]:
        if self._card_data is not None:
            return self._card_data
        try:
            url = _resolve_url(self._repository, self.commit, "README.md")
            readme = web.get(f"{self._root}/README.md", url, _headers(), lambda response: response.content)
            return card.front_matter(readme)
        except web.Refused as error:
            if error.status != 404:
                raise
            return {}

    def _tree(self, directory: str) -> list[card.Entry]:
        for listed, entries in self._trees.items():
            if not listed or f"{directory}/".startswith(f"{listed}/"):
                return entries
        entries = []
        tree = f"{self._api}/tree/{self.commit}/{quote(directory, safe='')}".rstrip("/")
        url: str | None = f"{tree}?recursive=true"
        try:
            while url:
                page, url = _api(f"{self._root}/{directory}", url, list[card.Entry])
                entries += [entry for entry in page if entry.type == "file"]
        except web.Refused as error:
            if error.status != 404 or entries:
                raise
        self._trees[directory] = entries
        return entries

    def matching(self, pattern: str) -> list[card.Entry]:
        """Only the folder that the pattern begins in is listed."""
        matches = card.matcher(pattern)
        return [entry for entry in self._tree(_start_of(pattern)) if matches(entry.path)]


def list_files(url: str, subset: str | None = None, split: str | None = None) -> Listing:
    root, repository, revision, path = _parse(url)
    if path and (subset or split):
        raise UsageError(f"{url} names files itself. Leave out either the path, or --subset and --hub-split.")
    with _explained(url, repository):
        snapshot: _Snapshot | hub_cache.CachedSnapshot
        if constants.HF_HUB_OFFLINE:
            snapshot = hub_cache.CachedSnapshot(repository, revision, path)
        else:
            snapshot = _Snapshot(root, repository, revision)
        how, beside = "folder", set[str]()

        def matching(pattern: str) -> list[card.Entry]:
            """The folder of a card's pattern is listed anyway, so its other files cost no request."""
            beside.update(entry.path for entry in snapshot.matching(f"{_start_of(pattern)}/**".lstrip("/")))
            return snapshot.matching(pattern)

        if not path:
            card_data = snapshot.card_data()
            card.refuse_script(repository, card_data, snapshot.matching)
            chosen = card.choose(repository, card_data, subset, split, matching)
            by_path = {entry.path: entry for entry in chosen}
            entries, how = list(by_path.values()), "card"
        elif glob.has_magic(path):
            entries, how = snapshot.matching(path), "glob"
        elif not (entries := snapshot.matching(f"{path}/**")):
            entries, how = snapshot.matching(path), "file"
    if not entries:
        raise TokenmillError(f"{url} matches no file on the Hub. Check the path.")
    commit = snapshot.commit
    # Only a warning, since a token budget or one task's share may need none of them.
    if constants.HF_HUB_OFFLINE and (
        missing := [entry.path for entry in entries if not hub_cache.find(repository, commit, entry)]
    ):
        message = "The cache lacks %s of %s, such as %s. The work stops if it comes to one."
        log.warning(message, plural(len(missing), "file"), url, missing[0])
    files = [Input(f"{root}/{entry.path}", entry.size, entry.oid or commit, commit) for entry in entries]
    others = beside - {entry.path for entry in entries}
    return Listing(how, root, files, {f"{root}/{path}": "not_in_split" for path in others})


def fetcher(file: Input) -> Fetch:
    _, repository, _, path = _parse(file.url)
    if copy := hub_cache.find(repository, file.commit, card.Entry("file", path, file.size)):
        return hub_cache.fetcher(file, copy)
    resolved = ResolvedFile(file, _resolve_url(repository, file.commit, path), _headers())
    # The commit pins the content; the ETag differs between the Hub and its CDN.
    ranges = web.Ranges(file, resolved.request, "")

    def fetch(start: int, end: int) -> bytes:
        if constants.HF_HUB_OFFLINE:
            raise hub_cache.absent(file.url, repository, file.commit, path)
        with _explained(file.url, repository):
            return ranges(start, end)

    return fetch
