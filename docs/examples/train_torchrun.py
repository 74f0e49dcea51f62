"""DistributedDataParallel that survives being killed, and restarts on any number of ranks.

torchrun --nproc-per-node=2 train_torchrun.py FOLDER

Run it again with the same folder to resume.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shardpipes as sp

EPOCHS = 3
SAVE_EVERY = 4


def make_pipe():
    inputs = torch.randn(203, 4, generator=torch.Generator().manual_seed(0))
    rows = sp.from_arrays(id=torch.arange(203), x=inputs, y=inputs.sum(1, keepdim=True))
    return rows.shuffle(seed=0).sharding_filter()


def train(folder, workers):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = sp.DataLoader(make_pipe(), batch_size=8, num_workers=workers)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    trained_on = [[] for _ in range(EPOCHS)]  # only to show what each epoch held

    path = folder / "checkpoint.pt"
    if path.exists():
        saved = torch.load(path, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        trained_on = saved["trained_on"]

    def save():
        # The loader's state on any one rank is complete, so one rank saves it.
        if dist.get_rank() == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save(states | {"trained_on": trained_on}, folder / "partial.pt")
            (folder / "partial.pt").replace(path)  # a kill never leaves half a checkpoint

    for epoch in range(loader.epoch, EPOCHS):
        for step, batch in enumerate(loader, 1):
            loss = torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            ids = [None] * dist.get_world_size()
            dist.all_gather_object(ids, batch["id"].tolist())
            trained_on[epoch] += [one for of_rank in ids for one in of_rank]
            if step % SAVE_EVERY == 0:
                save()
        save()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    dist.init_process_group("gloo")
    train(arguments.folder, arguments.workers)
    dist.barrier()
    dist.destroy_process_group()
