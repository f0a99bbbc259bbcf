"""A dataset's folder in S3 or another object store, and its files, read directly or through the cache."""

import inspect
import mmap
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from typing import IO, Any, TypeVar

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.core.schema import Input, digest
from tokenmill.errors import TokenmillError, UsageError, explain_os_errors
from tokenmill.storage.blob import Blob
from tokenmill.storage.cache import BLOCKS
from tokenmill.storage.disk import private_temporary, unique
from tokenmill.storage.folder import Folder, LocalFolder
from tokenmill.storage.remote.filesystem import S3, answered, call, fetcher, get_object, locate, version
from tokenmill.storage.remote.retry import Transient

T = TypeVar("T")
BLOCK = 4 << 20


class RemoteBlob(Blob):
    def __init__(self, file: Input) -> None:
        self._file, self._key = file, digest(file)
        self.url, self.size, self.version = file.url, file.size, file.version
        self._through_cache = False

    def use_cache(self) -> None:
        self._through_cache = True

    def _download(self, start: int, end: int) -> Iterator[bytes]:
        fetch = fetcher(self._file)
        with explain_os_errors():
            yield from (fetch(at, min(at + 4 * BLOCK, end)) for at in range(start, end, 4 * BLOCK))

    def _cached(self, start: int, end: int, read: Callable[[int], T]) -> T:
        """Pass `read` the descriptor of the cache's copy of a range, which is downloaded if it is absent."""

        def read_if_whole(entry: IO[bytes]) -> T:
            if os.fstat(entry.fileno()).st_size != end - start:  # as after a power cut
                raise FileNotFoundError(entry.name)
            return read(entry.fileno())

        def download(entry: IO[bytes]) -> None:
            entry.writelines(self._download(start, end))

        with explain_os_errors():
            return BLOCKS.find_or_make(f"{self._key}-{start}-{end}", read_if_whole, download)

    def _read_block(self, out: Array, offset: int) -> int:
        """Read no further than the end of the block that holds `offset`, and return the count of bytes."""
        start = offset - offset % BLOCK
        end = min(start + BLOCK, self.size)
        return self._cached(start, end, lambda entry: os.preadv(entry, (out.data,), offset - start))

    def read_into(self, out: Array, offset: int) -> None:
        rest = out.reshape(-1).view(np.uint8)
        if offset + len(rest) > self.size:
            raise self.damaged("it is too short")
        if not self._through_cache:
            for data in self._download(offset, offset + len(rest)):
                rest[: len(data)] = np.frombuffer(data, np.uint8)
                rest = rest[len(data) :]
        while len(rest):
            got = self._read_block(rest, offset)
            rest, offset = rest[got:], offset + got

    def chunks(self, size: int = 4 * BLOCK) -> Iterator[Array]:
        return super().chunks(size)

    def mapped(self) -> Array:
        return _map(self) if self.size else np.empty(0, np.uint8)


@lru_cache(128)
def _map(blob: RemoteBlob) -> Array:
    mapped = blob._cached(0, blob.size, lambda entry: mmap.mmap(entry, 0, access=mmap.ACCESS_READ))
    return np.frombuffer(mapped, np.uint8)


UPLOAD_PART, COPY_PART = 16 << 20, 64 << 20
_PARTS_IN_MEMORY = 4
_MOST_PARTS = 10_000  # S3's limit for one object.
CLAIM_SECONDS = 60.0  # A claim that is older than this was left by a killed process.


def _part_size(size: int, usual: int) -> int:
    return max(usual, -(-size // _MOST_PARTS))


class RemoteFolder(Folder):
    def __init__(self, url: str) -> None:
        if not url.startswith(S3):
            raise UsageError(f"A dataset can be in a local folder or in S3, but not at {url}.")
        super().__init__(url)
        self._listings: dict[str, dict[str, Input]] = {}

    def _call(self, name: str, request: Callable[[Any, str], T]) -> T:
        filesystem, path = locate(url := self.path(name).rstrip("/"))
        return call(url, lambda: request(filesystem, path))

    def read(self, name: str) -> bytes:
        return self._call(name, get_object)

    def _objects(self, directory: str) -> dict[str, dict[str, Any]]:
        """What the store says of each object directly inside, by base name."""

        def list_directory(store: Any, path: str) -> dict[str, dict[str, Any]]:
            # Not `ls`, which goes on to list the parent, perhaps a whole bucket, of an empty directory.
            bucket, _, prefix = f"{path}/".partition("/")
            found = {}
            after: dict[str, str] = {}
            while True:
                page = store.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/", **after)
                for entry in page.get("Contents", []):
                    if name := entry["Key"].removeprefix(prefix):
                        found[name] = entry
                if not page.get("IsTruncated"):
                    return found
                after = {"ContinuationToken": page["NextContinuationToken"]}

        return self._call(directory, list_directory)

    def _list(self, directory: str) -> dict[str, Input]:
        found = {
            name: Input(self.path(f"{directory}/{name}".lstrip("/")), entry["Size"], version(entry))
            for name, entry in self._objects(directory).items()
        }
        self._listings[directory] = found
        return found

    def sizes(self, directory: str) -> dict[str, int]:
        return {name: file.size for name, file in self._list(directory).items()}

    def blob(self, name: str) -> RemoteBlob:
        """One listing serves all the files of a directory."""
        directory, _, base = self.elsewhere.get(name, name).rpartition("/")
        if file := self._listings.get(directory, {}).get(base) or self._list(directory).get(base):
            return RemoteBlob(file)
        raise FileNotFoundError(2, "No such file", self.path(name))

    def _store(self, name: str, size: int, send: Callable[[Any, str], object]) -> None:
        def send_and_confirm(store: Any, path: str) -> None:
            send(store, path)
            try:
                arrived = store.info(path)["size"]
            except FileNotFoundError:
                arrived = 0 if size else -1
            if arrived != size:
                raise Transient(f"{max(arrived, 0):,} of {size:,} bytes arrived")

        self._listings.clear()
        self._call(name, send_and_confirm)

    def write(self, name: str, data: bytes) -> None:
        self._store(name, len(data), lambda store, path: store.pipe_file(path, data))

    def create(self, name: str, data: bytes) -> bool:
        """Some stores ignore create-if-absent. Creating a claim twice shows that, and then the claims decide."""
        claim = f"{name}.claim-{unique()}"
        try:
            self._put_if_absent(claim, b"")
            overwrites = self._put_if_absent(claim, b"")
            if overwrites and not (self._outlasts_rivals(claim) and self.find(name) is None):
                return False
            return (
                self._put_if_absent(name, data) or self.find(name) == data
            )  # A retry may find its own file.
        finally:
            with suppress(OSError, TokenmillError):  # One that stays behind expires.
                self._delete(claim)

    def _outlasts_rivals(self, claim: str) -> bool:
        """Whether a listing shows this claim alone. All give way to the lowest, so that one of them gets through."""
        directory, _, mine = claim.rpartition("/")
        prefix, deadline = mine.rpartition("-")[0], time.monotonic() + CLAIM_SECONDS / 6
        while time.monotonic() < deadline:
            made = {
                name: entry["LastModified"].timestamp() for name, entry in self._objects(directory).items()
            }
            if mine not in made:
                return False
            claims = [
                name for name in made if name.startswith(prefix) and made[mine] - made[name] < CLAIM_SECONDS
            ]
            if claims == [mine] or min(claims) != mine:
                return claims == [mine]
            time.sleep(0.1)
        return False

    def _put_if_absent(self, name: str, data: bytes) -> bool:
        def put_if_absent(store: Any, path: str) -> bool:
            # An older s3fs ignores `mode` and overwrites, which would let two builds hold one lease.
            if "mode" not in inspect.signature(store.pipe_file).parameters:
                raise UsageError(f"Writing to {self.url} needs s3fs 2024.12 or later. Upgrade it.")
            try:
                store.pipe_file(path, data, mode="create")
            except OSError as error:  # s3fs knows this refusal only in Amazon's wording
                status = answered(error)[0]
                if status == 412:
                    return False
                if status != 501:
                    raise
                store.pipe_file(path, data)  # The store says that it has no conditional writes.
            return True

        return self._call(name, put_if_absent)

    def _delete(self, name: str) -> None:
        self._call(name, lambda store, path: store.rm_file(path))

    def _drafts(self) -> str:
        return os.path.join(private_temporary(), digest(self.url))

    def draft(self, name: str) -> str:
        return LocalFolder(self._drafts()).draft(name)

    def commit(self, draft: str, name: str) -> None:
        try:
            size = os.path.getsize(draft)
            limits = {"chunksize": _part_size(size, UPLOAD_PART), "max_concurrency": _PARTS_IN_MEMORY}
            self._store(name, size, lambda store, path: store.put_file(draft, path, **limits))
        finally:
            os.unlink(draft)

    def move(self, source: str, target: str) -> None:
        size, origin = self._call(source, lambda store, path: (store.info(path)["size"], path))
        self._store(target, size, lambda store, path: self._copy(store, origin, path, size))
        self._delete(source)

    def _copy(self, store: Any, origin: str, path: str, size: int) -> None:
        """The store copies the parts side by side. s3fs's `cp_file` would ask for one after another."""
        bucket, _, key = path.partition("/")
        source = {"Bucket": bucket, "Key": origin.partition("/")[2]}
        request = partial(store.call_s3, Bucket=bucket, Key=key)
        step = _part_size(size, COPY_PART)
        if size <= step:
            request("copy_object", CopySource=source)
            return
        request = partial(request, UploadId=request("create_multipart_upload")["UploadId"])
        parts = [{"PartNumber": number + 1} for number in range(-(-size // step))]

        def copy_part(part: dict[str, Any]) -> None:
            start = (part["PartNumber"] - 1) * step
            span = f"bytes={start}-{min(start + step, size) - 1}"
            copy = partial(request, "upload_part_copy", CopySource=source, CopySourceRange=span, **part)
            part["ETag"] = call(f"s3://{path}", copy)["CopyPartResult"]["ETag"]

        try:
            self.each(copy_part, parts)
            request("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except BaseException:
            with suppress(Exception):  # Parts that stay behind are hidden, and are charged for.
                request("abort_multipart_upload")
            raise

    def remove(self, name: str) -> None:
        def remove_all(store: Any, path: str) -> None:
            self.each(store.rm_file, store.find(path))  # `rm` would read the name as a glob

        self._listings.clear()
        shutil.rmtree(os.path.join(self._drafts(), name), ignore_errors=True)  # what killed workers left
        with suppress(FileNotFoundError):
            self._call(name, remove_all)

    def each(self, act: Callable[[T], object], items: Iterable[T]) -> None:
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(act, items))
