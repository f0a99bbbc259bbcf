"""No command deletes or replaces an input, or a file that our records do not list."""

import json
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fault_injection import spare_the_start_up
from read_back import documents
from run_command import run
from sample_data import texts, write_jsonl

import tokenmill as tm
from tokenmill.pipeline import runner
from tokenmill.shards.formats import FORMATS

QUICK = ("--workers", 1, "-q")
RERUNS = ("--update", "--overwrite")


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    spare_the_start_up(monkeypatch)
    monkeypatch.setattr("os.fsync", lambda number: None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "raw/a.jsonl", texts(12))


def put(path, content=b"theirs"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def raw_parquet(path, *said):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"text": list(said)}), path)
    return path.read_bytes()


def build(source, out, *options):
    return run("build", source, "-o", out, "--tokenizer", "bytes", *QUICK, *options)


def preprocess(source, prefix, *options):
    null = ("--tokenizer-type", "NullTokenizer", "--vocab-size", 100)
    return run(
        "preprocess", "megatron", "--input", source, "--output-prefix", prefix, *null, *QUICK, *options
    )


def ok(result):
    assert result.returncode == 0, result.stderr
    return result


def refused(result, path):
    assert result.returncode == 1 and str(path) in result.stderr, result.stderr


def test_an_input_with_a_shards_name_outlives_overwrite(tmp_path):
    held = raw_parquet(source := tmp_path / "a/train_00000.parquet", "one", "two")
    for options in ([], ["--overwrite"], ["--update"]):
        ok(build(source, "a", *options))
    assert documents(tm.open("a")) == ["one", "two"] and tm.verify("a")["ok"]
    for options in (["--overwrite"], ["--update"], ["--overwrite", "--dry-run"]):
        result = build(source, "a", "--format", "parquet", *options)
        refused(result, source)
        assert "is an input" in result.stderr
    assert source.read_bytes() == held


@pytest.mark.parametrize("format", ["megatron", "parquet"])
@pytest.mark.parametrize("named", ["b", "link"])
def test_a_raw_file_with_a_shards_name_is_read_and_our_shards_are_not(tmp_path, format, named):
    write_jsonl(tmp_path / "b/a.jsonl", ["first"])
    (tmp_path / "link").symlink_to("b")
    ok(build(named, "b", "--format", format))
    held = raw_parquet(added := tmp_path / "b/web_train_00001.parquet", "second")
    for rerun in RERUNS:
        assert "left out" not in ok(build(named, "b", "--format", format, rerun)).stdout
        assert documents(tm.open("b")) == ["first", "second"] and added.read_bytes() == held


def test_our_own_shard_is_kept_while_it_is_an_input(tmp_path, source):
    ok(build(source, "out"))
    (tmp_path / "link").symlink_to("out")
    refused(run("convert", "link", "-o", "out", "--shuffle", "--overwrite", *QUICK), "out/")
    (tmp_path / "ids.txt").symlink_to("out/train_00000.idx")
    refused(build("ids.txt", "out", "--overwrite", "--max-bad", 9), "train_00000.idx is an input")
    assert documents(tm.open("out")) == texts(12)


@pytest.mark.parametrize("name", ["train_00000.bin", "val_00000.idx", "tokenmill.json", "train_00000.bin/a"])
@pytest.mark.parametrize("options", [[], ["--update"], ["--overwrite"], ["--append"]], ids=str)
def test_a_file_in_the_way_is_named(tmp_path, source, name, options):
    theirs = put(tmp_path / "out" / name)
    refused(build(source, "out", *options), tmp_path / "out" / name.partition("/")[0])
    assert theirs.read_bytes() == b"theirs"


def test_an_append_does_not_take_a_name_that_is_in_use(tmp_path, source):
    ok(build("raw", "out"))
    theirs = put(tmp_path / "out/train_00001.bin")
    write_jsonl(tmp_path / "raw/b.jsonl", ["new"])
    refused(build("raw", "out", "--append"), theirs)
    theirs.rename("elsewhere")
    ok(build("raw", "out", "--append"))
    assert len(tm.open("out")) == 13


def test_a_file_that_comes_during_the_work_is_kept(tmp_path, source, monkeypatch):
    job_of, theirs = runner.job_of, tmp_path / "out/train_00000.bin"
    monkeypatch.setattr(runner, "job_of", lambda pipeline: put(theirs) and job_of(pipeline))
    refused(build(source, "out"), theirs)
    assert theirs.read_bytes() == b"theirs"


@pytest.mark.parametrize("lost", ["tokenmill.json", ".tokenmill/built.json"])
def test_either_record_is_enough_to_replace_a_dataset(tmp_path, source, lost):
    ok(build(source, "out", "--shard-tokens", 500))
    assert (tmp_path / "out/train_00001.bin").exists()
    put(tmp_path / "out" / lost, b"damaged")
    ok(build(source, "out", "--overwrite"))
    assert tm.verify("out")["ok"] and not (tmp_path / "out/train_00001.bin").exists()


def test_split_lines_replaces_only_the_shards_that_it_made(tmp_path):
    source, split = (
        put(tmp_path / "a", b"1\n2\n3\n"),
        ("split-lines", "a", "-o", "out", *QUICK, "--overwrite"),
    )
    theirs = put(tmp_path / "out/a.shard_00")
    refused(run(*split), theirs)
    theirs.unlink()
    ok(run(*split, "--size", 2))
    refused(run("split-lines", "a", "out/a.shard_01", *split[2:]), "a.shard_01 is an input")
    record = tmp_path / "out/.tokenmill/a/record"
    for fields in (4, 3):  # tokenmill 0.1.0 stored three.
        record.write_text(json.dumps(json.loads(record.read_text())[:fields]))
        theirs = put(tmp_path / "out/a.shard_03")
        refused(run(*split), theirs)
        theirs.unlink()
    assert tm.split_lines(source, "out", 2, workers=1)["files"][0]["skipped"]
    ok(run(*split))
    assert sorted(path.name for path in tmp_path.glob("out/a*")) == ["a.shard.COMPLETE", "a.shard_00"]


def test_preprocess_replaces_only_the_pairs_that_it_made(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "1 2", "title": "3"}])
    theirs = put(tmp_path / "p_text_document.bin")
    refused(preprocess(source, "p"), theirs)
    theirs.rename("elsewhere")
    for key in ("text", "title", "text"):
        ok(preprocess(source, "p", "--json-keys", key))
    assert tm.open("p_text_document")[0].tolist() == [1, 2]


def test_a_merge_replaces_only_the_pairs_that_it_made(tmp_path):
    (tmp_path / "in").mkdir()
    ok(preprocess(write_jsonl(tmp_path / "a.jsonl", ["1 2"]), "in/p"))
    merge = ("preprocess", "mindspeed", "--input", "in", "--output-prefix", "m", "--merge-group-keys", "text")
    theirs, part = put(tmp_path / "m_text.idx"), put(tmp_path / "m_text.bin.part")
    refused(run(*merge), theirs)
    theirs.rename("elsewhere")
    for _ in range(2):
        ok(run(*merge))
    assert tm.open("m_text")[0].tolist() == [1, 2] and part.read_bytes() == b"theirs"


def test_a_report_replaces_only_a_report(tmp_path, source):
    ok(build(source, "out"))
    theirs = put(tmp_path / "index.html", b"<!doctype html>\n<title>Mine</title>")
    refused(run("report", "out", "-o", theirs), theirs)
    assert b"Mine" in theirs.read_bytes()
    for _ in range(2):
        ok(run("report", "out", "-o", "report.html"))
    ok(build("report.html", "pages"))
    refused(run("report", "pages", "-o", "report.html"), "report.html is an input")


def every_kind_of_name():
    suffixes = sorted({suffix for format in FORMATS.values() for suffix in format.suffixes.values()})
    stems = ["train_00000", "train_00001", "val_00000", "train_123456", "web_train_00001", "train_1", "test"]
    names = [stem + suffix for stem in stems for suffix in suffixes]
    names += [f"{folder}/{name}" for folder in ("val", "sub") for name in names[::3]]
    names += [f"a.jsonl.shard{end}" for end in ("_00", "_77", ".COMPLETE", "_00.bak")]
    names += ["p_text_document.bin", "p_text_document.idx", "p_x.bin", "tokenmill.json", "tokenmill.json.bak"]
    hidden = [".hidden", ".0123456789abcdef.tmp", ".tokenmill/mine", ".tokenmill/documents/mine.ends"]
    return [
        *names,
        *hidden,
        "README.md",
        "a b*[1].bin",
        "train_00000.bin.bak",
        "train_00002.bin/inner",
        "é.txt",
    ]


@pytest.mark.parametrize("seed", range(len(FORMATS)))
def test_files_of_any_name_outlive_every_command(tmp_path, seed):
    """Where a command refuses, the file that it names is moved away, until the command succeeds."""
    rng, out, theirs = random.Random(seed), tmp_path / "out", {}
    source = write_jsonl(tmp_path / "a.jsonl", [" ".join(map(str, range(n, n + 9))) for n in range(40)])
    ok(build(source, "first"))

    def plant():
        for name in rng.sample(every_kind_of_name(), 40):
            for path in (out / name, tmp_path / "out.old" / name):
                if not path.exists() and not path.parent.is_file():
                    theirs[path] = put(path, rng.randbytes(9)).read_bytes()

    def insist(command):
        plant()
        while True:
            result = command()
            assert {path: path.read_bytes() for path in theirs} == theirs
            if result.returncode == 0:
                return
            named = [p for p in theirs if any(f"{each} is " in result.stderr for each in (p, p.parent))]
            assert result.returncode == 1 and named, result.stderr
            del theirs[named[0]]
            named[0].unlink()
            if named[0].name == "inner":
                shutil.rmtree(named[0].parent)

    def layout(rerun):
        format = sorted(FORMATS)[seed] if rng.random() < 0.7 else rng.choice(sorted(FORMATS))
        more = rng.choice([[], ["--val", 0.3], ["--shard-tokens", 99], ["--name", "web"], ["--shuffle"]])
        return ["--format", format, *more, *(["--drop-missing"] if rerun == "--update" else []), rerun]

    for rerun in rng.sample(RERUNS, 2):
        for command in (["build", source, "--tokenizer", "bytes"], ["convert", "first"]):
            arguments = [*command, "-o", out, *QUICK, *layout(rerun)]
            insist(lambda arguments=arguments: run(*arguments))
            assert tm.open(out).summary()["documents"] == 40
    for size in (400, 900):
        insist(lambda size=size: run("split-lines", source, "-o", out, "--size", size, "--overwrite", *QUICK))
    for options in ([], ["--append-eod"]):
        insist(lambda options=options: preprocess(source, out / "p", *options))
    insist(lambda: run("dedup", out, *QUICK))
    insist(lambda: run("decontaminate", out, "--benchmark", source, "--key", "text", *QUICK))
    insist(lambda: build(source, out, "--overwrite"))
    assert len(theirs) > 100
