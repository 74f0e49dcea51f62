"""The scripts of docs/ranks.md and docs/resuming.md, run under torchrun as their reader would."""

import json
import re
from pathlib import Path

import pytest

from helpers import run_forked_torchrun

DOCS = Path(__file__).parents[1] / "docs"
SAMPLES = 301


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name, count in (("train", SAMPLES), ("valid", 65)):
        rows = ({"x": [n / SAMPLES, n % 2, 0.0, 1.0], "label": n % 2} for n in range(count))
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def run(page, ranks, replacements):
    text = re.search(r"^```py\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)[1]
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    Path("train.py").write_text(text)
    run_forked_torchrun(ranks, Path("train.py").resolve())


def test_validation_counts_each_sample_once():
    run(
        "ranks.md",
        2,
        {"print(": "Path('log').write_text(", "import os": "import os; from pathlib import Path"},
    )
    assert re.fullmatch(r"epoch 2: \d+ of 65 right", Path("log").read_text())


def test_a_stopped_run_goes_on_with_other_ranks():
    log = "print(*((epoch * 1000 + (x[:, 0] * 301).round()).int().tolist()), file=log, flush=True)"
    logged = {
        "    def save():": "    log = open(f'log{dist.get_rank()}', 'a')\n    def save():",
        "optimizer.step()": f"optimizer.step(); {log}",
    }
    stop = "if (epoch, step) == (1, 2): save(); dist.barrier(); return"
    saving = "if step % 100 == 0:"
    run("resuming.md", 2, logged | {saving: f"{stop}\n{' ' * 12}{saving}"})
    assert len(seen()) == SAMPLES + 2 * 2 * 32
    run("resuming.md", 3, logged)
    assert seen() == [epoch * 1000 + n for epoch in range(3) for n in range(SAMPLES)]


def seen():
    return sorted(int(word) for log in Path().glob("log*") for word in log.read_text().split())
