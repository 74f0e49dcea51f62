"""The pretraining example, killed on 2 ranks and finished on 3."""

import json
import os
import random
import time
from pathlib import Path

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel, TokenizersBackend

import shardpipes as sp
from helpers import forked_torchrun, kill_with_children, run_forked_torchrun
from tokenizer_helpers import characters

pytestmark = pytest.mark.frameworks

EXAMPLE = Path(__file__).parents[1] / "docs/examples/pretrain.py"
STALL = Path(__file__).parent / "scripts/stall_at_step.py"


def logging_to(folder):
    """Forked ranks inherit the hook, and log the rows that the model is trained on."""
    folder.mkdir()

    def log(module, inputs):
        if isinstance(module, DistributedDataParallel):
            with (folder / f"{os.environ['RANK']}.jsonl").open("a") as file:
                print(json.dumps(inputs[0].tolist()), file=file)

    return register_module_forward_pre_hook(log)


def steps_in(folder, ranks):
    """Each step's rows, from all ranks."""
    logs = [(folder / f"{rank}.jsonl").read_text().splitlines() for rank in range(ranks)]
    steps = zip(*logs, strict=True)
    return [sorted(row for line in step for row in json.loads(line)) for step in steps]


def loss_of(checkpoint, rows):
    config = GPT2Config(vocab_size=129, n_positions=32, n_embd=32, n_layer=2, n_head=2)
    model, ids = GPT2LMHeadModel(config).eval(), torch.tensor(rows)
    model.load_state_dict({k.removeprefix("module."): v for k, v in checkpoint["model"].items()})
    return model(ids, labels=ids).loss.item()


def test_the_resumed_run_is_the_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    rng, words = random.Random(0), ["call", "me", "captain", "said", "the", "old", "whale"]
    texts = [{"text": " ".join(rng.choices(words, k=rng.randint(3, 12)))} for _ in range(2000)]
    sp.write(sp.source(texts), tmp_path / "data/{}.jsonl.gz", max_bytes=2000)
    tokenizer = TokenizersBackend(tokenizer_object=characters(), eos_token="<eos>")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    command = EXAMPLE, tmp_path / "tokenizer", tmp_path / "data/*.jsonl.gz", tmp_path / "run"
    checkpoint = tmp_path / "run/checkpoint.pt"

    with logging_to(tmp_path / "unbroken"):
        run_forked_torchrun(1, *command, "--workers=0")
    unbroken = torch.load(checkpoint)
    checkpoint.unlink()

    stalling = STALL, 6, tmp_path, *command  # two steps after a checkpoint
    with logging_to(tmp_path / "killed"), forked_torchrun(2, *stalling) as launcher:
        while len(list(tmp_path.glob("stalled*"))) < 2:
            assert launcher.is_alive()
            time.sleep(0.05)
        kill_with_children(launcher.pid)
    early = torch.load(checkpoint)
    with logging_to(tmp_path / "resumed"):
        run_forked_torchrun(3, *command)
    resumed = torch.load(checkpoint)

    steps = steps_in(tmp_path / "unbroken", 1)
    assert len({tuple(row) for step in steps for row in step}) == 20 * 12
    assert steps_in(tmp_path / "killed", 2) == steps[:6]
    assert steps_in(tmp_path / "resumed", 3) == steps[4:]
    loss = loss_of(resumed, steps[0])
    assert loss == pytest.approx(loss_of(unbroken, steps[0]), rel=1e-4)
    assert loss < loss_of(early, steps[0]) - 1
