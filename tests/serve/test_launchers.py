"""No launcher leaves every process as rank 0 of 1."""

from types import SimpleNamespace

import pytest
from sample_data import texts, write_jsonl

import tokenmill as tm

JOBS = {
    "SLURM_NTASKS is 4": {"SLURM_NTASKS": "4"},
    "SLURM_STEP_NUM_TASKS is 2": {"SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "4", "SLURM_PROCID": "1"},
    "OMPI_COMM_WORLD_SIZE is 4": {"OMPI_COMM_WORLD_SIZE": "4", "SLURM_NTASKS": "1"},
    "PMI_SIZE is 4": {"PMI_SIZE": "4", "PMI_RANK": "0"},
    "WORLD_SIZE is 8": {"WORLD_SIZE": "8", "SLURM_NTASKS": "1"},
    "PMIX_RANK is 3": {"PMIX_RANK": "3"},
}


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launchers")
    source = write_jsonl(folder / "in.jsonl", texts(20))
    return tm.Mix(tm.build(source, folder / "out", tokenizer="bytes", workers=1), 8)


def launch(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def first(loader):
    return next(iter(loader))["input_ids"].tolist()


@pytest.mark.parametrize("evidence", JOBS)
def test_a_job_of_several_processes_must_give_its_ranks(mix, monkeypatch, evidence):
    alone = first(tm.Loader(mix, 4))
    launch(monkeypatch, JOBS[evidence])
    for partly in {}, {"dp_rank": 0}:
        with pytest.raises(tm.UsageError, match=f"{evidence}, so give dp_rank.*dp_rank=0 and dp_size=1"):
            tm.Loader(mix, 4, **partly)
    assert first(tm.Loader(mix, 4, dp_rank=0, dp_size=1)) == alone
    assert first(tm.Loader(mix, 2, 0, 2)) + first(tm.Loader(mix, 2, 1, 2)) == alone


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": "1", "SLURM_PROCID": "0"},
        {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "1"},
        {"SLURM_NTASKS": "4", "WORLD_SIZE": "1"},
    ],
)
def test_a_process_that_was_launched_alone_needs_no_ranks(mix, monkeypatch, variables):
    launch(monkeypatch, variables)
    assert tm.Loader(mix, 4).dp_size == 1


def test_a_process_group_counts_even_if_it_is_joined_later(mix):
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    early = tm.Loader(mix, 4)
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        for serve in (lambda: tm.Loader(mix, 4)), (lambda: first(early)):
            with pytest.raises(tm.UsageError, match="distributed has 2 ranks"):
                serve()
    finally:
        dist.destroy_process_group()


def test_the_provider_has_samples_for_every_task(monkeypatch):
    from tokenmill.compat.mindspeed.provider import _data_parallel_size

    launch(monkeypatch, {"PMIX_RANK": "3"})
    with pytest.raises(tm.UsageError, match="data_parallel_size"):
        _data_parallel_size(SimpleNamespace())
    launch(monkeypatch, {"SLURM_NTASKS": "4"})
    assert _data_parallel_size(SimpleNamespace()) == 4
    assert _data_parallel_size(SimpleNamespace(data_parallel_size=2)) == 2
