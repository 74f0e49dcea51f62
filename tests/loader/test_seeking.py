"""`skip` and `batch_at`."""

from itertools import islice

import pytest

import shardpipes as sp
from helpers import flat


def counted(**ranks):
    return sp.source(range(50)).shuffle().sharding_filter(**ranks)


def uncounted(**ranks):
    return counted(**ranks).filter(lambda x: x % 5).local_shuffle(4)


def loader_of(pipe, **options):
    return sp.DataLoader(pipe, 4, collate_fn=list, **options)


kinds = pytest.mark.parametrize(
    ("make", "options"),
    [
        (counted, {}),
        (uncounted, {}),
        (uncounted, {"lanes": 3}),
        (counted, {"num_workers": 2, "persistent_workers": True}),
        (uncounted, {"num_workers": 2, "persistent_workers": True, "lanes": 3}),
    ],
)


@kinds
def test_skip_moves_the_next_pass_and_the_state(make, options):
    unbroken = loader_of(make(), **options)
    first, second = list(unbroken), list(unbroken)
    for count in (0, 3, len(first), len(first) + 2):
        loader, resumed = loader_of(make(), **options), loader_of(make(), **options)
        loader.skip(count)
        resumed.load_state_dict(loader.state_dict())
        rest = first[count:] if count <= len(first) else second[2:]
        assert list(loader) == list(resumed) == rest


@kinds
def test_skip_moves_a_running_pass(make, options):
    unbroken, loader = loader_of(make(), **options), loader_of(make(), **options)
    first, second, third = (list(unbroken) for _ in range(3))
    seen = []
    for batch in loader:
        seen.append(batch)
        loader.skip(3 * (len(seen) == 2))
    assert seen == first[:2] + first[5:]
    batches = iter(loader)
    next(batches)
    loader.skip(len(second))
    assert (list(batches), loader.epoch, list(loader)) == ([], 2, third[1:])


@kinds
def test_batch_at_leaves_the_loader_where_it_is(make, options):
    unbroken, loader = loader_of(make(), **options), loader_of(make(), **options)
    first, second = list(unbroken), list(unbroken)
    batches = iter(loader)
    assert list(islice(batches, 4)) == first[:4]
    state = loader.state_dict()
    assert [loader.batch_at(step) for step in (6, 0, 3, 4)] == [first[n] for n in (6, 0, 3, 4)]
    with pytest.raises(IndexError, match=f"no step {len(first)} in epoch 0"):
        loader.batch_at(len(first))
    assert (loader.state_dict(), list(batches)) == (state, first[4:])
    assert (loader.batch_at(1), list(loader)) == (second[1], second)
    loader.load_state_dict(state)
    assert [loader.batch_at(step) for step in (1, 5)] == [first[1], first[5]]


def test_a_counted_pipe_seeks():
    read = []
    loader = loader_of(sp.source(range(10**12)).map(read.append).enumerate().sharding_filter())
    assert loader.batch_at(10**10)[0] == (4 * 10**10, None)
    loader.skip(10**11)
    assert (len(loader), next(iter(loader))[0]) == (10**12 // 4, (4 * 10**11, None))
    assert len(read) == 8


@pytest.mark.parametrize("make", [counted, uncounted])
def test_steps_before_a_resize_are_not_made_up(make):
    team = [loader_of(make(rank=rank, world_size=2)) for rank in range(2)]
    for loader in team:
        loader.skip(2)
    loader = loader_of(make())
    loader.load_state_dict([one.state_dict() for one in team])
    rest = list(islice(loader, 3))
    assert [loader.batch_at(step) for step in (2, 3, 4)] == rest
    with pytest.raises(IndexError, match="step 1 was made with other ranks, another batch size"):
        loader.batch_at(1)


def test_a_long_replay_shows_its_progress(capsys, monkeypatch):
    monkeypatch.setattr("shardpipes.loader.seeking._QUIET_SECONDS", 0)
    loader_of(uncounted()).skip(3)
    assert "replaying" in capsys.readouterr().err


def test_bad_counts_are_refused():
    loader = loader_of(counted())
    for call in (loader.skip, loader.batch_at):
        with pytest.raises(ValueError, match="-1"):
            call(-1)
    with pytest.raises(ValueError, match="epoch 0 has none"):
        loader_of(sp.source([0]).filter(bool)).skip(1)
    assert sorted(flat(list(loader))) == list(range(50))


def test_skip_keeps_the_epoch_that_was_named_for_the_next_pass():
    loader = loader_of(counted())
    batches = iter(loader)
    next(batches)
    loader.set_epoch(7)
    loader.skip(1)
    assert (len(list(batches)), loader.epoch) == (11, 7)
