"""S3, and any other store that fsspec reaches. Credentials are found as that store's library finds them."""

import errno
import glob
import os
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, TypeVar

import fsspec
from fsspec import asyn

from tokenmill.core.schema import Input
from tokenmill.errors import TokenmillError, UsageError, install_advice
from tokenmill.secrecy import scrub
from tokenmill.storage import Listing
from tokenmill.storage.remote.retry import Fetch, Transient, changed, with_retries
from tokenmill.storage.secrets import reveal

T = TypeVar("T")
S3 = ("s3://", "s3a://")
_VERSION_KEYS = ("ETag", "etag", "generation", "CRC", "mtime", "LastModified", "last_modified", "created")
_PASSING_FAULTS = ("Connection", "Timeout", "Payload", "Incomplete", "Streaming", "HTTPClient", "Checksum")
_PASSING_CODES = ("RequestTimeout", "BadDigest")  # The second is an upload that was damaged on its way.
_CONNECTIONS = 128  # botocore's 10 would make the copies of a publication wait for one another.


def _new_s3(**options: object) -> Any:
    try:
        s3 = fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True, **options)
    except ImportError:
        raise UsageError(f"S3 needs s3fs. {install_advice('s3')}") from None
    s3.config_kwargs = {"max_pool_connections": _CONNECTIONS} | s3.config_kwargs
    # An older s3fs leaves `requester_pays` out of some requests, but adds these to all that take them.
    s3.s3_additional_kwargs = s3.s3_additional_kwargs | s3.req_kw
    return s3


def _lacks_credentials(s3: Any) -> bool:
    """Signing an address needs credentials, and sends nothing to the store."""
    try:
        asyn.sync(s3.loop, s3.connect().generate_presigned_url, "list_buckets")
    except Exception as error:  # Any other fault comes again with the first request, which explains it.
        return type(error).__name__ == "NoCredentialsError"
    return False


@lru_cache(8)
def _s3(pid: int, *settings: object) -> Any:
    """One for each process, since its event loop does not survive a fork, and for each account."""
    s3 = _new_s3()
    return _new_s3(anon=True) if _lacks_credentials(s3) else s3


def _forget_dead_loop() -> None:
    """An older fsspec keeps its event loop across a fork, and waits for ever on a thread that is gone."""
    if (thread := asyn.iothread[0]) and not thread.is_alive():
        asyn.reset_lock()
        asyn.loop[0] = asyn.iothread[0] = None


def locate(url: str) -> tuple[Any, str]:
    _forget_dead_loop()
    if url.startswith(S3):
        account = map(os.environ.get, ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_PROFILE"))
        return _s3(os.getpid(), *account), url.partition("://")[2].rstrip("/")
    try:
        return tuple(fsspec.core.url_to_fs(reveal(url)))
    except (ImportError, ValueError, OSError) as error:
        raise UsageError(f"{url} cannot be opened: {scrub(str(error))}") from None


def answered(error: BaseException) -> tuple[int, str]:
    """The HTTP status and S3's code, from the botocore error that s3fs wraps."""
    answer = getattr(error.__cause__ or error, "response", None)
    answer = answer if isinstance(answer, dict) else {}
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode") or 0
    return status, answer.get("Error", {}).get("Code", "")


def get_object(s3: Any, path: str, **conditions: str) -> bytes:
    """Read an object in one request. s3fs's `cat_file` cannot send If-Match, and may ask for the size first."""
    bucket, _, key = path.partition("/")
    body = s3.call_s3("get_object", Bucket=bucket, Key=key, **conditions)["Body"]

    async def read() -> bytes:
        try:
            return await body.read()
        finally:
            body.close()

    return asyn.sync(s3.loop, read)


def _advice(url: str, status: int) -> str:
    if status == 403 and url.startswith(S3):
        if locate(url)[0].anon:
            return "The request carried no AWS credentials, which only a public bucket allows. Set some."
        return (
            "Check the URL, and your credentials for it. "
            """For a requester-pays bucket, set FSSPEC_S3='{"requester_pays": true}'."""
        )
    return "Check the URL, and your credentials for it."


def call(url: str, request: Callable[[], T]) -> T:
    """Make a request, with retries and errors that name the URL. A missing or existing file stays an OSError."""

    def attempt() -> T:
        try:
            return request()
        except (TokenmillError, Transient):
            raise
        except Exception as error:  # each store's library has errors of its own
            status, code = answered(error)
            if code == "NoSuchBucket":  # unlike a missing file, writing will not cure it
                raise TokenmillError(f"{url}: the bucket does not exist. Check the URL.") from None
            if isinstance(error, FileNotFoundError | FileExistsError):
                number = errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EEXIST
                raise OSError(number, os.strerror(number), url) from None
            # The code and not the message, which can quote a key or a signature.
            cause = f"the server answered {status} {code}" if status else scrub(repr(error))
            busy = status in (408, 409, 429) or (status >= 500 and status != 501)
            cut_off = any(word in type(error).__name__ for word in _PASSING_FAULTS)
            if busy or cut_off or code in _PASSING_CODES:
                raise Transient(cause) from None
            if status in (412, 416):
                raise changed(url) from None
            raise TokenmillError(f"{url}: {cause}. {_advice(url, status)}") from None

    return with_retries(url, attempt)


def version(info: dict[str, Any]) -> str:
    found = next((info[key] for key in _VERSION_KEYS if info.get(key) is not None), "")
    # A store may give a time as a number in its listings, and as a date for one file.
    return str(found.timestamp() if isinstance(found, datetime) else found)


def list_files(url: str) -> Listing:
    filesystem, path = locate(url)
    how, find = ("glob", filesystem.glob) if glob.has_magic(path) else ("folder", filesystem.find)
    found = call(url, lambda: find(path, detail=True))
    if how == "glob" and "**" not in path:  # as on a disk, a folder that matches gives its files
        for folder in [name for name, info in found.items() if info["type"] == "directory"]:
            found |= call(url, partial(filesystem.find, folder, detail=True))
    # As on a disk, an earlier output below the input is no part of it.
    outputs = {name.partition("/.tokenmill/")[0] for name in found if "/.tokenmill/" in name}
    skipped = tuple(f"{name}/" for name in outputs if name.strip("/") != path.strip("/"))
    # The URL's own spelling is kept around each name: a host before it, or an outer archive after it.
    inner, chain, outer = url.partition("::")
    root = inner.removesuffix("/") if inner.endswith("://") else inner.rstrip("/")
    before = root.removesuffix(path.strip("/")) if path.strip("/") else f"{root}/"
    listed = {
        name: Input(f"{before}{name.lstrip('/')}{chain}{outer}", info["size"], version(info))
        for name, info in found.items()
        if info["type"] == "file" and not name.endswith("/")
    }
    files = [file for name, file in listed.items() if not name.startswith(skipped)]
    left_out = {file.url: "earlier_output" for name, file in listed.items() if name.startswith(skipped)}
    is_one_file = [file.url for file in files] == [url]
    return Listing("file" if is_one_file else how, root if how == "folder" else before, files, left_out)


def fetcher(file: Input) -> Fetch:
    def request(start: int, end: int) -> bytes:
        filesystem, path = locate(file.url)
        if file.url.startswith(S3):
            data = get_object(filesystem, path, Range=f"bytes={start}-{end - 1}", IfMatch=file.version)
        else:
            data = filesystem.cat_file(path, start=start, end=end)
            if version(filesystem.info(path)) not in (file.version, ""):
                raise changed(file.url)
        if len(data) != end - start:
            raise Transient(f"{len(data):,} bytes came, not {end - start:,}")
        return bytes(data)

    def fetch(start: int, end: int) -> bytes:
        # S3 answers an empty range with the whole object.
        return call(file.url, lambda: request(start, end)) if start < end else b""

    return fetch
