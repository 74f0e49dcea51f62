"""concat, zip, mux and mix."""

from collections import Counter
from dataclasses import replace
from itertools import islice, product

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardpipes as sp
from example_pipes import JOINS, corpus, numbers
from file_helpers import id_of, shards
from helpers import consumer, flat, opened, simulate
from shardpipes.core.ranks import World
from shardpipes.testing import assert_resumable


def shares(items):
    return Counter(item // 10**6 for item in items)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("join", JOINS)
def test_every_join_resumes(join, stream):
    def make():
        inputs = (corpus(number, 24, stream, rank=1, world_size=2) for number in range(2))
        return JOINS[join](*inputs).random_map(lambda item, rng: (item, rng.random())).batch(2)

    assert_resumable(make, max_steps=30)


@pytest.mark.parametrize("join", JOINS)
def test_joins_of_indexed_pipes_resume_on_another_layout(join):
    def loaders(ranks, state=None):
        for rank in range(ranks):
            inputs = (corpus(number, 60, rank=rank, world_size=ranks) for number in range(2))
            loader = sp.DataLoader(JOINS[join](*inputs), 6 // ranks, collate_fn=list)
            if state:
                loader.load_state_dict(state)
            yield loader

    [alone] = loaders(1)
    steps = iter(alone)
    list(islice(steps, 3))
    state = alone.state_dict()
    expected = flat(list(islice(steps, 5)))
    assert sorted(flat([list(islice(one, 5)) for one in loaders(3, state)])) == sorted(expected)


@pytest.mark.exhaustive
@given(st.lists(st.integers(0, 1500), min_size=1, max_size=3), st.integers(1, 3), st.booleans())
def test_concat_and_mix_all_deliver_everything_once(sizes, ranks, stream):
    pipes = [corpus(number, size, stream) for number, size in enumerate(sizes)]
    expected = sorted(flat([consumer(pipe) for pipe in pipes]))
    for joined in (
        pipes[0].concat(*pipes[1:]),
        sp.mix(pipes, [0.001, 5, 1][: len(pipes)], stop="all"),
    ):
        by_rank = simulate(joined.batch(4), ranks, 2)
        assert sorted(flat(by_rank)) == expected
        assert stream or sum(sizes) < ranks or len(set(map(len, by_rank))) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stop", ["first", "all", "never"])
def test_mix_keeps_to_its_weights(stop, stream):
    pipe = sp.mix([corpus(0, 900, stream), corpus(1, 5000, stream)], [0.75, 0.25], stop=stop)
    items = list(islice(pipe, 10_000))
    assert 0.68 < shares(items[:600])[0] / 600 < 0.82
    assert shares(items)[0] == 900 or stop == "never"
    assert len(items) == {"first": pytest.approx(1200, abs=70), "all": 5900, "never": 10_000}[stop]
    if stop == "never":
        assert max(Counter(items).values()) <= 9
    elif not stream:
        assert len(pipe) == len(list(pipe)) == len(items)


def test_a_split_by_place_of_a_stream_that_reads_a_mix_has_the_subsets_of_the_release():
    mixed = sp.mix([sp.source(range(12)), sp.source(range(20, 32))], [1, 1], seed=0)
    stream = sp.source(lambda: iter(mixed), presharded="none")
    subset = stream.random_split([0.5, 0.5], 0, key="place")[1]
    assert list(subset) == [0, 20, 1, 23, 4, 25, 26, 27, 8, 29, 10, 11, 30]


def test_pinned_mix():
    pipe = sp.mix([sp.source(range(9)), sp.source(range(10, 19))], [2, 1], seed=7)
    assert list(pipe) == [0, 10, 1, 2, 3, 11, 4, 5, 6, 12, 7, 8, 13]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stop", ["first", "all"])
def test_a_mix_ends(stop, stream):
    full, other, empty = corpus(0, 5, stream), corpus(1, 5, stream), corpus(2, 0, stream)
    assert sorted(flat(simulate(sp.mix([full, other], [1, 0], stop=stop), 1, 8))) == list(range(5))
    with_empty = flat(simulate(sp.mix([full, empty], [1, 1], stop=stop), 1, 8))
    assert len(with_empty) == 5 if stop == "all" else len(with_empty) <= 5
    assert list(sp.mix([empty, empty], [1, 1], stop="never")) == []


def test_an_empty_input_does_not_empty_a_mix_in_silence():
    with pytest.raises(sp.DataError, match="stop='all'"):
        list(sp.mix([corpus(0, 5), corpus(1, 0)], [1, 1]))
    assert list(sp.mix([corpus(0, 0), corpus(1, 0)], [1, 1])) == []


def test_mux_of_unlike_files_loses_nothing(tmp_path):
    (tmp_path / "b").mkdir()
    one = shards(tmp_path, [2, 10], "txt", "uncounted")
    other = shards(tmp_path / "b", [6, 6], "txt", "uncounted")
    assert len(flat(simulate(one.mux(other).sharding_filter(), 2))) == 24


def test_mixing_prebuilt_data_sets():
    pipe = sp.mix([sp.datasets.Digits("train"), sp.datasets.Digits("test")], [4, 1], stop="all")
    assert (
        sum(len(labels) for _, labels in sp.DataLoader(pipe, 64, shuffle=True, num_workers=2))
        == 1797
    )


@pytest.mark.parametrize("mode", ["counted", "uncounted"])
@pytest.mark.parametrize("join", ["concat", "first", "all", "never"])
def test_joined_files_are_still_read_by_part(tmp_path, mode, join):
    def read(name):
        (tmp_path / name).mkdir()
        return shards(tmp_path / name, [30] * 8, "jsonl", mode).map(id_of).shuffle(algo="py1s")

    plan = (
        JOINS[join](read("a"), read("b").map(lambda x: x + 240)).sharding_filter().header(240 * 4)
    )
    assert len({sample // 30 for sample in consumer(plan, 1, 2, 0, 2)[:100]}) <= 6


@pytest.mark.parametrize("stream", [False, True])
def test_zip_gives_its_inputs_one_order_and_one_split(stream):
    pairs = flat(simulate(corpus(0, 30, stream).zip(corpus(1, 30, stream)), 2, 2))
    assert sorted(pairs) == [(n, n + 10**6) for n in range(30)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: corpus(0, 30).zip(corpus(1, 31)),
        lambda: corpus(0, 30).zip(corpus(1, 30).set_shuffle(False)),
        lambda: corpus(0, 30).zip(sp.source(range(30)).shuffle(seed=1).sharding_filter()),
        lambda: corpus(0, 30).zip(corpus(1, 30, stream=True)),
        lambda: corpus(0, 30).zip(corpus(1, 30).filter(bool)),
    ],
)
def test_zip_refuses_inputs_that_would_not_line_up(make):
    with pytest.raises(sp.PipeOrderError, match="Zip them first"):
        list(make())


@pytest.mark.parametrize("join", JOINS)
def test_joining_a_sharded_pipe_with_an_unsharded_one_raises(join):
    with pytest.raises(sp.PipeOrderError, match="unsharded"):
        JOINS[join](corpus(0, 4), sp.source(range(4)))
    with pytest.raises(sp.PipeOrderError, match="options differ"):
        JOINS[join](corpus(0, 4), corpus(0, 4, remainder="pad"))


@pytest.mark.parametrize("weights", [[1], [0, 0], [-1, 2], [float("nan"), 1], "ab"])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="weights"):
        sp.mix([corpus(0, 1), corpus(1, 1)], weights)


@pytest.mark.parametrize(
    "chain",
    [
        lambda pipe: pipe.cycle(2).sharding_filter(),
        lambda pipe: pipe.sharding_filter().local_shuffle(4),
        lambda pipe: pipe.sharding_filter().batch(1).map(min),
    ],
)
def test_zip_keeps_partners_when_one_input_is_split_by_file(tmp_path, chain):
    files = shards(tmp_path, [7, 9, 8, 6], "txt").map(int)
    pairs = flat(simulate(chain(files).zip(chain(sp.source(range(30)))), 2, 2))
    assert set(pairs) == {(n, n) for n in range(30)}


def test_zip_keeps_partners_when_one_input_is_numbered():
    lanes = sp.source(range(30), part_sizes=[10] * 3).shuffle(algo="py1s", lanes=3)
    assert all(left == right for (_, left), right in lanes.enumerate().zip(lanes))


def test_zip_refuses_a_shuffled_stream_beside_a_shuffled_index():
    with pytest.raises(sp.PipeOrderError, match="shuffled in different ways"):
        sp.source(lambda: range(12)).shuffle().zip(sp.source(range(12)).shuffle())


@pytest.mark.parametrize("mode", ["uncounted", "counted", "indexed"])
def test_a_last_short_pack_has_a_draw_though_the_last_input_was_empty(mode, tmp_path):
    empty = shards(tmp_path, [0, 0], "txt", mode).shuffle()
    packs = sp.source(lambda: [[1, 2, 3]]).concat(empty).pack(2)
    assert list(packs.random_map(lambda pack, rng: pack)) == [[1, 2], [3]]


def sharded(size, stream=True, **options):
    return numbers(size, stream).sharding_filter(**options)


def first_pairs(pipe, ranks, workers):
    places = product(range(ranks), [ranks], range(workers), [workers])
    return [pair for place in places for pair in islice(opened(pipe, *place), 30)]


def test_zip_refuses_a_stream_that_each_consumer_cycles_by_itself_and_shows_what_to_write():
    pipe = sharded(3).cycle().zip(sharded(6))
    right = [(n % 3, n) for n in range(6)]
    assert list(pipe) == right
    with pytest.raises(sp.PipeOrderError) as error:
        list(sp.DataLoader(pipe, None, num_workers=2, worker_type="thread"))
    assert "sp.source(...).cycle().zip(sp.source(...)).sharding_filter()" in str(error.value)
    mended = numbers(3, True).cycle().zip(numbers(6, True)).sharding_filter()
    assert sorted(first_pairs(mended, 2, 2)) == sorted(right)


@pytest.mark.parametrize("join", ["zip", "zip_longest"])
@pytest.mark.parametrize(
    ("left", "right", "ranks", "workers"),
    [
        (sharded(3).cycle(), sharded(4).cycle(), 2, 1),
        (sharded(3).concat(sharded(4)), sharded(4).concat(sharded(3)), 1, 2),
        (sharded(6).skip(1), sharded(5), 2, 1),
        (sharded(3).mux(sharded(3)), sharded(6), 2, 1),
        (sp.mix([sharded(3), sharded(3)], [1, 1]), sharded(6), 2, 1),
        (sharded(5, remainder="pad"), sharded(6, remainder="pad"), 2, 1),
        (sharded(8).batch(2), sharded(8).enumerate().batch(2), 1, 2),
        (sharded(8).batch(2), sharded(4), 2, 1),
        (sharded(8, False).batch(2), sharded(4, False), 2, 1),
        (sharded(9, False).batch(2), sharded(12, False).batch(2), 2, 1),
        (sharded(6, False).batch(2).cycle(), sharded(12, False).batch(2), 2, 1),
        (sp.source(lambda: "ab", presharded="workers").sharding_filter(), sharded(4), 1, 2),
    ],
)
def test_zip_refuses_shares_that_would_pair_wrongly(left, right, ranks, workers, join):
    pipe = JOINS[join](left, right)
    assert first_pairs(pipe, 1, 1)
    with pytest.raises(sp.PipeOrderError, match="don't belong together"):
        first_pairs(pipe, ranks, workers)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (sharded(7).cycle(), sharded(7).map(int).cycle(3)),
        (corpus(0, 7, True).cycle(2), corpus(0, 7, True).cycle(2)),
        (sharded(5).concat(sharded(6, False)), sharded(5).concat(sharded(6, False))),
        (sharded(19).skip(4).map(lambda x: x - 4), sharded(9).header(7)),
        (sharded(7, remainder="pad"), sharded(7, remainder="pad")),
        (sharded(7).zip(sharded(7)).map(min), sharded(9).prefetch(2)),
        (sharded(9).batch(2), sharded(9).map(int).batch(2)),
        (sharded(8, False).batch(2), sharded(13, False).batch(2)),
        (sharded(3, False).cycle(), sharded(9, False).map(lambda x: x % 3)),
    ],
)
def test_zip_accepts_shares_that_stay_aligned(left, right):
    pairs = first_pairs(left.zip(right), 2, 2)
    assert pairs
    assert all(one == other for one, other in pairs)


def test_a_zip_that_resumed_from_an_older_format_goes_on_with_a_warning():
    plan = sharded(3).cycle().zip(sharded(6))._runtime.plan
    run = replace(plan.run(World(1, 2, "shard")), order_format=2)
    with pytest.warns(sp.ShardpipesWarning, match="Zip them first"):
        assert list(plan.open(run).items) == [(1, 1), (1, 3), (1, 5)]


def test_zip_refuses_runs_of_a_table_beside_runs_of_a_list(tmp_path):
    """A table's runs are its row groups, and a list's are not, though their sizes agree."""
    pq.write_table(pa.table({"id": range(40)}), tmp_path / "rows.parquet")
    rows, labels = sp.read_parquet(tmp_path), sp.source(range(40))
    with pytest.raises(sp.PipeOrderError, match="Zip them first"):
        list(rows.shuffle(algo="runs").zip(labels.shuffle(algo="runs")))
    pairs = list(rows.zip(labels).shuffle(algo="runs"))
    assert sorted((row["id"], label) for row, label in pairs) == [(n, n) for n in range(40)]
