"""The examples for Lightning, Accelerate and Ray Train, each on 2 ranks x 2 workers."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import shardpipes as sp
from helpers import free_port, run, run_on_ray, torchrun_command

pytestmark = pytest.mark.frameworks

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
SAMPLES = list(range(203))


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
    run_on_ray(EXAMPLES / "train_ray.py", tmp_path)
    assert_three_fresh_epochs(tmp_path)
    states = [torch.load(path)["loader"] for path in tmp_path.glob("regression/*/state.pt")]
    assert sorted(state["epoch"] for state in states) == [1, 2, 3]
