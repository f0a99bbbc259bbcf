"""What a mix says of chats in different templates, and of numbers that are too large."""

import byte_chats
import pytest
from run_command import run
from sample_data import texts, write_jsonl

import tokenmill as tm

CHATS = [{"messages": byte_chats.turns(f"q{n}", "a")} for n in range(9)]
DIFFERENT = "built with different chat templates"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixes")
    for name, opening in ("a", ""), ("same", ""), ("other", "#"):
        byte_chats.build(folder / name, CHATS, source=opening + byte_chats.TEMPLATE)
    tm.build(write_jsonl(folder / "in.jsonl", texts(90)), folder / "text", tokenizer="bytes", workers=1)
    return folder


def mix_file(folder, text):
    (folder / "mix.toml").write_text(text)
    return folder / "mix.toml"


def test_different_templates_are_named_once(folder, tmp_path):
    path = mix_file(folder, 'seq_len = 32\nsource = ["a/out", "text", "same/out", "other/out"]')
    said = run("mix", path).stderr
    assert said.count(DIFFERENT) == 1 and f"{folder}/a/out and {folder}/other/out were" in said
    assert DIFFERENT in run("report", path, "-o", tmp_path / "report.html").stdout
    assert DIFFERENT in (tmp_path / "report.html").read_text()


def test_one_template_is_no_concern_until_a_later_stage_brings_another(folder):
    mix = tm.Mix([folder / "a/out", folder / "same/out", folder / "text"], 32)
    assert not mix.summary()["warnings"]
    assert DIFFERENT in mix.then(folder / "other/out", at_sample=2).summary()["warnings"][0]


def test_a_conversion_remembers_its_templates(folder, tmp_path, caplog):
    copy = tm.convert(folder / "a/out", tmp_path / "copy", shuffle=True, workers=1)
    assert not tm.Mix([copy, folder / "same/out"], 32).summary()["warnings"] and DIFFERENT not in caplog.text
    merged = tm.convert([copy.path, folder / "other/out"], tmp_path / "merged", workers=1)
    assert DIFFERENT in caplog.text
    assert DIFFERENT in tm.Mix([copy, folder / "other/out"], 32).summary()["warnings"][0]
    assert f"The parts of {merged.path} were {DIFFERENT}" in tm.Mix(merged, 32).summary()["warnings"][0]


TOP = ["seq_len", "tokens", "samples", "seed", "epochs", "max_seq_len", "global_batch", "align", "max_epochs"]
PLACES = [
    *(f'{key} = N\nsource = "text"' for key in TOP),
    *(f'[[source]]\npath = "text"\n{key} = N' for key in ("epochs", "weight", "max_epochs", "eos_id")),
    *(f'[[source]]\npath = "text"\nby = "file"\n{key} = N' for key in ("epochs", "alpha")),
    *(f'source = "text"\n[[stage]]\nsource = "text"\n{key} = N' for key in ("at_sample", "at_tokens")),
    'source = "text"\n[[stage]]\nsource = "text"\nat_sample = 5\nepochs = N',
    'source = {"text" = N, "a/out" = 1}',
]


@pytest.mark.parametrize(
    "number", ["1e15", "4e18", "1e29", "1e300", "inf", "nan", "-1", "1e-29", "9" * 5000], ids=len
)
def test_no_number_gives_a_traceback(folder, number):
    for place in PLACES:
        text = ("" if place.startswith("seq_len") else "seq_len = 12\n") + place.replace("N", number)
        done = run("mix", mix_file(folder, text))
        assert done.returncode == 0 or "mix.toml" in done.stderr or "max_epochs" in done.stderr, (text, done)
        if number in ("1e300", "inf", "nan", "-1"):
            assert done.returncode, text
        elif not done.returncode:  # What is accepted can be served to its end.
            mix = tm.Mix.load(folder / "mix.toml")
            assert len(mix[-1]["input_ids"]) == 12


def test_too_many_epochs_are_refused_by_name(folder):
    done = run("mix", mix_file(folder, 'seq_len = 1\nepochs = 1e15\nsource = "text"'))
    assert done.returncode == 2 and "epochs" in done.stderr and "at most 2^62" in done.stderr
    with pytest.raises(tm.UsageError, match=r"at most 2\^62"):
        tm.Mix(folder / "text", 1, epochs=1).then(tm.Source(folder / "text", epochs=1e20))


def test_a_batch_that_no_memory_holds_is_refused(folder):
    with pytest.raises(tm.UsageError, match="at most 67,108,864 rows"):
        tm.Loader(tm.Mix(folder / "text", 12, global_batch=1e15), drop_last=False)
