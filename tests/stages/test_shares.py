"""Endless pipes give all consumers equal shares, and a step of a mix holds all its inputs."""

from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import shardpipes as sp
from file_helpers import id_of, write_shards
from helpers import consumer, flat, opened
from mixing_helpers import advance, states_of, team
from shardpipes.core.ranks import World

WEIGHTS = {"a": 70, "b": 25, "c": 5}


def files(folder, sizes):
    return sp.read_jsonl(write_shards(folder, sizes, "jsonl", ".gz")).map(id_of)


def firsts(pipe, count, ranks, workers=1):
    """The first items of each consumer. Those of one step are neighbours."""
    places = [(rank, ranks, worker, workers) for worker in range(workers) for rank in range(ranks)]
    return [list(islice(opened(pipe, *place), count)) for place in places]


def firsts_in_format_2(pipe, count, ranks):
    plan = pipe._runtime.plan
    runs = (replace(plan.run(World(rank, ranks, "shard")), order_format=2) for rank in range(ranks))
    return [list(islice(plan.open(run).items, count)) for run in runs]


@pytest.mark.parametrize(("ranks", "workers"), [(2, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize(
    "chain",
    [
        lambda pipe: pipe.sharding_filter().cycle(),
        lambda pipe: pipe.cycle().sharding_filter(),
        lambda pipe: pipe.shuffle().sharding_filter().apply(iter).cycle(),
        lambda pipe: pipe.map(lambda x: [x]).pack(1).cycle().sharding_filter().unbatch(),
    ],
)
def test_one_lap_of_unequal_files_has_nearly_every_record(chain, ranks, workers, tmp_path):
    pipe = chain(files(tmp_path, [900, 100]))
    seen = flat(firsts(pipe, 1000 // (ranks * workers), ranks, workers))
    assert len(set(seen)) > 970
    assert sum(record >= 900 for record in seen) == pytest.approx(100, abs=25)


def test_one_lap_of_an_endless_mix_has_nearly_every_record(tmp_path):
    inputs = [files(tmp_path / "a", [500] * 8), files(tmp_path / "b", [50]).map(lambda _: -1)]
    pipe = sp.mix([one.shuffle() for one in inputs], [9, 1], stop="never").sharding_filter()
    laps = [[record for record in own if record >= 0][:800] for own in firsts(pipe, 1000, 5)]
    assert len(set(flat(laps))) > 0.98 * 4000


def test_equal_shares_divide_a_lap_exactly_and_resume_on_other_ranks(tmp_path):
    records = files(tmp_path, [90, 10, 50])

    def make(shard):
        return shard(records.shuffle()).cycle()

    laps = [set(own) for own in firsts(records.sharding_filter().cycle(), 99, 4)]
    assert sorted(record for lap in laps for record in lap) == list(range(150))
    loaders = team(make, 2)
    seen = advance(loaders, 10) + advance(team(make, 1, states_of(loaders)), 100)
    assert Counter(seen) == Counter(advance(team(make, 2), 60))


def test_a_file_with_one_record_for_each_rank_leaves_none_empty(tmp_path):
    assert firsts(files(tmp_path, [4]).sharding_filter().cycle(), 1, 4) == [[0], [1], [2], [3]]


def test_finite_pipes_and_runs_from_older_states_keep_whole_files(tmp_path):
    pipe = files(tmp_path, [900, 100]).sharding_filter()
    assert consumer(pipe.cycle(2), 1, 2) == [*range(900, 1000)] * 2
    assert firsts_in_format_2(pipe.cycle(), 200, 2)[1] == [*range(900, 1000)] * 2


@pytest.mark.parametrize(
    ("by", "chain"),
    [
        ("file", lambda pipe: pipe.cycle()),
        ("auto", lambda pipe: pipe.apply(iter).cycle()),
        ("auto", lambda pipe: pipe.cycle().apply(iter)),
    ],
)
def test_files_stay_whole_on_request_or_for_a_stage_that_may_need_neighbours(by, chain, tmp_path):
    pipe = files(tmp_path, [900, 100])
    with pytest.warns(sp.ShardpipesWarning, match="unequal shares"):
        seen = list(islice(chain(pipe.sharding_filter(rank=1, world_size=2, by=by)), 200))
    assert seen == [*range(900, 1000)] * 2
    assert next(iter(pipe.sharding_filter(rank=0, world_size=2).cycle())) == 0  # with no warning


def windows(count=3, stream=None):
    """Inputs of equally long items, each of which holds its input's number."""
    rows = ([[number] * 4] * 2000 for number in range(count))
    return {
        name: sp.source(lambda own=own: own, presharded=stream) if stream else sp.source(own)
        for name, own in zip("abc", rows, strict=False)
    }


def inputs_drawn(pipe, ranks, workers=1, steps=100):
    """The input of each item, by consumer and step."""
    return np.array(firsts(pipe, steps, ranks, workers))[:, :, 0]


def by_step(drawn):
    return np.array([(drawn == number).sum(0) for number in range(3)]).T


@pytest.mark.parametrize(
    ("workers", "distribution"), [(1, "shard"), (2, "shard"), (1, "random_seed_offset")]
)
def test_each_step_of_a_mix_by_size_has_about_its_weights(workers, distribution):
    pipe = sp.mix(windows(), WEIGHTS, size=len, stop="never")
    drawn = inputs_drawn(pipe.sharding_filter(distribution=distribution), 16, workers)
    assert abs(by_step(drawn[-16:]) - [11.2, 4, 0.8]).max() < 2.5


def test_two_ranks_take_turns_with_two_inputs_and_older_runs_keep_their_order():
    pipe = sp.mix(windows(2), [1, 1], size=len).sharding_filter()
    assert inputs_drawn(pipe, 2, steps=4).tolist() == [[0, 1, 0, 1], [1, 0, 1, 0]]
    assert np.array(firsts_in_format_2(pipe, 4, 2))[:, :, 0].tolist() == [[0, 1, 0, 1]] * 2


def test_lanes_have_their_own_phases_also_after_the_weights_change():
    def make(weights):
        return lambda shard: shard(sp.mix(windows(), weights, size=len, stop="never"))

    def steps(loaders):  # A round of the lanes has a batch of two items from each.
        drawn = np.array(advance(loaders, 16 * 20))[:, 0].reshape(20, 16, 2)
        return by_step(drawn.transpose(1, 0, 2).reshape(16, 40))

    loaders = team(make(WEIGHTS), lanes=16)
    assert abs(steps(loaders) - [11.2, 4, 0.8]).max() < 2.5
    with pytest.warns(sp.ShardpipesWarning, match="the weights were"):
        changed = team(make([1, 2, 1]), 1, states_of(loaders), allow_changes=True, lanes=16)
    assert steps(changed).max() <= 13


@pytest.mark.parametrize(
    "mix",
    [
        lambda: sp.mix(windows(), [(0, {"a": 1}), (64, [2, 1, 1])], size=len),
        lambda: sp.mix(list(windows().values()), [2, 1, 1]),
        lambda: sp.mix(windows(), [2, 1, 1]),
        lambda: sp.mix(windows(stream="none"), [2, 1, 1]),
        lambda: sp.mix(list(windows(stream="none").values()), [2, 1, 1]),
        lambda: sp.mix(list(windows(stream="all").values()), [2, 1, 1]),
        lambda: sp.mix(windows(stream="all"), [2, 1, 1], size=len),
        lambda: sp.mix(windows(), [2, 1, 1], size=len).pack(4),
    ],
)
@pytest.mark.parametrize("by", ["auto", "sample"])
def test_no_step_and_no_rank_of_any_mix_keeps_to_one_input(mix, by):
    drawn = inputs_drawn(mix().sharding_filter(by=by), 16)[:, 10:]
    assert (by_step(drawn).max(1) == 16).mean() < 0.03
    assert (drawn == 0).mean(1) == pytest.approx(0.5, abs=0.25)
