"""With the loader's `lanes=`, a counted pipe gives the same global batches on any layout."""

import json
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from resume_pipes import loaders

import shardpipes as sp
from file_helpers import id_of, shards
from helpers import flat, run_ranks

SIZES = [23, 9, 31, 17, 12, 28, 20, 10, 25, 16]
TOTAL = sum(SIZES)
GLOBAL_BATCH = 12


def parts():
    return sp.source(range(TOTAL), part_sizes=SIZES)


def halves(data, shard):
    first, second = data.header(80), data.skip(80)
    inputs = [first.shuffle(algo="py1s"), second.shuffle(algo="py1b")]
    return shard(sp.mix(inputs, [1, 2], stop="all"))


# The loader batches these. Each takes the data, and a function that shards it.
OF_SAMPLES = {
    "in order": lambda data, shard: shard(data),
    "default shuffle": lambda data, shard: shard(data.shuffle()),
    "py1s": lambda data, shard: shard(data.shuffle(algo="py1s")),
    "py1b": lambda data, shard: shard(data.shuffle(algo="py1b", block_size=16)),
    "py1e": lambda data, shard: shard(data.shuffle(algo="py1e", block_size=16)),
    "local_shuffle": lambda data, shard: shard(data).local_shuffle(8),
    "mix": lambda data, shard: halves(data, shard).local_shuffle(4),
}
# These make their own batches, which a state counts.
OF_BATCHES = {
    "buckets": lambda data, shard: shard(data.shuffle()).bucketbatch(
        4, batch_num=3, sort_key=sorted
    ),
    "batches of batches": lambda data, shard: shard(data).batch(2).batch(3),
    "batches of buckets": lambda data, shard: shard(data).bucketbatch(2, batch_num=2).batch(2),
}
layouts = st.tuples(st.sampled_from([1, 2, 3, 4, 6]), st.sampled_from([0, 2, 3]))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    def files(kind, mode):
        return shards(tmp_path_factory.mktemp(kind), SIZES, kind, mode).map(id_of)

    return {
        "parts": parts(),
        "parquet": files("parquet", "indexed"),
        "counted files": files("jsonl", "counted"),
    }


def team(name, data, layout, lanes, state=None):
    """A loader for each rank. For `OF_SAMPLES`, a step has `GLOBAL_BATCH` samples."""
    ranks, workers = layout

    def pipe(shard):
        if name in OF_BATCHES:
            return OF_BATCHES[name](data, shard)
        return OF_SAMPLES[name](data, shard).batch(GLOBAL_BATCH // ranks)

    return loaders(pipe, ranks, state, lanes=lanes, num_workers=workers, worker_type="thread")


def steps_of(loaders, count=None):
    """The ranks' batches, step by step. All ranks must make equally many steps."""
    return list(map(list, zip(*(islice(loader, count) for loader in loaders), strict=True)))


def saved(loaders):
    first, *others = (json.loads(json.dumps(loader.state_dict())) for loader in loaders)
    assert all(state == first for state in others)
    return first


@settings(max_examples=25)
@given(
    name=st.sampled_from([*OF_SAMPLES, *OF_BATCHES]),
    source=st.sampled_from(["parts", "parquet", "counted files"]),
    lanes=st.integers(1, 12),
    legs=st.lists(st.tuples(layouts, st.integers(0, 3)), max_size=2),
    last=layouts,
)
def test_any_layouts_in_turn_give_the_batches_of_one_process(
    sources, name, source, lanes, legs, last
):
    data, state, steps = sources[source], None, []
    wanted = steps_of(team(name, data, (1, 0), lanes))
    for layout, count in legs:
        running = team(name, data, layout, lanes, state)
        steps += steps_of(running, min(count, len(running[0]) - len(steps) - 2))
        state = saved(running)
    running = team(name, data, last, lanes, state)
    lengths = set(map(len, running))
    steps += steps_of(running)
    assert lengths == {len(steps)}
    assert sorted(flat(steps)) == list(range(TOTAL))
    if name in OF_BATCHES:
        batches = [batch for step in steps[:-3] for batch in step][: len(wanted) - lanes - 12]
        assert batches == [batch for [batch] in wanted[: len(batches)]]
    else:
        assert [sorted(flat(step)) for step in steps[:-2]] == [
            sorted(flat(step)) for step in wanted[:-2]
        ]


@pytest.mark.parametrize("name", OF_BATCHES)
def test_a_resume_among_the_batches_that_were_split_gives_each_sample_once(name):
    for left in (1, 2, 3):
        first = team(name, parts(), (6, 0), lanes=4)
        seen = steps_of(first, len(first[0]) - left)
        same = team(name, parts(), (6, 0), 4, state := saved(first))
        assert seen + steps_of(same) == steps_of(team(name, parts(), (6, 0), lanes=4))
        rest = steps_of(team(name, parts(), (2, 0), 4, state))
        assert sorted(flat(seen + rest)) == list(range(TOTAL))


def test_lanes_that_end_on_one_sample_each_still_give_equal_steps():
    def pipe(shard):
        return shard(sp.source(range(16 * 4 + 16))).batch(1).batch(4)

    assert sorted(flat(steps_of(loaders(pipe, 3, lanes=16)))) == list(range(80))


@pytest.mark.parametrize("name", ["py1b", "local_shuffle", "buckets"])
@pytest.mark.parametrize(("before", "after"), [(4, 6), (4, None), (None, 4)])
def test_other_lanes_take_effect_with_the_next_epoch(name, before, after):
    def new(lanes, state=None):
        return team(name, parts(), (3, 2), lanes, state)

    seen = steps_of(first := new(before), 2)
    resumed, fresh = new(after, saved(first)), new(after)
    assert seen + steps_of(resumed) == steps_of(new(before))
    for loader in fresh:
        loader.set_epoch(1)
    assert steps_of(resumed) == steps_of(fresh)


def test_an_endless_pipe_keeps_its_lanes_and_says_so():
    def pipe(shard):
        return shard(parts().shuffle(algo="py1s").cycle())

    wanted = steps_of(loaders(pipe, 1, lanes=4), 400)
    seen = steps_of(first := loaders(pipe, 3, lanes=4), 50)
    with pytest.warns(sp.ShardpipesWarning, match="lanes=6 has no effect.* 4 lanes"):
        resumed = loaders(pipe, 2, saved(first), lanes=6)
    assert flat(seen + steps_of(resumed, 125)) == flat(wanted)


def test_a_pipe_whose_order_is_the_same_on_any_layout_keeps_that_order():
    def pipe(shard):
        return shard(sp.source(range(50)).shuffle()).batch(4)

    assert steps_of(loaders(pipe, 2, lanes=6)) == steps_of(loaders(pipe, 2))


def test_a_run_that_began_in_format_2_keeps_its_orders():
    def pipe(shard):
        return shard(sp.source(range(24), part_sizes=[4] * 6).shuffle(algo="py1s")).batch(2)

    # The second release saved this with lanes=3, and went on as below.
    state = {
        "format": 2,
        "seed": 0,
        "distribution": "shard",
        "data": "24 samples #0abafdb096abeebc holding #8890e9e605e0d4c9",
        "pipe": "source.shuffle(algo=py1s).sharding_filter",
        "epoch": 0,
        "position": 8,
        "steps": 2,
        "ranks": 2,
        "lanes": '{"ranks":2,"workers":1,"batch":2,"checksum":"a470d26c8e6babdd"}',
    }
    resumed = loaders(pipe, 2, state, lanes=3)
    assert [flat(list(loader)) for loader in resumed] == [
        [14, 15, 13, 12, 21, 20, 23, 22],
        [10, 8, 9, 11, 18, 19, 16, 17],
    ]
    again = loaders(pipe, 2, saved(resumed), lanes=3)
    assert [flat(list(loader)) for loader in again] == [
        [14, 12, 13, 15, 19, 16, 17, 18, 7, 6, 5, 4],
        [1, 2, 3, 0, 8, 9, 11, 10, 21, 23, 22, 20],
    ]


@pytest.mark.parametrize("name", ["default shuffle", "buckets"])
def test_seeking_finds_the_same_batches(name):
    def new():
        return team(name, parts(), (3, 0), lanes=4)[1]

    batches, loader = list(new()), new()
    assert [loader.batch_at(step) for step in range(len(batches))] == batches
    loader.skip(5)
    (resumed := new()).load_state_dict(loader.state_dict())
    assert (resumed.batch_at(2), list(resumed)) == (batches[2], batches[5:])


def test_real_ranks_may_have_different_numbers_of_workers(sources):
    pipe = sources["parquet"].shuffle().sharding_filter()

    def body(rank):
        return list(sp.DataLoader(pipe, 6, num_workers=2 * rank, collate_fn=list, lanes=4))

    steps = steps_of(run_ranks(2, body))
    wanted = steps_of(team("default shuffle", sources["parquet"], (1, 0), lanes=4))
    assert [sorted(flat(step)) for step in steps] == [sorted(flat(step)) for step in wanted]


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_rank_reads_little_more_than_its_share(tmp_path, ranks):
    files = shards(tmp_path, [20] * 40, "jsonl", "counted").shuffle().sharding_filter().batch(4)
    report = sp.audit(files, world_size=ranks, num_workers=0, lanes=4, epochs=1)
    assert set(report.parts_opened.values()) == {40 // ranks}
    assert max(report.read_amplification.values()) < 1.1


@pytest.mark.parametrize("name", ["py1b", *OF_BATCHES])
@pytest.mark.parametrize("layout", [(2, 2), (3, 2)])
def test_the_audit_agrees_with_the_loaders(name, layout):
    (ranks, workers), running = layout, team(name, parts(), layout, lanes=4)
    report = sp.audit(running[0].dataset, world_size=ranks, num_workers=workers, lanes=4, epochs=1)
    assert (report.lost, report.duplicated) == (0, 0)
    audited = [[sorted(step) for step in steps] for steps in report._positions]
    assert audited == [[sorted(flat(batch)) for batch in loader] for loader in running]
