"""Resuming on other ranks or workers, from states that leave little room for it."""

import json
from functools import partial
from itertools import islice

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from resume_pipes import buckets, loaders

import shardpipes as sp
from file_helpers import id_of, write_shards
from helpers import flat, run_ranks

THREADS = {"worker_type": "thread"}


@given(
    size=st.integers(1, 300),
    batch_size=st.integers(1, 6),
    layouts=st.lists(
        st.tuples(st.integers(1, 5), st.sampled_from([0, 0, 2])), min_size=2, max_size=4
    ),
    data=st.data(),
)
def test_buckets_resume_on_any_ranks(size, batch_size, layouts, data):
    pipe, seen, state = partial(buckets, size=size, batch_size=batch_size), [], None
    for ranks, workers in layouts[:-1]:
        team = loaders(pipe, ranks, state, num_workers=workers, **THREADS)
        done = state["steps"] if state else 0
        steps = data.draw(st.integers(0, max(min(map(len, team)) - done - 1, 0)))
        seen += flat([list(islice(loader, steps)) for loader in team])
        state = json.loads(json.dumps(team[0].state_dict()))
    ranks, workers = layouts[-1]
    rest = [list(loader) for loader in loaders(pipe, ranks, state, num_workers=workers, **THREADS)]
    seen += flat(rest)
    assert set(seen) == set(range(size))
    assert all(0 < len(batch) <= batch_size for batches in rest for batch in batches)
    assert len(seen) - size < ranks * batch_size
    assert len(set(map(len, rest))) == 1


@pytest.mark.parametrize("ranks", [1, 3, 4, 7])
@pytest.mark.parametrize("steps", [1, 2, 9, 20])
def test_resized_buckets_give_each_sample_once_in_equal_steps(ranks, steps):
    team = loaders(buckets, 2)
    seen = flat([list(islice(loader, steps)) for loader in team])
    team = loaders(buckets, ranks, team[0].state_dict())
    lengths, rest = set(map(len, team)), [list(loader) for loader in team]
    assert sorted(seen + flat(rest)) == list(range(203))
    assert {steps + len(batches) for batches in rest} == lengths
    assert len(lengths) == 1
    assert sorted(flat([list(loader) for loader in team])) == list(range(203))


def test_resized_buckets_stay_full_under_drop_last():
    team = loaders(pipe := partial(buckets, drop_last=True), 2)
    seen = flat([list(islice(loader, 2)) for loader in team])
    rest = [list(loader) for loader in loaders(pipe, 4, team[0].state_dict())]
    assert [[len(batch) for batch in batches] for batches in rest] == [[4] * 11] * 4
    assert len(set(seen + flat(rest))) == 16 + 4 * 11 * 4


def test_a_rank_loads_little_more_than_its_share_of_resized_buckets():
    def pipe(shard):
        samples = shard(sp.source(range(6400)).map(lambda n: loaded.append(n) or n))
        return samples.bucketbatch(4, batch_num=10)

    loaded = []
    next(iter(first := loaders(pipe, 8)[0]))
    [resumed, *_] = loaders(pipe, 7, first.state_dict())
    loaded.clear()
    assert len(flat(list(resumed))) < len(loaded) < 6400 / 7 * 2


def test_buckets_that_ended_go_on_with_the_next_epoch():
    team = loaders(pipe := partial(buckets, size=9), 3)
    assert len(flat([list(islice(loader, 1)) for loader in team])) == 9
    team = loaders(pipe, 2, team[0].state_dict())
    assert [list(loader) for loader in team] == [[], []]
    assert sorted(flat([list(loader) for loader in team])) == list(range(9))


@pytest.mark.parametrize(("shuffle", "steps"), [(True, [1, 1, 1]), (False, [1, 1, 0])])
def test_two_samples_for_three_ranks(shuffle, steps):
    def pipe(shard):
        return shard(sp.source(range(10)).shuffle().set_shuffle(shuffle)).batch(4)

    team = loaders(pipe, 2)
    seen = flat([next(iter(loader)) for loader in team])
    team = loaders(pipe, 3, team[0].state_dict())
    again = loaders(pipe, 3, team[0].state_dict())
    rest = [list(loader) for loader in team]
    assert [len(batches) for batches in rest] == steps
    assert sorted({*seen, *flat(rest)}) == list(range(10))
    assert [list(loader) for loader in again] == rest
    assert sorted(flat([list(loader) for loader in team])) == list(range(10))


def test_the_stats_of_a_rank_that_has_no_last_batch_include_that_step():
    def pipe(shard):
        return shard(sp.mix({"a": sp.source(range(3))}, {"a": 1}))

    team = loaders(pipe, 2)
    assert [len(list(loader)) for loader in team] == [2, 1]
    assert team[0].state_dict() == team[1].state_dict()
    assert loaders(pipe, 1, team[1].state_dict())[0].stats()["sources"]["a"]["items"] == 3


@pytest.fixture(params=[[10] * 8, [30, 20, 30]])
def expanded(request, tmp_path):
    """Ranks get whole files where there are enough of them for all workers, and else samples."""
    folder = write_shards(tmp_path / "data", request.param)
    return lambda shard: shard(sp.read_jsonl(folder).flatmap(lambda row: [id_of(row)]))


def saved_at(pipe, steps, epoch=0):
    """What two ranks with two workers deliver in so many steps each, and their states."""
    team = loaders(pipe, 2, num_workers=2, **THREADS)
    for loader in team:
        loader.set_epoch(epoch)
    seen = flat([list(islice(loader, count)) for loader, count in zip(team, steps, strict=True)])
    return seen, [loader.state_dict() for loader in team]


@pytest.mark.parametrize("steps", [(0, 2), (2, 0)])
@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize("workers", [0, 3])
def test_a_rank_that_had_not_begun_splits_as_the_others_do(expanded, steps, epoch, workers):
    seen, states = saved_at(expanded, steps, epoch)
    states = [loader.state_dict() for loader in loaders(expanded, 2, states)]
    rest = [list(loader) for loader in loaders(expanded, 2, states, num_workers=workers, **THREADS)]
    assert sorted(seen + flat(rest)) == list(range(80))


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("steps", [(0, None), (None, 0)])
def test_one_rank_had_not_begun_and_the_other_had_ended(expanded, ranks, steps):
    seen, states = saved_at(expanded, steps)
    team = loaders(expanded, ranks, states)
    team = loaders(expanded, ranks, [loader.state_dict() for loader in team])
    rest = [list(loader) for loader in team if loader.epoch == 0]
    assert sorted(seen + flat(rest)) == list(range(80))


def test_in_the_first_epoch_its_own_state_is_enough(expanded):
    seen, states = saved_at(expanded, (0, 2))
    team = loaders(expanded, 2)
    for loader, state in zip(team, states, strict=True):
        loader.load_state_dict(state)
        loader.load_state_dict(loader.state_dict())
    assert sorted(seen + flat([list(loader) for loader in team])) == list(range(80))


def test_in_a_later_epoch_ranks_that_split_differently_raise(expanded):
    states = saved_at(expanded, (0, 2), epoch=1)[1]

    def body(rank):
        loader = sp.DataLoader(expanded(lambda pipe: pipe.sharding_filter()), None)
        loader.load_state_dict(states[rank])
        if rank:
            next(iter(loader))
        dist.barrier()
        if not rank:
            with pytest.raises(sp.StateError, match=r"num_workers that epoch 1.*list of all"):
                next(iter(loader))
        dist.barrier()
        return True

    assert run_ranks(2, body) == [True, True]


def test_ranks_in_the_middle_of_different_epochs_need_the_same_workers(expanded):
    states = [saved_at(expanded, (2, 2), epoch)[1][epoch] for epoch in range(2)]
    with pytest.raises(sp.StateError, match="different epochs"):
        loaders(expanded, 2, states)
    assert [loader.epoch for loader in loaders(expanded, 2, states, num_workers=2)] == [0, 1]


@pytest.mark.parametrize(
    "save", [dcp.save, lambda *given, **named: dcp.async_save(*given, **named).result()]
)
def test_a_distributed_checkpoint_keeps_the_rank_that_had_not_begun_apart(save, tmp_path):
    def new_loader():
        pipe = sp.source(range(1, 25)).sharding_filter().filter(bool)
        return sp.DataLoader(pipe, 3, collate_fn=list, lanes=2)

    def body(rank):
        seen = list(islice(loader := new_loader(), 2)) if rank == 0 else []
        save({"loader": loader if seen else new_loader()}, checkpoint_id=tmp_path)
        dcp.load({"loader": (resumed := new_loader())}, checkpoint_id=tmp_path)
        return seen + list(resumed)

    assert sorted(flat(run_ranks(2, body))) == list(range(1, 25))


def test_a_distributed_checkpoint_of_one_rank_warns_if_it_lacks_another(tmp_path):
    def body(rank):
        group = dist.new_group([0])
        loader = sp.DataLoader(sp.source(range(1, 25)).sharding_filter().filter(bool), 3)
        if rank == 0:
            list(islice(loader, 2))
            with pytest.warns(sp.ShardpipesWarning, match="lacks the position of rank 1"):
                dcp.save({"loader": loader}, checkpoint_id=tmp_path, process_group=group)

    run_ranks(2, body)


def test_gathered_states_of_jobs_that_each_hold_some_ranks_can_be_merged():
    def loader_of(rank):
        pipe = sp.source(range(25)).sharding_filter(rank=rank, world_size=4).filter(bool)
        return sp.DataLoader(pipe, 2)

    def job(first):
        def body(rank):
            seen = flat(list(islice(loader := loader_of(first + rank), 2)))
            return seen, loader.state_dict(gather=True)

        return run_ranks(2, body)

    seen, states = zip(*job(0), *job(2), strict=True)
    resumed = sp.DataLoader(sp.source(range(25)).sharding_filter().filter(bool), 2)
    resumed.load_state_dict(states[0] | states[2])
    assert sorted(flat([*seen, *resumed])) == list(range(1, 25))


@pytest.mark.parametrize("by_group", [True, False])
def test_gathering_two_data_ranks_of_three_processes(by_group):
    def body(rank):
        group = dist.new_group([0, 1])
        if by_group and rank == 2:
            return dist.barrier()
        sharding = {"group": group} if by_group else {"rank": rank % 2, "world_size": 2}
        loader = sp.DataLoader(sp.source(range(13)).sharding_filter(**sharding).filter(bool), 2)
        seen = flat(list(islice(loader, 2)))
        state = loader.state_dict(gather=True)
        dist.barrier()
        return seen, state

    (first, state), (second, _), _ = run_ranks(3, body, timeout=20)
    resumed = sp.DataLoader(sp.source(range(13)).sharding_filter().filter(bool), 2)
    resumed.load_state_dict(state)
    assert sorted(first + second + flat(list(resumed))) == list(range(1, 13))
