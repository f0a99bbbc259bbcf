"""Another tool's test file is never trained on unless it is named."""

import numpy as np
import pytest

import tokenmill as tm


def save(folder, *names):
    """Each file holds its own number, ten times."""
    folder.mkdir()
    for number, name in enumerate(names):
        np.save(folder / name, np.full(10, number, np.uint16))
    return folder


def files(path, **options):
    return [int(document[0]) for document in tm.open(path, **options)]


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("wiki.train", "wiki.dev", "wiki.TEST"),
        ("test_train_0", "test_val_0", "test_test_0"),
        ("latest", "heldout", "testset2"),
    ],
)
def test_each_file_is_in_its_own_split(tmp_path, names, caplog):
    folder = save(tmp_path / "data", *names)
    assert [files(folder, split=split) for split in ("train", "val", "test")] == [[0], [1], [2]]
    assert f"left out: {names[2]}.npy" in caplog.text
    assert files(folder / "*.npy") == [0]
    assert files(folder / f"{names[2]}.npy") == files(folder / f"{names[2]}*") == [2]
    assert {token for sample in tm.Mix(folder, 3) for token in sample["input_ids"]} == {0}
    converted = tm.convert(folder, tmp_path / "out", workers=1).path
    assert (files(converted), files(converted, split="val")) == ([0], [1])


@pytest.mark.parametrize("names", [("test",), ("test", "val")])
def test_a_folder_with_no_training_file_is_refused(tmp_path, names):
    with pytest.raises(tm.TokenmillError, match=r"no training file, and test\.npy is a test file"):
        tm.Mix(save(tmp_path / "data", *names), 3)
