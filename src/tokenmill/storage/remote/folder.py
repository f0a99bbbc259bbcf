"""A dataset's folder in an object store. An object appears whole or not at all, and moving is copying."""

import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from tokenmill.errors import UsageError
from tokenmill.schema import Input, digest
from tokenmill.storage.folder import Folder, private_temporary
from tokenmill.storage.remote.blob import RemoteBlob
from tokenmill.storage.remote.filesystem import call, locate, version
from tokenmill.storage.remote.retry import Transient

T = TypeVar("T")


class RemoteFolder(Folder):
    def __init__(self, url: str) -> None:
        if url.startswith(("hf://", "http://", "https://")):
            raise UsageError(f"A dataset can be in a local folder or in S3, but not at {url}.")
        super().__init__(url)
        self._listings: dict[str, dict[str, Input]] = {}

    def _call(self, name: str, request: Callable[[Any, str], T]) -> T:
        filesystem, path = locate(url := self.path(name).rstrip("/"))
        return call(url, lambda: request(filesystem, path))

    def read(self, name: str) -> bytes:
        return self._call(name, lambda store, path: store.cat_file(path, start=None, end=None))

    def _list(self, directory: str) -> dict[str, Input]:
        def list_directory(store: Any, path: str) -> dict[str, Input]:
            entries = [(info["name"].rpartition("/"), info) for info in store.ls(path, detail=True)]
            return {
                name: Input(self.path(f"{directory}/{name}".lstrip("/")), info["size"], version(info))
                for (parent, _, name), info in entries
                if info["type"] == "file" and name and parent.strip("/") == path.strip("/")
            }

        try:
            found = self._call(directory, list_directory)
        except FileNotFoundError:
            found = {}
        self._listings[directory] = found
        return found

    def sizes(self, directory: str) -> dict[str, int]:
        return {name: file.size for name, file in self._list(directory).items()}

    def blob(self, name: str) -> RemoteBlob:
        """One listing serves all the files of a directory."""
        directory, _, base = name.rpartition("/")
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
        try:
            self._call(name, lambda store, path: store.pipe_file(path, data, mode="create"))
        except FileExistsError:
            return self.find(name) == data  # a retry finds what the first try wrote
        return True

    def _drafts(self) -> str:
        return os.path.join(private_temporary(), digest(self.url))

    def draft(self, name: str) -> str:
        os.makedirs(os.path.dirname(path := os.path.join(self._drafts(), name)), exist_ok=True)
        return path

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
