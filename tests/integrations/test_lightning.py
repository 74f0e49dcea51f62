"""Lightning's checkpoints and resumes, on forked gloo ranks."""

import os
import sys
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import shardpipes as sp
from helpers import flat, run_ranks
from hub_server import hub_server, next_run

L = pytest.importorskip("lightning")
pytestmark = pytest.mark.frameworks

SAMPLES = list(range(61))
KEPT = [x for x in range(106) if x % 2 or x < 12]


def counted(workers=0):
    return sp.DataLoader(sp.source(SAMPLES).shuffle().sharding_filter(), 4, num_workers=workers)


def uncounted(workers=0, **options):
    """Of two ranks, one has 6 samples and the other 53. They make 8 steps, as `counted` does."""
    pipe = sp.source(range(106)).sharding_filter().filter(KEPT.__contains__).local_shuffle(8)
    return sp.DataLoader(pipe, 4, num_workers=workers, **options)


def validation():
    """Of two ranks, one has all 7 samples."""
    return sp.DataLoader(sp.source(range(14)).sharding_filter().filter(lambda x: x % 2), 2)


class Recorder(L.LightningModule):
    """Records each step, and saves at every place where a checkpoint callback can."""

    def __init__(self, make_loader, folder, estimates=False, validates=False):
        super().__init__()
        self.make_loader, self.folder = make_loader, folder
        self.estimates, self.validates = estimates, validates
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.steps, self.validated = [], defaultdict(list)

    def train_dataloader(self):
        return self.make_loader()

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        self.steps.append((self.current_epoch, flat(batch)))
        return self.weight.sum()

    def validation_step(self, batch):
        self.log("rows", float(len(batch)), on_step=True, sync_dist=True)  # It needs equal steps.
        if not self.trainer.sanity_checking:
            self.validated[len(self.steps)] += flat(self.all_gather(batch.sum()))

    def predict_step(self, batch):
        return batch

    def save(self, name):
        if self.folder:
            self.trainer.save_checkpoint(self.folder / name)

    def on_train_batch_end(self, *_):
        self.save(f"step{self.global_step}")

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.save(f"validated{self.global_step}")

    def on_train_epoch_end(self):
        self.save(f"epoch{self.current_epoch}")


def trainer_on(rank, ranks, **options):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    options = {"max_epochs": 3, "num_sanity_val_steps": 1} | quiet | options
    return L.Trainer(accelerator="cpu", devices=ranks, strategy="ddp", **options)


def fit(ranks, make_loader, *, save=None, resume=(None,), model=None, **options):
    """For each checkpoint to resume from, the (epoch, samples of all ranks) of every step."""

    def body(rank):
        runs = []
        for checkpoint in resume:
            module = Recorder(make_loader, save, **model or {})
            trainer = trainer_on(rank, ranks, limit_val_batches=float(module.validates), **options)
            trainer.fit(module, val_dataloaders=validation(), ckpt_path=checkpoint)
            if module.validates and options.get("max_steps") is None:
                ends = {epoch: step for step, (epoch, _) in enumerate(module.steps, 1)}
                assert set(module.validated) - {0} == set(ends.values())
                assert {sum(sums) for sums in module.validated.values()} == {sum(range(1, 14, 2))}
            runs.append(module.steps)
        return runs

    return [
        [(step[0][0], flat([ids for _, ids in step])) for step in zip(*of_ranks, strict=True)]
        for of_ranks in zip(*run_ranks(ranks, body), strict=True)
    ]


def covers(steps):
    epochs = defaultdict(list)
    for epoch, ids in steps:
        epochs[epoch] += ids
    assert len(set(map(tuple, epochs.values()))) == len(epochs)
    return [sorted(ids) for ids in epochs.values()]


def places(folder, validates=False):
    """Checkpoints of a run with 8 steps an epoch, and the number of steps before each."""
    steps = {"step3": 3, "step7": 7, "step8": 8, "epoch0": 8, "step9": 9, "epoch1": 16}
    return {
        folder / name: done
        for name, done in (steps | {"validated8": 8} if validates else steps).items()
    }


@pytest.mark.parametrize(
    ("make", "model", "options"),
    [
        (lambda: counted(2), {}, {}),
        (lambda: uncounted(2), {}, {}),
        (counted, {"validates": True}, {}),
        (uncounted, {"validates": True}, {}),
        (counted, {"estimates": True}, {}),
        (uncounted, {"estimates": True}, {"max_steps": 24}),
        (counted, {}, {"max_steps": 24}),
        (counted, {}, {"reload_dataloaders_every_n_epochs": 1}),
        (uncounted, {}, {"reload_dataloaders_every_n_epochs": 1}),
    ],
)
def test_a_resume_goes_on_as_the_unbroken_run_did(make, model, options, tmp_path):
    (whole,) = fit(2, make, save=tmp_path, model=model, **options)
    assert covers(whole) in ([SAMPLES] * 3, [KEPT] * 3)
    saved = places(tmp_path, model.get("validates"))
    rests = fit(2, make, resume=saved, model=model, **options)
    for (path, done), rest in zip(saved.items(), rests, strict=True):
        assert [ids for _, ids in rest] == [ids for _, ids in whole[done:]], path.name


@pytest.mark.parametrize(("lanes", "ranks"), [(None, 3), (4, 1)])
def test_an_uneven_epoch_is_finished_on_other_ranks(lanes, ranks, tmp_path):
    """Step 4 is in the middle of the hand-over, and step 7 is the first that is cut anew."""
    make = partial(uncounted, lanes=lanes)
    (whole,) = fit(2, make, save=tmp_path, max_epochs=2)
    steps = (1, 4, 7, 8)
    rests = fit(ranks, make, resume=[tmp_path / f"step{step}" for step in steps], max_epochs=2)
    for step, rest in zip(steps, rests, strict=True):
        assert covers(whole[:step] + rest) == [KEPT] * 2, step


@pytest.mark.parametrize("is_counted", [True, False])
def test_training_in_order_with_batches_of_one_pads_the_last_step(is_counted, tmp_path):
    def make():
        pipe = sp.source(range(5)).sharding_filter()
        return sp.DataLoader(pipe if is_counted else pipe.filter(lambda x: True), 1)

    (whole,) = fit(2, make, save=tmp_path, max_epochs=2)
    assert [epoch for epoch, _ in whole] == [0, 0, 0, 1, 1, 1]
    assert set(flat([ids for _, ids in whole[:3]])) == set(range(5))
    rests = fit(2, make, resume=[tmp_path / "step2", tmp_path / "step3"], max_epochs=2)
    for done, rest in zip((2, 3), rests, strict=True):
        assert [ids for _, ids in rest] == [ids for _, ids in whole[done:]]


def test_rank_0_alone_saves_the_loader_when_an_exception_ends_the_run(tmp_path):
    class Failing(Recorder):
        def on_train_batch_end(self, *_):
            if self.global_step == 5:
                raise InterruptedError

    class Rescue(L.Callback):
        def on_exception(self, trainer, *_):
            if trainer.is_global_zero:  # `save_checkpoint` would wait for all ranks.
                torch.save(trainer._checkpoint_connector.dump_checkpoint(), tmp_path / "rescued")

    def body(rank):
        trainer = trainer_on(rank, 2, callbacks=[Rescue()])
        with pytest.raises(InterruptedError):
            trainer.fit(module := Failing(uncounted, None))
        return module.steps

    before = flat([ids for steps in run_ranks(2, body) for _, ids in steps])
    (rest,) = fit(1, uncounted, resume=[tmp_path / "rescued"], max_epochs=1)
    assert covers([(0, before), *rest]) == [KEPT]


@pytest.mark.parametrize(
    ("before", "after", "workers", "model"),
    [(2, 3, 2, {}), (3, 2, 2, {}), (1, 3, 0, {"validates": True}), (3, 1, 0, {"validates": True})],
)
def test_a_resume_on_other_ranks_covers_that_epoch_and_the_later_ones(
    before, after, workers, model, tmp_path
):
    (whole,) = fit(before, lambda: counted(workers), save=tmp_path, model=model)
    length = len(whole) // 3
    steps = {f"step{step}": step for step in (2, length - 2, length, length + 4)} | {
        "epoch0": length
    }
    rests = fit(after, counted, resume=[tmp_path / name for name in steps], model=model)
    for (name, done), rest in zip(steps.items(), rests, strict=True):
        assert covers(whole[:done] + rest) == [SAMPLES] * 3, name


def by_length():
    pipe = sp.source(SAMPLES).shuffle().sharding_filter()
    return sp.DataLoader(pipe.batch_by([1 + x % 7 for x in SAMPLES], 20).collate(), None)


def clips():
    pipe = sp.source(range(0, 61, 4)).expand([4] * 15 + [1], lambda first, k: first + k)
    return sp.DataLoader(pipe.shuffle().sharding_filter(), 4)


def windows():
    pipe = sp.from_arrays(x=torch.arange(61)).windows({"x": [-1, 0]}).shuffle().sharding_filter()
    return sp.DataLoader(pipe.map(lambda window: int(window["x"][1])), 4)


@pytest.mark.parametrize("make", [by_length, clips, windows])
def test_batches_by_length_clips_and_windows_resume_on_other_ranks(make, tmp_path):
    (whole,) = fit(2, make, save=tmp_path, max_epochs=2)
    (rest,) = fit(1, make, resume=[tmp_path / "step3"], max_epochs=2)
    assert covers(whole) == covers(whole[:3] + rest) == [SAMPLES] * 2


@pytest.mark.parametrize("make", [counted, uncounted])
def test_an_epoch_that_max_steps_cut_short_is_finished(make, tmp_path):
    (whole,) = fit(1, make, max_epochs=2)
    fit(1, make, save=tmp_path, max_steps=5)
    resume = partial(fit, 1, make, resume=[tmp_path / "epoch0"])
    assert resume(max_epochs=1) == [whole[5 : len(whole) // 2]]
    assert resume(max_epochs=2, max_steps=1000) == [whole[5:]]
    assert resume(max_epochs=2, model={"estimates": True}) == [whole[5:]]
    assert resume(max_epochs=1, model={"estimates": True}) == [whole[5 : len(whole) // 2]]


def test_a_run_that_resumed_from_an_epochs_last_batch_resumes_again(tmp_path):
    (whole,) = fit(1, counted, save=tmp_path, max_epochs=2)
    fit(1, counted, save=tmp_path / "again", resume=[tmp_path / "step16"], max_epochs=2)
    assert fit(1, counted, resume=[tmp_path / "again/step20"], max_epochs=2) == [whole[20:]]


def test_a_checkpoint_from_after_a_stopped_fit_finishes_its_epoch_on_other_ranks(tmp_path):
    class Stopping(Recorder):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_step == 11

    def body(rank):
        trainer = trainer_on(rank, 2)
        trainer.fit(module := Stopping(counted, None))
        trainer.save_checkpoint(tmp_path / "last")
        return module.steps

    before = [step for steps in run_ranks(2, body) for step in steps]
    (rest,) = fit(1, counted, resume=[tmp_path / "last"], model={"validates": True})
    assert covers(before + rest) == [SAMPLES] * 3


@pytest.mark.parametrize("make", [counted, uncounted])
def test_a_peek_before_fit_shifts_no_epoch(make):
    def peeked():
        loader = make()
        next(iter(loader))
        return loader

    assert fit(1, peeked) == fit(1, make)


def test_limit_train_batches_still_holds(tmp_path):
    (whole,) = fit(1, counted, save=tmp_path, limit_train_batches=3)
    assert [epoch for epoch, _ in whole] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert fit(1, counted, resume=[tmp_path / "step4"], limit_train_batches=3) == [whole[4:]]


def test_several_loaders_resume_on_the_same_layout_only(tmp_path):
    def pair():
        return [counted(), counted()]

    (whole,) = fit(2, pair, save=tmp_path)
    assert fit(2, pair, resume=[tmp_path / "step3"]) == [whole[3:]]
    with pytest.raises(AssertionError, match=r"StateError.*several training loaders"):
        fit(1, pair, resume=[tmp_path / "step3"])


def test_several_loaders_that_were_fetched_ahead_start_in_the_resumed_epoch(tmp_path):
    def pair():
        return [uncounted(), uncounted()]

    (whole,) = fit(1, pair, save=tmp_path, max_epochs=2)
    assert fit(1, pair, resume=[tmp_path / "epoch0"], max_epochs=2) == [whole[len(whole) // 2 :]]


def test_a_mid_epoch_checkpoint_without_the_loaders_state_needs_a_position(tmp_path):
    def positioned():
        (loader := counted()).set_epoch(0)
        loader.skip(3)
        return loader

    fit(1, lambda: DataLoader(SAMPLES, 4), save=tmp_path, max_epochs=1)
    with pytest.raises(AssertionError, match=r"StateError.*set_epoch\(0\) and loader.skip\(3\)"):
        fit(1, counted, resume=[tmp_path / "step3"])
    (whole,) = fit(1, counted, max_epochs=2)
    assert fit(1, positioned, resume=[tmp_path / "step3"], max_epochs=2) == [whole[3:]]


def test_a_prepared_loader_is_not_split_again(tmp_path):
    def make():
        return sp.prepare(DataLoader(SAMPLES, 4, shuffle=True, num_workers=2))

    (whole,) = fit(2, make, save=tmp_path)
    assert covers(whole) == [SAMPLES] * 3
    assert fit(2, make, resume=[tmp_path / "epoch0"]) == [whole[8:]]


@pytest.mark.parametrize("workers", [2, 3])
def test_a_stock_loader_is_exact(workers):
    def stock():
        return DataLoader(sp.source(range(60)).shuffle().sharding_filter(), 4, num_workers=workers)

    assert covers(*fit(2, stock)) == [list(range(60))] * 3


def test_predictions_cover_the_data():
    def body(rank):
        loaders = [sp.DataLoader(SAMPLES, 4), sp.prepare(DataLoader(SAMPLES, 4))]
        return [flat(trainer_on(rank, 2).predict(Recorder(None, None), one)) for one in loaders]

    for first, second in zip(*run_ranks(2, body), strict=True):
        assert sorted(first + second) == SAMPLES


def test_a_lightning_before_2_5_trains_but_refuses_to_resume(tmp_path, monkeypatch):
    fit_loop = L.pytorch.loops._FitLoop
    real = fit_loop.restarted_mid_epoch.fget

    def only_for_lightning(loop):
        if sys._getframe(1).f_globals["__name__"].startswith("shardpipes."):
            raise AttributeError
        return real(loop)

    monkeypatch.setattr(fit_loop, "restarted_mid_epoch", property(only_for_lightning))
    assert covers(*fit(1, counted, save=tmp_path, max_epochs=1)) == [SAMPLES]
    message = r"RuntimeError.*Lightning has no _FitLoop\.restarted_mid_epoch.*Use Lightning 2\.5"
    for checkpoint in ("step3", "epoch0"):
        with pytest.raises(AssertionError, match=message):
            fit(1, counted, resume=[tmp_path / checkpoint])


def test_a_skip_passes_over_no_batch_that_lightning_holds(tmp_path):
    class Skipping(Recorder):
        def on_train_batch_end(self, *_):
            if self.global_step == 3:
                self.trainer.train_dataloader.skip(2)
                self.saved = self.trainer.train_dataloader.state_dict()

    def make():
        return sp.DataLoader(sp.source(lambda: range(8)).sharding_filter(), 1)

    def body(rank):
        trainer_on(rank, 1, max_epochs=1).fit(module := Skipping(make, None))
        (resumed := make()).load_state_dict(module.saved)
        return flat([ids for _, ids in module.steps]), flat(list(resumed))

    assert run_ranks(1, body) == [([0, 1, 2, 3, 6, 7], [3, 4, 5, 6, 7])]


def test_a_resume_goes_back_to_the_commit_on_the_hub(tmp_path):
    def make_loader(revision=None):
        pipe = sp.datasets.load("me/data", split="train", revision=revision, shuffle=True, seed=1)
        return sp.DataLoader(pipe.map(lambda row: int(row["text"])), 4)

    def change(rows):
        commit = hub.commit("me/data", {"a.txt": "\n".join(map(str, rows))})
        next_run()
        return commit

    saved = [tmp_path / "step2", tmp_path / "epoch0"]
    with hub_server() as hub:
        change(range(12))
        [whole] = fit(1, make_loader, save=tmp_path)
        # Lightning sees these lengths before the state.
        for rows, model in ((range(50, 70), {"estimates": True}), (range(50, 52), {})):
            later = change(rows)
            assert fit(1, make_loader, resume=saved, model=model) == [whole[2:], whole[3:]]
        [named] = fit(1, partial(make_loader, later), resume=saved[1:])
    assert [(epoch, sorted(rows)) for epoch, rows in named] == [(1, [50, 51]), (2, [50, 51])]


def test_several_loaders_refuse_the_length_of_a_later_commit(tmp_path):
    def make_loaders(revision=None):
        pipe = sp.datasets.load("me/data", split="train", revision=revision)
        return [sp.DataLoader(pipe.map(lambda row: int(row["text"])), 1) for _ in range(2)]

    with hub_server() as hub:
        old = hub.commit("me/data", {"a.txt": "1\n2\n3"})
        [whole] = fit(1, make_loaders, save=tmp_path)
        hub.commit("me/data", {"a.txt": "4\n5"})
        next_run()
        with pytest.raises(AssertionError, match=f"StateError: .* reads the commit {old}"):
            fit(1, make_loaders, resume=[tmp_path / "epoch0"])
        assert fit(1, partial(make_loaders, old), resume=[tmp_path / "epoch0"]) == [whole[3:]]
