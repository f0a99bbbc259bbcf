#!/bin/sh
# Install the last commit into a new environment, from a wheel and then from a git URL, and use it there.
set -eu
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels "git+file://$repository"
seq 1000 | sed 's/.*/{"text": "Document number &."}/' > corpus.jsonl
for source in wheels/*.whl "git+file://$repository"; do
    venv/bin/pip install --quiet "$source"
    venv/bin/tokenmill build corpus.jsonl -o data --tokenizer gpt2 --overwrite --json | grep -q '"engine": "fastokens"'
    venv/bin/tokenmill verify data
    venv/bin/python -c '
import tokenmill as tm
assert next(iter(tm.Loader(tm.Mix("data", seq_len=16), batch_size=4)))["input_ids"].shape == (4, 16)
for extra, use in {
    "s3": lambda: tm.open("s3://bucket/data"),
    "ray": lambda: tm.build("corpus.jsonl", "other", tokenizer="bytes", executor="ray"),
    "torch": lambda: tm.Loader(tm.Mix("data", seq_len=16), batch_size=4, device="cpu"),
}.items():
    try:
        use()
    except tm.TokenmillError as error:
        assert "pip install" in str(error) and f"[{extra}]" in str(error), error
    else:
        raise AssertionError(f"{extra} worked without its extra")
'
    venv/bin/pip uninstall --quiet --yes tokenmill
done
