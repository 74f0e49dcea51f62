"""Claims are true, and advice would help."""

import warnings

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

import shardpipes as sp
from example_pipes import numbers
from file_helpers import shards
from helpers import run_ranks, simulate


def line(pipe, number):
    return next(one for one in pipe.explain().splitlines() if one.startswith(f"{number}. "))


def warned(loader):
    with warnings.catch_warnings(record=True, action="always") as caught:
        list(loader)
    assert all(one.category is sp.ShardpipesWarning for one in caught)
    return [str(one.message) for one in caught]


@pytest.mark.parametrize(("limit", "level"), [(5, False), (6, True)])
def test_a_header_may_undo_the_remainder(monkeypatch, limit, level):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    pipe = numbers(20, True).sharding_filter(remainder="drop").header(limit).batch(2)
    assert (len(set(map(len, simulate(pipe, 2)))) == 1) == level
    assert line(pipe, 4).endswith(": yes") == level


IN_A_GROUP = "yes, with sp.DataLoader under a process group"
SHORT = "no, with a batch size of 1 or None the last step may be short, as "


@pytest.mark.parametrize(
    ("shuffle", "remainder", "ending", "repeats", "equal_steps"),
    [
        (True, "auto", lambda pipe: pipe.batch(2), False, "yes"),
        (True, "auto", lambda pipe: pipe.batch(1), True, "yes, with a loader"),
        (True, "auto", lambda pipe: pipe.header(1).batch(2), True, "yes, with a loader"),
        (True, "auto", lambda pipe: pipe.filter(bool).batch(2), False, IN_A_GROUP),
        (False, "auto", lambda pipe: pipe.filter(bool).bucketbatch(2), False, IN_A_GROUP),
        (True, "auto", lambda pipe: pipe.max_token_bucketize(9, float), True, IN_A_GROUP),
        (True, "auto", lambda pipe: pipe.filter(bool), True, IN_A_GROUP),
        (False, "auto", lambda pipe: pipe.filter(bool), False, SHORT + "shuffling is off"),
        (True, "keep", lambda pipe: pipe, False, SHORT + "sharding_filter has remainder='keep'"),
    ],
)
def test_what_is_said_of_the_last_step(shuffle, remainder, ending, repeats, equal_steps):
    source = sp.source(range(9)).shuffle().set_shuffle(shuffle)
    pipe = ending(source.sharding_filter(rank=0, world_size=2, remainder=remainder))
    assert line(pipe, 2).startswith("2. Exactly once: yes")
    assert ("an item is repeated" in line(pipe, 2)) == repeats
    assert line(pipe, 4) == f"4. No rank waits: {equal_steps}"


def test_batches_that_a_state_counts_resume_on_any_ranks_and_need_lanes():
    batches = numbers(9).sharding_filter().batch(2)
    assert line(batches, 7).endswith(": yes")
    assert line(batches.batch(2), 7).endswith(": yes, with the same batch sizes")
    assert line(batches.enumerate(), 7).endswith("end as with a batch size of None")
    assert line(batches.batch(2), 8).endswith("own batches; it holds under sp.DataLoader(lanes=)")


def test_lanes_under_a_cycle_cost_the_global_batches(tmp_path):
    files = shards(tmp_path, [25] * 8, "txt")
    assert "own part of the data; it holds under sp.DataLoader(lanes=)" in line(
        files.cycle(2).shuffle().sharding_filter().batch(4), 8
    )
    assert line(files.shuffle().cycle(2).sharding_filter().batch(4), 8).endswith(": yes")
    assert "own part of the data; it holds under sp.DataLoader(lanes=)" in line(
        files.sharding_filter(rank=0, world_size=9).batch(4), 8
    )


@pytest.mark.parametrize("make", [sp.DataLoader, DataLoader])
def test_unequal_workers_raise_where_they_would_lose_samples(tmp_path, make):
    pipe = shards(tmp_path, [25] * 8, "txt").cycle(2).shuffle().sharding_filter()

    def body(rank):
        try:
            next(iter(make(pipe, 4, num_workers=1 + rank)))
        except sp.StateError as error:
            return str(error)
        finally:
            dist.barrier()
        return ""

    assert "number of workers" in "".join(run_ranks(2, body))


def test_counting_is_advised_only_where_it_would_help(tmp_path):
    files = shards(tmp_path, [9, 9], "txt", "uncounted").sharding_filter(rank=0, world_size=2)
    packs = files.filter(bool).map(str.encode).pack(4)
    assert "shardpipes count" in line(files, 8)
    assert "shardpipes count" not in packs.explain()
    assert "filter makes the count" in line(packs, 8)


def test_nothing_advises_fullsync_inside_fullsync(tmp_path):
    files = shards(tmp_path, [9, 9], "txt", "uncounted").sharding_filter()

    def body(rank):
        odd = numbers(5).shuffle().sharding_filter()
        loaders = [sp.DataLoader(files, 3), DataLoader(files, 3), DataLoader(odd)]
        loaders.append(sp.prepare(DataLoader(range(5), shuffle=True)))
        return [warned(sp.fullsync(loader)) for loader in loaders]

    for messages in run_ranks(2, body):
        assert messages == [[]] * 4


def test_batching_pools_again_costs_the_own_share():
    pools = numbers(9).sharding_filter().bucketbatch(1, batch_num=2)
    assert line(pools.map(len), 5).endswith(": yes")
    assert "pools" in line(pools.map(len).batch(2), 5)


def test_a_pass_of_one_rank_alone_does_not_confuse_later_stock_loaders(tmp_path):
    files = shards(tmp_path, [4] * 4, "txt", "counted").sharding_filter()

    def body(rank):
        first = numbers(8).unsharded() if rank else numbers(8).sharding_filter()
        list(DataLoader(first, None, num_workers=1))
        pipes = (files, numbers(16).sharding_filter()) * 2
        return [len(list(DataLoader(pipe, None, num_workers=2))) for pipe in pipes]

    assert run_ranks(2, body) == [[8] * 4] * 2


def test_batches_that_cannot_be_split_are_said_to_repeat_under_lanes():
    def pipe(rank):
        shard = sp.source(range(12)).sharding_filter(rank=rank, world_size=3)
        return shard.batch(3).local_shuffle(buffer_size=3)

    loaders = (sp.DataLoader(pipe(rank), None, lanes=2) for rank in range(3))
    assert sum(len(batch) for loader in loaders for batch in loader) == 18
    assert "except that under lanes=" in line(pipe(0), 2)
