"""moto's S3 server on loopback, behind a layer that records every request and can break any."""

import io
import logging
import os
import threading
from types import SimpleNamespace

import pytest


class Bucket:
    """`fault(request)` may return an error's (status, code), or change the request's `body` or `environ`.

    It may also set the request's `spoil` to a function that changes the body of the answer.
    """

    SECRET = "very-secret-key"

    def __init__(self):
        self.name = f"b{os.urandom(6).hex()}"
        self.url, self.requests, self.fault = f"s3://{self.name}", [], lambda request: None
        self.client = None

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.url}/{key}"

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def keys(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=f"{prefix}/")
        return [
            entry["Key"].removeprefix(f"{prefix}/") for page in pages for entry in page.get("Contents", [])
        ]

    def download(self, prefix, folder):
        for key in self.keys(prefix):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            body = self.client.get_object(Bucket=self.name, Key=f"{prefix}/{key}")["Body"]
            (folder / key).write_bytes(body.read())
        return folder


@pytest.fixture(scope="session")
def s3_server():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "test-key-id",
            "AWS_SECRET_ACCESS_KEY": Bucket.SECRET,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_MAX_ATTEMPTS": "1",  # so that the retries under test are ours
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        import boto3
        from moto.server import create_backend_app
        from werkzeug.serving import make_server
        from werkzeug.wrappers import Request, Response

        moto, atomic, state = create_backend_app("s3"), threading.Lock(), SimpleNamespace(bucket=None)

        def serve(environ, start):
            sent = Request(environ)
            key = sent.path[1:].partition("/")[2]
            method = sent.method if key or sent.method != "GET" else "LIST"
            method = "COPY" if "x-amz-copy-source" in sent.headers else method
            request = SimpleNamespace(method=method, key=key or sent.args.get("prefix", ""), spoil=None)
            request.body, request.environ, request.query = sent.get_data(), environ, sent.args
            state.bucket.requests.append((method, request.key))
            if error := state.bucket.fault(request):
                text = f"<Error><Code>{error[1]}</Code><Message>{Bucket.SECRET}</Message></Error>"
                return Response(text, error[0])(environ, start)
            environ.update({"wsgi.input": io.BytesIO(request.body), "CONTENT_LENGTH": str(len(request.body))})
            with atomic:  # S3's conditional writes are, and moto's are not
                if not request.spoil:
                    return list(moto(environ, start))
                answer = Response.from_app(moto, environ, buffered=True)
            answer.set_data(request.spoil(answer.get_data()))
            return answer(environ, start)

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, serve, threaded=True)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
        state.client = boto3.client("s3")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield state
        server.shutdown()


@pytest.fixture
def s3(s3_server, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tokenmill.storage.remote.retry.FIRST_WAIT", 0.001)
    bucket = s3_server.bucket = Bucket()
    bucket.client = s3_server.client
    bucket.client.create_bucket(Bucket=bucket.name)
    return bucket
