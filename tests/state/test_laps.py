"""Cycles over named mixes."""

from collections import Counter
from functools import partial
from itertools import islice

import pytest
import torch
from resume_pipes import cycled_mix, loaders, scheduled_mix

import shardpipes as sp

AFTER_THE_CYCLE = {
    "nothing": lambda pipe: pipe,
    "a buffer": lambda pipe: pipe.local_shuffle(70),
    "another cycle": lambda pipe: pipe.header(60).cycle(2),
}


def counted_mix(shard):
    inputs = {"a": sp.source(range(23)), "b": sp.source(range(100, 131))}
    mixed = shard(sp.mix(inputs, {"a": 2, "b": 3}, stop="all").shuffle())
    return mixed.filter(bool).local_shuffle(10).cycle(3)


@pytest.mark.parametrize("after", AFTER_THE_CYCLE)
@pytest.mark.parametrize("mix", [cycled_mix, counted_mix])
def test_a_resume_in_any_lap_is_exact(mix, after):
    def pipe(shard):
        return AFTER_THE_CYCLE[after](mix(shard))

    [unbroken] = loaders(pipe)
    steps = [(item, unbroken.state_dict()) for item in unbroken]
    for step in range(0, len(steps), 4):
        [resumed] = loaders(pipe, state=steps[step][1])
        assert list(resumed) == [item for item, _ in steps[step + 1 :]]
        assert resumed.stats()["sources"] == unbroken.stats()["sources"]


def test_a_scheduled_mix_has_one_length():
    pipe = scheduled_mix(lambda pipe: pipe)
    length = len(pipe)
    epochs = [list(pipe) for _ in range(6)]
    assert {len(set(epoch)) for epoch in epochs} == {length}
    assert len(set(map(tuple, epochs))) == 6
    loader = torch.utils.data.DataLoader(pipe, None)  # whose own seed decides the order
    assert {len(loader), *(len(list(loader)) for _ in range(6))} == {length}


def test_a_cycle_over_a_scheduled_mix_gives_whole_laps():
    length = len(pipe := scheduled_mix(lambda pipe: pipe))
    items = iter(pipe.cycle())
    for lap in (list(islice(items, length)) for _ in range(12)):
        assert len(set(lap)) == length
        assert 110 < sum(item < 1000 for item in lap[:150]) < 140
        assert 0.2 < sum(item < 1000 for item in lap[150:]) / (length - 150) < 0.3


def test_each_lap_has_all_of_the_input_that_keeps_a_weight():
    schedule = [(0, {"a": 5, "b": 1}), (150, {"b": 1})]
    pipe = partial(scheduled_mix, schedule=schedule, stop="all")(lambda pipe: pipe).cycle(12)
    counts = Counter(pipe)
    assert {counts[item] for item in range(1000, 1400)} == {12}
    assert counts.total() == len(pipe)


def test_a_users_datapipe_can_read_a_cycled_mix():
    class PassesOn(sp.datapipes.iter.IterDataPipe):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            yield from self.source

    mixed = sp.mix({"a": sp.source(range(3)), "b": sp.source(range(3, 6))}, {"a": 1, "b": 1})
    assert Counter(sp.DataLoader(PassesOn(mixed.cycle(2)), None)) == dict.fromkeys(range(6), 2)
