"""The last step of a counted pipe, under the default `remainder="auto"` and under "keep"."""

import json
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from resume_pipes import loaders

import shardpipes as sp
from file_helpers import id_of, shards
from helpers import flat

THREADS = {"worker_type": "thread"}
# Each makes items of at most 4 samples from a sharded pipe.
ENDINGS = {
    "no batches": lambda pipe: pipe,
    "batches of 1": lambda pipe: pipe.batch(1),
    "batches of 3": lambda pipe: pipe.batch(3),
    "buckets of 1": lambda pipe: pipe.bucketbatch(1, batch_num=3),
    "buckets of 3": lambda pipe: pipe.bucketbatch(3, batch_num=3),
    "batches of batches": lambda pipe: pipe.batch(2).batch(2),
    "shuffled batches": lambda pipe: pipe.batch(2).local_shuffle(3),
}


def rest_of(team):
    return [list(loader) for loader in team]


@settings(max_examples=60)
@given(
    ending=st.sampled_from(list(ENDINGS)),
    size=st.integers(1, 40),
    ranks=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    workers=st.sampled_from([0, 2]),
    data=st.data(),
)
def test_a_shuffled_pass_has_equal_steps_from_any_step_on_any_ranks(
    ending, size, ranks, workers, data
):
    def pipe(shard):
        return ENDINGS[ending](shard(sp.source(range(size)).shuffle()))

    def team(ranks, state=None):
        return loaders(pipe, ranks, state, num_workers=workers, **THREADS)

    whole, first = rest_of(team(ranks[0])), team(ranks[0])
    [length] = {*map(len, whole), *map(len, first)}
    step = data.draw(st.integers(0, length))
    seen = [list(islice(loader, step)) for loader in first]
    state = json.loads(json.dumps(first[-1].state_dict()))
    assert rest_of(team(ranks[0], state)) == [batches[step:] for batches in whole]

    resumed = team(ranks[1], state)
    lengths, rest = set(map(len, resumed)), rest_of(resumed)
    assert {step + len(batches) for batches in rest} == lengths == {step + len(rest[0])}
    assert set(flat(seen + rest)) == set(range(size))
    assert len(flat(seen + rest)) - size <= 4 * (max(ranks) - 1)


@pytest.mark.parametrize("ending", ["batches of 3", "buckets of 3", "batches of batches"])
@pytest.mark.parametrize("size", range(8, 20))
def test_batches_are_cut_anew_and_not_repeated(ending, size):
    rest = rest_of(loaders(lambda s: ENDINGS[ending](s(sp.source(range(size)).shuffle())), 4))
    assert len(set(map(len, rest))) == 1
    assert sorted(flat(rest)) == list(range(size))


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize(
    ("shuffle", "remainder", "steps"),
    [(True, "auto", [3, 3, 3]), (False, "auto", [3, 2, 2]), (True, "keep", [3, 2, 2])],
)
def test_only_a_shuffled_pass_repeats_and_never_with_keep(batch_size, shuffle, remainder, steps):
    def loader(rank):
        pipe = sp.source(range(7)).sharding_filter(rank=rank, world_size=3, remainder=remainder)
        return sp.DataLoader(pipe, batch_size, shuffle, collate_fn=lambda item: item)

    rest = rest_of(map(loader, range(3)))
    assert [len(loader(rank)) for rank in range(3)] == list(map(len, rest)) == steps
    assert set(flat(rest)) == set(range(7))


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_files_that_are_read_forward_fill_the_last_step_and_can_seek_to_it(tmp_path, kind):
    files = shards(tmp_path, [5, 9, 3, 8], kind, "counted" if kind == "jsonl" else "indexed")

    def team():
        return loaders(lambda shard: shard(files.shuffle()).map(id_of), 3, num_workers=2, **THREADS)

    rest = rest_of(team())
    assert list(map(len, rest)) == [9] * 3
    assert set(flat(rest)) == set(range(25))
    for loader, batches in zip(team(), rest, strict=True):
        assert loader.batch_at(8) == batches[8]
        loader.skip(8)
        assert list(loader) == batches[8:]
        loader.skip(9)
        assert (loader.epoch, list(loader)) == (1, [])


def test_the_stats_of_a_mix_count_the_repeats():
    def pipe(shard):
        inputs = {"a": sp.source(range(4)), "b": sp.source(range(10, 13))}
        return shard(sp.mix(inputs, {"a": 1, "b": 1}, stop="all").shuffle())

    for loader in loaders(pipe, 3):
        items, sources = list(loader), loader.stats()["sources"]
        assert len(items) == 3
        assert sources["a"]["items"] == sum(item < 10 for item in items)
        assert sources["b"]["items"] == sum(item >= 10 for item in items)
