"""Random histories of the commands that write or carry columns, checked against a plain model.

After each step, every condition gives the model's documents, or is refused with a command that then mends it.
"""

import random
import re
import shlex
import zlib
from collections import defaultdict
from dataclasses import dataclass, field, replace

import pytest
from byte_chats import template, turns
from fault_injection import inject, spare_the_start_up
from run_command import run
from sample_data import write_jsonl

import tokenmill as tm

STEPS = 12
QUIETLY = ["--workers", 1, "--quiet"]


def words(seed, count):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=5)) for _ in range(count))


ITEMS = {name: words(name, 30) for name in ("b1", "b2")}  # Each benchmark has one item.
# Documents are drawn from few texts, so that many are copies. Different texts share too little to be alike.
TEXTS = [words(n, 30) for n in range(12)]
TEXTS += [f"{words(name + tail, 30)} {item}" for name, item in ITEMS.items() for tail in "xy"]


@dataclass(frozen=True)
class Model:
    path: object
    records: dict  # by id
    built: bool = True  # It is false for the result of `convert`.
    edition: int = 0  # of the classifier that gives the column `q`. It is 0 until that has run.
    benchmarks: frozenset = frozenset()
    dedup: tuple | None = None  # Its options, once it has run.
    # Which copy is kept may depend on the order in which they came, once documents are added or moved.
    in_order: bool = True
    settled: dict = field(default_factory=dict)  # Marks that later appends must not change.

    def q(self, record):
        """A value that depends on the text alone. The classifier fails on some."""
        value = zlib.crc32(f"{self.edition} {record['text']}".encode()) % 6
        return None if value == 5 else value

    def conditions(self):
        """Each that can be asked, with what it means for a record and its mark as a duplicate."""

        def is_high(record, marked=None):
            return self.q(record) is not None and self.q(record) >= 2

        def is_clean(record, marked=None):
            return not any(ITEMS[name] in record["text"] for name in self.benchmarks)

        found = {"score >= 2": lambda record, marked: record["score"] >= 2}
        if self.edition:
            found["q >= 2"] = is_high
            found["score >= 3 or q >= 2"] = lambda record, marked: record["score"] >= 3 or is_high(record)
        if self.benchmarks:
            found["not contaminated"] = is_clean
        if self.dedup is not None:
            found["score < 3 and not duplicate"] = lambda record, marked: record["score"] < 3 and not marked
        return found


def split_names(path):
    """Validation comes first, as it does for dedup."""
    return sorted({shard["split"] for shard in tm.open(path).summary()["shards"]}, reverse=True)


class RefusedError(Exception):
    pass


class History:
    def __init__(self, folder, seed, kind):
        self.folder, self.kind, self.chance = folder, kind, random.Random(f"{kind} {seed}")
        self.files, self.count, self.copies = {}, 0, 0
        self.options = ["--tokenizer", "bytes", "--keep", "id,score", *QUIETLY]
        self.layout = self.chance.choice([[], ["--val", "30%"], ["--shard-tokens", 900]])
        if kind == "chat":
            self.options += ["--kind", "chat", "--template", template(folder)]
        for name, item in ITEMS.items():
            write_jsonl(folder / f"{name}.jsonl", [{"text": item}])
        self.model = Model(folder / "data", {})
        self.append(12)

    def new_records(self, count):
        self.count += count
        return [
            {"id": n, "text": self.chance.choice(TEXTS), "score": self.chance.randrange(5)}
            for n in range(self.count - count, self.count)
        ]

    def write(self, name, records):
        self.files[name] = records
        if self.kind == "chat":
            records = [
                {"id": each["id"], "score": each["score"], "messages": turns(each["text"], "Yes.")}
                for each in records
            ]
        return write_jsonl(self.folder / "raw" / name, records)

    def table(self, model):
        rows = [{"id": n, "q": model.q(record)} for n, record in model.records.items()]
        rows = [row for row in rows if row["q"] is not None] or rows
        return write_jsonl(self.folder / "table.jsonl", rows)

    # The steps

    def append(self, count=5):
        model, records = self.model, self.new_records(count)
        name = f"{len(self.files):02}.jsonl"
        self.write(name, records)
        source = self.folder / "raw" / ("" if model.built else name)
        after = replace(
            model,
            records=model.records | {each["id"]: each for each in records},
            in_order=model.dedup is None,
        )
        self.perform(["build", source, "-o", model.path, "--append", *self.options, *self.layout], after)

    def update(self):
        """One record is removed, one gets another text, and one is put in front of them."""
        if not self.model.built:
            return self.append()
        name = self.chance.choice(sorted(self.files))
        removed, changed, *others = self.chance.sample(self.files[name], len(self.files[name]))
        self.write(name, [*self.new_records(1), changed | {"text": self.chance.choice(TEXTS)}, *others])
        records = {each["id"]: each for own in self.files.values() for each in own}
        assert removed["id"] not in records
        after = replace(self.model, records=records, settled={})
        return self.perform(
            [
                "build",
                self.folder / "raw",
                "-o",
                after.path,
                "--update",
                "--drop-missing",
                *self.options,
                *self.layout,
            ],
            after,
        )

    def convert(self):
        model, self.copies = self.model, self.copies + 1
        options = self.chance.choice([["--shuffle"], ["--val", "30%"], ["--shard-tokens", 700], ["--where"]])
        records = model.records
        if options == ["--where"]:
            conditions = {
                each: holds for each, holds in model.conditions().items() if "duplicate" not in each
            }
            options.append(condition := self.chance.choice(sorted(conditions)))
            records = {n: record for n, record in records.items() if conditions[condition](record, None)}
        if len(records) >= 6:
            path = self.folder / f"copy{self.copies}"
            after = replace(
                model, path=path, records=records, built=False, in_order=model.dedup is None, settled={}
            )
            self.perform(["convert", model.path, "-o", path, *options, *QUIETLY], after)
            self.layout = ["--val", "30%"] if "--val" in options or "val" in split_names(path) else []

    def annotate(self):
        model, how = self.model, self.chance.choice(["--fill", "--replace"])
        after = replace(model, edition=model.edition + 1, settled={})
        if how == "--fill" and model.edition:
            after = model
        self.perform(
            ["annotate", model.path, "--from", self.table(after), "--on", "id", how, "--quiet"], after
        )

    def dedup(self):
        model = self.model
        choices = [(), (), ("--by", "score"), ("--prefer", "score"), *[("--by", "q")] * bool(model.edition)]
        options = (
            model.dedup
            if model.dedup is not None and self.chance.random() < 0.6
            else self.chance.choice(choices)
        )
        after = model if options == model.dedup else replace(model, dedup=options, in_order=True, settled={})
        self.perform(["dedup", model.path, *options, *QUIETLY], after)

    def decontaminate(self):
        name = self.chance.choice(sorted(ITEMS))
        after = replace(self.model, benchmarks=self.model.benchmarks | {name})
        self.perform(
            [
                "decontaminate",
                after.path,
                "--key",
                "text",
                "--benchmark",
                self.folder / f"{name}.jsonl",
                *QUIETLY,
            ],
            after,
        )

    # Running and checking

    def perform(self, arguments, after):
        if self.model.records and self.chance.random() < 0.25:
            self.kill(arguments, after)
        self.succeed(arguments)
        self.model = after

    def kill(self, arguments, after):
        """The dataset shows all of the command's work or none of it."""
        number = self.chance.randint(1, 30)
        print("killed at change", number, "of", *arguments)
        try:
            inject(arguments, "SIGKILL", number)
        except AssertionError:  # It was refused before it changed that much.
            return
        try:
            self.check(self.model, mend=False)
        except AssertionError:
            self.check(after, mend=False)

    def succeed(self, arguments, depth=0):
        print(*arguments)
        if (result := run(*arguments)).returncode:
            self.mend(result.stderr, depth + 1)
            result = run(*arguments)
        assert result.returncode == 0, result.stderr

    def mend(self, message, depth=0):
        print("refused:", message)
        commands = re.findall(r"`tokenmill ((?:annotate|dedup|decontaminate) [^`]+)`", message)
        assert commands and depth < 3, message
        for command in commands[0].split(" && tokenmill "):
            arguments = [self.table(self.model) if word == "TABLE" else word for word in shlex.split(command)]
            self.succeed([*arguments, *(["--quiet"] if arguments[0] == "annotate" else QUIETLY)], depth)

    def ids(self, dataset, condition, mend):
        try:
            return dataset.where(condition).table("id")["id"].to_pylist()
        except tm.TokenmillError as error:
            assert re.search(r"\d+ (of [\d,]+ )?documents?|out of date", str(error)), error
            if not mend:
                raise RefusedError from error
            self.mend(str(error))
        return dataset.where(condition).table("id")["id"].to_pylist()

    def check(self, model, mend):
        """Returns the marks of dedup, if they could be read."""
        splits = [tm.open(model.path, name) for name in split_names(model.path)]
        orders = [split.table("id")["id"].to_pylist() for split in splits]
        assert sorted(n for order in orders for n in order) == sorted(model.records)
        for split, order in zip(splits, orders):
            assert all(model.records[n]["text"] in split.text(place) for place, n in enumerate(order))
        for name, has_run in [("q", model.edition), ("duplicate", model.dedup is not None)]:
            assert (name in splits[0].columns) == bool(has_run)

        marks = self.check_marks(model, splits, orders, mend)
        for condition, holds in model.conditions().items():
            for split, order in zip(splits, orders):
                if marks or "duplicate" not in condition:
                    expected = [n for n in order if holds(model.records[n], marks.get(n))]
                    try:
                        assert self.ids(split, condition, mend) == expected, condition
                    except RefusedError:
                        continue
        return marks

    def check_marks(self, model, splits, orders, mend):
        """One copy of each text is kept. It is the first, or the best, unless it was kept before others came."""
        if model.dedup is None:
            return {}
        try:
            kept = {n for split in splits for n in self.ids(split, "not duplicate", mend)}
        except RefusedError:
            return {}
        clusters = defaultdict(list)
        for n in (n for order in orders for n in order):
            record = model.records[n]
            clusters[record["text"], record["score"] if model.dedup == ("--by", "score") else None].append(n)
        for cluster in clusters.values():
            assert len(kept.intersection(cluster)) == 1, cluster
            if model.in_order and "--prefer" not in model.dedup:
                assert cluster[0] in kept, cluster
            elif model.in_order and len(splits) == 1:
                assert max(cluster, key=lambda n: model.records[n]["score"]) in kept, cluster
        marks = {n: n not in kept for n in model.records}
        assert model.settled.items() <= marks.items()
        return marks

    def step(self):
        steps = [self.append, self.update, self.convert, self.annotate, self.dedup, self.decontaminate]
        self.chance.choices(steps, [3, 2, 1, 2, 2, 2])[0]()
        # A column is often left as it is, so that later steps meet values that are missing or out of date.
        if marks := self.check(self.model, mend=self.chance.random() < 0.5):
            self.model = replace(self.model, settled=marks)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", ["text", "chat"])
def test_every_condition_is_right_or_is_refused_with_its_mend(tmp_path, monkeypatch, kind, seed):
    spare_the_start_up(monkeypatch)
    history = History(tmp_path, seed, kind)
    for _ in range(STEPS):
        history.step()
    history.check(history.model, mend=True)
    assert tm.verify(history.model.path)["ok"]
