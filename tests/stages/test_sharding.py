"""Cover, equal steps, remainders, ranks and distributions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import shardpipes as sp
from example_pipes import numbers
from helpers import consumer, flat, simulate

sizes = st.sampled_from([0, 1, 2, 3, 5, 9, 17, 33, 65, 129, 257]) | st.integers(0, 100)
ranks_ = st.integers(1, 6)
workers_ = st.integers(1, 4)
batches = st.integers(1, 9)


@given(sizes, ranks_, workers_, batches, st.booleans(), st.sampled_from([None, 7]))
def test_every_sample_comes_exactly_once(size, ranks, workers, batch, stream, buffer_size):
    pipe = numbers(size, stream).shuffle(buffer_size=buffer_size).sharding_filter()
    for chained in (pipe, pipe.batch(batch), pipe.local_shuffle(5).batch(batch)):
        assert sorted(flat(simulate(chained, ranks, workers))) == list(range(size))


@given(sizes, ranks_, workers_, st.integers(2, 9))
def test_ranks_run_equal_steps_and_len_is_exact(size, ranks, workers, batch):
    by_rank = simulate(numbers(size).shuffle().sharding_filter().batch(batch), ranks, workers)
    assert size < ranks or len(set(map(len, by_rank))) == 1
    assert all(1 <= len(one) <= batch for steps in by_rank for one in steps)
    for rank, steps in enumerate(by_rank):
        assert len(numbers(size).sharding_filter(rank=rank, world_size=ranks).batch(batch)) == len(
            steps
        )


@given(sizes, ranks_, workers_, batches, st.booleans())
def test_drop_last_drops_the_incomplete_global_step(size, ranks, workers, batch, stream):
    by_rank = simulate(numbers(size, stream).sharding_filter().batch(batch, True), ranks, workers)
    steps = size // (ranks * batch)
    assert [len(one) for one in by_rank] == [steps] * ranks
    assert sorted(flat(by_rank)) == list(range(steps * ranks * batch))


@given(sizes, ranks_, workers_, st.booleans())
def test_pad_and_drop_level_the_ranks(size, ranks, workers, stream):
    padded = simulate(numbers(size, stream).sharding_filter(remainder="pad"), ranks, workers)
    assert [len(one) for one in padded] == [-(-size // ranks)] * ranks
    assert set(flat(padded)) == set(range(size))
    dropped = simulate(numbers(size, stream).sharding_filter(remainder="drop"), ranks, workers)
    assert [len(one) for one in dropped] == [size // ranks] * ranks
    assert len(set(flat(dropped))) == size // ranks * ranks


@given(sizes, st.sampled_from([1, 2, 3, 4, 6]), workers_)
def test_global_batches_are_the_same_on_any_layout(size, ranks, workers):
    pipe = numbers(size).shuffle(seed=3).sharding_filter()
    alone = [sorted(batch) for batch in pipe.batch(12)]
    steps = zip(*simulate(pipe.batch(12 // ranks), ranks, workers), strict=False)
    assert [sorted(flat(list(step))) for step in steps][: len(alone[:-2])] == alone[:-2]


@pytest.mark.parametrize(("size", "ranks"), [(10, 1), (10, 3), (10, 4), (2, 4)])
def test_nothing_is_padded_by_default(size, ranks):
    assert sorted(flat(simulate(numbers(size).sharding_filter(), ranks))) == list(range(size))


def test_a_consumer_reads_and_maps_only_its_share():
    read, mapped = [], []

    class Spy:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            read.append(index)
            return index

    pipe = sp.source(Spy()).map(lambda x: mapped.append(x) or x).shuffle().sharding_filter()
    assert consumer(pipe, 1, 2, 1, 2) == read == mapped
    assert len(read) == 25


def test_shuffle_and_shard_cross_a_map_on_a_stream():
    mapped = []
    pipe = numbers(100, True).map(lambda x: mapped.append(x) or x).shuffle().sharding_filter()
    assert consumer(pipe, 1, 4) == mapped


def test_the_shuffle_crosses_a_filter_and_the_shard_stays():
    pipe = numbers(100_000).filter(lambda x: x % 1000 == 0).shuffle().sharding_filter()
    by_rank = simulate(pipe, 4)
    assert [len(one) for one in by_rank] == [25] * 4
    assert "source().shuffle().filter().sharding_filter()" in pipe.explain()


def test_len_is_never_a_guess():
    with pytest.raises(TypeError, match="filter makes the count depend"):
        len(numbers(5).filter(bool))
    with pytest.raises(TypeError, match="stream"):
        len(numbers(5, True))


def test_rank_is_read_when_iterating(monkeypatch):
    pipe = numbers(10).sharding_filter()
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert (list(pipe), len(pipe)) == ([1, 5, 9], 3)
    assert list(numbers(10).sharding_filter(rank=0, world_size=5)) == [0, 5]
    assert list(pipe.map(str).unsharded()) == list(map(str, range(10)))
    assert list(numbers(3)) == [0, 1, 2]
    monkeypatch.setenv("RANK", "4")
    with pytest.raises(ValueError, match="RANK='4'"):
        list(pipe)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("how", ["stage", "configure", "environment"])
def test_random_seed_offset_gives_every_rank_everything(how, stream, monkeypatch):
    options = {"distribution": "random_seed_offset"} if how == "stage" else {}
    if how == "configure":
        monkeypatch.setenv("SHARDPIPES_DATASET_DISTRIBUTION", "shard")
        sp.configure(dataset_distribution="random_seed_offset")
    if how == "environment":
        monkeypatch.setenv("SHARDPIPES_DATASET_DISTRIBUTION", "random_seed_offset")
    first, second = simulate(numbers(31, stream).shuffle().sharding_filter(**options), 2, 2)
    assert sorted(first) == sorted(second) == list(range(31))
    assert first != second


def test_random_seed_offset_without_shuffling_warns():
    pipe = numbers(4).sharding_filter(rank=1, world_size=2, distribution="random_seed_offset")
    with pytest.warns(UserWarning, match="same batches"):
        assert list(DataLoader(pipe, None)) == [0, 1, 2, 3]


class SplitsOverWorkers(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, 40, info.num_workers) if info else range(40))


def test_a_stream_that_splits_itself_is_not_split_again():
    def of_rank(rank, presharded):
        pipe = sp.source(SplitsOverWorkers(), presharded=presharded).shuffle(seed=0)
        pipe = pipe.sharding_filter(rank=rank, world_size=2)
        return list(DataLoader(pipe, batch_size=None, num_workers=2))

    assert sorted(of_rank(0, "workers") + of_rank(1, "workers")) == list(range(40))
    assert sorted(of_rank(1, "all")) == list(range(40))
    with pytest.raises(sp.PipeOrderError, match="presharded="):
        of_rank(0, None)
    assert list(sp.source(SplitsOverWorkers())) == list(range(40))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_wrapped_pipe_is_not_split_twice(workers):
    inner = numbers(800).sharding_filter(rank=1, world_size=4)
    assert len(list(DataLoader(sp.source(inner), num_workers=workers))) == 200
    with pytest.raises(sp.PipeOrderError):
        sp.source(inner).sharding_filter()
    with pytest.raises(sp.PipeOrderError, match="inside another pipe"):
        list(DataLoader(sp.source(lambda: iter(inner)), num_workers=workers))
    declared = sp.source(lambda: iter(inner), presharded="all")
    assert len(list(DataLoader(declared, num_workers=workers))) == 200


def test_a_pipe_inside_a_map_style_data_set_is_not_split_over_workers():
    class Lengths:
        def __len__(self):
            return 6

        def __getitem__(self, size):
            return sum(1 for _ in numbers(size))

    assert list(DataLoader(Lengths(), batch_size=None, num_workers=2)) == list(range(6))


def test_a_pipe_inside_a_function_is_not_split_over_workers():
    pipe = numbers(6).map(lambda size: len(list(numbers(size))))
    assert list(DataLoader(pipe, batch_size=None, num_workers=2)) == list(range(6))


def test_an_unsharded_pipe_can_be_shuffled_joined_and_sharded_anew():
    whole = (
        numbers(6).shuffle().set_shuffle(False).sharding_filter(rank=1, world_size=3).unsharded()
    )
    assert sorted(whole.shuffle()) == list(range(6))
    assert list(whole.concat(numbers(1))) == [*range(6), 0]
    assert list(whole.sharding_filter(rank=1, world_size=2)) == [1, 3, 5]


def test_header_and_enumerate_count_over_the_workers_of_a_stream_that_splits_itself():
    stream = sp.source(SplitsOverWorkers(), presharded="workers")
    assert list(DataLoader(stream.header(5), None, num_workers=2)) == list(range(5))
    assert list(DataLoader(stream.enumerate(), None, num_workers=2)) == [[n, n] for n in range(40)]


def test_a_class_of_iterators_with_states_is_a_generator_function():
    class Three:
        def __init__(self):
            self.left = 3

        def __iter__(self):
            return self

        def __next__(self):
            self.left -= 1
            return self.left if self.left >= 0 else next(iter(()))

        def state_dict(self):
            return {"left": self.left}

        def load_state_dict(self, state):
            self.left = state["left"]

    assert list(sp.source(Three)) == [2, 1, 0]
    sp.testing.assert_resumable(lambda: sp.source(Three))
