"""Files over HTTP, pinned by their ETag or date. The Hub's requests go through here too."""

import logging
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import IO, TypeVar

import httpx2

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.schema import Input
from tokenmill.storage.remote.retry import Transient, changed, persist
from tokenmill.storage.secrets import reveal
from tokenmill.storage.sources import Listing

T = TypeVar("T")
Response = httpx2.Response
_TIMEOUT = 60


class Refused(TokenmillError):
    """An answer that asking again would not change."""

    status = 0
    code = ""  # the Hub's own word for it


@lru_cache(1)
def _client(pid: int) -> httpx2.Client:
    """One for each process, since a connection cannot be shared across a fork."""
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # at INFO it logs signed URLs whole
    return httpx2.Client(follow_redirects=True, timeout=_TIMEOUT)


def _asked_wait(headers: Mapping[str, str]) -> float | None:
    if match := re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("ratelimit", "")):
        return float(match[1])
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after := headers.get("retry-after", "").strip()):
        return float(after)
    with suppress(ValueError):
        return parsedate_to_datetime(after).timestamp() - time.time()
    return None


def get(what: str, url: str, headers: Mapping[str, str], use: Callable[[Response], T]) -> T:
    """`use` reads the body, within the retry. `what` stands for the URL in messages."""

    def attempt() -> T:
        try:
            with _client(os.getpid()).stream("GET", url, headers=headers) as response:
                status = f"the server answered {response.status_code} {response.reason_phrase}".strip()
                if response.status_code in (408, 429) or response.status_code >= 500:
                    raise Transient(status, _asked_wait(response.headers))
                if response.status_code >= 400 and response.status_code != 416:
                    advice = "Check the URL." if response.status_code == 404 else "Check your access to it."
                    error = Refused(f"{what}: {status}. {advice}")
                    error.status, error.code = response.status_code, response.headers.get("x-error-code", "")
                    raise error
                return use(response)
        except (
            httpx2.InvalidURL,
            httpx2.UnsupportedProtocol,
            httpx2.LocalProtocolError,
            httpx2.TooManyRedirects,
        ) as error:
            raise UsageError(f"{what} cannot be requested ({type(error).__name__}). Check the URL.") from None
        except httpx2.RequestError as error:
            raise Transient(f"{type(error).__name__}: {error}".rstrip(".: ")) from None

    return persist(what, attempt)


def _version(response: Response) -> str:
    return response.headers.get("etag") or response.headers.get("last-modified") or ""


def _range(response: Response) -> tuple[int | None, int | None]:
    """Where the body starts, and the size of the whole file, if it says."""
    match = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+)", response.headers.get("content-range", ""))
    return (int(match[1] or 0), int(match[2])) if match else (None, None)


def list_files(url: str) -> Listing:
    def describe(response: Response) -> Input:
        ranges = response.status_code != 200
        size = _range(response)[1] if ranges else response.headers.get("content-length")
        if size is None or response.headers.get("content-type", "").startswith("text/html"):
            raise TokenmillError(
                f"{url} is a web page, or does not say how large it is. Give the URL of the data file itself, "
                "or download it first."
            )
        return Input(url, int(size), _version(response), ranges=ranges)

    # Not HEAD, for which a signed URL is not valid.
    return Listing(
        "file", url, [get(url, reveal(url), {"Range": "bytes=0-0", "Accept-Encoding": "identity"}, describe)]
    )


class Ranges:
    """Fetches ranges of one file. From a server that ignores them, it keeps the file on disk instead."""

    def __init__(self, file: Input, url: str, headers: Mapping[str, str], version: str) -> None:
        self._file, self._url, self._version = file, url, version
        self._headers = {**headers, "Accept-Encoding": "identity"}
        self._whole: IO[bytes] | None = None
        self._first = threading.Lock()
        self._answered = False

    def __call__(self, start: int, end: int) -> bytes:
        with self._first:  # until one answer shows that ranges work, each request may bring the whole file
            if not self._answered:
                data, self._answered = self._fetch(start, end), True
                return data
        return self._fetch(start, end)

    def _fetch(self, start: int, end: int) -> bytes:
        if self._whole:
            return os.pread(self._whole.fileno(), end - start, start)
        headers = self._headers | {"Range": f"bytes={start}-{end - 1}"}
        return get(self._file.url, self._url, headers, lambda response: self._read(response, start, end))

    def _read(self, response: Response, start: int, end: int) -> bytes:
        first, size = _range(response)
        if response.status_code == 416 or size not in (None, self._file.size):
            raise changed(self._file.url)
        if self._version and _version(response) != self._version:
            raise changed(self._file.url)
        if response.status_code == 206:
            data = b"".join(response.iter_raw())
            if (first, len(data)) != (start, end - start):
                raise Transient(
                    f"the server sent {len(data):,} bytes from {first}, not {end - start:,} from {start}"
                )
            return data
        whole = tempfile.TemporaryFile()  # noqa: SIM115
        whole.writelines(response.iter_raw())
        whole.flush()
        if whole.tell() != self._file.size:
            raise Transient(f"the server sent {whole.tell():,} bytes of a file of {self._file.size:,}")
        self._whole = whole
        return os.pread(whole.fileno(), end - start, start)


def fetcher(file: Input) -> Ranges:
    return Ranges(file, reveal(file.url), {}, file.version)
