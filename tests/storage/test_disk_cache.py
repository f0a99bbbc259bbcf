"""The cache on disk: an entry is made once, made again if damaged, and makes way when its section is full."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenmill.storage.cache import INDEXES, CacheSection, cache_directory, cached_index
from tokenmill.storage.disk import atomic_create


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path))


def test_callers_at_the_same_time_make_an_entry_once():
    made = []
    with ThreadPoolExecutor(8) as threads:
        found = threads.map(
            lambda _: cached_index("key", lambda file: made.append(file.write(b"abc"))), range(8)
        )
        assert list(map(bytes, found)) == [b"abc"] * 8
    assert made == [3]


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: b"x" + old[1:]])
def test_a_damaged_entry_is_made_again(tmp_path, damage):
    cached_index("key", lambda file: file.write(b"abc"))
    whole = (entry := tmp_path / "indexes/key").read_bytes()
    entry.write_bytes(damage(whole))
    assert cached_index("key", lambda file: file.write(b"abc")) == b"abc"
    assert entry.read_bytes() == whole


def test_making_an_entry_may_need_others():
    def write(file):  # Among so many, some share its lock.
        file.writelines(cached_index(f"inner{n}", lambda inner: inner.write(b"a")) for n in range(300))

    assert cached_index("outer", write) == b"a" * 300


def test_a_failed_write_leaves_nothing():
    with pytest.raises(ZeroDivisionError):
        cached_index("key", lambda file: file.write(b"abc") / 0)
    assert [name for name in os.listdir(INDEXES.directory) if not name.endswith(".lock")] == []


@pytest.mark.parametrize(("in_use_seconds", "kept"), [(0, "acd"), (float("inf"), "abcd")])
def test_the_least_recently_used_entry_makes_way(tmp_path, in_use_seconds, kept):
    section = CacheSection("small", lambda: 350, in_use_seconds)
    for moment, key in enumerate("abcad"):
        section.find_or_make(key, lambda file: file.read(), lambda file: file.write(bytes(100)))
        os.utime(tmp_path / "small" / key, (moment, moment))
    assert "".join(sorted(path.name for path in tmp_path.glob("small/?"))) == kept


def test_a_file_that_came_meanwhile_is_not_replaced(tmp_path):
    with atomic_create(str(path := tmp_path / "file")) as file:
        file.write(b"second")
        path.write_bytes(b"first")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"first"]


def test_without_a_home_the_cache_is_in_the_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("TOKENMILL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", f"{__file__}/home")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert cache_directory().startswith(str(tmp_path))
    assert cached_index("key", lambda file: file.write(b"abc")) == b"abc"
