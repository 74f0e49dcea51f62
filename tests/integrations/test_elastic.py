"""An uncounted pipe through the ways that people save: killed, resized from 2 to 3 and back."""

import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

import elastic_job as job
import shardpipes as sp
from helpers import flat, run_on_ray, run_ranks

pytestmark = pytest.mark.frameworks


def with_distributed_checkpoint(folder, make_loader, leg, rank):
    loader, model = make_loader(leg.workers), job.make_model()
    parts = {"model": model, "loader": loader}
    if leg.first:
        if loader.lanes:
            next(iter(loader))  # as programs do, to see the shapes
        dcp.load(parts, checkpoint_id=folder / str(leg.first))
    save = partial(dcp.save, parts, checkpoint_id=folder / str(leg.saves_at))
    job.train(folder, leg, DistributedDataParallel(model), job.make_optimizer(model), loader, save)


def with_accelerate(folder, make_loader, leg, rank):
    import accelerate

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(leg.ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE=str(leg.ranks))
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=leg.accumulated)
    model = job.make_model()
    model, optimizer, loader = accelerator.prepare(
        model, job.make_optimizer(model), make_loader(leg.workers)
    )
    accelerator.register_for_checkpointing(loader)
    if leg.first:
        accelerator.load_state(folder / str(leg.first))
        accelerator.step = 0  # Only the processes that saved have loaded its count of batches.

    def save():
        if accelerator.is_main_process or leg.ranks == 3:  # programs do either
            accelerator.save_state(folder / str(leg.saves_at))

    job.train(folder, leg, model, optimizer, loader, save, accelerator=accelerator)


def with_lightning(folder, make_loader, leg, rank):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.make_model()

        def training_step(self, batch):
            loss = job.loss_of(self.model, batch)
            job.log(folder, leg, self.global_step, loss, self.current_epoch, batch)
            return loss

        def on_train_batch_start(self, *_):
            job.die_if_due(leg, self.global_step)

        def configure_optimizers(self):
            return job.make_optimizer(self.model)

    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    saver = L.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=leg.saves_at, save_top_k=-1
    )
    trainer = L.Trainer(
        accelerator="cpu",
        devices=leg.ranks,
        strategy="ddp",
        accumulate_grad_batches=leg.accumulated,
        max_steps=99,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    checkpoint = folder / f"step={leg.first}.ckpt" if leg.first else None
    trainer.fit(Module(), make_loader(leg.workers), ckpt_path=checkpoint)


def run_until_killed(leg, body):
    run_ranks(leg.ranks, partial(body, leg), exit_code=-signal.SIGKILL)


@pytest.mark.parametrize(
    ("run", "lanes"),
    [
        *((with_distributed_checkpoint, lanes) for lanes in (4, 2, None)),
        *((with_lightning, lanes) for lanes in (4, None)),
        (with_accelerate, 4),
    ],
)
def test_the_losses_after_a_kill_and_a_resize_are_an_unbroken_runs(run, lanes, tmp_path):
    pytest.importorskip({with_accelerate: "accelerate", with_lightning: "lightning"}.get(run, "os"))
    job.write_data(tmp_path)
    for leg in job.LEGS:
        run_until_killed(leg, partial(run, tmp_path, partial(job.make_loader, tmp_path, lanes)))
    job.assert_losses_are_an_unbroken_runs(tmp_path, lanes)


def test_accelerate_finishes_an_uneven_epoch(tmp_path):
    pytest.importorskip("accelerate")
    for leg in job.LEGS:
        run_until_killed(leg, partial(with_accelerate, tmp_path, job.make_uneven_loader))
    job.assert_the_uneven_epoch_has_each_sample_once(tmp_path)


def with_torch_save(folder, leg, rank):
    loader, model = job.make_uneven_loader(leg.workers), DistributedDataParallel(job.make_model())
    if leg.first:
        [path] = folder.glob("ray/*/state.pt")
        job.load(path, model, loader)
    save = partial(job.save, folder / "state.pt", model, loader)
    job.train(folder, leg, model, job.make_optimizer(model), loader, save)


def test_ray_train_finishes_an_uneven_epoch(tmp_path):
    """Ray is slow to start, so it runs only the middle leg, which both loads and saves."""
    first, _, last = job.LEGS
    run_until_killed(first, partial(with_torch_save, tmp_path))
    run_on_ray(Path(__file__).parents[1] / "scripts/elastic_on_ray.py", tmp_path)
    run_until_killed(last, partial(with_torch_save, tmp_path))
    job.assert_the_uneven_epoch_has_each_sample_once(tmp_path)


def test_a_folder_without_the_key_names_the_keys_that_it_has(tmp_path):
    loader = sp.DataLoader(range(9), 3)
    next(iter(loader))
    run_ranks(
        1, lambda _: dcp.save({"app": {"data": loader.state_dict()}}, checkpoint_id=tmp_path) and 0
    )
    with pytest.raises(sp.StateError, match=r"under 'loader'; give key='app\.data'"):
        sp.gathered_state(tmp_path)
    loader.load_state_dict(sp.gathered_state(dcp.FileSystemReader(tmp_path), "app.data"))
    assert flat(list(loader)) == list(range(3, 9))
