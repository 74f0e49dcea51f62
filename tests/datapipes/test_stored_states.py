"""Stored states of DataPipes still load, and give the recorded orders.

A state holds only a seed and positions, so the orders are part of the state format.
"""

import json
from itertools import islice
from pathlib import Path

import pytest

import shardpipes as sp
from example_pipes import Pairs
from shardpipes.datapipes.iter import IterableWrapper

FIXTURE = Path(__file__).parents[1] / "fixtures/state_datapipes.json"
STEPS = 3
CHAINS = {
    "in_batch_shuffle": lambda pipe: pipe.batch(4).in_batch_shuffle(),
    "shuffled_flatmap": lambda pipe: pipe.shuffled_flatmap(lambda x: [x, -x], buffer_size=3),
    "random_split": lambda pipe: pipe.random_split([2, 1], 3, total_length=20)[0],
    "round_robin_demux": lambda pipe: pipe.round_robin_demux(3)[1],
    "skip": lambda pipe: pipe.skip(9),
    "repeat": lambda pipe: pipe.repeat(2),
    "mux_longest": lambda pipe: pipe.mux_longest(pipe.header(4)),
    "zip_longest": lambda pipe: pipe.zip_longest(pipe.header(4)),
    "own": lambda pipe: Pairs(pipe.shuffle(seed=2)),
}


def loader_of(name):
    return sp.DataLoader(CHAINS[name](IterableWrapper(lambda: range(20))), batch_size=None)


def plain(items):
    return json.loads(json.dumps(list(items)))


@pytest.mark.parametrize("name", CHAINS)
def test_stored_states_and_their_orders_stay_as_they_are(name):
    stored, loader = json.loads(FIXTURE.read_text())[name], loader_of(name)
    assert plain(islice(loader, STEPS)) == stored["first"]
    loader = loader_of(name)
    loader.load_state_dict(stored["state"])
    assert [plain(loader), plain(loader)] == [stored["rest"], stored["next_epoch"]]
