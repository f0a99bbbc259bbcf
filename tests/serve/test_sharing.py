"""A Loader among threads and processes, and the memory of its batches."""

import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch
from loader_as_dataset import Wrapper
from sample_data import texts, write_jsonl
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import tokenmill as tm

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharing")
    corpus = write_jsonl(root / "a.jsonl", texts(200))
    return tm.build(corpus, root / "a", tokenizer="bytes", val=0.2, workers=1).path


@pytest.fixture(scope="module")
def mix(data):
    return tm.Mix(data, seq_len=32, samples=200)


def rows(batches):
    return [row for batch in batches for row in batch["input_ids"].tolist()]


class MadeInWorkers(IterableDataset):
    def __init__(self, mix, as_ranks):
        self.mix, self.as_ranks = mix, as_ranks

    def __iter__(self):
        worker = get_worker_info()
        yield from tm.Loader(self.mix, 2, *((worker.id, worker.num_workers) if self.as_ranks else ()))


def in_a_fork(call):
    """What a forked child returns or raises."""
    ours, theirs = multiprocessing.Pipe()

    def answer():
        try:
            theirs.send(call())
        except tm.UsageError as error:
            theirs.send(str(error))

    child = multiprocessing.get_context("fork").Process(target=answer)
    child.start()
    try:
        assert ours.poll(60), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize(("workers", "context"), [(1, "fork"), (2, "fork"), (1, "spawn")])
def test_a_loader_refuses_to_be_copied_into_workers(mix, workers, context):
    options = {"num_workers": workers, "multiprocessing_context": context}
    with pytest.raises(tm.UsageError, match="cannot be used inside a DataLoader's workers"):
        next(iter(DataLoader(Wrapper(tm.Loader(mix, 2)), None, **options)))


def test_a_dataloader_with_no_workers_may_wrap_a_loader(mix):
    loader = tm.Loader(mix, 2)
    assert rows(DataLoader(Wrapper(loader), None)) == rows(tm.Loader(mix, 2))
    assert loader.position == 200


def test_loaders_made_in_workers_must_be_ranks(mix):
    def served(workers, as_ranks):
        made = MadeInWorkers(mix, as_ranks)
        return rows(DataLoader(made, None, num_workers=workers, multiprocessing_context="fork"))

    assert served(1, False) == served(2, True) == rows(tm.Loader(mix, 2))
    with pytest.raises(tm.UsageError, match="2 workers would serve the same samples"):
        served(2, False)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_loader_is_no_dataset(mix, batch_size):
    with pytest.raises(tm.UsageError, match="iterate over it directly"):
        next(iter(DataLoader(tm.Loader(mix, 2), batch_size)))


@pytest.mark.parametrize("prefetch", [0, 4])
def test_a_fork_refuses_the_parents_loader_and_may_make_its_own(mix, prefetch):
    expected, loader = rows(tm.Loader(mix, 2)), tm.Loader(mix, 2, prefetch=prefetch)
    first = next(batches := iter(loader))
    for use in (lambda: rows(batches), lambda: rows(loader), lambda: loader.skip(1)):
        assert "made in another process" in in_a_fork(use)
    assert in_a_fork(lambda: rows(tm.Loader(mix, 2, prefetch=prefetch))) == expected
    saved = pickle.dumps(loader)
    assert in_a_fork(lambda: rows(pickle.loads(saved))) == expected[2:]
    assert rows([first, *batches]) == expected


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("prefetch", [None, 4])
def test_threads_get_each_sample_once(mix, shared, prefetch):
    loader, together = tm.Loader(mix, 2, prefetch=prefetch), threading.Barrier(4, timeout=60)

    def take(batches):
        taken = []
        for _ in range(26):  # one round more than there are batches for
            together.wait()
            taken += islice(batches, 1)
        return taken

    iterators = [iter(loader)] * 4 if shared else [iter(loader) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        served = [row for taken in threads.map(take, iterators) for row in rows(taken)]
    assert sorted(served) == sorted(rows(tm.Loader(mix, 2))) and loader.position == 200


def test_a_validation_pass_can_be_shared_by_threads_but_not_restarted_by_one(data):
    loader = tm.Loader(tm.Mix(data, seq_len=32, split="val"), 2)
    expected = rows(loader)
    with ThreadPoolExecutor(1) as thread:
        first = next(batches := iter(loader))
        assert rows([first]) + thread.submit(rows, batches).result() == expected
        next(batches := iter(loader))
        assert thread.submit(rows, loader).result() == expected
    with pytest.raises(tm.UsageError, match="started this validation Loader over"):
        next(batches)


@pytest.mark.parametrize("prefetch", [0, 4])
def test_a_loop_that_was_left_goes_on(mix, prefetch):
    loader = tm.Loader(mix, 2, prefetch=prefetch)
    assert rows(islice(loader, 3)) + rows(loader) == rows(tm.Loader(mix, 2))


@pytest.mark.parametrize(
    "hold",
    [lambda a: a, lambda a: a[1:][0, 2:], lambda a: torch.from_numpy(a)[1], memoryview, lambda a: a.T],
)
def test_what_is_held_of_a_batch_is_never_written_again(data, hold):
    mix = tm.Mix(data, seq_len=1024, samples=160, boundaries=True)
    held, copies = [], []
    for batch in tm.Loader(mix, 16):
        for key in ("input_ids", "targets", "position_ids"):
            held.append(hold(batch[key]))
            copies.append(held[-1].tolist())
    assert [each.tolist() for each in held] == copies


def test_a_loader_sent_to_a_pool_of_processes_is_refused(tmp_path):
    tm.build(write_jsonl(tmp_path / "in.jsonl", texts(20)), tmp_path / "data", tokenizer="bytes")
    loader = tm.Loader(tm.Mix(tmp_path / "data", 8), 2)
    with (
        multiprocessing.get_context("fork").Pool(1) as pool,
        pytest.raises(tm.UsageError, match="another process"),
    ):
        pool.apply(list, [loader])
