"""The laps of a cycle and the buffer of counted data, which a rank computes without the others."""

import json
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from file_helpers import write_shards
from helpers import flat, run_ranks
from shardpipes.core.ranks import World
from shardpipes.order.buffer import (
    GRID_START,
    SMALLEST_GRID,
    BufferOrder,
    GridBufferOrder,
    drain_order,
)
from shardpipes.order.keys import derive, span
from shardpipes.order.permutation import LAP_TABLE_LIMIT, TABLE_LIMIT, LapPermutations, Permutation
from shardpipes.sources.memory import Indexed

LAP = LAP_TABLE_LIMIT + 7
LONG = GRID_START + 20_000
BUFFER = SMALLEST_GRID + 21  # Its grid has columns of two heights.


def numbers(count=LAP):
    return sp.source(range(count))


def view_of(pipe, order_format=3, **needs):
    plan = pipe._runtime.plan
    run = replace(plan.run(World.current()), order_format=order_format)
    return plan.root.view(run.needing(**needs))


@settings(max_examples=25)
@given(
    st.integers(0, 99), st.sampled_from([LAP, 2048, 5000, TABLE_LIMIT + 1]), st.integers(1, 9999)
)
def test_laps_computed_together_are_the_laps_computed_alone(key, size, stride):
    order = LapPermutations(key, size, lambda lap: lap and derive(lap))
    laps = [order(span(lap * size, (lap + 1) * size)) for lap in range(3)]
    assert np.array_equal(laps[0], Permutation(key, size)(span(0, size)))
    assert all(np.array_equal(np.sort(lap), span(0, size)) for lap in laps)
    assert np.mean(laps[1] == laps[2]) < 0.01
    scattered = np.random.default_rng(key).integers(0, 3 * size, 50)
    for positions in (span(key, 3 * size, stride), scattered, span(size + key, size + 200)):
        assert np.array_equal(order(positions), np.concatenate(laps)[positions])


def test_short_laps_put_a_sample_and_its_neighbour_anywhere():
    starts = span(1, 40 * LAP + 1) * LAP
    order = LapPermutations(5, LAP, derive)
    first, second = order(starts), order(starts + 1)
    for values, kinds in ((first, LAP), ((second - first) % LAP - 1, LAP - 1)):
        counts = np.bincount(values, minlength=kinds)
        assert counts.var() / counts.mean() < 1.2  # It is 1 for independent draws.


CYCLES = {
    "plain": lambda: numbers().shuffle().cycle(),
    "mapped": lambda: numbers().map(str).shuffle(seed=3).map(int).sharding_filter().cycle(5),
    "twice": lambda: numbers().shuffle().cycle(2).cycle(),
    "shuffled twice": lambda: numbers().shuffle().cycle(2).shuffle().cycle(),
    "of a cycle": lambda: numbers(600).cycle(2).shuffle().cycle(),
    "of batches": lambda: numbers(2 * LAP).batch(2).shuffle().cycle(),
    "drawing": lambda: numbers().shuffle().random_map(lambda x, rng: rng.random()).cycle(),
    "drawn before": lambda: numbers().sample([1] * LAP, LAP).cycle(),
    "mix": lambda: sp.mix([numbers().shuffle(), numbers(2000).shuffle()], [3, 1], stop="never"),
}


@pytest.mark.parametrize("name", CYCLES)
def test_a_cycle_is_the_same_whether_or_not_its_laps_are_opened_one_by_one(name):
    fast, plain = (view_of(CYCLES[name](), plain=plain) for plain in (False, True))
    positions = span(3, 5 * LAP, 37)
    assert (fast.length, fast.arrangement) == (plain.length, plain.arrangement)
    assert list(fast.take(positions)) == list(plain.take(positions))
    assert np.array_equal(fast.identify(positions), plain.identify(positions))


def test_cycles_stay_aligned_if_only_one_opens_each_lap():
    drawing = numbers().shuffle().random_map(lambda x, rng: x)
    pairs = numbers().shuffle().cycle(3).zip(drawing.cycle(3))
    assert Counter(pairs) == {(x, x): 3 for x in range(LAP)}


def test_a_rank_of_many_does_not_open_each_lap(monkeypatch):
    opened, open_view = [], Indexed.open_view
    monkeypatch.setattr(Indexed, "open_view", lambda *args: opened.append(1) or open_view(*args))
    pipe = numbers().shuffle().map(abs).cycle().sharding_filter(rank=3, world_size=4096)
    assert len(set(islice(pipe, 500))) > 300
    assert len(opened) < 10


def test_a_cache_before_a_cycle_computes_each_sample_once():
    calls = []
    pipe = numbers().shuffle().map(calls.append).in_memory_cache().cycle()
    assert len(list(islice(pipe, 3 * LAP))) == 3 * len(calls)


@pytest.mark.parametrize("kind", ["jsonl", "tar"])
def test_a_record_that_one_request_holds_twice_is_two_objects(tmp_path, kind):
    write_shards(tmp_path, [LAP], kind)
    rows = list(getattr(sp, f"read_{kind}")(tmp_path).shuffle().cycle(2))
    assert len(set(map(id, rows))) == 2 * LAP


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(1, 1500), st.integers(-9, 20_000), st.integers(1, 99))
def test_the_grid_gives_what_a_buffer_with_its_slots_gives(key, size, more, stride):
    total = GRID_START + size + more
    order, buffer, expected = GridBufferOrder(key, size, total), list(range(size)), []
    for item, slot in enumerate(order.slots(0, total - size).tolist(), size):
        expected.append(buffer[slot])
        buffer[slot] = item
    expected += [buffer[slot] for slot in drain_order(key, size)]
    assert order(span(0, total, stride)).tolist() == expected[::stride]
    assert order(span(0, total)).tolist() == expected


def test_the_grid_uses_the_whole_buffer():
    slots = GridBufferOrder(1, BUFFER, 10**9).slots(GRID_START, GRID_START + 30 * BUFFER)
    assert np.array_equal(np.unique(slots), span(0, BUFFER))


@pytest.mark.parametrize("size", [BUFFER, 10_000])
def test_the_grid_mixes_as_well_as_independent_draws(size):
    def measures(kind):
        positions = span(0, 200_000) + GRID_START + 20 * size
        inputs = kind(1, size, 10**9)(positions)
        steps = np.abs(np.diff(inputs))
        return np.std(inputs - positions), np.median(steps), np.mean(steps < size // 10)

    assert measures(GridBufferOrder) == pytest.approx(measures(BufferOrder), rel=0.15)


@pytest.mark.parametrize("size", [50, BUFFER, 10_000, 10**10])
def test_a_list_and_a_stream_that_are_iterated_apart_share_a_buffers_order(size):
    counted, stream = numbers(LONG), sp.source(lambda: range(LONG))
    left, right = (list(pipe.shuffle(buffer_size=size, seed=1)) for pipe in (counted, stream))
    assert left == right
    assert sorted(left) == list(range(LONG))


@pytest.mark.parametrize("step", [GRID_START // 1000, 80])
def test_a_stream_resumes_on_the_grid(step):
    def build():
        pipe = sp.source(lambda: range(LONG)).shuffle(buffer_size=BUFFER)
        return sp.DataLoader(pipe, batch_size=1000, collate_fn=list)

    loader, resumed = build(), build()
    batches = iter(loader)
    assert len(list(islice(batches, step))) == step
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(batches)


def test_older_runs_keep_their_orders():
    late = span(70_000, 70_004)
    released = [67881, 70279, 70088, 69385]  # as 0.1.0 gives it
    pipe = numbers(LONG).shuffle(buffer_size=BUFFER)
    assert list(view_of(pipe, 2).take(late)) == released != list(view_of(pipe).take(late))
    assert list(view_of(pipe, fixed_orders=True).take(late)) == released
    plan = sp.source(lambda: range(LONG)).shuffle(buffer_size=BUFFER)._runtime.plan
    stream = plan.root.cursor(replace(plan.run(World.current()), order_format=2), None)
    assert list(islice(stream.items, 70_000, 70_004)) == released
    second_lap = view_of(numbers().shuffle().cycle(), 2).take(span(LAP, LAP + 4))
    assert list(second_lap) == [213, 352, 14, 977]  # as 0.1.0 gives it


PINNED = {
    "laps": lambda: numbers().shuffle().cycle(),
    "long laps": lambda: numbers(TABLE_LIMIT + 1).shuffle().cycle(),
    "buffer": lambda: numbers(2 * LONG).shuffle(buffer_size=BUFFER),
    "endless buffer": lambda: numbers().cycle().shuffle(),
}


def test_laps_and_buffers_resume_on_other_ranks_and_workers():
    pipes = [PINNED["laps"](), PINNED["endless buffer"](), CYCLES["mix"]()]

    def loaders(size, workers):
        shards = (pipe.sharding_filter() for pipe in pipes)
        return [sp.DataLoader(one, size, num_workers=workers, collate_fn=list) for one in shards]

    def begin(rank):
        for loader in (started := loaders(600, 0)):
            loader.skip(53)
            next(iter(loader))
        return [loader.state_dict() for loader in started]

    def resume(rank):
        for loader, state in zip(resumed := loaders(400, 2), states, strict=True):
            loader.load_state_dict(state)
        return [flat(list(islice(loader, 3))) for loader in resumed]

    states = run_ranks(2, begin)[1]
    for pipe, *shares in zip(pipes, *run_ranks(3, resume), strict=True):
        rest = list(islice(pipe, 54 * 1200, 57 * 1200))
        assert shares == [rest[rank::3] for rank in range(3)]


def loader_of(name):
    return sp.DataLoader(PINNED[name]().sharding_filter(rank=3, world_size=2000), batch_size=2)


@pytest.mark.parametrize("name", PINNED)
def test_stored_states_of_laps_and_buffers_keep_their_rest(name):
    fixture = Path(__file__).parents[1] / "fixtures/state_laps_and_buffer.json"
    state, rest = json.loads(fixture.read_text())[name]
    loader = loader_of(name)
    loader.load_state_dict(state)
    assert flat(list(islice(loader, 20))) == rest
