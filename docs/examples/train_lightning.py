"""Lightning, which saves the loader's state in its checkpoints and resumes on any rank count.

python train_lightning.py FOLDER --devices 2
python train_lightning.py FOLDER --devices 3 --resume FOLDER/epoch=0-step=5.ckpt
"""

import argparse
import json
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import shardpipes as sp


class Regression(L.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.layer = torch.nn.Linear(4, 1)

    def train_dataloader(self):
        inputs = torch.randn(203, 4, generator=torch.Generator().manual_seed(0))
        rows = sp.from_arrays(id=torch.arange(203), x=inputs, y=inputs.sum(1, keepdim=True))
        return sp.DataLoader(rows.shuffle().sharding_filter(), batch_size=8, num_workers=2)

    def training_step(self, batch):
        with open(self.folder / f"rank{self.global_rank}.jsonl", "a") as log:
            print(json.dumps([self.current_epoch, batch["id"].tolist()]), file=log)
        return torch.nn.functional.mse_loss(self.layer(batch["x"]), batch["y"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--resume")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=arguments.devices,
        strategy="ddp",
        max_epochs=3,
        logger=False,
        callbacks=[ModelCheckpoint(arguments.folder, every_n_train_steps=5, save_top_k=-1)],
    )
    trainer.fit(Regression(arguments.folder), ckpt_path=arguments.resume)
