"""Ray Train on two workers, with the loader's state in its checkpoints.

python train_ray.py FOLDER
"""

import json
import sys
import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch

import shardpipes as sp

EPOCHS = 3


def train(config):
    rank = ray.train.get_context().get_world_rank()
    inputs = torch.randn(203, 4, generator=torch.Generator().manual_seed(0))
    rows = sp.from_arrays(id=torch.arange(203), x=inputs, y=inputs.sum(1, keepdim=True))
    loader = sp.DataLoader(rows.shuffle().sharding_filter(), batch_size=8, num_workers=2)
    batches = ray.train.torch.prepare_data_loader(loader)  # moves each batch to the device
    model = ray.train.torch.prepare_model(torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    # Ray's wrapper has no state_dict, so the state is taken from the loader inside it.
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"), weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(loader.epoch, EPOCHS):
        for batch in batches:
            with open(Path(config["folder"], f"rank{rank}.jsonl"), "a") as log:
                print(json.dumps([epoch, batch["id"].tolist()]), file=log)
            loss = torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if rank == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save(states, Path(folder, "state.pt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report({"loss": loss.item()}, checkpoint=checkpoint)


if __name__ == "__main__":
    output = Path(sys.argv[1]).resolve()
    output.mkdir(parents=True, exist_ok=True)
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"folder": str(output)},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(name="regression", storage_path=str(output)),
    ).fit()
