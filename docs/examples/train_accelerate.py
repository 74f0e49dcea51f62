"""Accelerate, with the loader's state in its checkpoints.

accelerate launch train_accelerate.py FOLDER
ACCELERATE_USE_CPU=1 torchrun --nproc-per-node=2 train_accelerate.py FOLDER
"""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator

import shardpipes as sp

EPOCHS = 3


def train(folder):
    accelerator = Accelerator()
    inputs = torch.randn(203, 4, generator=torch.Generator().manual_seed(0))
    rows = sp.from_arrays(id=torch.arange(203), x=inputs, y=inputs.sum(1, keepdim=True))
    # `prepare` leaves an sp.DataLoader as it is, so the loader moves the batches itself.
    loader = sp.DataLoader(
        rows.shuffle().sharding_filter(), batch_size=8, num_workers=2, device=accelerator.device
    )
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    accelerator.register_for_checkpointing(loader)
    if (folder / "checkpoint").exists():
        accelerator.load_state(folder / "checkpoint")

    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            with open(folder / f"rank{accelerator.process_index}.jsonl", "a") as log:
                print(json.dumps([epoch, batch["id"].tolist()]), file=log)
            loss = torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
        accelerator.save_state(folder / "checkpoint")
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    output = Path(sys.argv[1])
    output.mkdir(parents=True, exist_ok=True)
    train(output)
