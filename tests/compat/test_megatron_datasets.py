import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from megatron_core import megatron
from run_command import run
from sample_data import texts, write_jsonl

import tokenmill as tm
from tokenmill.compat import megatron as ours
from tokenmill.compat.megatron.blended import greedy
from tokenmill.errors import TokenmillError

EOD = 9
EOD_OPTIONS = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")
INDICES = ("document_index", "sample_index", "shuffle_index", "dataset_index", "dataset_sample_index")


def corpus(prefix, seed, shortest=0):
    rng = np.random.default_rng(seed)
    builder = ours.IndexedDatasetBuilder(f"{prefix}.bin", [np.uint16, np.int32][seed % 2])
    longest = rng.choice([6, 30, 90])
    for _ in range(rng.integers(80, 150)):
        lengths = rng.integers(shortest, longest, rng.integers(4)).tolist()
        builder.add_document(rng.integers(EOD + 1, size=sum(lengths)), lengths)
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def settings(**given):
    tokenizer = SimpleNamespace(vocab_size=50, eod=EOD, eos=EOD, unique_identifiers={})
    usual = {"random_seed": 1, "sequence_length": 8, "tokenizer": tokenizer}
    return usual | dict.fromkeys(EOD_OPTIONS, False) | given


def build(sizes, options, kind="GPTDataset", gpt=ours, blended=ours):
    config = gpt.GPTDatasetConfig(**options)
    return blended.BlendedMegatronDatasetBuilder(getattr(gpt, kind), sizes, lambda: True, config).build()


def original(sizes, options, kind="GPTDataset"):
    return build(sizes, options, kind, megatron("gpt_dataset"), megatron("blended_megatron_dataset_builder"))


def same_item(got, want):
    assert got.keys() == want.keys()
    for key, value in want.items():
        assert (type(got[key]), got[key].dtype) == (type(value), value.dtype), key
        assert got[key].tolist() == value.tolist(), key


def same(got, want):
    assert type(got).__name__ == type(want).__name__
    if want is None:
        return
    assert len(got) == len(want)
    if isinstance(want, list):
        for pair in zip(got, want):
            same(*pair)
        return
    for name in INDICES:
        if hasattr(want, name):
            np.testing.assert_array_equal(getattr(got, name), getattr(want, name), name, strict=True)
    parts = getattr(want, "datasets", [])
    same(list(getattr(got, "datasets", [])), list(parts))
    numbers = random.Random(0).sample(range(len(want)), min(len(want), 12))
    if numbers and not parts:
        numbers += [None, int(want.shuffle_index.argmax())]  # the filler, and the one that may be short
    for number in numbers:
        for part in parts or [want]:
            part.masks_and_position_ids_are_cached = False  # or one item's padding leaks into the next
        same_item(got[number], want[number])


def random_options(rng):
    switches = (
        *EOD_OPTIONS,
        "create_attention_mask",
        "drop_last_partial_validation_sequence",
        "add_extra_token_to_sequence",
        "allow_ambiguous_pad_tokens",
        "mmap_bin_files",
    )
    options = settings(
        random_seed=rng.randrange(2**32),
        sequence_length=rng.choice([1, 2, 7, 16]),
        inter_document_masking=rng.random() < 0.3,
        mid_level_dataset_surplus=rng.choice([0.005, 0.5]),
        **{name: rng.random() < 0.5 for name in switches},
    )
    if options["inter_document_masking"]:  # Megatron crashes on a sample with more pieces than tokens
        options["sequence_length"] += 16
    named = {"pad": 3, "special_tokens_dict": {"pad_token": 3, "bos_token": rng.choice([3, 4])}}
    vars(options["tokenizer"]).update(rng.choice([{}, {"pad": 0}, {"pad": 3}, {"pad": EOD}, named]))
    return options


@pytest.mark.filterwarnings("ignore:The pad token")
@pytest.mark.parametrize("seed", range(60))
def test_random_runs_have_megatrons_indices_and_items(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("tokenmill.compat.megatron.gpt._CHUNK", [3, 50, 10**4][seed % 3])
    rng = random.Random(seed)
    options = random_options(rng)
    # Megatron crashes where an empty sequence ends a partial sample.
    partial = options["add_extra_token_to_sequence"] and not options["drop_last_partial_validation_sequence"]
    prefixes = [corpus(tmp_path / str(n), rng.randrange(10**6), int(partial)) for n in range(4)]
    weighted = rng.random() < 0.5

    def blend():
        chosen = rng.sample(prefixes, rng.randint(1, 4))
        return chosen, [rng.choice([1, 2, 0.1 + rng.random()]) for _ in chosen] if weighted else None

    if seed % 2:
        options |= {"blend": blend(), "split": rng.choice(["100", "8,2", "60/25/15", "2,0,1", "0,.5,.5"])}
    else:
        blends = [blend(), blend(), rng.choice([blend(), None])]
        options |= {"blend_per_split": blends, "multiple_validation_sets": rng.random() < 0.5}
    sizes = [
        rng.choice([rng.randint(1, 60), rng.randint(60, 2000), 300 if weighted else None]) for _ in "tvt"
    ]
    try:
        want = original(sizes, options)
    except IndexError:
        with pytest.raises(IndexError, match="surplus"):
            build(sizes, options)
    else:
        for _ in ("built", "cached"):
            same(build(sizes, options), want)


@pytest.mark.filterwarnings("ignore:The pad token")
@pytest.mark.parametrize("seed", range(3))
def test_mock_data_is_megatrons(seed):
    options = random_options(random.Random(seed)) | {"sequence_length": 700}
    same(
        build([100, None, 10], options, "MockGPTDataset"),
        original([100, None, 10], options, "MockGPTDataset"),
    )


@pytest.mark.parametrize("sizes", [[60_000, 0, 0], [None] * 3])
def test_a_blend_large_enough_to_compile_is_megatrons(tmp_path, sizes):
    prefixes = [corpus(tmp_path / str(number), number) for number in range(12)]
    weights = [1 + number % 3 for number in range(12)] if sizes[0] else None
    options = settings(blend=(prefixes, weights), split="1", sequence_length=1)
    same(build(sizes, options), original(sizes, options))


@pytest.mark.parametrize("count", [1, 2, 3, 7, 32, 33])
@pytest.mark.parametrize("size", [300, 120_000])
def test_ties_in_a_blend_fall_as_in_megatron(count, size):
    weights = np.random.default_rng(count).integers(1, 3, count).astype(float)
    weights /= weights.sum()
    expected = np.zeros(size, np.int16), np.zeros(size, np.int64)
    megatron("helpers").build_blending_indices(*expected, weights, count, size, False)
    assert np.array_equal(greedy(weights, size, None, 1.0), expected)


@pytest.mark.parametrize("words", [None, ["a"], ["a", " b "], ["1", "a ", "2.5", "b"], ["1", "a", "b"]])
def test_blend_lists_are_read_as_megatron_reads_them(words):
    assert ours.get_blend_from_list(words) == megatron("utils").get_blend_from_list(words)


def test_a_stale_or_damaged_cache_is_not_used(tmp_path):
    for step, (seed, extra) in enumerate([(1, True), (2, True), (2, False), (2, False)]):
        blend = [corpus(tmp_path / "a", seed)], [1]
        options = settings(blend=blend, split="1", add_extra_token_to_sequence=extra)
        for path in (tmp_path / "cache").glob("*.npy") if step == 3 else ():
            path.write_bytes(path.read_bytes()[:140])
        got = build([200, 0, 0], options | {"path_to_cache": str(tmp_path / "cache")})
        same(got, original([200, 0, 0], options | {"path_to_cache": str(tmp_path / f"fresh{step}")}))


def test_empty_sequences_that_crash_megatron_are_served(tmp_path):
    builder = ours.IndexedDatasetBuilder(tmp_path / "a.bin")
    builder.add_document(range(1, 21), [1] * 20 + [0] * 200)
    builder.finalize(tmp_path / "a.idx")
    options = settings(
        sequence_length=3,
        blend=([str(tmp_path / "a")], None),
        split="0,1",
        inter_document_masking=True,
        drop_last_partial_validation_sequence=False,
    )
    items = list(build([None] * 3, options)[1])
    assert [item["cu_seqlens"][3:].tolist() for item in items] == [[3]] * 7
    assert sum(item["loss_mask"].sum() for item in items) == 19


def test_an_empty_split_is_an_error(tmp_path):
    with pytest.raises(TokenmillError, match=r"valid split .* has no tokens"):
        build([10, 10, 10], settings(blend=([corpus(tmp_path / "a", 1)], None), split="9999,1"))


def test_spawned_workers_serve_the_same_items(tmp_path):
    blend = [corpus(tmp_path / str(number), number) for number in range(2)], [1, 2]
    dataset = build([12, 0, 0], settings(blend=blend, split="1"))[0]
    loader = torch.utils.data.DataLoader(dataset, 12, num_workers=1, multiprocessing_context="spawn")
    (batch,) = loader
    same_item(batch, torch.utils.data.default_collate([dataset[number] for number in range(12)]))


def test_mix_provider_gives_the_sizes_asked_for(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", texts(40))
    assert run("build", source, "-o", tmp_path / "out", "--tokenizer", "bytes").returncode == 0
    mix = tm.Mix(tmp_path / "out", seq_len=16)
    train, valid, test = ours.mix_provider(mix, mix)([1000, None, 5])
    assert (len(train), len(valid), test) == (1000, len(mix), None)
    want = original(
        [1, 0, 0], settings(sequence_length=16, blend=([corpus(tmp_path / "a", 1)], None), split="1")
    )
    (batch,) = torch.utils.data.DataLoader(
        train, batch_sampler=ours.MegatronPretrainingSampler(1000, 998, 2, 0, 1)
    )
    for key in ("tokens", "labels", "loss_mask", "position_ids"):
        assert (batch[key].shape, batch[key].dtype) == ((2, 16), want[0][0][key].dtype)
    assert batch["tokens"][:, 1:].tolist() == batch["labels"][:, :-1].tolist()
