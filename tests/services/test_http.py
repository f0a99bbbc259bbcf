"""Reading files from a web server, with requests counted there."""

import base64
import gzip
import json

import pytest
import requests
from read_back import documents
from run_command import run
from sample_data import texts
from stand_in_hub import Hub

import tokenmill as tm
from tokenmill.storage import secrets
from tokenmill.storage.remote import retry, web

TEXTS = texts(3000)
DATA = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.001)
    monkeypatch.setattr(retry, "OUTAGE", 0)
    monkeypatch.setattr(secrets, "_typed", {})
    with Hub() as server:
        server.web |= {"a.jsonl": DATA, "a.jsonl.gz": gzip.compress(DATA), "empty.jsonl": b""}
        yield server


def build(out, *urls):
    return run("build", *urls, "-o", out, "--tokenizer", "bytes", "--workers", 1, "--piece-size", "128KiB")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("fault", [429, 503, "drop", "short", "whole"])
@pytest.mark.parametrize("after", [0, 1])
def test_a_passing_fault_leaves_the_output_complete(server, tmp_path, name, fault, after):
    server.fail("web", fault, times=2, after=after)
    done = build(tmp_path, f"{server.url}/web/{name}", f"{server.url}/web/empty.jsonl")
    assert done.returncode == 0, done.stderr
    assert documents(tm.open(tmp_path)) == TEXTS


def test_a_server_without_ranges_is_not_asked_for_each_piece(server, tmp_path):
    server.fail("web", "whole", times=1000)
    assert build(tmp_path, f"{server.url}/web/a.jsonl").returncode == 0
    assert documents(tm.open(tmp_path)) == TEXTS
    assert server.count("web") <= 3


@pytest.mark.parametrize(("status", "requests"), [(401, 1), (403, 1), (404, 1), (429, retry.ATTEMPTS)])
def test_a_lasting_fault_names_the_file_without_its_secrets(server, tmp_path, status, requests):
    server.fail("web", status, times=1000)
    done = build(tmp_path, server.url.replace("//", "//me:hunter2@") + "/web/a.jsonl?sig=hunter3")
    assert done.returncode == 1 and "hunter" not in done.stderr
    assert f"{server.url}/web/a.jsonl: the server answered {status}" in done.stderr
    assert server.count("web") == requests


@pytest.mark.parametrize("after", [1, 3])
def test_a_file_that_changes_stops_the_build(server, tmp_path, after):
    server.fail("web", lambda: server.web.update({"a.jsonl": DATA.replace(b"doc", b"new")}), after=after)
    done = build(tmp_path, f"{server.url}/web/a.jsonl")
    assert done.returncode == 1 and "has changed" in done.stderr
    assert not (tmp_path / "tokenmill.json").exists()


@pytest.mark.parametrize("password", ["hunter2", "a@hunter2"])
def test_secrets_reach_the_server_and_nothing_else(server, tmp_path, password):
    url = server.url.replace("//", f"//me:{password}@") + "/web/a.jsonl?sig=hunter3"
    server.fail("web", "drop", after=1)
    done = build(tmp_path, url)
    assert documents(tm.open(tmp_path)) == TEXTS
    basic = f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}"
    assert {(r.headers["authorization"], r.query) for r in server.requests} == {(basic, "sig=hunter3")}
    assert "hunter" not in done.stdout + done.stderr
    assert not any(b"hunter" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    server.requests.clear()
    assert build(tmp_path, url.replace("hunter3", "renewed")).returncode == 0
    assert server.count("web") == 1


def test_a_host_that_logs_everything_sees_its_own_urls_and_none_of_our_secrets(server, caplog):
    caplog.set_level("DEBUG")
    server.fail("web", 503)
    (file,) = web.list_files(secrets.hide(f"{server.url}/web/a.jsonl?sig=hunter3", set())).files
    assert web.fetcher(file)(0, 9) == DATA[:9] and server.requests[-1].query == "sig=hunter3"
    assert "retry" in caplog.text and "hunter" not in caplog.text
    requests.get(f"{server.url}/web/a.jsonl?from=host", timeout=10)
    assert "from=host" in caplog.text


def test_a_report_shows_no_signed_address(server, tmp_path):
    assert build(tmp_path / "out", f"{server.url}/web/a.jsonl?signature=secret-7f3a").returncode == 0
    tm.write_report(tmp_path / "out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert f"{server.url}/web/a.jsonl:" in page
    assert "secret-7f3a" not in page
