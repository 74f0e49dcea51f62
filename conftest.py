import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import shardpipes as sp

settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.set_num_threads(1)  # tests fork, and OpenMP's threads don't survive that


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "SHARDPIPES_DATASET_DISTRIBUTION", "SHARDPIPES_MIRROR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SHARDPIPES_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield
    sp.configure(dataset_distribution=None)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real sample files."""
    if not os.environ.get("SHARDPIPES_TEST_DATA"):
        pytest.skip("SHARDPIPES_TEST_DATA is not set")
    return Path(os.environ["SHARDPIPES_TEST_DATA"])


@pytest.fixture(autouse=True)
def _names_for_docstring_examples(doctest_namespace):
    doctest_namespace.update(sp=sp, torch=torch)
