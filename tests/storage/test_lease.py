import errno
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenmill.core.schema import dump
from tokenmill.errors import TokenmillError
from tokenmill.storage import lease, open_folder
from tokenmill.storage.lease import Holder, Lease, current_holder


@pytest.fixture
def folder(tmp_path):
    return open_folder(tmp_path)


def refuse(*_):
    raise OSError(errno.EPERM, "Operation not permitted")


def hold(folder):
    with Lease(folder) as held:
        held.check()
        return held


@pytest.mark.parametrize("link", [os.link, refuse])
def test_one_holder_at_a_time(folder, monkeypatch, link):
    monkeypatch.setattr(os, "link", link)
    start = threading.Barrier(6)

    def count(_):
        start.wait()
        with Lease(folder):
            folder.write("count", (folder.find("count") or b"") + b".")

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(count, range(6)))
    assert folder.read("count") == b"......"
    assert current_holder(folder) is None


def test_a_failure_reaches_the_waiter_but_not_a_later_build(folder, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr(logging.getLogger(lease.__name__), "warning", lambda *_: waiting.set())
    with ThreadPoolExecutor(1) as threads:
        with pytest.raises(TokenmillError), Lease(folder):
            waiter = threads.submit(hold, folder)
            waiting.wait()
            raise TokenmillError("line 7 is bad")
        with pytest.raises(TokenmillError, match="failed: line 7 is bad"):
            waiter.result()
    assert not hold(folder).waited


def test_the_loser_of_a_race_says_what_it_waits_for(folder, monkeypatch, caplog):
    monkeypatch.setattr(lease, "EXPIRY", 0.5)
    create = type(folder).create

    def beaten_to_it(self, name, data):
        monkeypatch.setattr(type(folder), "create", create)
        create(self, name, dump(Holder("winner", "node7", 42)))
        return create(self, name, data)

    monkeypatch.setattr(type(folder), "create", beaten_to_it)
    hold(folder)
    assert caplog.text.count("Waiting for process 42 on node7") == 1


@pytest.mark.parametrize("left", [dump(Holder("elsewhere")), b"", b"\xff{"])
def test_a_silent_holder_runs_out_and_has_no_result_to_take(folder, monkeypatch, left):
    monkeypatch.setattr(lease, "EXPIRY", 0.05)
    folder.write(".tokenmill/lease/4", left)
    assert not hold(folder).waited
    assert folder.sizes(".tokenmill/lease") == {}


def test_a_holder_that_was_replaced_finds_out_and_spares_its_successor(folder):
    with pytest.raises(TokenmillError, match="another took over"), Lease(folder) as held:
        folder.write(".tokenmill/lease/1", dump(Holder("successor")))
        held.check()
    assert current_holder(folder).id == "successor"


def test_a_lease_that_could_not_be_removed_does_not_block_its_own_process(folder, monkeypatch):
    with monkeypatch.context() as patch, Lease(folder):
        patch.setattr(os, "unlink", refuse)
    assert current_holder(folder).alive() is False
