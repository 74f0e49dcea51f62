"""The scripts of the tutorial and the README, killed and resumed as their readers would."""

import re
import time
from pathlib import Path

import torch

from helpers import forked_torchrun, kill_with_children, run_forked_torchrun

ROOT = Path(__file__).parents[1]

# Runs before each step of the README's script. It records the batch, or stalls mid-epoch.
BEFORE_STEP = """
def before_step(epoch, x, steps=[]):
    steps.append(epoch)
    if os.getenv("WORLD_SIZE") == "2" and steps.count(1) == 6:
        open(f"stalled-{dist.get_rank()}", "w").close()
        time.sleep(99)
    with open(f"{epoch}-{os.getpid()}.seen", "a") as file:
        print(*x.flatten().tolist(), file=file)
"""


def first_block(language, page="docs/tutorial.md"):
    text = (ROOT / page).read_text()
    return re.search(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[1]


def kill_on_two_ranks(script, stalled):
    with forked_torchrun(2, script) as launcher:
        while not stalled.exists():
            assert launcher.is_alive()
            time.sleep(0.05)
        kill_with_children(launcher.pid)


def test_each_epoch_holds_each_sample_once_across_a_kill(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(first_block("python"), {})
    script, stalled = tmp_path / "train.py", tmp_path / "stalled"
    stall = "if first and seen.sum() > 2500: Path('stalled').touch(); time.sleep(99)"
    script.write_text(first_block("py").replace("time.sleep(0.1)", stall))
    kill_on_two_ranks(script, stalled)
    assert torch.load("checkpoint.pt")["seen"].sum(1).tolist() == [2000, 512, 0]

    script.write_text(first_block("py").replace("time.sleep(0.1)", "pass"))
    run_forked_torchrun(3, script)
    assert torch.load("checkpoint.pt")["seen"].eq(1).all()

    run_forked_torchrun(1, script)  # from an epoch's last step, so with nothing left to train on
    assert torch.load("checkpoint.pt")["seen"].eq(1).all()


def test_the_readme_script_resumes_on_other_ranks_and_without_torchrun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = first_block("python", "README.md").replace("torch.cuda.is_available()", "False")
    code = code.replace("optimizer.zero_grad()", "before_step(epoch, x); optimizer.zero_grad()")
    code = f"import time\n{BEFORE_STEP}\n{code}"
    script = tmp_path / "train.py"

    def seen(epoch):
        files = tmp_path.glob(f"{epoch}-*.seen")
        return sorted(float(value) for file in files for value in file.read_text().split())

    script.write_text(code)
    kill_on_two_ranks(script, tmp_path / "stalled-0")
    assert len(seen(1)) == 5 * 2 * 16

    run_forked_torchrun(3, script)
    exec(code.replace("loader.epoch, 3", "loader.epoch, 4"), {"__name__": "__main__"})
    assert [seen(epoch) for epoch in range(4)] == [torch.linspace(-1, 1, 1000).tolist()] * 4
    assert abs(torch.load("last.pt")[0]["weight"].item() - 3) < 0.05
