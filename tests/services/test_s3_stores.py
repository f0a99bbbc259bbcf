"""Large objects in S3, and buckets and stores that differ from the usual one."""

import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from read_back import documents
from sample_data import texts, write_jsonl

import tokenmill as tm
from tokenmill.errors import TokenmillError
from tokenmill.storage import lease, open_folder
from tokenmill.storage.remote import filesystem
from tokenmill.storage.remote import folder as remote_folder

ONE = {"tokenizer": "bytes", "workers": 1}
PART = 5 << 20  # The smallest that S3 allows.
TEXTS = texts(20, 0)


@pytest.fixture
def corpus(tmp_path):
    write_jsonl(tmp_path / "corpus/0.jsonl", TEXTS)
    return tmp_path / "corpus"


@pytest.fixture
def new_client():
    """A process keeps its client, and some tests change what it is made from."""
    filesystem._s3.cache_clear()
    yield
    filesystem._s3.cache_clear()


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(remote_folder, "UPLOAD_PART", PART)
    monkeypatch.setattr(remote_folder, "COPY_PART", PART)


def commit(folder, name, data):
    with open(draft := folder.draft(name), "wb") as file:
        file.write(data)
    folder.commit(draft, name)


def unfinished_uploads(s3):
    return s3.client.list_multipart_uploads(Bucket=s3.name).get("Uploads", [])


def test_a_requester_pays_bucket(s3, new_client, corpus, monkeypatch):
    url = s3.upload(corpus, "in")
    s3.fault = lambda request: "HTTP_X_AMZ_REQUEST_PAYER" not in request.environ and (403, "AccessDenied")
    with pytest.raises(TokenmillError, match="requester_pays"):
        tm.build(url, f"{s3.url}/out", **ONE)
    filesystem._s3.cache_clear()
    # fsspec read the variable when it was imported here, and reads it again in the process that builds.
    monkeypatch.setenv("FSSPEC_S3", '{"requester_pays": true}')
    monkeypatch.setitem(fsspec.config.conf, "s3", {"requester_pays": True})
    assert documents(tm.build(url, f"{s3.url}/out", **ONE)) == TEXTS


def test_a_public_bucket_needs_no_credentials(s3, new_client, corpus, tmp_path, monkeypatch):
    s3.client.put_object(
        Bucket=s3.name, Key="in/0.jsonl", Body=(corpus / "0.jsonl").read_bytes(), ACL="public-read"
    )
    private = s3.put("private.jsonl", b'{"text": "a"}')
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert documents(tm.build(f"{s3.url}/in", tmp_path / "out", **ONE)) == TEXTS
    with pytest.raises(TokenmillError, match="no AWS credentials"):
        tm.build(private, tmp_path / "other", **ONE)


@pytest.mark.parametrize("spoil", [lambda body: body[: len(body) // 2], lambda body: body[::-1]])
def test_a_body_that_fails_its_checksum_is_fetched_again(s3, caplog, spoil):
    data, spoilers = os.urandom(1000), [spoil]
    s3.put("file", data)
    s3.fault = lambda request: setattr(request, "spoil", spoilers.pop() if spoilers else None)
    assert open_folder(s3.url).read("file") == data
    assert "FlexibleChecksumError" in caplog.text


def test_a_large_shard_is_uploaded_and_published_in_parts(s3, small_parts):
    folder, data = open_folder(s3.url), os.urandom(2 * PART + 7)
    all_copying, failures = threading.Barrier(3, timeout=60), [(400, "BadDigest")]

    def watch(request):
        if request.method == "COPY":
            all_copying.wait()  # It breaks if one part waits for another.
        elif request.query.get("partNumber") == "3" and failures:
            return failures.pop()

    s3.fault = watch
    commit(folder, "staged", data)
    folder.move("staged", "a shard+")
    assert not failures and not all_copying.broken
    assert s3.requests.count(("COPY", "a shard+")) == 3
    assert folder.sizes("") == {"a shard+": len(data)} and folder.read("a shard+") == data
    assert not unfinished_uploads(s3)


def test_a_refused_part_leaves_no_object_and_no_parts(s3, small_parts):
    folder, data = open_folder(s3.url), bytes(2 * PART + 7)
    s3.put("staged", data)
    s3.fault = lambda request: request.query.get("partNumber") == "3" and (403, "AccessDenied")
    with pytest.raises(TokenmillError, match="403"):
        commit(folder, "uploaded", data)
    with pytest.raises(TokenmillError, match="403"):
        folder.move("staged", "copied")
    assert list(folder.sizes("")) == ["staged"] and not unfinished_uploads(s3)


def test_an_upload_holds_only_a_few_parts_in_memory(s3, monkeypatch):
    folder, size = open_folder(s3.url), 1 << 30
    store, _ = filesystem.locate(s3.url)

    async def discard(method, *_, **request):  # The server would keep the parts in this same process.
        return {"UploadId": "1", "ETag": "1", "ContentLength": size}

    monkeypatch.setattr(store, "_call_s3", discard)
    with open(draft := folder.draft("shard"), "wb") as file:
        file.truncate(size)
    tracemalloc.start()
    try:
        folder.commit(draft, "shard")
        assert remote_folder.UPLOAD_PART < tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def ignore_the_condition(request):
    request.environ.pop("HTTP_IF_NONE_MATCH", None)


def refuse_the_condition(request):
    return "HTTP_IF_NONE_MATCH" in request.environ and (501, "NotImplemented")


@pytest.mark.parametrize("store", [ignore_the_condition, refuse_the_condition])
def test_one_creator_wins_in_a_store_without_conditional_writes(s3, store):
    s3.fault, start = store, threading.Barrier(5)

    def create(number):
        start.wait()
        return open_folder(s3.url).create("lease/0", b"%d" % number)

    with ThreadPoolExecutor(5) as threads:
        won = list(threads.map(create, range(5)))
    folder = open_folder(s3.url)
    assert won.count(True) == 1 and not folder.create("lease/0", b"late")
    assert folder.read("lease/0") == b"%d" % won.index(True) and s3.keys("lease") == ["0"]


@pytest.mark.parametrize("rival", ["0", "z"])
def test_the_claim_of_a_killed_process_expires(s3, monkeypatch, rival):
    s3.fault, folder = ignore_the_condition, open_folder(f"{s3.url}/out")
    s3.put(f"out/.tokenmill/lease/0.claim-{rival}", b"")
    monkeypatch.setattr(remote_folder, "CLAIM_SECONDS", 1.0)
    with lease.Lease(folder) as held:
        held.check()
        assert s3.keys("out") == [".tokenmill/lease/0"]
