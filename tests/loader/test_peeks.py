"""Peeking at a loader's first batch, and iterators that were made before a load."""

from itertools import islice

import pytest

import shardpipes as sp
from helpers import flat


def counted():
    return sp.DataLoader(sp.source(range(40)).shuffle().sharding_filter(), 4)


def uncounted():
    inputs = {"a": sp.source(range(30)), "b": sp.source(range(30, 50))}
    mixed = sp.mix(inputs, {"a": 3, "b": 2}).sharding_filter()
    return sp.DataLoader(mixed.filter(lambda x: x % 7).local_shuffle(9), 4)


pytestmark = pytest.mark.parametrize("make", [counted, uncounted])


def epochs(loader, count=2):
    return [flat(list(loader)) for _ in range(count)]


def resumed(make):
    first, loader = make(), make()
    first.set_epoch(1)
    list(islice(first, 3))
    loader.load_state_dict(first.state_dict())
    return loader


@pytest.mark.parametrize("names_the_epoch", [False, True])
@pytest.mark.parametrize("peek", ["dropped", "held"])
@pytest.mark.parametrize("loaded", [False, True])
def test_a_first_peek_does_not_count(make, loaded, peek, names_the_epoch):
    loader, unpeeked = (resumed(make) if loaded else make() for _ in range(2))
    batches = iter(loader)
    next(batches)
    if peek != "held":
        del batches
    assert loader.epoch == unpeeked.epoch
    if names_the_epoch:
        loader.set_epoch(loader.epoch)
    assert epochs(loader) == epochs(unpeeked)
    assert loader.stats()["sources"] == unpeeked.stats()["sources"]
    assert loader.state_dict() == unpeeked.state_dict()


def test_a_loop_of_peeks_gives_new_batches(make):
    loader = make()
    first, *others = (tuple(flat(next(iter(loader)))) for _ in range(5))
    assert (first, len(set(others))) == (others[0], 4)


def test_a_first_pass_of_two_batches_counts(make):
    loader = make()
    list(islice(loader, 2))
    assert epochs(loader, 1) == epochs(make())[1:]


def test_skip_after_a_peek_counts_from_the_start(make):
    loader = make()
    next(iter(loader))
    loader.skip(2)
    assert flat(list(loader)) == flat(list(make())[2:])


def test_an_unstarted_iterator_follows_a_load(make):
    loader = make()
    batches = iter(loader)
    loader.load_state_dict(resumed(make).state_dict())
    assert [flat(list(batches)), *epochs(loader, 1)] == epochs(resumed(make))


def test_a_started_iterator_raises_after_a_load(make):
    loader = make()
    next(batches := iter(loader))
    loader.load_state_dict(resumed(make).state_dict())
    with pytest.raises(sp.StateError, match=r"had begun before load_state_dict.*iter\(loader\)"):
        next(batches)
    assert epochs(loader) == epochs(resumed(make))
