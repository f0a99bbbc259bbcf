"""pack="fit": whole documents of text in rows."""

import pickle
import random
from collections import Counter

import byte_chats
import numpy as np
import pytest
from sample_data import write_jsonl

import tokenmill as tm
from tokenmill.serve import fit as fit_index
from tokenmill.serve.pack import pack

LENGTH = 64


def build(folder, **options):
    rng = random.Random(0)
    sizes = [*range(LENGTH - 3, LENGTH + 3), 2 * LENGTH - 1, 2 * LENGTH, 1500]
    sizes += [int(rng.lognormvariate(3, 1)) + 1 for _ in range(300)]
    records = [{"text": "".join(rng.choices("abcdefgh", k=n)), "good": rng.random() < 0.5} for n in sizes]
    corpus = write_jsonl(folder / "in.jsonl", records)
    options = {"shard_tokens": 1500, "keep": ["good"]} | options
    return tm.build(corpus, folder / "out", tokenizer="bytes", workers=1, quiet=True, **options)


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    return build(tmp_path_factory.mktemp("web"))


@pytest.fixture
def lists(tmp_path, monkeypatch):
    """A directory of lists, with limits so low that the small dataset has many blocks and is mapped."""
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    for name, value in {"_BLOCK": 20, "_FEW": 0, "_SMALL_FILE": 0}.items():
        monkeypatch.setattr(fit_index, name, value)
    return tmp_path / "cache/indexes"


def contents(mix):
    return [{key: np.asarray(value).tolist() for key, value in sample.items()} for sample in mix]


@pytest.mark.parametrize("where", [None, "good"])
@pytest.mark.parametrize(("length", "align"), [(LENGTH, 1), (LENGTH, 8), (16, 16), (300, 2)])
def test_every_token_is_served_once_and_only_long_documents_are_cut(web, lists, length, align, where):
    mix = tm.Mix(tm.Source(web.path, where=where), length, pack="fit", align=align)
    dataset = web.where(where) if where else web
    documents, cuts, positions = list(dataset), {}, {}
    for position, sample in enumerate(mix.__getitems__(range(len(mix)))):
        inputs, targets, counted = [], [], []
        for span in mix.trace(position):
            ids = documents[span.document][span.start : span.stop].tolist()
            room = -(-len(ids[:length]) // align) * align
            inputs += (ids + [mix.pad_id] * room)[:room]
            targets += (ids[1:] + [-100] * room)[:room]
            counted += range(room)
            cuts.setdefault(span.document, []).append((span.start, span.stop))
            positions.setdefault((span.file, span.record), []).append(position)
        left = length - len(inputs)
        assert sample["input_ids"].tolist() == inputs + [mix.pad_id] * left
        assert sample["targets"].tolist() == targets + [-100] * left
        assert sample["position_ids"].tolist() == counted + list(range(left))
    for number, ids in enumerate(documents):
        assert sorted(cuts[number]) == [
            (at, min(at + length + 1, len(ids))) for at in range(0, len(ids), length)
        ]
    for origin in list(positions)[::9]:
        assert mix.find(*origin) == positions[origin]
    [figures] = mix.summary()["sources"]
    assert figures["cut_documents"] == sum(len(ids) > length for ids in documents)
    assert figures["fill"] == dataset.num_tokens / (len(mix) * length)


def test_rows_are_full_and_their_order_is_pinned(web):
    mix = tm.Mix(web.path, LENGTH, pack="fit")
    assert mix.summary()["sources"][0]["fill"] > 0.99
    documents = [[span.document for span in mix.trace(position)] for position in range(5)]
    assert documents == [
        [217, 80],
        [250],
        [63, 103, 133, 155, 156, 165, 223],
        [140],
        [92, 160, 180, 252, 169],
    ]


def test_packing_takes_the_longest_item_that_fits():
    rng = random.Random(1)
    for capacity in (5, 255, 256, 70_000):
        lengths = [rng.randint(1, capacity // rng.choice([1, 5])) for _ in range(200)]
        left, expected = sorted(lengths, reverse=True), []
        while left:
            expected.append([])
            for size in list(left):
                if sum(expected[-1]) + size <= capacity:
                    expected[-1].append(size)
                    left.remove(size)
        members, offsets = pack(np.array(lengths), capacity)
        assert sorted(members) == list(range(200))
        assert [[lengths[n] for n in row] for row in np.split(members, offsets[1:-1])] == expected


def test_a_view_serves_what_a_dataset_built_with_its_condition_does(web, tmp_path):
    view = tm.Mix(tm.Source(web.path, where="good"), LENGTH, pack="fit")
    assert contents(view) == contents(tm.Mix(build(tmp_path, where="good").path, LENGTH, pack="fit"))


def test_another_tools_files_are_fitted_by_their_own_index(web, tmp_path, lists):
    build(tmp_path, format="megatron", shard_tokens="all")
    for file in (tmp_path / "out").glob("train_*"):
        file.rename(tmp_path / f"theirs{file.suffix}")
    theirs, ours = (
        tm.Mix(path, LENGTH, pack="fit", shuffle=False) for path in (tmp_path / "theirs", web.path)
    )
    assert [row["targets"] for row in contents(theirs)] == [row["targets"] for row in contents(ours)]


def test_search_gives_the_rows_that_hold_a_text(web):
    mix = tm.Mix(web.path, LENGTH, pack="fit")
    [match] = tm.search(mix, web.text(8)[LENGTH + 50 : 2 * LENGTH + 10])
    starts = [span.start for position in match.positions for span in mix.trace(position)]
    assert (match.document, sorted(starts)) == (8, [LENGTH, 2 * LENGTH])


def test_rows_are_packed_once_and_again_after_damage(web, lists, monkeypatch):
    packings, write = [], fit_index._write
    monkeypatch.setattr(fit_index, "_write", lambda *given: packings.append(write(*given)))
    mix = tm.Mix(web.path, LENGTH, pack="fit")
    expected, pickled = contents(mix), pickle.dumps(mix)
    assert contents(pickle.loads(pickled)) == contents(tm.Mix(web.path, LENGTH, pack="fit")) == expected
    assert len(packings) == 1
    [file] = lists.glob("*.rows")
    whole = file.read_bytes()
    for damaged in (b"", whole[:-9], bytes(16) + whole[16:]):
        file.unlink()
        file.write_bytes(damaged)
        assert contents(pickle.loads(pickled)) == expected
    assert len(packings) == 4


def test_a_directory_that_cannot_be_written_costs_a_warning(web, lists, monkeypatch, caplog):
    expected = contents(tm.Mix(web.path, LENGTH, pack="fit"))
    monkeypatch.setenv("TOKENMILL_CACHE", str(next(lists.glob("*.rows"))))
    assert contents(tm.Mix(web.path, LENGTH, pack="fit")) == expected
    assert "TOKENMILL_CACHE" in caplog.text


@pytest.mark.parametrize("max_seq_len", [None, 128])
def test_another_length_begins_a_new_epoch_and_leaves_the_past(web, tmp_path, max_seq_len):
    source = tm.Source(web.path, where="good")
    first = tm.Mix(source, LENGTH, pack="fit", max_seq_len=max_seq_len)
    mix = first.then(source, at_sample=10, seq_len=128)
    assert contents(mix)[:10] == contents(first)[:10]
    served = Counter((s.document, s.start) for position in range(10, len(mix)) for s in mix.trace(position))
    assert served == Counter(
        (n, at) for n, ids in enumerate(web.where("good")) for at in range(0, len(ids), 128)
    )
    assert any("packed anew" in warning for warning in mix.summary()["warnings"]) == bool(max_seq_len)
    mix.save(tmp_path / "mix.toml")
    assert contents(tm.Mix.load(tmp_path / "mix.toml")) == contents(mix)


def test_a_state_resumes_only_under_the_same_packing(web):
    def loader(**options):
        return tm.Loader(tm.Mix(web.path, LENGTH, **options), 4)

    stopped, resumed = loader(pack="fit"), loader(pack="fit")
    batches = iter(stopped)
    next(batches)
    state = stopped.state_dict()
    resumed.load_state_dict(state)
    assert [batch["targets"].tolist() for batch in resumed] == [
        batch["targets"].tolist() for batch in batches
    ]
    for options in ({"boundaries": True}, {"pack": "fit", "align": 8}):
        with pytest.raises(tm.TokenmillError, match="another mix"):
            loader(**options).load_state_dict(state)


def test_chats_are_packed_as_ever_beside_fitted_text(tmp_path):
    records = [{"prompt": "a" * n, "completion": "Yes."} for n in range(1, 300, 7)]
    chats = byte_chats.build(tmp_path / "chats", records, "chat", quiet=True)
    corpus = write_jsonl(tmp_path / "in.jsonl", [{"text": "b" * n} for n in range(1, 99)])
    text = tm.build(
        corpus, tmp_path / "text", tokenizer=chats._split.contents.tokenizer.name, workers=1, quiet=True
    )
    mix = tm.Mix(text.path, 256, pack="fit").then(chats.path, at_sample=5, overlong="drop")
    alone = tm.Mix(chats.path, 256, overlong="drop")
    assert [row["targets"] for row in contents(mix)[5:]] == [row["targets"] for row in contents(alone)]
    mix.save(tmp_path / "mix.toml")
    assert contents(tm.Mix.load(tmp_path / "mix.toml")) == contents(mix)


@pytest.mark.parametrize("align", [1, 8])
def test_to_hf_trains_the_documents_and_no_padding(web, align):
    rows = tm.Mix(web.path, 2048, pack="fit", align=align).to_hf()
    trained = sorted([label for label in row["labels"] if label != -100] for row in rows)
    assert trained == sorted(ids[1:].tolist() for ids in web)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: tm.Mix(path, 8, pack="fit", boundaries=False), "boundaries=False"),
        (lambda path: tm.Mix(path, 8, pack="best"), '"fit"'),
        (lambda path: tm.Mix(path, 8, pack="fit", overlong="drop"), "overlong"),
        (lambda path: tm.Mix(path, 8, pack="fit").view("padded"), 'leave out pack="fit"'),
        (lambda path: tm.Mix(path, 8).then(path, at_sample=2, pack="fit"), "whole run"),
        (lambda path: tm.Mix(path, 8, pack="fit").then(path, at_sample=2, pack=True), "whole run"),
    ],
)
def test_what_contradicts_fitting_is_refused(web, make, message):
    with pytest.raises(tm.UsageError, match=message):
        make(web.path)
