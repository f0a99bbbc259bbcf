"""Seeded mutations of all that we parse. TOKENMILL_FUZZ=20 tries twenty times as many."""

import copy
import json
import os
import random
import shutil
import traceback
from contextlib import contextmanager, suppress

import byte_chats
import pytest
import tomli_w
from fault_injection import spare_the_start_up
from run_command import run
from sample_data import texts, write_jsonl

import tokenmill as tm
from tokenmill import values as units
from tokenmill.builder.config_file import read_config
from tokenmill.dataset.split import length_statistics
from tokenmill.shards.formats import FORMATS

TIMES = int(os.environ.get("TOKENMILL_FUZZ", "1"))
NUMBERS = [0, 1, -1, 2, 7, 255, 2**31, 2**32, 2**62, 2**64, 0.5, 1e308, float("nan"), True, False]
VALUES = [*NUMBERS, None, "", "x", "\0", "é", "val", "chat", "preference", "npy", "int8", [], [[]], ["x"], {}]
CHAT = {"messages": byte_chats.turns("hi", "hello", "more", "yes")}
PAIR = {"prompt": "q", "chosen": "a", "rejected": byte_chats.turns("b", roles=["assistant"])}


@pytest.fixture(autouse=True)
def contained(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # a mutated name is not to be looked up
    monkeypatch.chdir(tmp_path)
    spare_the_start_up(monkeypatch)


class Faults(dict):
    """One example for each place that failed, so that a single run shows them all."""

    @contextmanager
    def watch(self, case, allowed=tm.TokenmillError):
        try:
            yield
        except allowed:
            pass
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[-4:]
            place = " ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames)
            self.setdefault(place, f"FAULT {place}: {error!r:.200} after {case}")

    def forbid(self, case):
        """Here even a clear refusal is a fault."""
        return self.watch(case, allowed=())

    def __str__(self):
        return "\n".join(self.values())


def mutate_bytes(rng, data):
    at = rng.randrange(min(len(data), rng.choice([16, 128, len(data)])))
    at = rng.choice([at, at, len(data) - 1 - at])
    new = rng.choice([rng.randbytes(1), bytes([data[at] ^ 1 << rng.randrange(8)]), b"\xff" * 8, bytes(4)])
    changed = (data[:at] + new + data[at + len(new) :])[: len(data)]
    # Most keep the size, which is checked first.
    return rng.choice([*[changed] * 8, data[:at], data[:at] + new + data[at:]]), f"{new} at {at}"


def places(value, path=()):
    if not isinstance(value, dict | list):
        return
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key, (*path, key)
        yield from places(value[key], (*path, key))


def mutate_value(rng, value, values=VALUES):
    found = list(places(value := copy.deepcopy(value)))
    (owner, key, path), (other, name, _) = rng.choice(found), rng.choice(found)
    if rng.random() < 0.15:
        del owner[key]
        return value, f"no {path}"
    nearby = [owner[key] + 1, owner[key] - 1] if type(owner[key]) is int else []
    owner[key] = copy.deepcopy(rng.choice([*rng.sample(values, 4), other[name], *nearby]))
    return value, f"{path} = {owner[key]!r:.80}"


def mutate_file(rng, path):
    data = path.read_bytes()
    if path.suffix == ".json" and rng.random() < 0.85:
        value, change = mutate_value(rng, json.loads(data))
        data = json.dumps(value).encode()
    else:
        data, change = mutate_bytes(rng, data)
    path.write_bytes(data)
    return f"{path.name}: {change}"


def content(dataset):
    return [(dataset[n].tolist(), dataset.loss_mask(n).tolist()) for n in range(len(dataset))]


def serve(mix):
    assert len(mix.__getitems__([0, len(mix) - 1])) == 2
    mix.trace(0)


def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except tm.TokenmillError as error:
        return error
    return None


def check_inspect(folder, more, **options):
    """The command ends as the library does for the same question."""

    def ask():
        dataset = tm.open(folder, **options)
        if not more:
            dataset.summary()
            length_statistics(dataset.lengths())
        elif len(dataset) < 2:
            raise tm.UsageError("There is no such document.")
        else:
            dataset._split.read(1)
            dataset.origin(1)
            dataset.text(1)

    flags = [word for key, value in options.items() for word in (f"--{key}", value)]
    result, error = run("inspect", folder, *flags, *more), refusal(ask)
    assert result.returncode == (error.exit_status if error else 0), (result.stderr, error)
    assert "error: " in result.stderr if error else result.stdout


def exercise(faults, case, folder, expected=None, **options):
    """Return whether `verify` finds the dataset whole."""
    for read in (tm.Dataset.loss_mask, tm.Dataset.origin, tm.Dataset.text):
        with faults.watch(case):
            dataset = tm.open(folder, **options)
            for number in range(len(dataset)):
                read(dataset, number)
    for more in ([], ["--doc", 1], ["--doc", 1, "--json"]):
        with faults.forbid(case):
            check_inspect(folder, more, **options)
    whole = False
    with faults.forbid(case):
        whole = not refusal(tm.verify, folder, **options)
        if whole and expected is not None:
            assert content(tm.open(folder)) == expected
    with faults.watch(case):
        tm.status(folder)
    with faults.watch(case):
        serve(tm.Mix(tm.Source(folder, **options), 32, boundaries=True))
    with faults.watch(case):
        shutil.rmtree("converted", ignore_errors=True)
        tm.convert(folder, "converted", workers=1, **options)
    return whole


def builder(folder, kind, **options):
    if kind == "text":
        source = write_jsonl(folder / "in.jsonl", texts(8, words=8))
    else:
        source = write_jsonl(folder / "in.jsonl", [CHAT if kind == "chat" else PAIR] * 4)
        options |= {"kind": kind, "template": byte_chats.template(folder)}
    return lambda **more: tm.build(source, folder / "out", tokenizer="bytes", workers=1, **options, **more)


def mutations(folder, seed, count, pattern="*"):
    """Yield after each change to one file. Each starts from `folder` as it is now."""
    rng, clean = random.Random(seed), shutil.copytree(folder, "clean")
    files = sorted(path for path in folder.rglob(pattern) if path.is_file() and path.stat().st_size)
    for _ in range(count * TIMES):
        yield mutate_file(rng, rng.choice(files))
        shutil.rmtree(folder)
        shutil.copytree(clean, folder)


def test_counts_sizes_and_shares():
    rng, accepted = random.Random(0), 0
    words = [*"0019.,_-+eE% kMbBi٣²\0", "9" * 30, "e99", "iB", "nan", "inf"]
    for _ in range(5000 * TIMES):
        typed = "".join(rng.choices(words, k=rng.randrange(6)))
        for parse, least, most in [
            (units.parse_count, 1, 2**62),
            (units.parse_size, 1, 2**62),
            (units.parse_share, 0, 1),
        ]:
            with suppress(tm.UsageError):
                assert least <= (number := parse(typed, "--x")) <= most
                assert not typed.isdigit() or number == int(typed)
                accepted += 1
    assert accepted > 100


@pytest.mark.parametrize(
    ("kind", "format", "pattern", "count"),
    [
        *(("text", format, "train_*", 4) for format in FORMATS),
        *((kind, "megatron", "*", 10) for kind in ("text", "chat", "preference")),
        *((kind, "megatron", "*.json", 20) for kind in ("text", "preference")),
    ],
)
def test_our_datasets(tmp_path, kind, format, pattern, count):
    build, faults = builder(tmp_path, kind, format=format), Faults()
    expected = content(build())
    for case in mutations(tmp_path / "out", kind + format + pattern, count, pattern):
        whole = exercise(faults, case, "out", expected)
        for update in (False, True):
            with faults.forbid(case):
                if refusal(build, update=update):
                    continue
                # A build goes by the files' sizes, so it may leave damage. It must never add any.
                if error := refusal(tm.verify, "out"):
                    assert not whole, error
                else:
                    assert content(tm.open("out")) == expected
        if not whole:
            with faults.forbid(case):
                assert content(build(overwrite=True)) == expected
                tm.verify("out")
    assert not faults, str(faults)


@pytest.mark.parametrize(
    "change",
    [lambda shard: shard["files"].pop("mask"), lambda shard: shard.update(first_input=2**32)],
    ids=["mask", "first_input"],
)
def test_what_only_longer_runs_found(tmp_path, change):
    builder(tmp_path, "chat")()
    manifest = json.loads((path := tmp_path / "out/tokenmill.json").read_text())
    change(manifest["shards"][0])
    path.write_text(json.dumps(manifest))
    with pytest.raises(tm.TokenmillError, match="damaged"):
        serve(tm.Mix("out", 32))


def test_inspect_describes_a_dataset_whose_record_of_making_is_damaged(tmp_path):
    builder(tmp_path, "text")()
    whole = json.loads(run("inspect", "out", "--json").stdout)
    (tmp_path / "out/.tokenmill/built.json").write_text("{")
    result = run("inspect", "out", "--json")
    assert result.returncode == 0 and "built.json is damaged" in result.stderr
    assert whole["request"] and json.loads(result.stdout) == whole | {"request": None}
    assert run("verify", "out").returncode == 1


@pytest.mark.parametrize("format", FORMATS)
def test_shards_without_a_manifest(tmp_path, format):
    dtype, faults = builder(tmp_path, "text", format=format)()._split.contents.dtype, Faults()
    shutil.rmtree("out/.tokenmill")
    os.remove("out/tokenmill.json")
    assert tm.verify("out", tokenizer="bytes", dtype=dtype)["documents"] == 8
    for case in mutations(tmp_path / "out", format, 6):
        exercise(faults, case, "out", tokenizer="bytes", dtype=dtype)
    assert not faults, str(faults)


def test_an_unfinished_build(tmp_path, monkeypatch):
    def stop(source, target, real=os.replace):
        if os.path.basename(target).startswith("train_"):
            raise tm.TokenmillError("stopped")
        real(source, target)

    build, faults = builder(tmp_path, "text"), Faults()
    expected = content(build())
    shutil.rmtree("out")
    with monkeypatch.context() as patch, pytest.raises(tm.TokenmillError, match="stopped"):
        patch.setattr(os, "replace", stop)
        build()
    for case in mutations(tmp_path / "out", 0, 40, "*.json"):
        with faults.watch(case):
            tm.status("out")
        with faults.forbid(case):
            if refusal(build):
                build(overwrite=True)
            tm.verify("out")
            assert content(tm.open("out")) == expected
    assert not faults, str(faults)


def toml_mutations(path, document, count):
    rng, values = random.Random(0), [value for value in VALUES if value is not None]
    for _ in range(count * TIMES):
        value, case = mutate_value(rng, document, values)
        data = tomli_w.dumps(value).encode()
        if rng.random() < 0.2:
            data, case = mutate_bytes(rng, tomli_w.dumps(document).encode())
        path.write_bytes(data)
        yield case


def test_mix_files(tmp_path):
    builder(tmp_path, "text")()
    source = {"path": "out", "weight": 2, "name": "a", "max_epochs": 9, "split": "train", "eos_id": 256}
    document = {"version": 1, "seq_len": 8, "samples": 20, "seed": 1, "shuffle": "block", "max_epochs": 9}
    document |= {"boundaries": True, "pack": True, "overlong": "drop", "split": "train"}
    document["source"] = [source, {"path": "out", "weight": 1, "name": "b"}]
    document["stage"] = [{"at_sample": 5, "source": [source]}]
    faults, served = Faults(), 0
    for case in toml_mutations(tmp_path / "mix.toml", document, 200):
        with faults.watch(case):
            serve(tm.Mix.load("mix.toml"))
            served += 1
    assert served and not faults, str(faults)


def test_config_files(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", texts(8))
    table = {"inputs": ["in.jsonl"], "output": "out", "val": 0.2, "where": "text != ''", "max_tokens": "1k"}
    document = {"tokenizer": "bytes", "format": "npy", "shuffle": True, "seed": 1, "shard_tokens": 500}
    document |= {"sample": 0.9, "dtype": "uint16", "piece_size": "4KiB", "name": "a", "dataset": [table]}
    fixed = {"inputs": source, "output": "out", "tokenizer": "bytes", "workers": 1, "overwrite": True}
    faults, built = Faults(), 0
    for case in toml_mutations(tmp_path / "build.toml", document, 40):
        with faults.watch(case):
            for _, request in read_config("build.toml", {}):
                tm.build(**request | fixed)  # a mutated path could lead anywhere
                built += 1
    assert built and not faults, str(faults)


@pytest.mark.parametrize("kind", ["chat", "preference"])
def test_chat_records(tmp_path, kind):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}], "weight": 1}
    tools = [*byte_chats.turns([{"type": "text", "text": "q"}]), call, {"role": "tool", "content": {"a": 1}}]
    seeds = [
        CHAT | PAIR,
        PAIR | {"completion": "c", "system": "s", "history": [["a", "b"]], "input": "i"},
        PAIR | {"messages": [*tools, call], "tools": [{"name": "f"}]},
        PAIR | {"conversations": byte_chats.turns("a", "b", role="from", content="value")},
        {"chosen": "\n\nHuman: a\n\nAssistant: b", "rejected": byte_chats.turns("a", "c")},
    ]
    rng, values = random.Random(0), [*VALUES, "\ud800", "[]", "[1]", "{}", "null", "function_call", "system"]
    records = [mutate_value(rng, rng.choice(seeds), values)[0] for _ in range(1500 * TIMES)]
    byte_chats.build(tmp_path, records, kind, max_bad="100%")
    accounts = tm.verify("out")["records"]
    assert accounts["read"] == len(records) > accounts["written"] > 0
