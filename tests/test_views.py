"""Views, the file that lists their documents, and what `inspect` shows of columns."""

import errno
import json
import pickle
import random
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from byte_chats import template
from run_command import run

import tokenmill as tm
from tokenmill.errors import TokenmillError

TESTS = ["score >= 3", "score is null", "lang in ('en', 'de')", "lang != 'en'", "good", "0.2 < cell <= 0.7"]
KEPT = ["score", "lang", "good", "cell", "id"]


def records(kind):
    rng = random.Random(0)
    for number in range(240):
        text = "x" * rng.randrange(30) + str(number)
        asked, answer = [{"role": "user", "content": "q"}], [{"role": "assistant", "content": text}]
        other = [{"role": "assistant", "content": "no"}]
        yield {
            "text": {"text": text},
            "chat": {"messages": asked + answer},
            "preference": {"chosen": asked + answer, "rejected": asked + other},
        }[kind] | {
            "score": rng.choice([0.0, -0.0, 2, 3.5, None]),
            "lang": rng.choice(["en", "de", "fr", None]),
            "good": rng.choice([True, False, None]),
            "cell": rng.choice([f"{rng.random():.3f}"] * 9 + ["N/A"]),
            "id": f"id{number}",
        }


def build(folder, name, kind="text", **options):
    if not (source := folder / f"{kind}.jsonl").exists():
        source.write_text("".join(json.dumps(record) + "\n" for record in records(kind)))
    if kind != "text":
        options["template"] = template(folder)
    return tm.build(source, folder / name, tokenizer="bytes", kind=kind, workers=1, quiet=True, **options)


@pytest.fixture(autouse=True)
def lists(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tokenmill.columns.reader.AT_A_TIME", 67)
    return tmp_path / "cache/indexes"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return build(tmp_path_factory.mktemp("whole"), "out", keep=KEPT, piece_size=8000)


def ids(dataset):
    return [document.tolist() for document in dataset]


@pytest.mark.parametrize("kind", ["text", "chat", "preference"])
def test_a_view_is_the_dataset_built_with_its_condition(kind, tmp_path):
    rng, whole = random.Random(kind), build(tmp_path, "whole", kind, keep=KEPT, piece_size=8000)
    for trial in range(3):
        condition = rng.choice(["{} and {}", "{} or not {}", "not ({} and {})"]).format(
            *rng.sample(TESTS[1:], 2)
        )
        built = build(tmp_path, f"built{trial}", kind, where=condition, keep=KEPT)
        view = pickle.loads(pickle.dumps(whole.where(condition)))
        assert (view.fingerprint, ids(view)) == (built.fingerprint, ids(built))
        assert view.table().to_pylist() == built.table().to_pylist()
        assert np.array_equal(*(np.concatenate(list(each.lengths())) for each in (view, built)))
        for key in ("documents", "tokens", "trained_tokens", "lengths", "records"):
            assert view.summary().get(key) == built.summary().get(key)
        for n in (0, 3, -1):
            assert (view.text(n), view.origin(n)) == (built.text(n), built.origin(n))
            assert np.array_equal(view.loss_mask(n), built.loss_mask(n))
            if kind == "preference":
                assert np.array_equal(view.pair(n)[1].ids, built.pair(n)[1].ids)
    assert view.to_hf(tmp_path / "a").to_list() == built.to_hf(tmp_path / "b").to_list()


def test_cells_can_be_narrowed_again(whole):
    cells, everything = whole._split.views([((), ("score",)), ((), ())])
    assert {key: len(view) for (key,), view in cells.items()} == Counter(r["score"] for r in records("text"))
    assert ids(everything[()]) == ids(whole)
    assert ids(cells[0,].where("good")) == ids(whole.where("score == 0 and good"))


def test_cells_that_were_kept_from_a_csv_file(tmp_path, caplog):
    source = tmp_path / "a.csv"
    source.write_text("text,score,votes,ok\nfirst,10,9,True\nsecond,3.0,9,False\nthird,,9,True\n")
    options = {"tokenizer": "bytes", "workers": 1, "quiet": True}
    dataset = tm.build(source, tmp_path / "out", keep="score,votes,ok", **options)

    def chosen(condition):
        caplog.clear()
        return dataset.where(condition).table("record")["record"].to_pylist()

    for condition, lines in {"score > 3": [2], "ok": [2, 4], "score == ''": [4], "ok is null": []}.items():
        assert chosen(condition) == lines and not caplog.text
    assert chosen("score is null") == [] and "empty texts, which are not null" in caplog.text
    assert chosen("score > votes") == [2] and not caplog.text
    for by, value, name in ("ok", True, "a/True"), ("score", 3, "a/3.0"):
        mix = tm.Mix(tm.Source(dataset.path, name="a", by=by, weights={value: 1}), seq_len=2, samples=2)
        assert [each["name"] for each in mix.summary()["sources"]] == [name]
    tm.annotate(dataset, {"score": [10, 3, None]}, replace=True)
    assert chosen("score > votes") == [2] and not caplog.text


def test_an_empty_view(whole):
    view = whole.where("score > 9")
    assert (ids(view), len(view.table()), view.summary()["tokens"], len(view.where("good"))) == ([], 0, 0, 0)
    with pytest.raises(IndexError, match=r"this view of .* has none"):
        view[0]


def test_a_view_is_not_taken_for_its_dataset(whole, tmp_path):
    for use in (tm.verify, tm.open):
        with pytest.raises(TokenmillError):
            use(whole.where("good"))


def test_views_of_the_validation_split_and_of_a_bare_copy(tmp_path):
    build(tmp_path, "out", keep=KEPT, val=0.3)
    shutil.copytree(tmp_path / "out", tmp_path / "bare", ignore=shutil.ignore_patterns(".*"))
    for dataset in (tm.open(tmp_path / "out", "val"), tm.open(tmp_path / "out"), tm.open(tmp_path / "bare")):
        assert ids(dataset.where("tokens > 20")) == [each for each in ids(dataset) if len(each) > 20]


def test_another_tools_files_are_viewed_as_they_were_opened(tmp_path):
    np.array([1, 0, 2, 2, 1, 0, 1], np.uint16).tofile(path := tmp_path / "a.bin")
    for eos in (0, 1):
        dataset = tm.open(path, dtype="uint16", eos_id=eos)
        assert ids(dataset.where("tokens > 1")) == [each for each in ids(dataset) if len(each) > 1]
    with pytest.raises(TokenmillError, match="eos_id"):
        tm.open(path, dtype="uint16").where("tokens > 1")


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: b"\x7f" + data[1:]]
)
def test_a_damaged_list_is_made_again(whole, lists, damage):
    expected, pickled = ids(whole.where("good")), pickle.dumps(whole.where("good"))
    (path,) = lists.glob("*.view")
    path.write_bytes(damage(path.read_bytes()))
    assert ids(whole.where("good")) == expected
    path.unlink()
    assert ids(pickle.loads(pickled)) == expected


def test_ranks_map_one_file(whole, lists):
    script = "import sys, tokenmill as t; v = t.open(sys.argv[1]).where('good'); print(open('/proc/self/maps').read())"
    command = [sys.executable, "-c", script, whole.path]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    inodes = [
        line.split()[4] for rank in ranks for line in rank.communicate()[0].splitlines() if ".view" in line
    ]
    assert inodes == [str(path.stat().st_ino) for path in lists.glob("*.view")] * 3 != []


def test_no_room_for_the_list(whole, lists, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tokenmill.columns.views._write", full)
    with pytest.raises(TokenmillError, match=r"No space left.*TOKENMILL_CACHE"):
        whole.where("good")
    assert not list(lists.glob("*.view*"))
    monkeypatch.setenv("TOKENMILL_CACHE", f"{__file__}/lists")
    with pytest.raises(TokenmillError, match="TOKENMILL_CACHE"):
        whole.where("good")


def test_a_view_outlives_its_list(whole, lists):
    view = whole.where("good")
    shutil.rmtree(lists)
    assert ids(view) == ids(whole.where("good"))


def test_two_columns_make_a_cell_for_each_pair_that_occurs(whole):
    (cells,) = whole._split.views([((), ("lang", "id", "good"))])
    assert set(cells) == {(each["lang"], each["id"], each["good"]) for each in records("text")}
    assert all(view.table("id")["id"].to_pylist() == [key[1]] for key, view in list(cells.items())[::20])


def inspect(dataset, *arguments):
    done = run("inspect", dataset.path, *arguments)
    assert done.returncode == 0, done.stderr
    shown = done.stdout
    return json.loads(shown) if "--json" in arguments else shown


def test_inspect_counts_values_and_bands(whole):
    arguments = ["--by", "lang", "--by", "cell", "--by", "id", "--where", "good", "--where", "tokens > 3"]
    found, view = inspect(whole, *arguments, "--json")["by"], whole.where("good and tokens > 3")
    assert {r["value"]: r["documents"] for r in found["lang"]} == Counter(view.table()["lang"].to_pylist())
    assert len(found["id"]) == 51
    assert len(found["cell"]) > 5
    for band in found["cell"][:-1]:
        own = view.where(f"{band['from'] or 0} <= cell < {band['below'] or 2}")
        assert (band["documents"], band["tokens"]) == (len(own), own.num_tokens)
    assert {sum(row["tokens"] for row in rows) for rows in found.values()} == {view.num_tokens}
    shown = inspect(whole, *arguments)
    assert all(label in shown for label in ("(null)", "(other values)", "to under"))
    assert inspect(whole, "--by", "score", "--where", "score > 9", "--json")["by"] == {"score": []}


def test_inspect_shows_columns(whole):
    assert "score        double" in inspect(whole)
    assert "0 documents" in inspect(whole, "--where", "score > 9")
    assert inspect(whole, "--doc", "-1", "--json")["columns"]["id"] == "id239"
    assert '"id7"' in inspect(whole, "--doc", "0", "--where", "id == 'id7'")
