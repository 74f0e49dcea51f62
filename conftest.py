import gc
import os
import subprocess
import sys
import tempfile
from multiprocessing.process import BaseProcess
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import shardpipes as sp
from shardpipes.settings import Settings, adopt

settings.register_profile(
    "seeded",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=15)
torch.set_num_threads(1)  # tests fork, and OpenMP's threads don't survive that
# `datasets` and TRL report their use to other hosts, unless these are set before they are imported.
os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1")


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="skip the tests that need a trainer or a process"
    )
    parser.addoption(
        "--whole-tables", action="store_true", help="check every case that a release recorded"
    )


def pytest_configure(config):
    settings.load_profile("quick" if config.getoption("--quick") else "seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the collector off the imported modules, which it would search and copy in every fork."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _earlier_objects_frozen():
    """Do the same for what earlier tests left, such as late imports. Trainers collect often."""
    gc.collect()
    gc.freeze()


def pytest_ignore_collect(collection_path, config):
    """Only to import the trainers takes seconds."""
    if config.getoption("--quick") and collection_path.name.startswith("test_"):
        return "pytestmark = pytest.mark.frameworks" in collection_path.read_text() or None
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        for item in items:
            if item.get_closest_marker("frameworks") or item.get_closest_marker("exhaustive"):
                item.add_marker(pytest.mark.skip("slow"))


@pytest.fixture(autouse=True, scope="session")
def _one_process_if_quick(request):
    """A test is skipped as it starts a process, so that no list of such tests can go stale."""
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--quick"):
            for owner, name in (
                (BaseProcess, "start"),
                (subprocess.Popen, "__init__"),
                (os, "fork"),
            ):
                patch.setattr(owner, name, lambda *_, **__: pytest.skip("needs another process"))
        yield


@pytest.fixture(scope="session")
def _caches(tmp_path_factory):
    """One folder for all, as `mktemp` lists every folder that it has made."""
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def _isolated(_caches, monkeypatch):
    launchers = ("RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    for name in (*launchers, "SHARDPIPES_DATASET_DISTRIBUTION", "SHARDPIPES_MIRROR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SHARDPIPES_CACHE", tempfile.mkdtemp(dir=_caches))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if hub_constants := sys.modules.get("huggingface_hub.constants"):  # It has read the variable.
        monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    startup = Path(__file__).parent / "tests/scripts/startup"
    monkeypatch.setenv("PYTHONPATH", str(startup), prepend=os.pathsep)
    adopt(Settings(retry_seconds=0.5))
    yield
    adopt(Settings())


@pytest.fixture(scope="session")
def real_data():
    """The folder of real sample files."""
    if not os.environ.get("SHARDPIPES_TEST_DATA"):
        pytest.skip("SHARDPIPES_TEST_DATA is not set")
    return Path(os.environ["SHARDPIPES_TEST_DATA"])


@pytest.fixture(autouse=True)
def _names_for_docstring_examples(doctest_namespace):
    doctest_namespace.update(sp=sp, torch=torch)
