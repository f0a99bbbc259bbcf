"""What any release stored, every later one opens whole."""

import json
from pathlib import Path

import pytest

import tokenmill as tm

RELEASES = sorted(path.parent for path in (Path(__file__).parent / "data/released").glob("*/expected.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param, json.loads((request.param / "expected.json").read_text())


def test_its_datasets_open_and_convert(release, tmp_path):
    folder, expected = release
    assert {"text", "chat", "preference"} <= expected["datasets"].keys()
    for name, known in expected["datasets"].items():
        assert tm.verify(folder / name)["fingerprint"] == known["fingerprint"]
        assert tm.status(folder / name)["state"] == "done"
        for dataset in (tm.open(folder / name), tm.convert(folder / name, tmp_path / name)):
            assert known == {
                "fingerprint": dataset.fingerprint,
                "documents": len(dataset),
                "text": dataset.text(1),
                "trained": dataset.loss_mask(1).sum(),
                "origin": list(dataset.origin(1)),
            }


def test_its_mix_and_state_go_on_with_the_same_batches(release):
    folder, expected = release
    loader = tm.Loader(tm.Mix.load(folder / "mix.toml"), 2, dp_rank=1, dp_size=2)
    loader.load_state_dict(json.loads((folder / "state.json").read_text()))
    served = [{key: batch[key].tolist() for key in ("input_ids", "targets", "source")} for batch in loader]
    assert served == expected["batches"] != []
