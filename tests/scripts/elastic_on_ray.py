"""Run the middle leg of `elastic_job` under Ray Train: elastic_on_ray.py FOLDER"""

import sys
import tempfile
from pathlib import Path

import pytest
import ray.train
import ray.train.torch

import elastic_job as job


def train(config):
    folder, leg = config["folder"], config["leg"]
    loader = job.make_uneven_loader(leg.workers)
    model = ray.train.torch.prepare_model(job.make_model())
    job.load(folder / "state.pt", model, loader)

    def save():
        with tempfile.TemporaryDirectory() as scratch:
            job.save(Path(scratch, "state.pt"), model, loader)
            is_first = ray.train.get_context().get_world_rank() == 0
            mine = ray.train.Checkpoint.from_directory(scratch) if is_first else None
            ray.train.report({}, checkpoint=mine)

    wrapper = ray.train.torch.prepare_data_loader(loader)
    job.train(folder, leg, model, job.make_optimizer(model), loader, save, wrapper)


if __name__ == "__main__":
    folder, leg = Path(sys.argv[1]), job.LEGS[1]
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"folder": folder, "leg": leg},
        scaling_config=ray.train.ScalingConfig(num_workers=leg.ranks),
        run_config=ray.train.RunConfig(name="ray", storage_path=str(folder)),
    )
    with pytest.raises(Exception, match="died|SYSTEM_ERROR|health check"):  # noqa: RUF043
        trainer.fit()
