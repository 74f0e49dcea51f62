"""`num_train_epochs` over pipes that have no length. Each document repeats its own number."""

import itertools
import json
import math
import random
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

import shardpipes as sp
from helpers import flat

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.frameworks

from test_transformers import STATE, assert_epochs, make, mixed, on, row, together  # noqa: E402

from shardpipes.integrations.transformers import counting  # noqa: E402

KEPT = [number for number in range(1, 30) if number % 5]
FIXTURE = Path(__file__).parents[1] / "fixtures/trainer_counts.json"
read = []


def document(number):
    read.append(number)
    return dict.fromkeys(("input_ids", "labels"), [number] * (2 + number * 5 % 7))


def cropped(number):
    """Its length, and so the number of packed rows, differs between epochs."""
    return dict.fromkeys(("input_ids", "labels"), [number] * random.randint(2, 10))


def packed(document=document):
    numbers = sp.source(range(30)).shuffle(seed=1).sharding_filter().filter(KEPT.__contains__)
    return numbers.map(document).pack(10, pad=0, split=False, positions=True)


class Record(transformers.TrainerCallback):
    """The documents, the learning rate and the Trainer's `epoch` of each optimizer step."""

    def __init__(self, trainer, checkpoint=None):
        self.steps, self.rates, self.epochs, self.lengths = {}, [], [], []
        self._trainer, self._epoch_began = trainer, 0
        trainer.add_callback(self)
        hook = trainer.model.register_forward_pre_hook(self._note, with_kwargs=True)
        trainer.accelerator.wait_for_everyone()
        trainer.train(checkpoint and str(checkpoint))
        trainer.accelerator.wait_for_everyone()
        hook.remove()
        self.state = trainer.state

    def _note(self, model, _, inputs):
        if model.training:
            numbers = [list(set(tokens) - {0}) for tokens in inputs["input_ids"].tolist()]
            self.steps.setdefault(self._trainer.state.global_step, []).extend(flat(numbers))

    def on_train_begin(self, args, state, control, **_):
        self.read_before, self.total = len(read), state.max_steps

    def on_step_begin(self, args, state, control, lr_scheduler, **_):
        self.rates.append(lr_scheduler.get_last_lr()[0])

    def on_step_end(self, args, state, control, **_):
        self.epochs.append(state.epoch)

    def on_epoch_end(self, args, state, control, **_):
        self.lengths.append(state.global_step - self._epoch_began)
        self._epoch_began = state.global_step


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"per_device_train_batch_size": 1}),
        (2, {"gradient_accumulation_steps": 2, "dataloader_num_workers": 1}),
    ],
)
def test_the_schedule_spans_exactly_the_epochs(ranks, options, tmp_path):
    def body():
        fractions = {"warmup_steps": 0.25, "save_steps": 0.4, "logging_steps": 0.5}
        run = Record(make(tmp_path, packed(cropped), num_train_epochs=3, **fractions, **options))
        total = len(run.steps)
        assert (run.total, run.state.max_steps, run.state.epoch) == (total, total, 3)
        assert ranks > 1 or len(set(run.lengths)) > 1
        assert run.epochs == sorted(set(run.epochs))
        peak = math.ceil(total / 4)
        assert run.rates.index(0.01) == peak
        assert run.rates[-1] == pytest.approx(0.01 / (total - peak))
        assert run.state.logging_steps == math.ceil(total / 2)
        every = math.ceil(0.4 * total)
        assert checkpoints(tmp_path) == [*range(every, total, every), total]
        return run.steps

    assert_epochs(together(on(ranks, body)), KEPT, 3)


def test_fractional_epochs_and_more_epochs_after_a_resume(tmp_path):
    def body():
        new = partial(make, data=packed(), gradient_accumulation_steps=2, save_steps=99)
        whole = Record(new(tmp_path / "whole", num_train_epochs=2))
        for epochs, steps in [
            (0.5, math.ceil(whole.lengths[0] / 2)),
            (1.3, whole.lengths[0] + math.ceil(whole.lengths[1] * 0.3)),
        ]:
            part = Record(new(folder := tmp_path / str(epochs), num_train_epochs=epochs))
            assert part.total == len(part.steps) == steps
            rest = Record(new(folder, num_train_epochs=2), folder / f"checkpoint-{steps}")
            assert (part.steps | rest.steps, rest.total) == (whole.steps, whole.total)
        last = folder / f"checkpoint-{whole.total}"
        assert not Record(new(folder, num_train_epochs=2), last).steps

    on(1, body)


def test_a_resume_counts_again_only_on_other_ranks(tmp_path):
    def leg(folder, checkpoint=None, **options):
        read.clear()
        trainer = make(tmp_path / folder, packed(), num_train_epochs=2, **options)
        run = Record(trainer, checkpoint and tmp_path / checkpoint)
        assert (run.state.epoch, run.total) == (2, max(run.steps) + 1)
        assert run.rates[-1] > trainer.lr_scheduler.get_last_lr()[0] == 0
        return run, list(trainer.model.parameters())

    def on_two():
        whole, weights = leg("two")
        rest, again = leg("rest", "two/checkpoint-2", save_strategy="no")
        assert (whole.read_before > 0, rest.read_before) == (True, 0)
        assert (rest.rates, rest.epochs) == (whole.rates[2:], whole.epochs[2:])
        assert all(map(torch.equal, weights, again))
        return whole.steps

    def on_one():
        rest = leg("one", "two/checkpoint-2")[0]
        again = leg("again", "one/checkpoint-3", save_strategy="no")[0]
        assert (rest.read_before > 0, again.read_before) == (True, 0)
        assert (again.rates, again.epochs) == (rest.rates[1:], rest.epochs[1:])
        return rest.steps

    first = together(on(2, on_two))[:2]
    assert_epochs(first + together(on(1, on_one)), KEPT, 2)


@pytest.mark.parametrize(("ranks", "sizes"), [(2, (8, 16)), (1, (8, 4))], ids=["longer", "shorter"])
def test_epochs_that_differ_from_the_estimate_are_trained_whole(
    ranks, sizes, tmp_path, monkeypatch
):
    """The pipe stands for one that changes after it was counted."""
    monkeypatch.setattr(counting, "EXACT_STEPS", 1)
    limit = [0]

    class Changing(transformers.TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            limit[0] = sizes[1]

    def leg(folder, checkpoint=None, **options):
        limit[0] = sizes[0]
        numbers = sp.source(range(1, 17)).shuffle().sharding_filter()
        rows = numbers.filter(lambda n: n <= limit[0]).map(
            lambda n: row(n) | {"input_ids": [n] * 5}
        )
        given = {"callbacks": [Changing], "eval_dataset": sp.source([1]).map(row)}
        return Record(make(folder, rows, given=given, num_train_epochs=2, **options), checkpoint)

    def body():
        whole = leg(tmp_path / "whole", eval_strategy="steps", eval_steps=99, save_steps=3)
        total = len(whole.steps)
        assert (whole.total, total) == (sizes[0] // ranks, sizes[1] // ranks)
        assert (whole.state.max_steps, whole.state.epoch) == (total, 2)
        # The schedule waits in an epoch's extra steps, so that none has a rate of 0.
        steps_left = [4, 3, 3, 3, 2, 1, 1, 1] if total > whole.total else [8, 7, 6, 5]
        assert whole.rates == pytest.approx([0.01 * left / whole.total for left in steps_left])
        assert checkpoints(tmp_path / "whole") == [*range(3, total, 3), total]
        assert [one["step"] for one in whole.state.log_history if "eval_loss" in one] == [total]
        for step in checkpoints(tmp_path / "whole"):
            rest = leg(tmp_path / "rest", tmp_path / f"whole/checkpoint-{step}", save_steps=3)
            assert list(rest.steps.items()) == list(whole.steps.items())[step:]
            assert rest.rates == whole.rates[step:]
        return whole.steps

    assert_epochs(together(on(ranks, body)), range(1, sizes[1] + 1), 2)


def test_a_long_run_counts_only_its_first_epochs():
    loader = sp.DataLoader(sp.source(range(401)).filter(bool), collate_fn=pytest.fail)
    counts = counting.counts_of(loader, 10**6, 1, None)
    assert (counts.batches, counts.updates_before(10**6, 1)) == ([400] * 3, 400 * 10**6)
    assert loader.epoch == 0


@pytest.mark.parametrize("workers", [0, 1])
def test_the_count_of_a_stream_is_given_up_unless_a_header_limits_it(workers, monkeypatch):
    monkeypatch.setattr(counting, "STREAM_BATCHES", 5)

    def count(pipe):
        loader = sp.DataLoader(pipe, num_workers=workers)
        return counting.counts_of(loader, 1, 1, None).batches

    def body():
        endless = sp.source(lambda: itertools.count())
        rank = torch.distributed.get_rank()
        one_sided = sp.source(lambda: itertools.count() if rank else [0], presharded="all")
        for pipe in (endless.sharding_filter(), one_sided):
            with pytest.raises(ValueError, match=r"not ended after 5 batches.*max_steps"):
                count(pipe)
        assert count(endless.header(40).sharding_filter()) == [20]
        assert count(sp.source(lambda: range(10)).sharding_filter()) == [5]

    on(2, body)


def test_stored_counts_are_used_and_a_file_without_any_is_counted(tmp_path):
    stored = json.loads(FIXTURE.read_text())

    def body():
        new = partial(make, tmp_path, packed(), save_strategy="no", num_train_epochs=2)
        whole = Record(new(save_strategy="steps", save_steps=3))
        file = shutil.copytree(tmp_path / "checkpoint-3", tmp_path / "copy") / STATE
        without = {"format": 1, "loader": stored["loader"]}
        newer = stored | {"counts": {"format": 2}}
        for saved, is_counted in [(stored, False), (without, True), (newer, True)]:
            file.write_text(json.dumps(saved))
            read.clear()
            rest = Record(new(), file.parent)
            assert (rest.read_before > 0, rest.total) == (is_counted, whole.total)
            assert list(rest.steps.items()) == list(whole.steps.items())[3:]

        # A run by steps does not know that this checkpoint is from an epoch's last batch.
        Record(new(save_strategy="steps", save_steps=99, max_steps=(end := whole.lengths[0])))
        rest = Record(new(), tmp_path / f"checkpoint-{end}")
        assert (rest.total, rest.lengths) == (whole.total, [whole.total])

    on(1, body)


def test_a_pipe_that_never_ends_or_is_empty_raises(tmp_path):
    def body():
        for endless in (mixed(low=1, high=1), sp.source(range(4)).map(row).cycle()):
            with pytest.raises(ValueError, match=r"never ends.*max_steps"):
                make(tmp_path, endless).train()
        with pytest.raises(sp.DataError, match="too few rows"):
            make(tmp_path, sp.source([0]).filter(bool)).train()
        with pytest.raises(ValueError, match="max_steps has to be specified"):
            make(tmp_path, iter([]))

    on(1, body)
