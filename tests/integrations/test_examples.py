"""The examples for Lightning, Accelerate and Ray Train, each on 2 ranks x 2 workers."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import shardpipes as sp
from helpers import free_port, run, torchrun_command

pytestmark = pytest.mark.frameworks

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
SAMPLES = list(range(203))
# With a process namespace too, nothing that Ray starts outlives the test.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
]


def logged(folder, steps=None):
    """The ids that each epoch trained on, over the first `steps` steps of all ranks."""
    epochs = defaultdict(list)
    for log in sorted(folder.glob("rank*.jsonl")):
        for epoch, ids in map(json.loads, log.read_text().splitlines()[:steps]):
            epochs[epoch] += ids
    return epochs


def assert_three_fresh_epochs(folder):
    assert len(list(folder.glob("rank*.jsonl"))) == 2
    epochs = logged(folder).values()
    assert [sorted(ids) for ids in epochs] == [SAMPLES] * 3
    assert len(set(map(tuple, epochs))) == 3


def test_lightning(tmp_path):
    def launch(*arguments):
        loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        run([sys.executable, EXAMPLES / "train_lightning.py", *arguments], env=loopback)

    first, second = tmp_path / "first", tmp_path / "second"
    launch(first)
    assert_three_fresh_epochs(first)
    launch(second, "--devices=3", f"--resume={first / 'epoch=0-step=5.ckpt'}")
    epochs = logged(second)
    epochs[0] += logged(first, 5)[0]
    assert [sorted(ids) for ids in epochs.values()] == [SAMPLES] * 3


def test_accelerate(tmp_path):
    command = torchrun_command(2, EXAMPLES / "train_accelerate.py", tmp_path)
    run(command, env={"ACCELERATE_USE_CPU": "1"})
    assert_three_fresh_epochs(tmp_path)
    assert torch.load(tmp_path / "checkpoint/custom_checkpoint_0.pkl")["epoch"] == 3


def test_the_batch_that_rays_wrapper_holds_is_not_counted():
    wrap = pytest.importorskip("ray.train.torch.train_loop_utils")._WrappedDataLoader
    loader = sp.DataLoader(range(10), 2)
    wrapper = wrap(loader, torch.device("cpu"), False)  # this starts no part of Ray
    assert [loader.state_dict()["position"] for _ in wrapper] == [2, 4, 6, 8, 0]
    assert loader.epoch == 1


def test_ray(tmp_path):
    probe = [*ISOLATED, "true"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("Ray runs only in a network namespace, and none can be made")
    script = Path(__file__).parents[1] / "scripts/ray_on_loopback.py"
    # Ray's sockets lie under this folder, and the path of a socket must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        command = [*ISOLATED, sys.executable, script, EXAMPLES / "train_ray.py", tmp_path]
        run(command, env=environment)
    assert_three_fresh_epochs(tmp_path)
    states = [torch.load(path)["loader"] for path in tmp_path.glob("regression/*/state.pt")]
    assert sorted(state["epoch"] for state in states) == [1, 2, 3]
