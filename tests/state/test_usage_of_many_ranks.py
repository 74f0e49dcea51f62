"""On many ranks, each counts only its own samples, and yet its state has the total of all."""

import copy
import json
import pickle
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

import shardpipes as sp
from shardpipes.order.mix_tree import MixTree

SIZES = {"a": 301, "b": 97, "c": 180}
WEIGHTS = {"a": 3, "b": 1, "c": 2}


def inputs(algo="naive"):
    def rows(name, size):
        data = [f"{name}{number}" for number in range(size)]
        return sp.source(data, part_sizes=[size - 50, 50]).shuffle(algo=algo)

    return {name: rows(name, size) for name, size in SIZES.items()}


def by_step(shard):
    batched = {name: shard(pipe).batch(2) for name, pipe in inputs().items()}
    return sp.mix(batched, WEIGHTS, per="step", stop="never")


def batched(make):
    return lambda shard: shard(make()).batch(2)


PIPES = {
    "first": batched(lambda: sp.mix(inputs(), WEIGHTS)),
    "never": batched(lambda: sp.mix(inputs(), WEIGHTS, stop="never")),
    "header": batched(lambda: sp.mix(inputs(), WEIGHTS, stop="never").header(700)),
    "schedule": batched(lambda: sp.mix(inputs(), [(0, {"a": 1}), (99, WEIGHTS)], stop="all")),
    "lanes": batched(lambda: sp.mix(inputs("py1b"), WEIGHTS, stop="all")),
    "header of lanes": batched(lambda: sp.mix(inputs("py1b"), WEIGHTS).header(400)),
    "shuffled": batched(lambda: sp.mix(inputs(), WEIGHTS).shuffle()),
    "shuffled lanes": batched(lambda: sp.mix(inputs("py1b"), WEIGHTS, stop="all").shuffle()),
    "permuted": batched(lambda: sp.mix(inputs(), WEIGHTS).shuffle(algo="naive")),
    "skipped": batched(lambda: sp.mix(inputs(), WEIGHTS, stop="never").skip(333).header(700)),
    "cycled": batched(lambda: sp.mix(inputs(), WEIGHTS).cycle(3).skip(500, varying=True)),
    "short laps": batched(lambda: sp.mix(inputs(), WEIGHTS | {"b": 2}).shuffle().cycle(3)),
    "cycled header": batched(lambda: sp.mix(inputs(), WEIGHTS).header(99).cycle(5)),
    "unbatched": lambda shard: shard(sp.mix(inputs(), WEIGHTS).header(150)).map(lambda row: [row]),
    "by step": by_step,
}


def loader_of(name, rank, ranks, state=None, remainder="auto"):
    def shard(pipe):
        return pipe.sharding_filter(rank=rank, world_size=ranks, remainder=remainder)

    loader = sp.DataLoader(PIPES[name](shard), batch_size=None)
    if state:
        loader.load_state_dict(state)
    return loader


def used(loader, field="items"):
    return Counter({name: own[field] for name, own in loader.stats()["sources"].items()})


@pytest.mark.filterwarnings("ignore:shardpipes. the ranks are uneven")
@pytest.mark.parametrize(
    ("name", "remainder", "steps"),
    [
        *((name, "pad", 3 if name in ("never", "by step") else 25) for name in PIPES),
        ("lanes", "auto", 3),
        ("shuffled", "auto", 3),
        ("cycled", "auto", 3),
        ("short laps", "auto", 14),
        ("first", "drop", 25),
        ("unbatched", "keep", 25),
    ],
)
def test_a_state_has_the_sum_of_what_the_ranks_delivered(name, remainder, steps):
    team = [loader_of(name, rank, 18, remainder=remainder) for rank in range(18)]
    total, laps = Counter(), Counter()
    for loader in team:
        batches = iter(loader)
        seen = list(islice(batches, 2))
        loader.skip(1)
        seen += islice(batches, steps)
        own = Counter(row[0] for batch in seen for row in batch[: 1 if name == "by step" else 2])
        assert used(loader) == own
        total, laps = total + own, laps | used(loader, "laps")
    state = team[0].state_dict()
    assert state == team[-1].state_dict()
    alone = loader_of(name, 0, 1, state, remainder)
    assert (used(alone), used(alone, "laps")) == (total, laps)


@pytest.mark.parametrize("name", ["lanes", "shuffled"])
def test_the_total_goes_on_after_a_resume_on_many_ranks_and_in_the_next_epoch(name):
    first = loader_of(name, 0, 2)
    list(islice(first, 10))
    team = [loader_of(name, rank, 17, first.state_dict()) for rank in range(17)]
    for loader in team:
        list(loader)
        list(islice(loader, 2))
    total = sum(map(used, team), Counter())
    assert total.total() > 17 * 20
    assert used(loader_of(name, 0, 1, team[5].state_dict())) == total


def test_a_copy_of_a_running_loader_has_its_totals():
    pipe = sp.mix(inputs(), WEIGHTS, stop="never").sharding_filter(rank=1, world_size=32)
    loader = sp.DataLoader(pipe, 2)
    batches = iter(loader)
    list(islice(batches, 5))
    for other in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert used(other) == used(loader)
        alone = sp.DataLoader(sp.mix(inputs(), WEIGHTS, stop="never").sharding_filter(), 2)
        alone.load_state_dict(other.state_dict())
        assert used(alone).total() == 5 * 2 * 32


@pytest.mark.parametrize("name", ["never", "lanes", "by step", "shuffled", "skipped", "cycled"])
def test_a_rank_looks_up_no_more_positions_when_the_ranks_are_more(name, monkeypatch):
    sizes, look_up = [], MixTree.__call__
    monkeypatch.setattr(MixTree, "__call__", lambda *a: sizes.append(a[1].size) or look_up(*a))

    def work(ranks):
        sizes.clear()
        loader = loader_of(name, 1, ranks)
        list(islice(loader, 500 if name in ("never", "by step") else 2))
        loader.state_dict()
        return sum(sizes)

    assert 0 < work(96) <= work(24)


@pytest.mark.parametrize("stop", ["first", "all"])
def test_a_shuffle_of_a_mix_has_its_samples_and_spreads_each_input_evenly(stop):
    mix = sp.mix({"a": sp.source(range(300)), "b": sp.source(range(300, 500))}, [3, 1], stop=stop)
    order, share = list(mix.shuffle(seed=1)), 1 - 300 / len(mix)
    assert sorted(order) == sorted(mix)
    assert order != list(mix.shuffle(seed=2))
    for first in range(0, len(order), 50):
        batch = order[first : first + 50]
        assert abs(sum(number >= 300 for number in batch) - 50 * share) <= 2
        assert min(batch) < 100 < 200 < max(number for number in batch if number < 300)


def test_the_shuffles_of_a_mix_before_a_zip_line_up():
    mix = sp.mix(inputs(), WEIGHTS)
    assert all(ours == theirs for ours, (_, theirs) in mix.shuffle().zip(mix.enumerate().shuffle()))


def test_a_list_that_grows_after_the_last_batch_is_saved_as_it_is_then():
    data = list(range(4))
    loader = sp.DataLoader(sp.source(data), 2)
    batches = iter(loader)
    for _ in range(2):
        next(batches)
        loader.state_dict()
    data += [4, 5]
    assert loader.state_dict()["data"].startswith("6 samples")


def test_stored_states_of_format_3_and_their_rest_stay_as_they_are():
    stored = json.loads((Path(__file__).parents[1] / "fixtures/state_mix_order.json").read_text())
    assert len(stored) == 5
    for name, (state, rest, totals) in stored.items():
        loader = loader_of(name, 3, 20, state)
        assert (list(islice(loader, 30)), used(loader)) == (rest, totals)
