"""A real Ray cluster of two nodes."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from cluster_corpus import ARRANGEMENTS, FILTER, OTHER_PIPELINES, OtherJob, corpus, local, until
from fault_injection import command
from local_clusters import NODE, needs_ray, ray_cluster
from planted_secrets import FILTER as KEYED
from planted_secrets import MARK, files_with_secrets, write_rules
from read_back import published
from run_command import run
from sample_data import write_jsonl

from tokenmill.options import RunOptions
from tokenmill.pipeline.executors.ray import RayExecutor
from tokenmill.pipeline.stage import Item

pytestmark = needs_ray


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ray_cluster() as nodes:
        yield nodes


@pytest.mark.parametrize("options", ARRANGEMENTS, ids=str)
def test_the_local_bytes_though_a_worker_is_lost(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "trap", raising=False)
    source = corpus(tmp_path)
    expected = local(tmp_path, *options, *FILTER)
    (tmp_path / "kill-doc1.0").touch()
    # Quiet, since an estimate would run the filter on this machine.
    result = run(*command(source, "out", *options, *FILTER, "--executor", "ray", "--quiet"))
    assert result.returncode == 0, result.stderr
    assert not (tmp_path / "kill-doc1.0").exists()
    assert published(tmp_path / "out") == expected


def test_in_the_callers_session_a_bad_line_is_named_and_then_mended(tmp_path):
    import ray

    source = corpus(tmp_path)
    build = command(source, tmp_path / "out", "--executor", "ray")
    (source / "5.jsonl").write_text('{"text": "good"}\n{bad\n')
    with ray.init():
        result = run(*build)
        assert result.returncode == 1
        assert "5.jsonl, line 2" in result.stderr
        assert "Traceback" not in result.stderr
        assert "5.jsonl, line 2" in run("status", tmp_path / "out").stdout
        (source / "5.jsonl").write_text('{"text": "good"}\n')
        assert run(*build, "--update").returncode == 0
        assert ray.is_initialized()
    assert published(tmp_path / "out") == local(tmp_path)


@pytest.mark.parametrize("pipeline", OTHER_PIPELINES)
def test_every_other_pipeline_gives_the_local_bytes(tmp_path, monkeypatch, pipeline):
    job = OtherJob(pipeline, tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(
            "tokenmill.pipeline.executors.local.Pool.__enter__"
        )  # No work may be done on this machine.
        job.run("--executor", "ray")
    job.assert_done_with_the_local_bytes()


def test_a_worker_gets_its_folder_and_environment_back(tmp_path, monkeypatch):
    import ray

    def surroundings():
        return os.getpid(), os.getcwd(), os.environ.get("SET_BY_THE_FILTER"), os.environ["HOME"]

    (tmp_path / "meddler.py").write_text(
        "import os\n"
        "def keep(record):\n"
        "    os.environ.update(SET_BY_THE_FILTER='1', HOME='/nowhere')\n"
        "    open(f'worker-{os.getpid()}', 'w').close()\n"
        "    return True\n"
    )
    with ray.init():
        monkeypatch.chdir(tmp_path)
        result = run(*command(corpus(tmp_path), "out", "--filter", "meddler:keep", "--executor", "ray", "-q"))
        assert result.returncode == 0, result.stderr
        used = {int(path.name.removeprefix("worker-")) for path in tmp_path.glob("worker-*")}
        found = ray.get([ray.remote(num_cpus=1)(surroundings).remote() for _ in range(20)])
    assert used & {pid for pid, *_ in found}
    for _, directory, added, home in found:
        assert (added, home) == (None, os.environ["HOME"])
        assert directory != str(tmp_path)


def test_a_stages_cap_counts_nodes_and_not_cores(tmp_path, cluster):
    import ray

    def meet(stage, item):
        import time

        (tmp_path / item.label).touch()
        for _ in range(600):
            if len(seen := os.listdir(tmp_path)) > 1:
                break
            time.sleep(0.1)
        return len(seen), 0

    seen, node = [], cluster.add_node(num_cpus=2, **NODE)
    stage = SimpleNamespace(name="meet", most_running=1, accept=seen.append)
    items = [Item(number, str(number), 1) for number in range(2)]
    try:
        with ray.init():
            RayExecutor(RunOptions()).run_items(SimpleNamespace(run_item=meet), stage, items, lambda *_: None)
    finally:
        cluster.remove_node(node)
    assert seen == [2, 2]


def test_the_local_bytes_though_a_node_is_lost(tmp_path, monkeypatch, cluster):
    import ray

    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "trap", raising=False)
    build = command(corpus(tmp_path), "out", *FILTER, "--executor", "ray", "--quiet")
    expected = local(tmp_path, *FILTER)
    holds = [tmp_path / f"hold-doc{n}.0" for n in range(6)]
    for hold in holds:
        hold.touch()
    with ray.init(), ThreadPoolExecutor(1) as threads:
        node = cluster.add_node(num_cpus=1, **NODE)
        building = threads.submit(run, *build)
        try:
            until(lambda: len(list(tmp_path.glob("held-*"))) == 3)  # Each node is in the middle of a piece.
        finally:
            cluster.remove_node(node, allow_graceful=False)
            for hold in holds:
                hold.unlink()
        result = building.result()
    assert result.returncode == 0, result.stderr
    assert published(tmp_path / "out") == expected


def test_a_key_reaches_the_tasks_and_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rules(tmp_path)
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "kept"}, {"text": "drop"}])
    failed = run(*command(source, "out", "--filter", f"keyed:ok('other-{MARK}')", "--executor", "ray", "-q"))
    assert "PermissionError" in failed.stderr and MARK not in failed.stderr
    assert files_with_secrets("out") == []
    done = run(*command(source, "out", "--filter", KEYED, "--executor", "ray", "-q"))
    assert "dropped 1 filter:refused for ..." in done.stdout, done.stderr
    assert files_with_secrets("out") == []
