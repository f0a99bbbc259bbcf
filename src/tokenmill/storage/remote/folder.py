"""A dataset's folder in an object store. An object appears whole or not at all, and moving is copying."""

import inspect
import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from tokenmill.core.schema import Input, digest
from tokenmill.errors import UsageError
from tokenmill.storage.folder import Folder, LocalFolder, private_temporary
from tokenmill.storage.remote.blob import RemoteBlob
from tokenmill.storage.remote.filesystem import S3, answered, call, get_object, locate, version
from tokenmill.storage.remote.retry import Transient

T = TypeVar("T")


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

    def _list(self, directory: str) -> dict[str, Input]:
        def list_directory(store: Any, path: str) -> dict[str, Input]:
            # Not `ls`, which goes on to list the parent, perhaps a whole bucket, of an empty directory.
            bucket, _, prefix = f"{path}/".partition("/")
            found: dict[str, Input] = {}
            after: dict[str, str] = {}
            while True:
                page = store.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/", **after)
                for entry in page.get("Contents", []):
                    if name := entry["Key"].removeprefix(prefix):
                        url = self.path(f"{directory}/{name}".lstrip("/"))
                        found[name] = Input(url, entry["Size"], version(entry))
                if not page.get("IsTruncated"):
                    return found
                after = {"ContinuationToken": page["NextContinuationToken"]}

        found = self._call(directory, list_directory)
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
        def put_if_absent(store: Any, path: str) -> bool:
            # An older s3fs ignores `mode` and overwrites, which would let two builds hold one lease.
            if "mode" not in inspect.signature(store.pipe_file).parameters:
                raise UsageError(f"Writing to {self.url} needs s3fs 2024.12 or later. Upgrade it.")
            try:
                store.pipe_file(path, data, mode="create")
            except OSError as error:  # s3fs knows this refusal only in Amazon's wording
                if answered(error)[0] != 412:
                    raise
                return False
            return True

        return self._call(name, put_if_absent) or self.find(name) == data  # A retry may find its own file.

    def _drafts(self) -> str:
        return os.path.join(private_temporary(), digest(self.url))

    def draft(self, name: str) -> str:
        return LocalFolder(self._drafts()).draft(name)

    def commit(self, draft: str, name: str) -> None:
        try:
            self._store(name, os.path.getsize(draft), lambda store, path: store.put_file(draft, path))
        finally:
            os.unlink(draft)

    def move(self, source: str, target: str) -> None:
        size, origin = self._call(source, lambda store, path: (store.info(path)["size"], path))
        self._store(target, size, lambda store, path: store.cp_file(origin, path))
        self._call(source, lambda store, path: store.rm_file(path))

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
