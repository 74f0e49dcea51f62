"""A mix inside a function or a stream keeps the order that 0.1.0 gave it, where that matters.

The fixture has what 0.1.0 did with each pipe: its state after 13 items, and the rest.
"""

import json
from pathlib import Path

import pytest
from torch.utils.data import Subset

import shardpipes as sp

FIXTURE = Path(__file__).parents[1] / "fixtures/state_inner_mixes.json"


def mix(first=0):
    inputs = [sp.source(range(first, first + 15)), sp.source(range(first + 20, first + 30))]
    return sp.mix(inputs, [3, 2], stop="all")


def mixes(firsts):
    for first in firsts:
        yield from mix(first)


def firsts():
    return sp.source([0, 100]).sharding_filter()


PIPES = {
    "flatmap": lambda: firsts().flatmap(mix),
    "workers": lambda: firsts().flatmap(mix),
    "lanes": lambda: firsts().flatmap(mix),
    "prefetch": lambda: firsts().flatmap(mix).prefetch(2),
    "threads": lambda: firsts().map(lambda first: list(mix(first)), num_threads=2).flatmap(list),
    "apply": lambda: firsts().apply(mixes),
    "stream": lambda: sp.source(lambda: mixes([0])),
    "stream in flatmap": lambda: firsts().flatmap(lambda first: sp.source(lambda: mixes([first]))),
    "loader in stream": lambda: sp.source(lambda: iter(sp.DataLoader(mix(), batch_size=None))),
    "data set": lambda: sp.source(Subset(mix(), range(25))),
    "split": lambda: firsts().flatmap(mix).random_split([0.6, 0.4], 0)[0],
}
OPTIONS = {"workers": {"num_workers": 2}, "lanes": {"lanes": 2}}


def loader_of(name):
    return sp.DataLoader(PIPES[name](), batch_size=None, **OPTIONS.get(name, {}))


@pytest.mark.parametrize("name", PIPES)
def test_a_released_state_resumes_with_the_rest_that_it_had(name):
    state, _, rest = json.loads(FIXTURE.read_text())[name]
    loader, new_order = loader_of(name), list(mix())
    loader.load_state_dict(state)
    for item, expected in zip(loader, rest, strict=True):
        assert item == expected
    assert list(mix()) == new_order


def test_a_new_run_has_the_same_order_inside_and_outside_a_function():
    assert list(PIPES["flatmap"]())[:25] == list(mix())


def test_a_split_by_place_keeps_the_members_that_it_had():
    _, first, rest = json.loads(FIXTURE.read_text())["split"]
    assert list(loader_of("split")) == first + rest
