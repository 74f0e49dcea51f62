"""An uncounted pipe through the ways that people save: killed, resized from 2 to 3 and back."""

import os
import signal
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

import elastic_job as job
import shardpipes as sp
from helpers import flat, run_on_ray, run_ranks

pytestmark = pytest.mark.frameworks


def with_distributed_checkpoint(folder, lanes, leg, rank):
    loader, model = job.make_loader(folder, lanes, leg.workers), job.make_model()
    if leg.first and lanes:
        next(iter(loader))  # as programs do, to see the shapes
        dcp.load({"model": model, "loader": loader}, checkpoint_id=folder / str(leg.first))
    elif leg.first:
        dcp.load({"model": model}, checkpoint_id=folder / str(leg.first))
        loader.load_state_dict(sp.gathered_state(folder / str(leg.first)))
    parts = {"model": model, "loader": loader}
    save = partial(dcp.save, parts, checkpoint_id=folder / str(leg.saves_at))
    job.train(folder, leg, DistributedDataParallel(model), job.make_optimizer(model), loader, save)


def make_accelerator(rank, ranks):
    import accelerate

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE=str(ranks))
    return accelerate.Accelerator(cpu=True)


def with_accelerate(folder, lanes, leg, rank):
    accelerator, model = make_accelerator(rank, leg.ranks), job.make_model()
    model, optimizer, loader = accelerator.prepare(
        model, job.make_optimizer(model), job.make_loader(folder, lanes, leg.workers)
    )
    accelerator.register_for_checkpointing(loader)
    if leg.first:
        accelerator.load_state(folder / str(leg.first))

    def save():
        if accelerator.is_main_process or leg.ranks == 3:  # programs do either
            accelerator.save_state(folder / str(leg.saves_at))

    job.train(folder, leg, model, optimizer, loader, save, accelerator.backward)


def with_lightning(folder, lanes, leg, rank):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.make_model()

        def training_step(self, batch):
            job.log(folder, leg, self.global_step, loss := job.loss_of(self.model, batch))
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
    trainer.fit(Module(), job.make_loader(folder, lanes, leg.workers), ckpt_path=checkpoint)


@pytest.mark.parametrize(
    ("run", "lanes"),
    [
        *((with_distributed_checkpoint, lanes) for lanes in (4, 2, None)),
        *((run, lanes) for run in (with_accelerate, with_lightning) for lanes in (4, None)),
    ],
)
def test_the_losses_after_a_kill_and_a_resize_are_an_unbroken_runs(run, lanes, tmp_path):
    pytest.importorskip({with_accelerate: "accelerate", with_lightning: "lightning"}.get(run, "os"))
    job.write_data(tmp_path)
    for leg in job.LEGS:
        run_ranks(leg.ranks, partial(run, tmp_path, lanes, leg), exit_code=-signal.SIGKILL)
    job.assert_losses_are_an_unbroken_runs(tmp_path, lanes)


def with_a_gathered_state(folder, leg, rank):
    loader, model = job.make_loader(folder, 4, leg.workers), job.make_model()
    model = DistributedDataParallel(model)
    if leg.first:
        [path] = folder.glob("ray/*/state.pt")
        job.load_gathered(path, model, loader)

    def save():
        job.save_gathered(folder / "state.pt", model, loader)

    job.train(folder, leg, model, job.make_optimizer(model), loader, save)


def test_ray_train(tmp_path):
    """Ray is slow to start, so it runs only the middle leg, which both loads and saves."""
    first, _, last = job.LEGS
    job.write_data(tmp_path)
    run_ranks(
        first.ranks, partial(with_a_gathered_state, tmp_path, first), exit_code=-signal.SIGKILL
    )
    run_on_ray(Path(__file__).parents[1] / "scripts/elastic_on_ray.py", tmp_path)
    run_ranks(last.ranks, partial(with_a_gathered_state, tmp_path, last), exit_code=-signal.SIGKILL)
    job.assert_losses_are_an_unbroken_runs(tmp_path, 4)


def test_a_plain_state_dict_waits_for_no_other_rank(tmp_path):
    pytest.importorskip("accelerate")
    job.write_data(tmp_path)

    def body(rank):
        make_accelerator(rank, 2)
        if rank == 0:
            loader = job.make_loader(tmp_path, 4, 0)
            next(iter(loader))
            return [key for key, value in loader.state_dict().items() if "checksum" in str(value)]

    assert run_ranks(2, body, timeout=20)[0] == ["rank_0"]


def test_a_checkpoint_is_made_without_a_rank_that_is_elsewhere(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setattr("shardpipes.loader.state_exchange._PATIENCE_SECONDS", 0.2)
    job.write_data(tmp_path)

    def body(rank):
        accelerator, loader = make_accelerator(rank, 2), job.make_loader(tmp_path, 4, 0)
        accelerator.register_for_checkpointing(loader)
        list(islice(loader, 5 - 3 * rank))
        if rank == 0:
            with pytest.warns(sp.ShardpipesWarning, match="1 ranks were not at step 5"):
                accelerator.save_state(tmp_path / "saved")

    run_ranks(2, body)
    assert torch.load(tmp_path / "saved/custom_checkpoint_0.pkl")["rank_1"] == ""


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
