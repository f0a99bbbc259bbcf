import subprocess
import sys
from pathlib import Path

import pytest
from sample_data import write_jsonl
from sample_reviews import reviews

import tokenmill as tm

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english#POSITIVE"


def test_a_sentiment_model_labels_a_sample_and_the_mix_has_the_glad_reviews(tmp_path):
    pytest.importorskip("transformers")
    texts = reviews(240)
    source = write_jsonl(
        tmp_path / "web.jsonl", [*texts, texts[0], "Home | Shop", "Это страница на русском."]
    )
    example = Path(__file__).parents[1] / "examples/fineweb_edu.py"
    options = ["--model", MODEL, "--sample", "0.4", "--threshold", "0.5"]
    done = subprocess.run(
        [sys.executable, example, source, tmp_path, *options], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Kept 120 of 243 documents" in done.stdout
    web = tm.open(tmp_path / "web")
    assert 60 < len(web.where("label != null")) < 130
    assert list(web.where("edu != null and edu >= 0.5").texts()) == texts[::2]
    assert len(tm.Mix.load(tmp_path / "edu.toml")) >= 7
