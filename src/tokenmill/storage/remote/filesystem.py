"""S3, and any other store that fsspec reaches. Credentials are found as that store's library finds them."""

import errno
import glob
import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import fsspec

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.schema import Input
from tokenmill.storage.remote.retry import Fetch, Transient, changed, persist
from tokenmill.storage.secrets import reveal, scrub
from tokenmill.storage.sources import Listing

T = TypeVar("T")
_S3 = ("s3://", "s3a://")
_VERSION_KEYS = ("ETag", "etag", "generation", "CRC", "mtime", "LastModified", "last_modified", "created")
_PASSING_FAULTS = ("Connection", "Timeout", "Payload", "Incomplete", "Streaming", "HTTPClient")


@lru_cache(8)
def _s3(pid: int, *settings: object) -> Any:
    """One for each process, since its event loop does not survive a fork, and for each account."""
    try:
        return fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True)
    except ImportError:
        raise UsageError("S3 needs the s3 extra. In tokenmill's source folder: pip install '.[s3]'") from None


def locate(url: str) -> tuple[Any, str]:
    if url.startswith(_S3):
        account = map(os.environ.get, ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_PROFILE"))
        return _s3(os.getpid(), *account), url.partition("://")[2].rstrip("/")
    try:
        return tuple(fsspec.core.url_to_fs(reveal(url)))
    except (ImportError, ValueError, OSError) as error:
        raise UsageError(f"{url} cannot be opened: {scrub(str(error))}") from None


def call(url: str, request: Callable[[], T]) -> T:
    """Retry what may pass, and name the object in what will not. Absence and presence pass through."""

    def attempt() -> T:
        try:
            return request()
        except (TokenmillError, Transient):
            raise
        except (FileNotFoundError, FileExistsError) as error:
            number = errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EEXIST
            raise OSError(number, os.strerror(number), url) from None
        except Exception as error:  # each store's library has errors of its own
            answer = getattr(error.__cause__ or error, "response", None)
            answer = answer if isinstance(answer, dict) else {}
            status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode") or 0
            # The code and not the message, which can quote a key or a signature.
            cause = (
                f"the server answered {status} {answer['Error'].get('Code')}"
                if status
                else scrub(repr(error))
            )
            if (
                status in (408, 409, 429)
                or status >= 500
                or any(w in type(error).__name__ for w in _PASSING_FAULTS)
            ):
                raise Transient(cause) from None
            if status in (412, 416):
                raise changed(url) from None
            raise TokenmillError(f"{url}: {cause}. Check the URL, and your credentials for it.") from None

    return persist(url, attempt)


def version(info: dict[str, Any]) -> str:
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key) is not None), "")


def list_files(url: str) -> Listing:
    filesystem, path = locate(url)
    how, find = ("glob", filesystem.glob) if glob.has_magic(path) else ("folder", filesystem.find)
    found = call(url, lambda: find(path, detail=True))
    # The URL's own spelling is kept around each name: a host before it, or an outer archive after it.
    inner, chain, outer = url.partition("::")
    before = inner.rstrip("/").removesuffix(path.strip("/")) if path.strip("/") else inner.rstrip("/") + "/"
    files = [
        Input(f"{before}{name.lstrip('/')}{chain}{outer}", info["size"], version(info))
        for name, info in found.items()
        if info["type"] == "file" and not name.endswith("/")
    ]
    return Listing(
        "file" if [file.url for file in files] == [url] else how,
        url.rstrip("/") if how == "folder" else before,
        files,
    )


def fetcher(file: Input) -> Fetch:
    def request(start: int, end: int) -> bytes:
        filesystem, path = locate(file.url)
        if file.url.startswith(_S3):
            # With its size given, opening makes no request; and S3 itself refuses any other version.
            with filesystem.open(path, "rb", size=file.size, cache_type="none") as stream:
                stream.read_kw = stream.req_kw = {**stream.req_kw, "IfMatch": file.version}
                stream.seek(start)
                data = stream.read(end - start)
        else:
            data = filesystem.cat_file(path, start=start, end=end)
            if version(filesystem.info(path)) not in (file.version, ""):
                raise changed(file.url)
        if len(data) != end - start:
            raise Transient(f"{len(data):,} bytes came, not {end - start:,}")
        return bytes(data)

    return lambda start, end: call(file.url, lambda: request(start, end))
