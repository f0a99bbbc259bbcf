"""Outputs of MindSpeed-LLM itself, which ours must equal."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from run_command import run

from tokenmill.compat.mindspeed import build_blended_mtf_dataset

GOLDEN = Path(__file__).parents[1] / "data/mindspeed"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
IDS = SimpleNamespace(pad=2, eos=2)


def lines(name):
    return [json.loads(line) for line in (GOLDEN / name).read_text().splitlines()]


@pytest.mark.parametrize(
    "case", json.loads((GOLDEN / "cases.json").read_text()), ids=lambda case: case["prefix"]
)
def test_preprocess_writes_the_same_bytes(case, tmp_path):
    paths = ["--input", GOLDEN / case["input"], "--output-prefix", tmp_path / case["prefix"]]
    done = run("preprocess", "mindspeed", *paths, "--tokenizer-name-or-path", TOKENIZER, *case["flags"])
    assert done.returncode == 0, done.stderr
    stem = case["prefix"] + ("_text_document" if case["prefix"].startswith("text") else "_packed_")
    expected = {path.name: path.read_bytes() for path in (GOLDEN / "expected").glob(f"{stem}*")}
    assert expected
    assert {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")} == expected


@pytest.mark.parametrize(
    "case", lines("samples.jsonl"), ids=lambda case: f"{case['prefix']}{list(case['options'])}"
)
def test_samples_are_the_same(case):
    settings = case["split"], case["seq_length"], case["num_samples"], case["seed"]
    prefix, args = str(GOLDEN / "expected" / case["prefix"]), SimpleNamespace(**case["options"])
    blends = build_blended_mtf_dataset([prefix], *settings, args=args, tokenizer=IDS)
    for blend, order in zip(blends, case["shuffle_index"].values(), strict=True):
        assert (blend and blend.datasets[0].shuffle_index.tolist()) == order
        for position, row in enumerate(order or []):
            item = {key: np.asarray(value).tolist() for key, value in blend[position].items()}
            assert item == case["item_by_row"][str(row)] | {"dataset_id": 0}


@pytest.mark.parametrize("case", lines("blends.jsonl"), ids=lambda case: str(case["weights"]))
def test_blends_are_the_same(case):
    words = [str(GOLDEN / "expected" / prefix) for prefix in case["prefixes"]]
    if case["weights"]:
        words = [str(word) for pair in zip(case["weights"], words) for word in pair]
    train, _, _ = build_blended_mtf_dataset(
        [",".join(words)], case["split"], 40, case["num_samples"], case["seed"]
    )
    assert [list(entry) for entry in train.dataset_index_map] == case["train_index_map"]
    assert [item["dataset_id"] for item in train] == [dataset for dataset, _ in case["train_index_map"]]
