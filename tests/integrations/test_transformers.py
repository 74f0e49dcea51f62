"""The Trainer over pipes, on real processes. Each row's first token is its number."""

import doctest
import json
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import shardpipes as sp
from helpers import flat
from helpers import run_launched as on
from hub_server import hub_server, next_run

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.frameworks

from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback  # noqa: E402

from shardpipes.integrations.transformers import Trainer  # noqa: E402

ROOT = Path(__file__).parents[2]
STATE = "shardpipes_state.json"


def row(number):
    tokens = [number, 1, number * 7 % 64, 2, number * 3 % 64]
    masked = 1 + number % 3
    return {"input_ids": tokens, "labels": [-100] * masked + tokens[masked:], "unused": "text"}


def counted(size=14, **sharding):
    return sp.source(range(size)).shuffle(seed=1).sharding_filter(**sharding).map(row)


def uncounted(size=14):
    return counted(size).filter(bool)


def lopsided():
    """Rank 1 of 2 has 2 rows of the 12."""
    numbers = sp.source(range(20)).sharding_filter().filter(lambda n: n % 2 == 0 or n < 4)
    return numbers.local_shuffle(4).map(row)


def mixed(**weights):
    inputs = {"low": sp.source(range(30)), "high": sp.source(range(30, 60))}
    inputs = {name: pipe.shuffle(seed=1).map(row) for name, pipe in inputs.items()}
    return sp.mix(inputs, weights, size=lambda one: len(one["input_ids"]), stop="never")


def make(folder, data=None, *, kind=Trainer, given=None, dropout=0.0, **arguments):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=1, attention_dropout=dropout, **sizes)
    config.initializer_range = 0.5  # so that rows differ in their loss
    usual = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "save_steps": 1,
        "learning_rate": 0.01,
        "optim": "adamw_torch",
        "ddp_find_unused_parameters": False,
    }
    args = transformers.TrainingArguments(
        str(folder), use_cpu=True, disable_tqdm=True, report_to="none", **usual | arguments
    )
    return kind(LlamaForCausalLM(config), args, train_dataset=data, **given or {})


def trained(trainer, checkpoint=None, **options):
    """The rows of each optimizer step, by its number."""
    steps = {}

    def note(model, _, inputs):
        if model.training:
            step = steps.setdefault(trainer.state.global_step, [])
            step += inputs["input_ids"][:, 0].tolist()

    hook = trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train(str(checkpoint) if isinstance(checkpoint, Path) else checkpoint, **options)
    hook.remove()
    return steps


def together(of_ranks):
    assert all(steps.keys() == of_ranks[0].keys() for steps in of_ranks)
    return [sorted(flat([steps[step] for steps in of_ranks])) for step in of_ranks[0]]


def assert_epochs(steps, rows, epochs):
    seen = flat(steps)
    parts = [seen[start : start + len(rows)] for start in range(0, len(seen), len(rows))]
    assert [sorted(part) for part in parts] == [sorted(rows)] * epochs
    assert parts[0] != parts[1]


def noisy_collator(rows):
    batch = transformers.default_data_collator(rows)
    batch["input_ids"][:, 1] = torch.randint(64, (len(rows),))
    return batch


def resumes_exactly(folder, data, checkpoints, **arguments):
    """Returns the rows of the unbroken run."""
    given = {"data_collator": noisy_collator, **arguments.pop("given", {})}
    new = partial(make, data=data, given=given, dropout=0.2, **arguments)
    whole = trained(unbroken := new(folder / "whole"))
    for step in checkpoints:
        trainer = new(folder / "rest", save_strategy="no")
        trainer.accelerator.wait_for_everyone()
        rest = trained(trainer, folder / f"whole/checkpoint-{step}")
        assert rest == {number: rows for number, rows in whole.items() if number >= step}
        assert trainer.state.epoch == unbroken.state.epoch
        assert all(map(torch.equal, trainer.model.parameters(), unbroken.model.parameters()))
    return whole


@pytest.mark.parametrize(
    ("ranks", "data", "rows", "arguments"),
    [
        (1, counted(10), range(10), {"num_train_epochs": 2}),
        (1, uncounted(10), range(10), {"max_steps": 6}),
        (2, counted(19), range(19), {"num_train_epochs": 2, "dataloader_num_workers": 1}),
        (
            2,
            lopsided(),
            [1, 3, *range(0, 20, 2)],
            {"max_steps": 6, "per_device_train_batch_size": 1},
        ),
    ],
    ids=["counted", "uncounted", "counted with workers", "uneven"],
)
def test_a_resume_from_any_epoch_gives_the_same_rows_and_weights(
    ranks, data, rows, arguments, tmp_path
):
    """An epoch has three optimizer steps."""
    if arguments.get("dataloader_num_workers"):  # a worker's global generator is in no state
        arguments = arguments | {"given": {"data_collator": None}}
    checkpoints = [2, 3, 4, 6] if ranks == 1 else [3, 5]
    body = partial(resumes_exactly, tmp_path, data, checkpoints, gradient_accumulation_steps=2)
    assert_epochs(together(on(ranks, partial(body, **arguments))), rows, 2)


def test_other_processes_finish_an_uneven_epoch_from_the_hand_over_or_its_last_steps(tmp_path):
    """One of two processes has 2 rows and the other 15, which make five steps."""
    kept = [0, 2, *range(1, 30, 2)]
    rows = sp.source(range(30)).sharding_filter().filter(kept.__contains__).local_shuffle(4)

    def leg(checkpoint, steps):
        trainer = make(tmp_path, rows.map(row), max_steps=steps, save_steps=steps)
        return trained(trainer, checkpoint and tmp_path / f"checkpoint-{checkpoint}")

    first = together(on(2, partial(leg, None, 2)))
    second = together(on(3, partial(leg, 2, 3)))
    third = together(on(2, partial(leg, 3, 9)))
    assert [len(step) for step in first + second + third[:1]] == [4, 4, 6, 3]
    assert_epochs(first + second + third, kept, 2)


def test_other_processes_finish_the_epochs_of_a_counted_pipe(tmp_path):
    def leg(checkpoint):
        trainer = make(tmp_path, counted(), num_train_epochs=2)
        steps = trained(trainer, checkpoint and tmp_path / f"checkpoint-{checkpoint}")
        assert (trainer.state.epoch, trainer.lr_scheduler.get_last_lr()[0]) == (2, 0)
        return steps

    first = together(on(2, partial(leg, None)))[:2]
    second = together(on(1, partial(leg, 2)))[:4]  # to the first step of epoch 1
    third = together(on(2, partial(leg, 6)))
    assert_epochs(first + second + third, range(14), 2)


def clips():
    return sp.source(range(7)).expand([0, 1, 2, 3, 4, 2, 2], lambda first, k: row(4 * first + k))


def windows():
    frames = sp.from_arrays(input_ids=np.arange(14), labels=np.arange(14), run=np.arange(14) // 5)
    return frames.windows({"input_ids": range(5), "labels": range(5)}, within="run")


def by_length():
    pipe = counted().batch_by([1 + number % 4 for number in range(14)], budget=6)
    return sp.DataLoader(pipe.collate(_tensors), batch_size=None)


def _tensors(rows):
    return {name: torch.tensor([one[name] for one in rows]) for name in ("input_ids", "labels")}


def test_clips_windows_and_batches_by_length_resume_on_other_processes(tmp_path):
    """The Trainer adds the shuffle and the shard to the first two."""
    makers = [clips, windows, by_length]

    def leg(checkpoint):
        runs = []
        for maker in makers:
            folder = tmp_path / maker.__name__
            saves = "no" if checkpoint else "steps"
            trainer = make(folder, maker(), num_train_epochs=2, save_strategy=saves, save_steps=2)
            runs.append(trained(trainer, checkpoint and folder / f"checkpoint-{checkpoint}"))
            assert (trainer.state.epoch, trainer.lr_scheduler.get_last_lr()[0]) == (2, 0)
            assert trainer.predict(maker()).predictions.shape[0] == 14
        for batches in (counted().batch_by([1] * 14, 2), counted().batch_by([1] * 14, 2).collate()):
            with pytest.raises(TypeError, match=r"sp.DataLoader\(pipe, batch_size=None\)"):
                make(tmp_path, batches).train()
        return runs

    firsts = zip(*on(2, partial(leg, None)), strict=True)
    rests = zip(*on(1, partial(leg, 2)), strict=True)
    expected = [[one["input_ids"][0] for one in clips()], range(14), range(14)]
    for first, rest, rows in zip(firsts, rests, expected, strict=True):
        assert_epochs(together(first), rows, 2)
        assert_epochs(together(first)[:2] + together(rest), rows, 2)


def test_a_resume_with_fewer_rows_left_than_processes_trains_on_them(tmp_path):
    new = partial(make, tmp_path, counted(5), num_train_epochs=2)

    def resumed():
        return trained(new(save_strategy="no"), tmp_path / "checkpoint-2")

    first = together(on(1, lambda: trained(new())))
    last_step, *next_epoch = together(on(2, resumed))
    assert len(flat(last_step)) == 2
    assert set(flat([first[:2], last_step])) == set(range(5))
    assert sorted(flat(next_epoch)) == list(range(5))


def test_with_lanes_other_processes_make_the_same_steps_and_keep_the_stats(tmp_path):
    def leg(accumulation, checkpoint=None):
        options = {"gradient_accumulation_steps": accumulation, "max_steps": 5}
        trainer = make(tmp_path, mixed(low=3, high=1), given={"lanes": 4}, **options)
        steps = trained(trainer, checkpoint and tmp_path / f"checkpoint-{checkpoint}")
        return steps, trainer.train_loader.stats()["sources"]

    whole, stats = zip(*on(2, partial(leg, 1)), strict=True)
    [(rest, after)] = on(1, partial(leg, 2, 3))
    assert together([rest]) == together(whole)[3:]
    low = sum(number < 30 for number in flat(together(whole)))
    assert after["low"]["items"] == sum(one["low"]["items"] for one in stats) == low
    assert after["high"]["size"] == 5 * (20 - low)


def test_changes_are_refused_unless_they_are_allowed(tmp_path):
    def body():
        before = trained(make(tmp_path, mixed(low=1, high=1), max_steps=2))
        trainer = make(tmp_path, mixed(low=0, high=1), max_steps=5)
        with pytest.raises(sp.StateError, match=r"train\(resume.*allow_changes=True"):
            trainer.train(True)
        with pytest.warns(sp.ShardpipesWarning, match="the weights were"):
            after = flat(
                together([trained(trainer, tmp_path / "checkpoint-2", allow_changes=True)])
            )
        assert min(after) >= 30
        assert len({*flat(together([before])), *after}) == 10

        folder = tmp_path / "grown"
        trained(make(folder, counted(4), num_train_epochs=1))
        trainer = make(folder, counted(6), num_train_epochs=2)
        with pytest.warns(sp.ShardpipesWarning, match="step 0 of epoch 1"):
            steps = trained(trainer, folder / "checkpoint-2", allow_changes=True)
        assert sorted(flat(together([steps]))) == list(range(6))

    on(1, body)


class Counting(TrainerCallback):
    ends = 0

    def on_epoch_end(self, *_, **__):
        self.ends += 1


class CuttingEpochs(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 2 == 0


@pytest.mark.parametrize("data", [counted(8), uncounted(8)], ids=["counted", "uncounted"])
def test_checkpoints_that_are_not_made_at_the_end_of_a_step(data, tmp_path):
    def body():
        new = partial(make, data=data, max_steps=8, save_strategy="epoch")
        whole = trained(new(tmp_path / "ends"))
        trainer = new(tmp_path / "ends", given={"callbacks": [counting := Counting()]})
        assert trained(trainer, tmp_path / "ends/checkpoint-4") == dict(list(whole.items())[4:])
        assert counting.ends == 1

        cut = {"callbacks": [CuttingEpochs]}
        assert trained(new(tmp_path / "cut", given=cut))[2] == whole[4]
        assert trained(new(tmp_path / "cut"), tmp_path / "cut/checkpoint-2")[2] == whole[4]

    on(1, body)


def test_sigterm_may_reach_the_ranks_at_different_moments_of_a_step(tmp_path):
    class Signal(TrainerCallback):
        """Rank 0 saves in the middle of the second step, and rank 1 at its end."""

        def __init__(self, trainer):
            callbacks = trainer.callback_handler.callbacks
            [self.manager] = [one.jit_manager for one in callbacks if "JIT" in str(one)]

        def on_substep_end(self, args, state, control, **_):
            if (state.global_step, args.process_index) == (1, 0):
                self.manager.is_checkpoint_requested = True

        def on_optimizer_step(self, args, state, control, **_):
            if (state.global_step, args.process_index) == (1, 1):
                self.manager.is_checkpoint_requested = True

    def body():
        # The second step takes the epoch's last batch, so the loader is in the next epoch by then.
        options = {"max_steps": 2, "gradient_accumulation_steps": 4, "save_strategy": "no"}
        new = partial(make, tmp_path, lopsided(), per_device_train_batch_size=1, **options)
        trainer = new(enable_jit_checkpoint=True)
        trainer.add_callback(Signal(trainer))
        whole = trained(trainer)
        trainer.accelerator.wait_for_everyone()
        assert trained(new(), tmp_path / "checkpoint-1") == {1: whole[1]}

    on(2, body)


def test_ranks_that_cannot_be_level_repeat_a_row_and_do_not_hang(tmp_path):
    def body():
        options = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
        new = partial(make, tmp_path, save_strategy="no", **options)
        in_order = sp.source(range(9)).sharding_filter().filter(lambda n: n % 2 == 0).map(row)
        runs = []
        for trainer in (
            new(sp.source(range(0, 9, 2)).map(row), num_train_epochs=1),
            new(in_order, max_steps=3),
        ):
            runs.append((trained(trainer), trainer.train_loader.stats()["repeated"]))
        with pytest.raises(sp.DataError, match="too few rows"):
            new(counted(1), dataloader_drop_last=True).train()
        with pytest.raises(sp.DataError, match="too few rows"):
            new(uncounted(1), dataloader_drop_last=True, max_steps=1).train()
        with pytest.raises(sp.PipeOrderError, match="share of rank 0 of 1"):
            new(counted(rank=0, world_size=1)).train()
        whole = counted(3, distribution="random_seed_offset").filter(bool)
        assert sorted(flat(together([trained(new(whole, max_steps=3))]))) == [0, 1, 2]
        return runs

    for of_ranks in zip(*on(2, body), strict=True):
        steps, repeated = zip(*of_ranks, strict=True)
        rows = flat(together(steps))
        assert (len(rows), set(rows), sum(repeated)) == (6, {0, 2, 4, 6, 8}, 1)


def evaluated_pipes(folder):
    """By their number of rows."""
    rows = sp.source(range(11)).map(row)
    files = sp.read_parquet(folder / "*.parquet").map(lambda one: row(one["n"]))
    return [
        (11, rows),
        (11, rows.unsharded()),
        (11, rows.sharding_filter(remainder="pad")),
        (11, rows.sharding_filter(distribution="random_seed_offset")),
        (11, rows.sharding_filter().filter(bool)),
        (11, files.sharding_filter()),
        (1, rows.header(1)),
    ]


@pytest.mark.parametrize("ranks", [1, 2])
def test_evaluation_has_each_row_once_in_order_and_the_loss_of_one_batch(ranks, tmp_path):
    for name, numbers in enumerate([range(7), range(7, 11)]):
        pq.write_table(pa.table({"n": numbers}), tmp_path / f"{name}.parquet", row_group_size=3)

    def body():
        def count(prediction):
            return {"rows": len(prediction.predictions), "losses": len(prediction.losses)}

        options = {"include_for_metrics": ["loss"], "dataloader_drop_last": True}
        trainer = make(tmp_path, given={"compute_metrics": count}, **options)
        for size, pipe in evaluated_pipes(tmp_path):
            batch = transformers.default_data_collator(list(map(row, range(size))))
            expected = trainer.model(**batch)
            trainer.args.dataloader_num_workers = 2 * ("parquet" in repr(pipe))
            logits, labels, metrics = trainer.predict(pipe)
            np.testing.assert_allclose(logits, expected.logits.detach(), atol=1e-5)
            assert labels.tolist() == batch["labels"].tolist()
            assert metrics["test_loss"] == pytest.approx(expected.loss.item(), rel=1e-5)
            assert metrics["test_rows"] == metrics["test_losses"] == size
        assert trainer.args.average_tokens_across_devices

    on(ranks, body)


def test_evaluation_during_training_over_ragged_rows_and_uneven_loaders(tmp_path):
    def ragged(number):
        return dict.fromkeys(("input_ids", "labels"), [number] * (2 + number % 4))

    def body():
        seen = []

        def by_batch(prediction, compute_result):
            seen.extend(prediction.label_ids[:, 0].tolist())
            if compute_result:
                numbers, seen[:] = sorted(seen), []
                return {"numbers": numbers}

        evens = sp.source(range(12)).sharding_filter().filter(lambda n: n % 2 == 0).map(ragged)
        collator = sp.pad_collate
        sets = {
            "pipe": sp.source(range(5)).map(ragged),
            "loader": sp.DataLoader(evens, 4, collate_fn=collator),
        }
        given = {"eval_dataset": sets, "compute_metrics": by_batch, "data_collator": collator}
        options = {"eval_strategy": "steps", "eval_steps": 1, "batch_eval_metrics": True}
        trainer = make(tmp_path, counted(), given=given, max_steps=2, **options)
        trainer.train()
        for name, numbers in {"pipe": range(5), "loader": range(0, 12, 2)}.items():
            logged = [one.get(f"eval_{name}_numbers") for one in trainer.state.log_history]
            assert list(filter(None, logged)) == [list(numbers)] * 2
        with pytest.raises(sp.PipeOrderError, match="each row once"):
            trainer.evaluate(sp.DataLoader(counted(remainder="pad")))

        given = {"preprocess_logits_for_metrics": lambda logits, labels: labels[:, 0]}
        options = {"eval_use_gather_object": True, "eval_do_concat_batches": False}
        trainer = make(tmp_path, given=given | {"data_collator": collator}, **options)
        predictions = trainer.predict(sets["pipe"]).predictions
        assert np.hstack(flat(predictions)).tolist() == list(range(5))

    on(2, body)


def test_a_loader_as_the_data_set_and_other_data_sets(tmp_path):
    def body():
        collate = transformers.default_data_collator
        batches = uncounted(8).batch(4).collate(collate)
        loader = sp.DataLoader(batches, None, lanes=2)
        trainer = make(tmp_path, loader, max_steps=4)
        whole = trained(trainer)
        assert_epochs(together([whole]), range(8), 2)
        assert trained(trainer, tmp_path / "checkpoint-3") == {3: whole[3]}
        assert trained(trainer) == whole
        assert len(trainer.predict(loader).predictions) == 8
        options = {"given": {"eval_dataset": loader}, "eval_strategy": "steps", "eval_steps": 1}
        with pytest.raises(ValueError, match="being trained on"):
            make(tmp_path, loader, max_steps=1, **options).train()

        rows = list(map(row, range(4)))
        ours, theirs = (
            make(tmp_path / "list", rows, kind=one, num_train_epochs=1)
            for one in (Trainer, transformers.Trainer)
        )
        assert trained(ours) == trained(theirs)
        assert ours.evaluate(rows)["eval_loss"] == theirs.evaluate(rows)["eval_loss"]
        assert ours.train_loader is None

    on(1, body)


def test_a_stored_checkpoint_stays_readable_and_others_are_refused(tmp_path):
    """The fixture is from step 3 of the same run on two processes."""

    def body():
        new = partial(make, tmp_path, uncounted(), given={"lanes": 2}, max_steps=9)
        whole = together([trained(new())])
        path = tmp_path / "checkpoint-6" / STATE
        assert json.loads(path.read_text()).keys() == {"format", "loader"}
        new = partial(new, save_strategy="no")
        shutil.copy(ROOT / "tests/fixtures/trainer_format_1.json", path)
        assert together([trained(new(), path.parent)]) == whole[6:]
        trainer = new()
        for text, message in [
            ('{"format": 2}', "format 2.*upgrade"),
            ('{"format": 1, "loa', "damaged"),
            ("[]", "damaged"),
            ('{"format": 1, "loader": null}', "not a state"),
            (None, f"has no {STATE}.*ignore_data_skip"),
        ]:
            path.write_text(text) if text else path.unlink()
            with pytest.raises(sp.StateError, match=message):
                trainer.train(str(path.parent))
        with pytest.warns(sp.ShardpipesWarning, match="epoch 0 begins at its first sample"):
            assert together([trained(new(ignore_data_skip=True), path.parent)]) == whole[:3]

    on(1, body)


def test_what_would_go_wrong_unnoticed_is_named(tmp_path):
    def body():
        new = partial(make, tmp_path, max_steps=1, save_strategy="no")
        plain = sp.source(range(4)).map(row)
        with pytest.warns(sp.ShardpipesWarning, match="'group_by_length' does not apply"):
            new(counted(), train_sampling_strategy="group_by_length").get_train_dataloader()
        with pytest.raises(TypeError, match="gives batches"):
            new(counted().batch(2).collate()).train()
        with pytest.raises(ValueError, match="lanes= is for"):
            new([row(0)], given={"lanes": 2}).train()
        with pytest.raises(ValueError, match="split_batches"):
            new(counted(), accelerator_config={"split_batches": True}).train()
        trainer = new(counted())
        with pytest.raises(ValueError, match="never ends"):
            trainer.evaluate(plain.cycle())
        trainer.model._tp_size = 2
        with pytest.raises(NotImplementedError, match="parallelism"):
            trainer.train()
        transformers.Trainer._run_epoch = lambda self, epoch: None
        with pytest.raises(RuntimeError, match=r"has no \w+ in Trainer._run_epoch"):
            new(counted())

    on(1, body)


def rows_of_epochs(loader, epochs=2):
    return [flat([batch["input_ids"][:, 0] for batch in loader]) for _ in range(epochs)]


def test_an_unshuffled_pipe_is_shuffled_and_keeps_its_rows(tmp_path):
    numbers = sp.source(range(20))
    halves = {"low": numbers.header(10), "high": numbers.skip(10)}
    pipes = [
        (numbers, range(20)),
        (sp.source(lambda: range(20)), range(20)),
        (numbers.sharding_filter().filter(lambda n: n != 3), {*range(20)} - {3}),
        (numbers.shuffle().sharding_filter().set_shuffle(False), range(20)),
        (numbers.header(12), range(12)),
        (numbers.sharding_filter().skip(8), range(8, 20)),
        (numbers.shuffle().set_shuffle(False).sharding_filter().header(12), range(12)),
        (sp.mix(halves, [(0, {"low": 1, "high": 0}), (10, {"low": 0, "high": 1})]), range(20)),
    ]

    def loader(pipe, **arguments):
        return make(tmp_path, pipe.map(row), max_steps=1, **arguments).get_train_dataloader()

    def epochs(pipe, **arguments):
        return rows_of_epochs(loader(pipe, **arguments))

    def body():
        for pipe, rows in pipes:
            first, second = epochs(pipe)
            assert sorted(first) == sorted(second) == sorted(rows), pipe
            assert first != second, pipe
        assert sorted(first[:10]) == list(range(10))  # The mix keeps its schedule.
        endless = iter(loader(numbers.cycle()))
        lap = flat([next(endless)["input_ids"][:, 0] for _ in range(10)])
        assert lap != sorted(lap) == list(range(20))

        assert epochs(numbers, train_sampling_strategy="sequential") == [list(range(20))] * 2
        five = epochs(numbers.shuffle(seed=5))
        assert five == epochs(numbers, seed=5) != epochs(numbers, seed=6)
        assert five == epochs(numbers, data_seed=5) == epochs(numbers.shuffle(seed=1), data_seed=5)

    on(1, body)


def test_every_row_of_an_unshuffled_uncounted_pipe_is_in_each_epoch(tmp_path):
    pipe = sp.source(lambda: range(19)).map(row)
    options = {"max_steps": 6, "per_device_train_batch_size": 4, "given": {"data_collator": None}}
    body = partial(resumes_exactly, tmp_path, pipe, [4], **options)
    assert_epochs(together(on(2, body)), range(19), 2)


def test_a_run_that_began_unshuffled_in_the_last_release_keeps_its_order(tmp_path):
    """The fixture is from step 2 of this run, as release 0.1.0 made it."""

    def body():
        new = partial(make, tmp_path, sp.source(range(8)).map(row), max_steps=6, data_seed=3)
        trained(new(max_steps=2))
        stored = ROOT / "tests/fixtures/trainer_format_1_unshuffled.json"
        shutil.copy(stored, tmp_path / "checkpoint-2" / STATE)
        rest = trained(new(), tmp_path / "checkpoint-2")
        assert flat(together([rest])) == [*range(4, 8), *range(4)]
        assert trained(new(), tmp_path / "checkpoint-5") == {5: [2, 3]}
        # A run that starts its data anew is a new one, and its own checkpoints resume.
        with pytest.warns(sp.ShardpipesWarning, match="ignore_data_skip"):
            anew = trained(new(ignore_data_skip=True), tmp_path / "checkpoint-2")
        assert trained(new(), tmp_path / "checkpoint-5") == {5: anew[5]}

    on(1, body)


def test_a_subclass_may_gather_a_value_for_each_row(tmp_path):
    class Gathering(Trainer):
        def compute_loss(self, model, inputs, *arguments, **options):
            numbers, accelerator = inputs["input_ids"][:, 0], self.accelerator
            self.seen["all"] += accelerator.gather({"n": numbers})["n"].tolist()
            self.seen["tensors"] += accelerator.gather_for_metrics(numbers).tolist()
            self.seen["objects"] += accelerator.gather_for_metrics(numbers.tolist())
            return super().compute_loss(model, inputs, *arguments, **options)

    def body():
        sizes = {f"per_device_{use}_batch_size": 4 for use in ("train", "eval")}
        trainer = make(tmp_path, counted(21), kind=Gathering, num_train_epochs=1, **sizes)

        def seen_in(call):
            trainer.seen = {"all": [], "tensors": [], "objects": []}
            call()
            return trainer.seen

        assert [sorted(rows) for rows in seen_in(trainer.train).values()] == [list(range(21))] * 3
        for size in (21, 1):  # With one row, a rank borrows the other's batch.
            seen = seen_in(partial(trainer.evaluate, sp.source(range(size)).map(row)))
            assert seen["tensors"] == seen["objects"] == list(range(size))
            assert set(seen["all"]) == set(range(size))
        assert "gather" not in vars(trainer.accelerator)

    on(2, body)


@pytest.mark.parametrize(
    "method",
    ["_get_train_sampler", "get_train_dataloader", "_get_eval_sampler", "get_test_dataloader"],
)
def test_a_class_with_its_own_rule_for_rows_is_refused_a_pipe(method, tmp_path):
    def own(self, *arguments):
        return getattr(transformers.Trainer, method)(self, *arguments)

    class Mine(Trainer, type("Other", (transformers.Trainer,), {method: own})):
        pass

    class Ordinary(Trainer, type("Plain", (transformers.Trainer,), {})):
        def get_train_dataloader(self):
            return super().get_train_dataloader()

    def loader(kind, data):
        trainer = make(tmp_path, data, kind=kind)
        return (
            trainer.get_train_dataloader()
            if "train" in method
            else trainer.get_test_dataloader(data)
        )

    def body():
        for data in (counted(), sp.DataLoader(counted())):
            with pytest.raises(TypeError, match=f"Mine chooses its rows with its own {method}"):
                loader(Mine, data)
        assert len(loader(Mine, [row(1)] * 4)) == 2
        if method != "_get_eval_sampler":  # The rule is not one for `evaluate`.
            assert len(make(tmp_path, kind=Mine).get_eval_dataloader(counted())) == 7
        assert len(loader(Ordinary, counted())) == 7

    on(1, body)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "shardpipes.integrations.transformers")
    with pytest.raises(ImportError, match=r"shardpipes\[transformers\]"):
        import shardpipes.integrations.transformers  # noqa: F401


@pytest.mark.parametrize(
    ("library", "saved"), [("lightning", "checkpoints/last.ckpt"), ("accelerate", "checkpoint")]
)
def test_the_pages_script_trains_and_resumes(library, saved, tmp_path, monkeypatch):
    """test_trl.py runs the page's script for transformers, as it has a chat model."""
    pytest.importorskip(library)
    # This would destroy the process group, which `on` needs.
    monkeypatch.setattr("accelerate.Accelerator.end_training", lambda _: None)
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/trainers.md").read_text(), re.S | re.M)
    [script] = [block for block in blocks if f"from {library}" in block]

    def steps():
        made = []
        register_optimizer_step_post_hook(lambda *_: made.append(1))
        exec(script, {"__name__": "__main__"})
        return len(made)

    assert on(1, steps) == [250]
    assert (tmp_path / saved).exists()
    assert on(1, steps) == [10 if library == "lightning" else 5]


def test_true_resumes_from_the_last_finished_checkpoint(tmp_path):
    def body():
        whole = trained(make(tmp_path, counted(24), max_steps=12))
        # These are as a kill leaves them: before or in a write, also in a folder's second save.
        (tmp_path / "checkpoint-12/trainer_state.json").unlink()
        (tmp_path / "checkpoint-11/trainer_state.json").write_text("")
        for name in "10/trainer_state.json", "9/optimizer.pt", "8/rng_state*.pth":
            [path] = tmp_path.glob(f"checkpoint-{name}")
            path.write_bytes(path.read_bytes()[:200])
        shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "checkpoint-best")
        shutil.copytree(tmp_path / "checkpoint-11", tmp_path / "first/checkpoint-11")
        trainer = make(tmp_path, counted(24), max_steps=12)
        assert trained(trainer, True) == {step: whole[step] for step in range(7, 12)}
        with pytest.raises(ValueError, match=r"no finished checkpoint.*checkpoint-11 lacks"):
            make(tmp_path / "first", counted()).train(True)
        with pytest.raises(ValueError, match="No valid checkpoint"):
            make(tmp_path / "new", counted()).train(True)

    on(1, body)


def test_nodes_with_their_own_disks_resume_from_one_checkpoint(tmp_path):
    def body():
        new = partial(make, data=counted(24), max_steps=3)
        whole = trained(first := new(tmp_path / "whole"))
        first.accelerator.wait_for_everyone()
        rank = first.args.process_index
        disk = shutil.copytree(tmp_path / "whole", tmp_path / f"node{rank}")
        if rank == 1:
            (disk / "checkpoint-3/trainer_state.json").unlink()
        assert trained(new(disk, save_on_each_node=True, save_strategy="no"), True) == {2: whole[2]}

    on(2, body)


def test_the_docstrings_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"sp": sp, "transformers": transformers, "Trainer": Trainer}
    on(1, partial(exec, doctest.script_from_examples(Trainer.__doc__), names))
    assert (tmp_path / "out/checkpoint-3" / STATE).exists()


@pytest.mark.parametrize(("ranks", "data"), [(2, counted(8)), (1, uncounted(4))])
def test_transformers_own_trainer_names_ours_and_still_takes_a_loader(ranks, data, tmp_path):
    """An epoch has two steps."""

    class WithLoader(transformers.Trainer):
        def get_train_dataloader(self):
            return sp.DataLoader(data, 2, collate_fn=self.data_collator)

    class Saving(TrainerCallback):
        def on_save(self, args, state, control, train_dataloader, **_):
            states[state.global_step] = train_dataloader.state_dict()

        def on_train_begin(self, args, state, control, train_dataloader, **_):
            if state.global_step:
                train_dataloader.load_state_dict(states[state.global_step])

    def body():
        options = {"given": {"callbacks": [Saving]}, "ignore_data_skip": True, "max_steps": 6}
        new = partial(make, data=data, kind=WithLoader, **options)
        whole = trained(trainer := new(tmp_path / "whole"))
        trainer.accelerator.wait_for_everyone()
        rest, checkpoint = dict(list(whole.items())[3:]), tmp_path / "whole/checkpoint-3"
        assert trained(new(tmp_path / "rest", save_strategy="no"), checkpoint) == rest
        said = partial(pytest.raises, sp.PipeOrderError) if ranks > 1 else pytest.warns
        with said(match=r"integrations\.transformers\.Trainer"):
            make(tmp_path, counted(), kind=transformers.Trainer, max_steps=4).train(str(checkpoint))
        if ranks == 1:  # such a run can move to ours
            (checkpoint / STATE).write_text(json.dumps({"format": 1, "loader": states[3]}))
            assert trained(make(tmp_path, data, max_steps=6), checkpoint) == rest
        return whole

    states = {}
    assert_epochs(together(on(ranks, body)), range(4 * ranks), 3)


def test_a_resume_goes_back_to_the_commit_on_the_hub(tmp_path):
    def run(checkpoint=None):
        pipe = sp.datasets.load("me/data", split="train").map(lambda one: row(int(one["text"])))
        return trained(make(tmp_path, pipe, num_train_epochs=2), checkpoint)

    with hub_server() as hub:
        hub.commit("me/data", {"a.txt": "\n".join(map(str, range(6)))})
        [whole] = on(1, run)
        hub.commit("me/data", {"a.txt": "50\n51"})
        next_run()
        [resumed] = on(1, partial(run, tmp_path / "checkpoint-2"))
    assert resumed == {step: whole[step] for step in range(2, 6)}
