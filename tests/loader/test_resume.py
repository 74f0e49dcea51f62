"""sp.DataLoader: exact and elastic resume, in one process."""

import copy
import gc
import io
import json
import os
import pickle
import threading
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp
from helpers import consumer, flat
from shardpipes.testing import assert_resumable


def counted(size=40, **sharding):
    return sp.source(range(size)).shuffle(seed=1).sharding_filter(**sharding)


def streamed(size=40, **sharding):
    return sp.source(lambda: range(size)).shuffle(buffer_size=8, seed=1).sharding_filter(**sharding)


def state_after(loader, steps):
    for _ in islice(loader, steps):
        pass
    return json.loads(json.dumps(loader.state_dict()))


def resumed(state, pipe, *arguments, **options):
    loader = sp.DataLoader(pipe, *arguments, **options)
    loader.load_state_dict(state)
    return loader


class Counter:
    """A stream with a state of its own, which is not JSON."""

    def __init__(self):
        self.start = self.produced = self.next = 0

    def __iter__(self):
        self.next, self.start = self.start, 0
        while self.next < 30:
            self.next += 1
            self.produced += 1
            yield self.next - 1

    def state_dict(self):
        return {0: (torch.tensor(self.next), b"\xff")}

    def load_state_dict(self, state):
        self.start = int(state[0][0])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "make",
    [
        counted,
        streamed,
        lambda: counted(23, rank=1, world_size=3, remainder="pad"),
        lambda: counted(25, rank=1, world_size=3).batch(4).collate(),
        lambda: counted(rank=0, world_size=2).batch(2).batch(3),
        lambda: counted().map(str).local_shuffle(7).batch(3),
        lambda: counted().filter(lambda x: x % 3).local_shuffle(5).batch(3),
        lambda: streamed(23, rank=1, world_size=3, remainder="pad"),
        lambda: streamed(rank=1, world_size=2).batch(3, drop_last=True),
        lambda: sp.source(lambda: range(12)).shuffle(buffer_size=1000),
        lambda: sp.source(lambda: range(200)).shuffle(buffer_size=20),
        lambda: sp.source(lambda: range(400)).shuffle(buffer_size=3).local_shuffle(2).batch(7),
        lambda: sp.source(range(200)).shuffle(buffer_size=20),
        lambda: sp.source(range(30), part_sizes=[7, 13, 10]).shuffle(algo="py1e", block_size=8),
        lambda: sp.from_arrays(torch.arange(9), torch.ones(9, 2)).shuffle().batch(2).collate(),
        lambda: sp.source(Counter()).shuffle(buffer_size=4),
        lambda: sp.source([]),
    ],
)
def test_restoring_at_every_step(make):
    assert_resumable(make)


@pytest.mark.parametrize("make", [counted, streamed])
def test_restoring_at_every_step_with_workers(make):
    assert_resumable(lambda: make().batch(3), num_workers=3)


def test_workers_that_end_early_keep_their_turns():
    assert_resumable(lambda: sp.source(range(18)).filter(lambda x: x % 3 or x < 4), num_workers=3)


def test_assert_resumable_can_fail():
    ticks = iter(range(10**6))
    with pytest.raises(AssertionError, match="restored after 0 items"):
        assert_resumable(lambda: sp.source(range(3)).map(lambda _: next(ticks)))


@given(
    st.integers(30, 120),
    st.sampled_from([{}, {"buffer_size": 9}, {"algo": "py1s"}, {"block_size": 16, "lanes": 3}]),
    st.booleans(),
    st.lists(
        st.tuples(st.integers(1, 4), st.integers(2, 5), st.integers(0, 3)), min_size=2, max_size=3
    ),
)
def test_an_epoch_survives_changes_of_layout(size, options, local, layouts):
    delivered, state = [], None
    for number, (ranks, batch, steps) in enumerate(layouts, 1):
        assume(not 0 < size - len(delivered) < ranks)
        loaders = []
        for rank in range(ranks):
            pipe = sp.source(range(size), part_sizes=[10, size - 17, 7]).shuffle(**options)
            pipe = pipe.sharding_filter(rank=rank, world_size=ranks)
            loaders.append(sp.DataLoader(pipe.local_shuffle(4) if local else pipe, batch))
            if state:
                loaders[-1].load_state_dict(state)
        left = len(loaders[0]) - (state["steps"] if state else 0)
        taken = left if number == len(layouts) else min(steps, left)
        batches = [list(islice(loader, taken)) for loader in loaders]
        assert [len(one) for one in batches] == [taken] * ranks
        delivered += flat(batches)
        state = loaders[-1].state_dict()
        assert state == loaders[0].state_dict()
    assert sorted(delivered) == list(range(size))


def test_another_worker_count_keeps_the_lanes_until_the_epoch_ends():
    def pipe():
        return sp.source(range(120), part_sizes=[10] * 12).shuffle(block_size=20).sharding_filter()

    whole = flat(list(sp.DataLoader(pipe(), 5, num_workers=3)))
    loader = resumed(state_after(sp.DataLoader(pipe(), 5, num_workers=3), 7), pipe(), 4)
    assert flat(list(loader)) == whole[35:]
    assert flat(list(loader)) == consumer(pipe(), epoch=1)


def test_the_position_does_not_stick():
    options = {"num_workers": 2, "persistent_workers": True}
    loader = resumed(
        state_after(sp.DataLoader(counted(128), 2, **options), 61), counted(128), 2, **options
    )
    assert len(loader) == 64
    assert [sum(1 for _ in loader) for _ in range(3)] == [3, 64, 64]


@pytest.mark.parametrize("make", [counted, streamed])
def test_the_epoch_boundary(make):
    loader = sp.DataLoader(make(), 10)
    for _ in loader:
        on_last_batch = loader.state_dict()
    after_loop, second = loader.state_dict(), flat(list(loader))
    loader = resumed(on_last_batch, make(), 10)
    assert (loader.state_dict(), loader.epoch) == (on_last_batch, 0)
    assert [flat(list(loader)), flat(list(loader))] == [[], second]
    loader = resumed(after_loop, make(), 10)
    assert (loader.state_dict(), loader.epoch) == (after_loop, 1)
    assert flat(list(loader)) == second
    assert sorted(flat(list(resumed(after_loop, make(), 10, num_workers=2)))) == list(range(40))


@pytest.mark.parametrize("make", [counted, streamed])
def test_a_resume_maps_no_delivered_sample(make):
    mapped = []
    pipe = make(500).map(lambda x: mapped.append(x) or x).local_shuffle(20)
    state = state_after(sp.DataLoader(pipe, 10), 45)
    mapped.clear()
    assert flat(list(resumed(state, pipe, 10))) == mapped
    assert len(mapped) == 50


def test_a_resume_late_in_a_vast_epoch_seeks():
    state = state_after(sp.DataLoader(counted(10**12), 4), 1)
    assert len(json.dumps(state)) < 1000
    # Only format 1 has no checksum, so that a test can move its position.
    outline = state["data"].partition(" holding")[0]
    state |= {"format": 1, "data": outline, "lanes": [1, 1, 4], "position": 10**12 - 6}
    assert [len(batch) for batch in resumed(state, counted(10**12), 4)] == [4, 2]


def test_a_stream_that_keeps_its_loaded_state_starts_later_epochs_afresh():
    class LikeHuggingFace(Counter):
        _starting_state_dict = None

        def load_state_dict(self, state):
            self._starting_state_dict = state

        def __iter__(self):
            if self._starting_state_dict:
                super().load_state_dict(self._starting_state_dict)
            return super().__iter__()

    assert_resumable(lambda: sp.source(LikeHuggingFace()))


def test_a_stream_with_a_state_is_not_replayed():
    stream = Counter()
    state = state_after(sp.DataLoader(sp.source(Counter()), 5), 4)
    assert flat(list(resumed(state, sp.source(stream), 5))) == list(range(20, 30))
    assert stream.produced == 10


@pytest.mark.parametrize("make", [counted, streamed, lambda: sp.source(Counter())])
def test_state_survives_torch_load(make):
    file, state = io.BytesIO(), state_after(sp.DataLoader(make(), 4), 2)
    torch.save(state, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        (counted(), counted(41), "data is '41 samples.*'40 samples"),
        (counted(), sp.source(range(1, 41)).shuffle(seed=1).sharding_filter(), "data is"),
        (
            counted(),
            sp.source(range(40)).shuffle(seed=2).sharding_filter(),
            "seed is 2 here, but 1",
        ),
        (counted(), counted().set_shuffle(False), "pipe is 'source.sharding_filter' here"),
        (counted(), counted().filter(bool), "pipe is"),
        (counted(), counted(distribution="random_seed_offset"), "distribution"),
        (streamed(rank=0, world_size=2), streamed(), r"lacks the positions of ranks \[1\]"),
        (counted().batch(2), counted().batch(3), r"batch\(batch_size=3\)"),
    ],
)
def test_a_state_that_does_not_fit_says_what_differs(saved, loading, message):
    with pytest.raises(sp.StateError, match=message):
        resumed(state_after(sp.DataLoader(saved, 4), 2), loading, 4)


@pytest.mark.parametrize("make", [counted, streamed])
def test_a_damaged_state_is_refused(make):
    state = state_after(sp.DataLoader(make(), 4), 2)
    missing = {key: value for key, value in state.items() if key not in ("position", "rank_0")}
    garbled = state | {"position": -1, "rank_0": "[1,"}
    for damaged in ({}, None, state | {"format": 1}, state | {"format": 99}, missing, garbled):
        with pytest.raises(sp.StateError):
            resumed(damaged, make(), 4)


def test_another_ranks_state_is_replayed_with_a_warning():
    state = state_after(sp.DataLoader(streamed(rank=0, world_size=2), 3, num_workers=2), 3)
    whole = list(sp.DataLoader(streamed(rank=1, world_size=2), 3, num_workers=2))
    with pytest.warns(UserWarning, match="replay 3 steps"):
        loader = resumed(state, streamed(rank=1, world_size=2), 3, num_workers=2)
    assert flat(list(loader)) == flat(whole[3:])


@pytest.mark.parametrize(("name", "make"), [("counted", counted), ("streamed", streamed)])
def test_states_of_format_1_still_load(name, make):
    saved = json.loads((Path(__file__).parents[1] / "fixtures/state_format_1.json").read_text())[
        name
    ]
    loader = resumed(saved["state"], make(rank=1, world_size=2), 3, num_workers=2)
    assert [batch.tolist() for batch in loader] == saved["rest"]


def test_naming_epochs():
    pipe = counted()
    loader = sp.DataLoader(pipe, 8)
    order = [consumer(pipe, epoch=epoch) for epoch in range(9)]
    list(islice(loader, 2))
    assert flat(list(loader)) == order[1]
    batches = iter(loader)
    loader.sampler.set_epoch(5)
    assert flat(list(batches)) == order[5]
    batches = iter(loader)
    first = next(batches)
    loader.sampler.set_epoch(6)  # as Lightning does, after it has fetched ahead
    assert flat([first, *batches]) == order[6]
    assert loader.epoch == 7
    pipe.set_epoch(2)
    state = state_after(loader, 1)
    loader.set_epoch(2)
    assert flat(list(loader)) == order[2]

    loader.load_state_dict(state)
    loader.set_epoch(2)
    assert flat(list(loader)) == order[2][8:]
    loader.load_state_dict(state)
    with pytest.warns(UserWarning, match="discards the rest"):
        loader.set_epoch(0)
    assert flat(list(loader)) == order[0]


@pytest.mark.parametrize("make", [counted, streamed])
@pytest.mark.parametrize("held", [True, False])
def test_a_named_epoch_outlasts_an_iterator_that_delivered_nothing(make, held):
    loader = sp.DataLoader(make(), 8)
    unused = iter(loader)
    loader.set_epoch(4)
    if not held:
        del unused
    assert [flat(list(loader)) for _ in "ab"] == [consumer(make(), epoch=one) for one in (4, 5)]


@pytest.mark.filterwarnings("ignore:shardpipes. a new iter")
def test_len_is_of_the_next_epoch_once_a_resumed_one_is_left():
    loader = resumed(state_after(sp.DataLoader(counted(), 2), 10), counted(), 10)
    assert len(loader) == 10 + 2
    list(islice(loader, 2))
    assert len(loader) == len(list(loader)) == 4


@pytest.mark.parametrize("persistent", [True, False])
def test_attributes_set_on_a_finished_loader_take_effect(persistent):
    pipe = counted().map(lambda x: (x, os.environ.get("INITIALISED")))
    loader = sp.DataLoader(pipe, 4, num_workers=2, collate_fn=list, persistent_workers=persistent)
    list(loader)
    loader.num_workers = 3
    loader.worker_init_fn = lambda worker: os.environ.update(INITIALISED=str(worker))
    samples, workers = zip(*flat(list(loader)), strict=True)
    assert (sorted(samples), set(workers)) == (list(range(40)), {"0", "1", "2"})
    with pytest.raises(ValueError, match="collate_fn can't be set"):
        loader.collate_fn = tuple
    next(iter(loader))
    with pytest.raises(ValueError, match="num_workers can't be set mid-epoch"):
        loader.num_workers = 2


@pytest.mark.parametrize("make", [counted, streamed])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_keeps_a_loaded_state_and_shares_nothing(make, duplicate):
    loader = resumed(state_after(sp.DataLoader(make(), 4), 3), make(), 4)
    twin = duplicate(loader)
    assert flat(list(twin)) == consumer(make())[12:]
    twin.sampler.set_epoch(5)
    assert (twin.epoch, flat(list(loader))) == (5, consumer(make())[12:])


def test_the_loader_has_its_own_copy_of_the_pipe():
    pipe = sp.source(range(20)).sharding_filter()
    on, off = (sp.DataLoader(pipe, 4, shuffle=flag) for flag in (True, False))
    assert flat(list(off)) == list(pipe) == sorted(flat(list(on))) != flat(list(on))


def test_a_map_style_data_set_and_a_device():
    loader = sp.DataLoader([{"x": index, "name": "a"} for index in range(5)], 2, device="meta")
    batch = next(iter(loader))
    assert (len(loader), batch["x"].device.type, batch["name"]) == (3, "meta", ["a", "a"])
    with pytest.raises(ValueError, match=r"sp\.prepare"):
        sp.DataLoader(range(5), sampler=[0])


def test_an_error_leaves_the_state_at_the_last_delivered_batch():
    loader = sp.DataLoader(sp.source(range(20)).map(lambda x: 1 / (x - 9)), 4, num_workers=2)
    with pytest.raises(ZeroDivisionError, match="stage map"):
        list(loader)
    assert loader.state_dict()["position"] == 8


def test_iterating_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    list(sp.DataLoader(counted(), 8, num_workers=1))
    assert torch.equal(torch.get_rng_state(), before)


def test_spawned_workers_resume():
    state = state_after(sp.DataLoader(streamed(), 4, num_workers=1), 3)
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    loader = resumed(state, streamed(), 4, collate_fn=lambda batch: batch, **options)
    assert flat(list(loader)) == consumer(streamed())[12:]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("workers", "epochs"), [(0, 1000), (1, 1000), (2, 20)])
def test_epochs_leak_nothing(workers, epochs):
    def resources():
        gc.collect()
        return len(os.listdir("/proc/self/fd")) + threading.active_count()

    loader = sp.DataLoader(
        counted(4), 2, num_workers=workers, persistent_workers=workers == 1, collate_fn=list
    )
    list(loader)
    before = resources()
    assert sum(len(list(loader)) for _ in range(epochs)) == 2 * epochs
    assert resources() <= before + 4  # queues close in a thread of their own


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [counted, streamed])
def test_as_dataset_resumes_under_stateful_dataloader(make, workers):
    def load(state=None, epoch=3):
        dataset = make().as_dataset()
        dataset.set_epoch(epoch)
        loader = StatefulDataLoader(dataset, batch_size=6, num_workers=workers)
        loader.load_state_dict(state or {})
        return loader

    loader = load()
    steps = [(batch, loader.state_dict()) for batch in loader]
    assert sorted(flat([batch for batch, _ in steps])) == list(range(40))
    for step, (_, state) in enumerate(steps, 1):
        assert flat(list(load(state))) == flat([batch for batch, _ in steps[step:]])
    assert flat(list(load(loader.state_dict(), 4))) == flat(list(load(None, 4)))


@pytest.mark.parametrize("steps", [2, 4, None])
def test_new_workers_of_a_stateful_dataloader_count_on_from_the_loaded_epoch(steps):
    def load(state):
        loader = StatefulDataLoader(counted().as_dataset(), batch_size=8, num_workers=1)
        loader.load_state_dict(state)
        return loader

    epochs = [consumer(counted(), epoch=epoch) for epoch in range(5)]
    first = load({})
    assert [flat(list(first)) for _ in range(2)] == epochs[:2]
    list(islice(first, steps))
    resumed = load(first.state_dict())
    rest = [] if steps is None else [epochs[2][8 * steps :]]
    assert [flat(list(resumed)) for _ in range(len(rest) + 2)] == rest + epochs[3:]


def test_workers_refuse_a_state_that_the_main_process_has_loaded():
    dataset = counted().as_dataset()
    next(iter(dataset))
    dataset.load_state_dict(dataset.state_dict())
    with pytest.raises(sp.StateError, match="loaded in the main process"):
        list(torch.utils.data.DataLoader(dataset, None, num_workers=1))


@pytest.mark.parametrize("make", [counted, streamed])
def test_as_node_resumes(make):
    def load():
        return nodes.Loader(nodes.Batcher(make().as_node(), 8))

    loader = load()
    states = [loader.state_dict() for _ in loader]
    epochs = [consumer(make(), epoch=epoch) for epoch in range(2)]
    assert flat(list(loader)) == epochs[1]
    for step, state in enumerate(states[:-1], 1):
        loader = load()
        loader.load_state_dict(state)
        assert [flat(list(loader)), flat(list(loader))] == [epochs[0][8 * step :], epochs[1]]
    with pytest.raises(sp.StateError, match="rank is '1 of 2'"):
        make(rank=1, world_size=2).as_node().reset(make().as_node().get_state())
