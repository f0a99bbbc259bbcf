"""A learned scorer beside fastText with word bigrams: python -m benchmarks.score_models CORPORA."""

import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import fasttext

import tokenmill as tm
from benchmarks.english import english_prose
from benchmarks.harness import TOKENMILL, Bench, call, cpu_seconds, peer, ratios, spread, table

_FOLDS = 5
# fastText's defaults learn little from a few thousand labels, so it gets the longer training that its tutorial advises.
_FASTTEXT = {"wordNgrams": 2, "epoch": 25, "lr": 1.0, "bucket": 500_000, "thread": 1, "verbose": 0}


def _read(path: Path) -> list[dict[str, str]]:
    with open(path, "rb") as lines:
        return list(map(json.loads, lines))


def _build(bench: Bench, name: str, records: list[dict[str, str]]) -> Path:
    source, dataset = bench.scratch / f"{name}.jsonl", bench.scratch / name
    source.write_text("".join(json.dumps(record) + "\n" for record in records))
    tm.build(
        source,
        output=dataset,
        tokenizer="gpt2",
        quiet=True,
        keep=[key for key in records[0] if key != "text"],
    )
    return dataset


def _fasttext(bench: Bench, records: list[dict[str, str]], column: str, **changes: int) -> fasttext.FastText:
    lines = bench.scratch / "fasttext.txt"
    lines.write_text(
        "".join(f"__label__{each[column]} {' '.join(each['text'].split())}\n" for each in records)
    )
    return fasttext.train_supervised(str(lines), **_FASTTEXT | changes)


def _accuracy_row(
    bench: Bench, name: str, records: list[dict[str, str]], column: str, folds: int
) -> list[object]:
    """Both learn from the same four fifths, and are tried on the rest."""
    records = [record | {"fold": str(number % _FOLDS)} for number, record in enumerate(records)]
    dataset, model = _build(bench, name, records), bench.scratch / "fold.npz"
    true, ours, theirs = [], [], []
    for fold in map(str, range(folds)):
        held = [each for each in records if each["fold"] == fold]
        true += [each[column] for each in held]
        tm.learn(dataset, column=column, output=model, where=f'fold != "{fold}"')
        tm.score(dataset, {f"fold{fold}": model}, where=f'fold == "{fold}"', workers=1)
        ours += tm.open(dataset).table(f"fold{fold}")[0].drop_null().to_pylist()
        other = _fasttext(bench, [each for each in records if each["fold"] != fold], column)
        labels, _ = other.predict([" ".join(each["text"].split()) for each in held])
        theirs += [each[0].removeprefix("__label__") for each in labels]
    guesses = [statistics.mode(true)] * len(true)
    shares = [
        statistics.mean(a == b for a, b in zip(true, each, strict=True)) for each in (ours, theirs, guesses)
    ]
    return [name, len(true), *(f"{share:.1%}" for share in shares)]


def accuracy(bench: Bench) -> None:
    """The sentiment model's labels are kept beside the corpora, since they are slow to make."""
    if not (sentiment := bench.corpora / "sentiment.jsonl").exists():
        call(peer("transformers_label", bench.corpora / "prose.jsonl", sentiment))
    rows = [
        _accuracy_row(bench, "sources", _read(bench.tenth("prose.jsonl")), "source", 1),
        _accuracy_row(bench, "sentiment", _read(sentiment), "label", _FOLDS),
    ]
    table(
        "Accuracy from the same labels", ["labels", "held out", "learn", "fastText", "commonest label"], rows
    )


def speed(bench: Bench) -> None:
    """Our start-up is the time to score one document. fastText is timed on a tenth, with its lines already read."""
    records = _read(english_prose(bench.corpora))
    whole, single = _build(bench, "english", records), _build(bench, "single", records[:1])
    sample = _build(bench, "tenth", records[::10])
    ours, theirs = bench.scratch / "speed.npz", bench.scratch / "speed.bin"
    tm.learn(_build(bench, "few", records[::40]), column="source", output=ours)
    _fasttext(bench, records[::40], "source", epoch=1).save_model(str(theirs))

    def seconds(dataset: Path) -> float:
        shutil.rmtree(bench.out, ignore_errors=True)
        shutil.copytree(dataset, bench.out)
        return cpu_seconds([*TOKENMILL, "score", bench.out, "--with", f"x={ours}", "--workers", 1])

    size, sample_size = (
        sum(len(each["text"].encode()) for each in records[::step]) / 1e6 for step in (1, 10)
    )
    total, net, other = [], [], []
    for _ in range(bench.rounds):
        spent = seconds(whole)
        total.append(size / spent)
        net.append(size / (spent - seconds(single)))
        other.append(sample_size / float(call(peer("fasttext_predict", theirs, f"{sample}.jsonl"))))
    header = ["learned, whole process", "learned, less start-up", "fastText's prediction", "ratio"]
    row = [spread(total, 0), spread(net, 0), spread(other, 1), ratios(net, other, 1)]
    table(f"Scoring {size:.0f} MB of English, in MB a CPU second", header, [row])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (accuracy, speed):
            measure(Bench(Path(sys.argv[1]), Path(scratch), rounds=3))
