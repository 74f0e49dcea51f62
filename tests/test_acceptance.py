"""The torchrun example, killed mid-epoch and started again."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from helpers import forked_torchrun, kill_with_children, run, run_forked_torchrun, torchrun_command

EXAMPLE = Path(__file__).parents[1] / "docs/examples/train_torchrun.py"
STALL = Path(__file__).parent / "scripts/stall_at_step.py"
SAMPLES = list(range(203))


def saved(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_at_step(step, folder):
    """SIGKILL the launcher, its ranks and their workers. Returns how many processes that was."""
    with forked_torchrun(2, STALL, step, folder, EXAMPLE, folder) as launcher:
        while len(list(folder.glob("stalled*"))) < 2:
            assert launcher.is_alive()
            time.sleep(0.05)
        job = kill_with_children(launcher.pid)
    while any(map(is_alive, job)):
        time.sleep(0.05)
    return len(job)


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
def test_a_killed_job_resumes_on_the_same_layout_and_on_another(tmp_path):
    whole, same, other = (tmp_path / name for name in ("whole", "same", "other"))
    run_forked_torchrun(2, EXAMPLE, whole)
    unbroken = saved(whole)
    assert [sorted(ids) for ids in unbroken["trained_on"]] == [SAMPLES] * 3
    assert len(set(map(tuple, unbroken["trained_on"]))) == 3

    # An epoch has 13 steps, so this is two steps after the checkpoint at step 4 of epoch 1.
    same.mkdir()
    assert kill_at_step(13 + 6, same) >= 1 + 2 + 2 * 2
    assert list(map(len, saved(same)["trained_on"])) == [203, 4 * 16, 0]
    shutil.copytree(same, other)

    run(torchrun_command(2, EXAMPLE, same))  # new interpreters, which share nothing with the rest
    assert saved(same)["trained_on"] == unbroken["trained_on"]
    torch.testing.assert_close(saved(same)["model"], unbroken["model"], rtol=0, atol=0)

    run_forked_torchrun(3, EXAMPLE, other, "--workers=1")
    assert [sorted(ids) for ids in saved(other)["trained_on"]] == [SAMPLES] * 3
    assert saved(other)["loader"]["ranks"] == 3
