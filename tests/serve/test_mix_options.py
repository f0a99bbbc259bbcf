"""Options that apply to chats alone, and validation from a training run's file."""

import pytest
from byte_chats import build, turns
from sample_data import texts, write_jsonl

import tokenmill as tm

NOT_DEFAULT = [{"pack": False}, {"overlong": "drop"}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("options")
    for name, count in (("small", 40), ("large", 200)):
        corpus = write_jsonl(root / f"{name}.jsonl", texts(count, words=4))
        tm.build(corpus, root / name, tokenizer="bytes", val=0.3, workers=1)
    build(root, [{"messages": turns("q" * n, "a")} for n in range(1, 20)])
    return root


@pytest.mark.parametrize("options", NOT_DEFAULT, ids=str)
def test_text_refuses_the_options_of_chats(root, options):
    text = tm.Mix(root / "small", 16, pack=True, overlong="refuse")
    with pytest.raises(tm.UsageError, match=f"{min(options)}= applies to chats"):
        tm.Mix(root / "small", 16, **options)
    with pytest.raises(tm.UsageError, match=f"{min(options)}= applies to chats"):
        text.then(root / "large", at_sample=4, **options)
    with pytest.raises(tm.UsageError, match="hold for a whole run"):
        tm.Mix(root / "out", 32).then(root / "large", at_sample=4, **options)


def test_the_stage_with_the_first_chats_takes_them(root):
    mix = tm.Mix(root / "small", 16).then(root / "out", at_sample=4, pack=False, overlong="drop")
    mix.save(root / "staged.toml")
    for each in (mix, tm.Mix.load(root / "staged.toml")):
        assert len(each) == 4 + 11  # the chats of up to 16 tokens, one a row


def test_a_file_of_text_refuses_them_unless_it_was_saved_so(root, caplog):
    settings = 'seq_len = 16\npack = false\noverlong = "refuse"\nsource = ["small"]\n'
    (root / "text.toml").write_text(settings)
    with pytest.raises(tm.UsageError, match=r"text\.toml: pack= applies to chats"):
        tm.Mix.load(root / "text.toml")
    (root / "text.toml").write_text("version = 1\n" + settings)
    assert len(tm.Mix.load(root / "text.toml")) == len(tm.Mix(root / "small", 16))
    assert "do nothing" in caplog.text


def test_a_runs_file_gives_every_validation_sample_once(root):
    run = tm.Mix({root / "small": 1}, 16, tokens="1M")
    run.then({root / "small": 9, root / "large": 1}, at_sample=9).save(root / "run.toml")
    mix = tm.Mix.load(root / "run.toml", split="val")
    summary = mix.summary()
    assert mix.is_validation and not summary["warnings"]
    assert [source["epochs"] for source in summary["sources"]] == [1, 1]
    assert len(tm.Mix.load(root / "run.toml", split="train")) == len(run)


def test_validation_that_leaves_part_of_a_source_out_is_warned_of(root, caplog):
    tm.Loader(tm.Mix({root / "small": 1, root / "large": 1}, 16, split="val"), 2)
    [warning] = caplog.messages
    assert "Validation covers only" in warning and "large" in warning
