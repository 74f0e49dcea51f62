"""Ordering rules, bad input, sources and explain."""

import copy
import pickle
import traceback

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset, default_collate

import shardpipes as sp

TEN = sp.source(range(10))


def test_shuffle_after_shard_shows_the_right_chain():
    with pytest.raises(sp.PipeOrderError) as caught:
        TEN.sharding_filter().map(str).batch(2).shuffle(seed=3)
    chain = "sp.source(...).shuffle(seed=3).sharding_filter().map(str).batch(batch_size=2)"
    assert chain in str(caught.value)


def test_a_second_shard_raises():
    with pytest.raises(sp.PipeOrderError, match="sharded already"):
        TEN.sharding_filter().map(str).sharding_filter()


def test_a_prebuilt_data_set_says_to_pass_shuffle():
    with pytest.raises(sp.PipeOrderError, match="shuffle=True"):
        sp.datasets.Digits().map(len).shuffle()
    with pytest.raises(sp.PipeOrderError, match="prebuilt"):
        sp.datasets.Digits().sharding_filter()


def test_chaining_and_switching_leave_other_pipes_alone():
    shuffled = TEN.shuffle(seed=1)
    mapped = shuffled.map(int)
    assert shuffled.set_shuffle(False) is shuffled
    assert list(shuffled) == list(TEN) == list(shuffled.map(int)) == list(range(10))
    assert list(mapped) != list(range(10))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sp.source(iter([1])), TypeError, "one-shot"),
        (lambda: sp.source(x for x in [1]), TypeError, "generator function itself"),
        (lambda: sp.source("train.txt"), TypeError, "train.txt.*read_lines"),
        (lambda: sp.source({"a", "b"}), TypeError, "sorted"),
        (lambda: sp.source({"a": 1}), TypeError, "items"),
        (lambda: sp.source(3), TypeError, "can't take 3"),
        (lambda: sp.source([1], part_sizes=[2]), ValueError, "add up to 2"),
        (lambda: sp.source([1], presharded="all"), ValueError, "for streams"),
        (lambda: sp.from_arrays([1], [1, 2]), ValueError, "one length"),
        (lambda: sp.from_arrays([1], y=[1]), TypeError, "same way"),
        (lambda: sp.from_arrays(5), TypeError, "without rows"),
        (lambda: TEN.batch(0), ValueError, "at least 1, not 0"),
        (lambda: TEN.batch(2.5), TypeError, "not 2.5"),
        (lambda: TEN.map(None), TypeError, "callable"),
        (lambda: TEN.shuffle(algo="fast"), ValueError, "'naive'.*not 'fast'"),
        (lambda: TEN.shuffle(algo="naive", buffer_size=3), ValueError, "buffer_size=3"),
        (lambda: TEN.shuffle(seed="x"), TypeError, "seed"),
        (lambda: sp.source(lambda: []).shuffle(algo="naive"), ValueError, "is a stream"),
        (lambda: TEN.sharding_filter(rank=1), ValueError, "both or neither"),
        (lambda: TEN.sharding_filter(rank=2, world_size=2), ValueError, "below world_size"),
        (lambda: TEN.sharding_filter(remainder="fill"), ValueError, "'pad'"),
        (lambda: TEN.sharding_filter(group="dp"), TypeError, "process group"),
        (lambda: TEN.sharding_filter(by="file"), ValueError, "part_sizes"),
        (
            lambda: TEN.sharding_filter(remainder="pad").filter(bool),
            ValueError,
            "can't give the ranks equally many",
        ),
        (lambda: TEN.local_shuffle(3).sharding_filter(), sp.PipeOrderError, "belongs after"),
        (lambda: TEN.set_epoch(-1), ValueError, "at least 0"),
        (lambda: TEN.resample(), AttributeError, "resample"),
        (lambda: sp.configure(dataset_distribution="x"), ValueError, "random_seed_offset"),
        (lambda: sp.datasets.Digits(split="dev"), ValueError, "'train', 'test'"),
        (lambda: sp.datasets.Digits(sead=1), ValueError, "'seed'.*'sead'"),
    ],
)
def test_a_wrong_argument_raises_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


def failing_chains(fail):
    class MapStyle:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return fail(index)

    stream = sp.source(lambda: range(3))
    return [
        ("map", TEN.map(fail).filter(bool).batch(2)),
        ("map", stream.map(fail).shuffle().batch(2)),
        ("filter", TEN.filter(fail).map(str)),
        ("filter", TEN.map(str).filter(fail)),
        ("collate", TEN.batch(2).collate(fail)),
        ("source", sp.source(MapStyle()).map(str)),
        ("source", sp.source(lambda: fail(0))),
    ]


def test_a_users_error_keeps_its_type_and_traceback_and_names_the_stage():
    def explode(item):
        raise KeyError("boom")

    for stage, pipe in failing_chains(explode):
        with pytest.raises(KeyError, match="boom") as caught:
            list(pipe)
        [note] = caught.value.__notes__
        assert f"stage {stage}(" in note
        assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "explode"


def test_stop_iteration_from_a_users_function_is_an_error():
    for stage, pipe in failing_chains(lambda item: next(iter([]))):
        with pytest.raises(RuntimeError, match=f"stage {stage}.*StopIteration"):
            list(pipe)


def test_going_on_after_an_error_is_not_a_quiet_end():
    items = iter(sp.source(range(20_000)).map(lambda x: 1 / x))
    with pytest.raises(ZeroDivisionError):
        next(items)
    with pytest.raises(RuntimeError, match="not delivered"):
        next(items)


@pytest.mark.parametrize(
    "pipe",
    [
        sp.from_arrays(torch.rand(9, 2, 3), np.arange(9, dtype=np.int16), list("abcdefghi")),
        sp.from_arrays(x=np.random.rand(3, 9).T, y=[0.5] * 9, z=np.ones(9, dtype=bool)),
        sp.source(TensorDataset(torch.arange(9))),
        sp.source(np.arange(18).reshape(9, 2)),
    ],
)
def test_gathering_equals_collating_rows(pipe):
    batches = pipe.shuffle().sharding_filter(rank=1, world_size=2).batch(2)
    assert repr(list(batches.collate())) == repr([default_collate(rows) for rows in batches])


def test_a_copy_counts_its_own_epochs():
    pipe = sp.source(range(30)).shuffle().map(lambda x: x + 1)
    copies = [copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe))]
    first = list(pipe)
    assert [list(one) for one in copies] == [first, first]


def test_two_iterators_of_one_pipe_are_independent():
    assert list(zip(TEN, TEN, strict=True)) == [(x, x) for x in range(10)]


def test_explain_names_what_costs_a_promise():
    assert ": no" not in TEN.shuffle().sharding_filter().batch(2).explain()
    text = TEN.filter(bool).sharding_filter().explain()
    assert "3. A fresh order each epoch: no, shuffling is off" in text
    assert "5. Own share only: no, the shard stays after filter" in text
    assert "7. Elastic resume: yes, from any one rank's state under a process group" in text
    assert (
        "no, filter makes the count depend on the data; it holds under sp.DataLoader(lanes=)"
        in text
    )
