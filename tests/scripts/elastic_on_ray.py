"""Run the first two legs of `elastic_job` under Ray Train: elastic_on_ray.py FOLDER"""

import sys
import tempfile
from pathlib import Path

import pytest
import ray.train
import ray.train.torch
import torch

import elastic_job as job


def train(config):
    folder, leg, checkpoint = config["folder"], config["leg"], config["checkpoint"]
    loader = job.make_loader(folder, 4, leg.workers)
    model = ray.train.torch.prepare_model(job.make_model())
    if checkpoint:
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])

    def save():
        state = {"model": model.state_dict(), "loader": loader.state_dict(gather=True)}
        with tempfile.TemporaryDirectory() as scratch:
            torch.save(state, Path(scratch, "state.pt"))
            is_first = ray.train.get_context().get_world_rank() == 0
            mine = ray.train.Checkpoint.from_directory(scratch) if is_first else None
            ray.train.report({}, checkpoint=mine)

    batches = ray.train.torch.prepare_data_loader(loader)
    job.train(folder, leg, model, job.make_optimizer(model), batches, save)


if __name__ == "__main__":
    folder, checkpoint = Path(sys.argv[1]), None
    for leg in job.LEGS[:2]:
        trainer = ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"folder": folder, "leg": leg, "checkpoint": checkpoint},
            scaling_config=ray.train.ScalingConfig(num_workers=leg.ranks),
            run_config=ray.train.RunConfig(name=f"leg{leg.first}", storage_path=str(folder)),
        )
        with pytest.raises(Exception, match="died|SYSTEM_ERROR|health check"):  # noqa: RUF043
            trainer.fit()
        [checkpoint] = folder.glob(f"leg{leg.first}/*/state.pt")
