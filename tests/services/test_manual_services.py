"""The manual's pages that need a service run as written: the Hub and S3 are stand-ins, Slurm and Ray are real."""

import io
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants
from local_clusters import needs_ray, needs_slurm, ray_cluster, slurm_cluster
from manual import NEEDS_SERVICES, run_page
from manual_inputs.building import records, write_corpus
from stand_in_hub import Hub

GPT2 = "models--openai-community--gpt2"


@pytest.fixture(autouse=True)
def cache_with_only_gpt2(tmp_path_factory, monkeypatch):
    """The stand-in's files must not land in the user's own cache under the name of a real dataset."""
    cache = tmp_path_factory.mktemp("hub")
    (cache / GPT2).symlink_to(Path(constants.HF_HUB_CACHE) / GPT2)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HF_HOME", str(cache))


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def test_every_page_that_needs_a_service_is_run_here():
    assert NEEDS_SERVICES == ["docs/hub.md", "docs/clusters.md"]


def test_the_guide_to_the_hub_and_s3(s3, tmp_path, monkeypatch):
    write_corpus(tmp_path)
    s3.name = "my-bucket"
    s3.client.create_bucket(Bucket=s3.name)
    s3.upload(tmp_path / "corpus", "raw")
    files = {f"sample/10BT/00{n}_00000.parquet": parquet(records()[n::2]) for n in range(2)}
    card = {"configs": [{"config_name": "sample-10BT", "data_files": "sample/10BT/*"}]}
    with Hub() as hub:
        hub.add("HuggingFaceFW/fineweb-edu", files, card)
        for name, value in hub.env.items():
            monkeypatch.setenv(name, value)
        run_page("docs/hub.md", tmp_path)


@needs_slurm
@needs_ray
def test_the_guide_to_clusters(tmp_path):
    write_corpus(tmp_path)
    with slurm_cluster(), ray_cluster():
        run_page("docs/clusters.md", tmp_path)
