"""Search, against `phrase in text` and against what a mix really serves."""

import json
import random
import re
from collections import Counter

import byte_chats
import numpy as np
import pytest
import tiny_tokenizers
from run_command import run
from sample_data import write_jsonl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import tokenmill as tm
from tokenmill.curate.search import searching
from tokenmill.curate.search.matchers import Needles
from tokenmill.shards.formats import FORMATS

WORDS = ["the", "parser", "argument", "it's", "naïve", "你好", "привет", "😀", "aaa", "12345", "help"]
WORDS += [".", ",", "<|end|>", "\ufffd", "▁", "\n", " "]


def texts(count=60, seed=0):
    rng = random.Random(seed)
    return [
        "".join(rng.choice(WORDS) + rng.choice(["", " ", " "]) for _ in range(rng.randrange(1, 30)))
        for _ in range(count)
    ]


def build(folder, lines, tokenizer="bytes", **options):
    folder.mkdir(exist_ok=True)
    corpus = write_jsonl(folder / "in.jsonl", [{"text": text, "cell": n % 3} for n, text in enumerate(lines)])
    return tm.build(corpus, folder / "out", tokenizer=tokenizer, workers=1, quiet=True, **options)


def word_pieces(folder, decoder):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoder
    trainer = trainers.WordPieceTrainer(vocab_size=90, special_tokens=["[UNK]", "[SEP]"], show_progress=False)
    tokenizer.train_from_iterator(texts(), trainer)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "[SEP]"}')
    return folder


def places(phrase, text):
    return [found.start() for found in re.finditer(f"(?={re.escape(phrase)})", text)]


@pytest.mark.parametrize(
    "family", ["bytes", "llama3", "qwen", "llama2", "metaspace", "sentencepiece", "wordpiece", "ctc"]
)
def test_it_finds_what_in_finds(tmp_path, monkeypatch, family):
    monkeypatch.setattr(searching, "_STEP_TOKENS", 701)
    tokenizer = family
    if family in ("wordpiece", "ctc"):
        tokenizer = word_pieces(tmp_path / "t", decoders.CTC() if family == "ctc" else decoders.WordPiece())
    elif family != "bytes":
        tokenizer = tiny_tokenizers.train(family, tmp_path / "t")
    dataset, rng = (
        build(tmp_path, texts(20 if family == "ctc" else 60), str(tokenizer), shard_tokens=1500),
        random.Random(family),
    )
    decoded = [dataset.text(number) for number in range(len(dataset))]
    whole = "".join(decoded)  # Some phrases cross documents.
    phrases = [
        whole[at : at + rng.choice([1, 2, 3, 5, 9, 20, 70])] for at in rng.sample(range(len(whole)), 120)
    ]
    ordinary = [phrase for phrase in phrases if phrase.strip(" ") and "\ufffd" not in phrase]
    markers = list(dataset.tokenizer.special_tokens)
    for group in [
        *([phrase] for phrase in phrases[:20]),
        [" "],
        [" the"],
        ["\ufffd"],
        markers,
        ordinary[-3:],
        ordinary,
    ]:
        matches = tm.search(dataset, group)
        expected = {
            (p, n): len(at) for p in group for n, text in enumerate(decoded) if (at := places(p, text))
        }
        assert Counter((match.phrase, match.document) for match in matches) == expected
        for match in matches[:: len(matches) // 20 + 1]:
            assert match.record == match.document + 1
            if family != "ctc" and match.phrase.isascii() and (bare := match.phrase.strip(" ")):
                own = dataset[match.document][match.start : match.stop].tolist()
                spelled = "".join(dataset.tokenizer.decode([each]) for each in own)
                assert re.sub("[ #]", "", bare) in re.sub("[ #]", "", spelled)


def test_many_needles_are_found_in_one_pass():
    rng = random.Random(0)
    data = bytes(rng.choices(b"ab", k=3000))
    needles = [data[at : at + size] for size in range(1, 80) for at in (0, rng.randrange(2900), 3000 - size)]
    numbers, starts, _ = Needles(needles).find(data, np.array([0, len(data)]))
    expected = [(n, at) for n, needle in enumerate(needles) for at in places(needle.decode(), data.decode())]
    assert sorted(zip(numbers.tolist(), starts.tolist())) == expected


def test_loose_compares_whole_words(tmp_path):
    lines = ["So: NAÏVE,\n  привет!", "so naive", "привет", "naive приветик", "x naive привет"]
    dataset = build(tmp_path, lines)
    matches = tm.search(dataset, "naive Привет", loose=True)
    found = [(m.document, bytes(dataset[m.document][m.start : m.stop].tolist()).decode()) for m in matches]
    assert found == [(0, "NAÏVE,\n  привет"), (4, "naive привет")]


def test_a_match_stays_within_one_side_of_a_pair(tmp_path):
    pairs = byte_chats.build(
        tmp_path, [{"prompt": "Why?", "chosen": "Yes.", "rejected": "No."}], "preference"
    )
    chosen, rejected = (pairs.tokenizer.decode(side.ids) for side in pairs.pair(0))
    across = chosen[-3:] + rejected[:3]
    assert across in pairs.text(0)
    assert [match.phrase for match in tm.search(pairs, ["Why?", across, "No."])] == ["Why?", "Why?", "No."]


@pytest.mark.parametrize("format", FORMATS)
def test_another_tools_file_is_searched_with_its_tokenizer(tmp_path, monkeypatch, format):
    monkeypatch.setattr(searching, "_STEP_TOKENS", 50)
    monkeypatch.setattr(searching, "_MARGIN", 8)
    lines = ["needle, " * 100, "no", "a needle"]
    dataset = build(tmp_path, lines, format=format)
    assert [m.start - (dataset._split.contents.bos is not None) for m in tm.search(dataset, "needle")] == [
        *range(0, 800, 8),
        2,
    ]
    (foreign := tmp_path / "foreign").mkdir()
    for file in (tmp_path / "out").glob("*train*"):
        file.rename(foreign / file.name)
    assert len(tm.search(foreign, "needle", tokenizer="bytes", dtype=dataset._split.contents.dtype)) == 101


@pytest.mark.parametrize("family", ["llama2", "sentencepiece"])
def test_a_long_document_gives_the_same_tokens_when_it_is_read_in_steps(tmp_path, monkeypatch, family):
    tokenizer = str(tiny_tokenizers.train(family, tmp_path / "t"))
    dataset = build(tmp_path, ["the 😀😁😂 help " * 40], tokenizer)
    whole = tm.search(dataset, "😁")
    assert [dataset.tokenizer.decode(dataset[0][m.start : m.stop]) for m in whole] == ["😁"] * 40
    monkeypatch.setattr(searching, "_STEP_TOKENS", 37)
    monkeypatch.setattr(searching, "_MARGIN", 8)
    assert [(m.start, m.stop) for m in tm.search(dataset, "😁")] == [(m.start, m.stop) for m in whole]


def rows_of(mix):
    return [np.r_[sample["input_ids"], sample["targets"][-1]].tolist() for sample in mix]


def test_positions_are_the_samples_that_hold_the_match(tmp_path):
    marks = [
        chr(code) for code in range(ord("A"), ord("Z"))
    ]  # Each is in one document, three times in a row.
    dataset = build(tmp_path, ["." * n + mark * 3 + "." * 40 for n, mark in enumerate(marks)], keep=["cell"])
    cells = [tm.Source(dataset.path, where=f"cell = {cell}") for cell in (0, 1)]
    mix = tm.Mix(cells, 16, samples=110).then([cells[1]], at_sample=15)
    rows, matches = rows_of(mix), tm.search(mix, [mark * 3 for mark in marks])
    assert sorted(match.record - 1 for match in matches) == [n for n in range(25) if n % 3 < 2]
    for match in matches:
        assert match.positions == [at for at, row in enumerate(rows) if ord(match.phrase[0]) in row]
        assert match.phrase in mix._schedule.samples[match.source].dataset.text(match.document)
    assert {0, 1, 4} <= {len(match.positions) for match in matches}
    view = dataset.where("cell = 1")
    assert [(match.document, match.record) for match in tm.search(view, ["AAA", "EEE"])] == [(1, 5)]


def test_where_leaves_out_documents_and_changes_no_number(tmp_path):
    dataset = build(
        tmp_path, [f"needle {n}" + "." * 700 * (n % 5) for n in range(30)], keep=["cell"], shard_tokens=9000
    )
    mix = tm.Mix([tm.Source(dataset.path, where=f"cell = {cell}") for cell in (0, 1)], 16)
    for target in (dataset.path, dataset.where("cell < 2"), mix):
        expected = [match for match in tm.search(target, "needle") if match.record > 12]
        assert expected and tm.search(target, "needle", where="record > 12") == expected
    assert tm.search(dataset, "needle", where="cell > 5") == []
    result = json.loads(run("search", dataset.path, "needle", "--where", "cell = 2", "--json").stdout)
    assert [match["document"] for match in result["matches"]] == list(range(2, 30, 3))
    assert result["tokens"] == dataset.where("cell = 2").num_tokens


@pytest.mark.parametrize("overlong", ["truncate", "drop"])
def test_what_is_cut_from_a_chat_has_no_positions(tmp_path, overlong):
    answers = ["!" + "." * 60 + "#", "$", "%", "." * 9 + "&"]
    chats = byte_chats.build(tmp_path, [{"prompt": "q", "completion": answer} for answer in answers])
    mix = tm.Mix(chats.path, 32, overlong=overlong, epochs=2)
    rows, found = rows_of(mix), {match.phrase: match.positions for match in tm.search(mix, list("!#$%&"))}
    assert found == {mark: [at for at, row in enumerate(rows) if ord(mark) in row] for mark in "!#$%&"}
    assert (len(found["!"]), len(found["#"]), len(found["$"])) == (2 * (overlong == "truncate"), 0, 2)


def test_the_command(tmp_path):
    dataset = build(tmp_path, [f"{n} needle \x1b[31m\n" for n in range(40)], val="25%")
    shown = run("search", dataset.path, "needle", "--limit", 3, "absent").stdout
    for expected in (
        "in the splits train, val.",
        '"needle": 40 matches',
        "and 37 more",
        '"absent": 0 matches',
    ):
        assert expected in shown
    assert "\x1b" not in shown
    assert {match.split for match in tm.search(dataset.path, "needle")} == {"train", "val"}
    (mix := tm.Mix(dataset.path, 16, samples=6)).save(tmp_path / "mix.toml")
    arguments = "search", tmp_path / "mix.toml", "needle", "--global-batch", 2, "--limit", 1
    result = json.loads(run(*arguments, "--json").stdout)
    served = next(match.positions for match in tm.search(mix, "needle") if match.positions)
    assert (result["matches"][0]["positions"], result["more"]) == (served, len(dataset) - 1)
    assert result["matches"][0]["steps"] == sorted({position // 2 for position in served})
    assert "served in this run" in run(*arguments).stdout
    for wrong, said in (
        ([""], "is empty"),
        (["?!", "--loose"], "has none"),
        (["a", "--global-batch", 2], "is a dataset"),
    ):
        assert said in run("search", dataset.path, *wrong).stderr
