"""`learn`, and the scorer that reads its models."""

import json
import random

import numpy as np
import pytest
from run_command import run

import tokenmill as tm
from tokenmill.curate import learn, linear

ALPHABETS = {"early": "abcdefgh ", "middle": "ghijklmn ", "late": "mnopqrst "}


def records(count, seed=0):
    chance = random.Random(seed)
    for number in range(count):
        kind = chance.choice(list(ALPHABETS))
        text = "".join(chance.choices(ALPHABETS[kind], k=chance.randint(30, 60)))
        yield {
            "text": text,
            "kind": kind,
            "some": kind if number % 2 else None,
            "is_late": kind == "late",
            "spaces": 1000 + 50 * text.count(" ") / len(text),
            "noise": chance.random(),
            "coin": chance.random() < 0.5,
            "same": 1,
            "tags": [kind],
        }


def build(folder, rows, **options):
    rows = list(rows)
    source = folder.with_suffix(".jsonl")
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    keep = [name for name in rows[0] if name != "text"]
    tm.build(source, output=folder, keep=keep, workers=1, **{"tokenizer": "bytes", **options})
    return folder


def scored(dataset, scorer, workers=1):
    done = run("score", dataset, "--with", scorer, "--workers", workers)
    assert done.returncode == 0, done.stderr
    return tm.open(dataset).table().to_pydict()


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return build(tmp_path_factory.mktemp("learn") / "data", records(300), val=0.1)


@pytest.fixture(scope="module")
def model(dataset):
    tm.learn(dataset, column="kind", output=dataset.parent / "kind.npz")
    return dataset.parent / "kind.npz"


def test_labels_are_learned_from_the_documents_that_have_one(dataset, tmp_path):
    report = tm.learn(dataset, column="some", output=tmp_path / "m.npz")
    assert (report["documents"], report["held_out"], report["labels"]) == (150, 30, sorted(ALPHABETS))
    assert report["accuracy"] == 1 and report["better_than_guessing"]
    other = build(tmp_path / "other", records(50, seed=1))
    scored(other, f"found={tmp_path}/m.npz")
    table = scored(other, f"late={tmp_path}/m.npz#late")
    assert table["found"] == table["kind"] and "late_score" not in table
    for kind, top, late in zip(table["kind"], table["found_score"], table["late"]):
        assert late == top if kind == "late" else late <= 1 - top + 1e-9


def test_truth_values_and_numbers_come_back_as_such(dataset, tmp_path):
    tm.learn(dataset, column="is_late", output=tmp_path / "late.npz")
    assert tm.learn(dataset, column="spaces", output=tmp_path / "spaces.npz")["rank_correlation"] > 0.8
    other = build(tmp_path / "other", records(50, seed=1))
    scored(other, f"late={tmp_path}/late.npz")
    table = scored(other, f"share={tmp_path}/spaces.npz")
    assert table["late"] == table["is_late"] and "share_score" not in table
    assert np.abs(np.subtract(table["share"], table["spaces"])).mean() < np.std(table["spaces"]) / 2


def test_the_order_of_tokens_counts(tmp_path):
    rows = ({"text": f"{n // 2} " + ("abc" if n % 2 else "cba") * 3, "up": n % 2 == 1} for n in range(200))
    assert tm.learn(build(tmp_path / "d", rows), column="up", output=tmp_path / "m.npz")["accuracy"] == 1


@pytest.mark.parametrize("column", ["noise", "coin"])
def test_copies_do_not_make_noise_look_learned(tmp_path, column):
    copies = build(tmp_path / "copies", [*records(60)] * 5)
    done = run("learn", copies, "--column", column, "-o", tmp_path / "m.npz")
    assert done.returncode == 0 and "no better than guessing" in done.stdout


def test_a_view_and_where_give_one_model_however_it_is_read(tmp_path, monkeypatch):
    data, condition = build(tmp_path / "d", records(90)), 'kind != "middle"'
    report = tm.learn(tm.open(data).where(condition), column="kind", output=tmp_path / "view.npz")
    assert report["labels"] == ["early", "late"] and report["accuracy"] == 1
    monkeypatch.setattr(learn, "_TOKENS_AT_A_TIME", 2000)
    done = run("learn", data, "--column", "kind", "--where", condition, "-o", tmp_path / "where.npz")
    assert "100.0%" in done.stdout
    assert (tmp_path / "view.npz").read_bytes() == (tmp_path / "where.npz").read_bytes()


def test_too_many_documents_are_sampled_and_counted(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(learn, "_MOST_DOCUMENTS", 80)
    done = run("learn", dataset, "--column", "kind", "-o", tmp_path / "m.npz")
    assert "80 documents, a sample of the 300" in done.stdout and "100.0%" in done.stdout


@pytest.mark.parametrize("columns", [1, 3, 5, 6])
def test_outputs_equal_a_plain_sum_wherever_pieces_are_cut(columns, monkeypatch):
    monkeypatch.setattr(linear, "_PIECE", 7)
    chance = np.random.default_rng(columns)
    weights = chance.integers(-16383, 16384, (linear.PAIRS + 50, columns), np.int16)
    header = linear.ModelHeader("tokenmill linear model 1", "numbers", [], "", "", 0.5, [3.0] * columns)
    documents = [chance.integers(0, 50, length).tolist() for length in [0, 7, 0, 1, 30, 4, 0, 2, 0]]

    def plain(ids):
        total = np.zeros(columns)
        for before, own in zip([-1, *ids], ids):
            pair = (before * 162_013 + own) % linear.PAIRS
            total += weights[pair] + weights[linear.PAIRS + own]
        return total / max(len(ids), 1) * 0.5 + 3

    offsets = np.cumsum([0, *map(len, documents)])
    found = linear.LinearModel(header, weights).predict(np.concatenate(documents).astype(np.uint16), offsets)
    assert found.tolist() == [plain(ids).tolist() for ids in documents]


def test_scores_depend_on_the_text_alone(model, tmp_path):
    framed = scored(build(tmp_path / "framed", records(40, seed=2)), f"x={model}")
    bare = scored(build(tmp_path / "bare", records(40, seed=2), eos=False), f"x={model}", workers=2)
    assert framed["x_score"] == bare["x_score"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--column", "knid"], "Did you mean 'kind'"),
        (["--column", "tags"], "numbers, labels or truth values"),
        (["--column", "same"], "nothing to learn"),
        (["--column", "kind", "--where", "record < 5"], "needs 10 or more"),
        (["--column", "kind", "--where", "record < 0"], "needs 10 or more"),
    ],
)
def test_a_column_that_cannot_be_learned_is_refused(dataset, tmp_path, arguments, message):
    done = run("learn", dataset, *arguments, "-o", tmp_path / "m.npz")
    assert done.returncode and message in done.stderr and not list(tmp_path.iterdir())


def test_only_a_model_is_overwritten(dataset, model, tmp_path):
    np.savez(path := tmp_path / "m.npz", weights=np.arange(3))
    before = path.read_bytes()
    assert "not a learned model" in run("learn", dataset, "--column", "kind", "-o", path).stderr
    assert path.read_bytes() == before
    assert ".npz" in run("learn", dataset, "--column", "kind", "-o", tmp_path / "m.bin").stderr
    path.write_bytes(model.read_bytes())
    assert run("learn", dataset, "--column", "is_late", "-o", path).returncode == 0
    assert path.read_bytes() != model.read_bytes()


def test_bad_models_and_labels_are_refused(dataset, model, tmp_path):
    np.savez(tmp_path / "pickle.npz", header=np.array([{}]), weights=np.array([{}]))
    (tmp_path / "short.npz").write_bytes(model.read_bytes()[:-40])
    for argument, message in [
        (tmp_path / "pickle.npz", "not a model"),
        (tmp_path / "short.npz", "damaged"),
        (tmp_path / "absent.npz", "There is no model"),
        (f"{model}#lat", "Did you mean 'late'"),
    ]:
        assert message in run("score", dataset, "--with", f"x={argument}").stderr


def test_another_vocabulary_is_refused(model, tmp_path):
    other = build(tmp_path / "other", records(3), tokenizer="gpt2")
    assert "another vocabulary" in run("score", other, "--with", f"x={model}").stderr
