"""A stand-in for the Hugging Face Hub and its CDN, and a plain web server, on loopback."""

import hashlib
import itertools
import json
import re
import socket
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

import yaml

SIGNATURE = "cdn-signature-7f3a"
_API = re.compile(r"/api/(datasets|models)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.*))?)?")
_RESOLVE = re.compile(r"/(?:(datasets)/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


@dataclass
class Request:
    route: str  # "info", "tree", "resolve", "cdn", "web" or "other"
    method: str
    path: str
    query: str
    headers: dict  # names in lower case
    status: int = 0
    sent: int = 0


@dataclass
class Repository:
    card: dict | None = None
    gated: bool = False
    commits: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)


def _oid(data):
    return hashlib.sha1(data).hexdigest()


class Hub:
    """`rate` is bytes a second for all transfers together. `web` holds the files under `url`/web/.

    Each `resolve` signs a new address. If it named a range, the CDN answers 403 for any other.
    """

    def __init__(self, page=1000, rate=None, cdn=True, token="hf_StandInToken0123456789"):
        self.page, self.rate, self.cdn, self.token = page, rate, cdn, token
        self.repositories, self.web, self.requests = {}, {}, []
        self.peak = 0  # the most transfers at once
        self._blobs, self._trees, self._faults = {}, {}, []
        self._signed = {}  # For each valid signature, the only range that it opens, if any.
        self._serial = itertools.count()
        self._lock, self._active, self._free_at = threading.Lock(), 0, 0.0

    def __enter__(self):
        self._home = tempfile.TemporaryDirectory()
        self._servers = [_Server(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url, self.cdn_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        # To lay over os.environ. The user's own token is out of reach; their cached tokenizers are not.
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": "",
            "HF_TOKEN_PATH": f"{self._home.name}/token",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.shutdown()
            server.server_close()
        self._home.cleanup()

    def add(self, name, files, card=None, branch="main", gated=False, kind="datasets"):
        """Commit exactly these files, and return the commit. `kind` may be "models"."""
        repository = self.repositories.setdefault((kind, name), Repository())
        repository.card, repository.gated = card, gated
        if card is not None:
            files = {"README.md": f"---\n{yaml.safe_dump(card)}---\n".encode(), **files}
        oids = {path: _oid(data) for path, data in sorted(files.items())}
        self._blobs |= {oids[path]: data for path, data in files.items()}
        commit = repository.branches[branch] = _oid(f"{kind}/{name}/{len(repository.commits)}".encode())
        repository.commits[commit] = oids
        return commit

    def fail(self, route, fault, times=1, after=0, headers=None):
        """Spoil requests on a route, once `after` have passed.

        A fault is a status, "drop" (hang up mid-body), "short" (send half of the range), "whole" (ignore
        the range), or a function to call before answering.
        """
        self._faults.append(
            {"route": route, "fault": fault, "times": times, "after": after, "headers": headers or {}}
        )

    def expire(self):
        """End the life of every address that has been signed so far."""
        self._signed.clear()

    def _sign(self, only_range):
        signature = f"{SIGNATURE}-{next(self._serial)}"
        self._signed[signature] = only_range
        return signature

    def _admits(self, query, asked_range):
        signature = parse_qs(query).get("Signature", [""])[0]
        return self._signed.get(signature, "expired") in (None, asked_range)

    def count(self, *routes):
        return sum(request.route in routes for request in self.requests)

    @property
    def sent(self):
        """Bytes of files."""
        return sum(request.sent for request in self.requests if request.route in ("resolve", "cdn", "web"))

    def _fault(self, route):
        with self._lock:
            for planned in self._faults:
                if planned["route"] == route:
                    planned["after"] -= 1
                    if planned["after"] < 0 < planned["times"]:
                        planned["times"] -= 1
                        return planned["fault"], planned["headers"]
        return None, {}

    def _tree(self, oids, commit, directory, recursive):
        if (key := (commit, directory, recursive)) not in self._trees:
            prefix, entries = f"{directory}/".lstrip("/"), {}
            for path, oid in oids.items():
                parts = path.removeprefix(prefix).split("/") if path.startswith(prefix) else []
                for depth in range(1, len(parts) + 1)[: None if recursive else 1]:
                    name, is_file = prefix + "/".join(parts[:depth]), depth == len(parts)
                    kind, size = ("file", len(self._blobs[oid])) if is_file else ("directory", 0)
                    entries[name] = {"type": kind, "path": name, "size": size, "oid": oid}
            self._trees[key] = list(entries.values())
        return self._trees[key]

    def _throttle(self, size):
        if self.rate:
            with self._lock:
                # A little credit, so that oversleeping does not lower the rate.
                self._free_at = until = max(self._free_at, time.monotonic() - 0.005) + size / self.rate
            time.sleep(max(until - time.monotonic(), 0))

    def _transfers(self, change):
        with self._lock:
            self._active += change
            self.peak = max(self.peak, self._active)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        match = _API.fullmatch(url.path) or _RESOLVE.fullmatch(url.path)
        _, top, rest = [*unquote(url.path).split("/", 2), ""][:3]
        route = top if top in ("cdn", "web") else "other"
        if match:
            route = match[3] if match[3] in ("tree", "resolve") else "info"
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.noted = Request(route, self.command, url.path, url.query, headers)
        hub.requests.append(self.noted)
        self.fault, headers = hub._fault(route)
        if callable(self.fault):
            self.fault()
        if isinstance(self.fault, int):
            self.answer(self.fault, headers)
        elif match:
            self.repository(hub, match[1] or "models", match[2], unquote(match[4] or "main"), match[5] or "")
        elif route == "cdn" and not hub._admits(url.query, self.headers["range"]):
            self.answer(403, {})
        elif route == "cdn":
            self.file(hub._blobs[rest], {"ETag": f'"cdn-{rest}"'})
        elif route == "web" and rest in hub.web:
            self.file(hub.web[rest], {"ETag": f'"{_oid(hub.web[rest])}"'})
        else:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def repository(self, hub, kind, name, revision, path):
        path, route = unquote(path).strip("/"), self.noted.route
        if not (repository := hub.repositories.get((kind, name))):
            return self.answer(
                404 if "authorization" in self.headers else 401, {"X-Error-Code": "RepoNotFound"}
            )
        commit = repository.branches.get(revision, revision)
        if (oids := repository.commits.get(commit)) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        missing = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        if route == "info":
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in oids]}
            info |= {"cardData": repository.card} if repository.card else {}
            return self.answer(200, {}, json.dumps(info).encode())
        if route == "tree":
            query = {key: values[0].lower() for key, values in parse_qs(self.noted.query).items()}
            recursive, start = query.get("recursive") == "true", int(query.get("cursor", 0))
            if not (entries := hub._tree(oids, commit, path, recursive)) and path:
                return self.answer(404, missing)
            end = start + hub.page
            link = f'<{hub.url}{self.noted.path}?recursive={recursive}&cursor={end}>; rel="next"'
            headers = {"Link": link} if end < len(entries) else {}
            return self.answer(200, headers, json.dumps(entries[start:end]).encode())
        # As on the Hub, anyone may list a gated repository and read its card.
        if (
            repository.gated
            and path != "README.md"
            and self.headers["authorization"] != f"Bearer {hub.token}"
        ):
            return self.answer(403 if "authorization" in self.headers else 401, {"X-Error-Code": "GatedRepo"})
        if not (oid := oids.get(path)):
            return self.answer(404, missing)
        data, headers = hub._blobs[oid], {"X-Repo-Commit": commit}
        if not hub.cdn or kind == "models" or path == "README.md":
            return self.file(data, headers | {"ETag": f'"{oid}"'})
        location = f"{hub.cdn_url}/cdn/{oid}?name={quote(path)}&Signature={hub._sign(self.headers['range'])}"
        linked = {"Location": location, "X-Linked-ETag": f'"{oid}"', "X-Linked-Size": len(data)}
        return self.answer(302, headers | linked)

    def file(self, data, headers):
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["range"] or "")
        if not asked or self.fault == "whole":
            return self.answer(200, headers, data, True)
        start, end = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
        if start >= len(data):
            return self.answer(416, {"Content-Range": f"bytes */{len(data)}"})
        if self.fault == "short":
            end = (start + end + 1) // 2
        headers |= {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
        return self.answer(206, headers, memoryview(data)[start:end], True)

    def answer(self, status, headers, body=b"", transfer=False):
        hub, self.noted.status = self.server.hub, status
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        body = b"" if self.command == "HEAD" else body[: len(body) // 2] if self.fault == "drop" else body
        for start in range(0, len(body), 1 << 16):
            part = body[start : start + (1 << 16)]
            if transfer:
                # Counted while held back, since the client may start another as soon as the last byte is out.
                hub._transfers(1)
                hub._throttle(len(part))
                hub._transfers(-1)
            self.noted.sent += len(part)
            self.wfile.write(part)
        if self.fault == "drop":
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)
