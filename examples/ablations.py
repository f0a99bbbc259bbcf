"""Three kinds of experiment on one build: quality thresholds, a language mix, and repeats by quality band.

    python examples/ablations.py FOLDER

The corpus is made up, with FineWeb-Edu's fields. Each experiment is saved as a file that `tokenmill mix` shows.
"""

import json
import random
import sys
from pathlib import Path

import tokenmill as tm

WORDS = {
    "en": ["the", "river", "carries", "sand", "down", "to", "a", "wide", "sea"],
    "de": ["der", "Fluss", "trägt", "Sand", "hinab", "in", "ein", "weites", "Meer"],
    "fr": ["le", "fleuve", "porte", "du", "sable", "vers", "une", "vaste", "mer"],
}
SEQ_LEN = 256


def write_corpus(path: Path) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(3000):
            [language] = rng.choices(list(WORDS), [90, 8, 2])
            score = round(rng.triangular(0.6, 5, 2), 2)
            record = {
                "text": " ".join(rng.choices(WORDS[language], k=rng.randrange(20, 200))),
                "score": score,
                "int_score": round(score),
                "language": language,
                "url": f"https://example.org/{language}/{number}",
            }
            print(json.dumps(record), file=file)


def show(mix: tm.Mix, path: Path) -> None:
    mix.save(path)
    batch = next(iter(tm.Loader(mix, batch_size=4)))
    print(f"\n{path.name}: {len(mix):,} samples, in batches of {batch['input_ids'].shape}")
    for source in mix.summary()["sources"]:
        print("  {name:<12} {share:7.1%} {tokens:>10,} tokens {epochs:5.2f} epochs".format(**source))


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_corpus(folder / "edu.jsonl")
    columns = ["score", "int_score", "language", "url"]
    edu = tm.build(folder / "edu.jsonl", folder / "edu", tokenizer="bytes", keep=columns, workers=1)

    # Every threshold gets the same budget, so a stricter one repeats its documents more.
    for threshold in (2, 3, 4):
        source = tm.Source(edu, name=f"score >= {threshold}", where=f"score >= {threshold}")
        show(tm.Mix(source, SEQ_LEN, tokens="400k"), folder / f"threshold-{threshold}.toml")

    # An alpha below 1 lifts the small languages.
    source = tm.Source(edu, name="edu", by="language", alpha=0.3)
    show(tm.Mix(source, SEQ_LEN, tokens="400k"), folder / "languages.toml")

    # The better a band, the more often it is served. The epochs decide how long the run is.
    source = tm.Source(edu, name="edu", by="int_score", epochs={1: 0.25, 2: 0.5, 3: 1, 4: 2, 5: 4})
    show(tm.Mix(source, SEQ_LEN), folder / "repeats.toml")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
