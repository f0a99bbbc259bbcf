"""MindSpeed-LLM's instruction files are served with the labels that lie beside their ids."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tokenmill as tm

EXPECTED = Path(__file__).parents[1] / "data/mindspeed/expected"


def rows(prefix, field):
    """Read from the format's description: a header of 34 bytes, and then each record's length."""
    stem = f"{EXPECTED / prefix}_packed_{field}_document"
    count = int(np.fromfile(f"{stem}.idx", "<u8", 1, offset=18)[0])
    ends = np.fromfile(f"{stem}.idx", "<i4", count, offset=34).cumsum()
    return [row.tolist() for row in np.split(np.fromfile(f"{stem}.bin", "<i4"), ends[:-1])]


def labels(dataset):
    return [np.where(dataset.loss_mask(n), dataset[n], -100).tolist() for n in range(len(dataset))]


def copy(prefix, folder):
    for path in EXPECTED.glob(f"{prefix}_packed_*"):
        shutil.copy(path, folder)
    return folder / prefix


@pytest.mark.parametrize("prefix", ["alpaca_qwen", "sharegpt_llama3", "alpaca_qwen_cut", "alpaca_qwen_pack"])
@pytest.mark.parametrize(
    "ending", ["", "_packed_input_ids_document", "_packed_labels_document.bin", "_packed_*"]
)
def test_only_the_answers_are_trained(prefix, ending):
    mix = tm.Mix(tm.Source(f"{EXPECTED / prefix}{ending}"), 2048, pack=False, shuffle=False)
    for sample, ids, wanted in zip(mix, rows(prefix, "input_ids"), rows(prefix, "labels"), strict=True):
        assert sample["input_ids"][: len(ids)].tolist() == ids
        assert sample["targets"].tolist() == wanted[1:] + [-100] * (2049 - len(ids))


def test_a_folder_a_view_and_a_conversion_keep_the_mask(tmp_path):
    copy("alpaca_qwen", tmp_path)
    dataset, wanted = tm.open(tmp_path), rows("alpaca_qwen", "labels")
    middle = sorted(map(len, wanted))[len(wanted) // 2]
    assert labels(dataset) == wanted
    assert labels(dataset.where(f"tokens < {middle}")) == [row for row in wanted if len(row) < middle]
    assert labels(tm.convert(tmp_path, tmp_path / "out", workers=1)) == wanted
    assert tm.verify(tmp_path)["kind"] == "chat"


def test_neatly_packed_chats_are_kept_apart():
    dataset, packed = tm.open(EXPECTED / "alpaca_qwen_neat"), []
    for numbers, row in zip(rows("alpaca_qwen_neat", "attention_mask"), rows("alpaca_qwen_neat", "labels")):
        starts = [numbers.index(number) for number in range(1, max(numbers) + 1)]
        packed += [part.tolist() for part in np.split(row, starts[1:])]
    assert labels(dataset) == packed and len(packed) > len(rows("alpaca_qwen_neat", "labels"))


@pytest.mark.parametrize("prefix", ["pair_alpaca_qwen", "pair_sharegpt_qwen"])
def test_pair_files_are_pairs(tmp_path, prefix):
    dataset = tm.open(EXPECTED / prefix)
    for each in dataset, tm.convert(dataset.path, tmp_path / "out", workers=1):
        for place, side in enumerate(("chosen", "rejected")):
            sides = [each.pair(n)[place] for n in range(len(each))]
            assert [ids.tolist() for ids, _ in sides] == rows(prefix, f"{side}_input_ids")
            assert [np.where(mask, ids, -100).tolist() for ids, mask in sides] == rows(
                prefix, f"{side}_labels"
            )
    sample, wanted = tm.Mix(dataset, 2048, shuffle=False)[1], rows(prefix, "rejected_labels")[1]
    assert sample["rejected_targets"][: len(wanted) - 1].tolist() == wanted[1:]
    assert labels(tm.open(EXPECTED / f"{prefix}_packed_chosen_input_ids_document")) == rows(
        prefix, "chosen_labels"
    )


def test_labels_that_do_not_fit_are_refused(tmp_path):
    prefix = copy("alpaca_qwen", tmp_path)
    for suffix in ".bin", ".idx":
        name = f"_packed_labels_document{suffix}"
        shutil.copy(EXPECTED / f"alpaca_alpaca{name}", f"{prefix}{name}")
    with pytest.raises(tm.TokenmillError, match="differ in length"):
        tm.open(prefix)
    Path(f"{prefix}_packed_labels_document.idx").unlink()
    with pytest.raises(tm.TokenmillError, match=r"labels_document.*missing"):
        tm.open(prefix)
