"""The stages with one input."""

import gc
import subprocess
import sys
import threading
import time
import warnings
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data.datapipes.iter import IterableWrapper as TorchWrapper

import shardpipes as sp
from example_pipes import STAGES, Windows, draw, numbers, prebuilt
from file_helpers import shards
from helpers import consumer, flat, simulate
from shardpipes.testing import assert_resumable

BY_LENGTH = partial(sorted, key=len)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_resumes(stage, stream):
    def make():
        pipe = numbers(46, stream).shuffle(seed=0).sharding_filter(rank=1, world_size=2)
        return STAGES[stage](pipe)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*uneven")
        assert_resumable(make, max_steps=50)


@pytest.mark.parametrize("stage", ["prefetch", "bucketbatch", "pack"])
def test_stages_resume_in_workers(stage):
    assert_resumable(lambda: STAGES[stage](prebuilt(14)), num_workers=2)


ROWS = [(n, n % 3, str(n)) for n in range(20)]


@pytest.mark.parametrize(
    "chain",
    [
        lambda pipe: pipe.map(str, 0),
        lambda pipe: pipe.map(lambda a, b: a + b, [1, 0]),
        lambda pipe: pipe.map(lambda a, b: a + b, (0, 1), -1),
        lambda pipe: pipe.map(len, 2, 0),
        lambda pipe: pipe.map(list).map(str, 1),
        lambda pipe: pipe.map(lambda r: {"a": r[0], "b": r[1]}).map(max, ["b", "a"]),
        lambda pipe: pipe.map(lambda r: {"a": r[0]}).map(str, "a", "b"),
        lambda pipe: pipe.filter(lambda x: x > 0, 1),
        lambda pipe: pipe.batch(3, drop_last=True).batch(2).unbatch(unbatch_level=-1),
        lambda pipe: pipe.batch(3).batch(2).unbatch(),
        lambda pipe: pipe.concat(pipe.map(str)),
        lambda pipe: pipe.groupby(lambda r: r[1], keep_key=True),
        lambda pipe: pipe.groupby(lambda r: r[1], group_size=3),
        lambda pipe: pipe.groupby(lambda r: r[1], buffer_size=5),
        lambda pipe: pipe.groupby(
            lambda r: r[0] // 3 % 4, buffer_size=4, group_size=3, drop_remaining=True
        ),
        lambda pipe: pipe.demux(2, lambda r: [0, 1, None][r[1]], drop_none=True)[1],
        lambda pipe: (lambda a, b: a.zip(b.map(str)))(*pipe.fork(2)),
        lambda pipe: (lambda a, b: a.mux(b.filter(lambda r: r[1] > 0)))(*pipe.fork(2)),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_torchs_own_stages_agree(chain):
    def plain(item):
        return list(map(plain, item)) if isinstance(item, list) else item

    expected = [plain(item) for item in chain(TorchWrapper(ROWS))]
    assert list(chain(sp.source(ROWS))) == list(chain(sp.source(lambda: ROWS))) == expected


def test_map_leaves_the_sources_rows_unchanged():
    pipe = sp.source([{"a": 1}]).map(lambda a: a + 1, "a")
    assert list(pipe) == list(pipe) == [{"a": 2}]


@pytest.mark.parametrize("threads", [0, 2])
def test_map_can_skip_and_says_what(threads):
    pipe = numbers(4).map(lambda x: 6 // x, num_threads=threads, on_error="skip")
    with pytest.warns(UserWarning, match="skipped.*ZeroDivisionError"):
        assert list(pipe) == [6, 3, 2]


def our_threads():
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == "shardpipes":
            thread.join(2)
    return [thread for thread in threading.enumerate() if thread.name == "shardpipes"]


def test_threads_really_run_side_by_side_and_keep_the_order():
    barrier = threading.Barrier(3, timeout=10)
    assert list(numbers(30).map(lambda x: (barrier.wait(), x)[1], num_threads=3)) == list(range(30))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "chain",
    [lambda pipe, fn: pipe.map(fn, num_threads=2), lambda pipe, fn: pipe.map(fn).prefetch(4)],
)
def test_threads_bound_their_lead_pass_on_errors_and_stop(chain, stream):
    made = []
    items = iter(chain(numbers(10**5, stream), made.append))
    next(items)
    time.sleep(0.05)
    assert 1 < len(made) <= 5
    del items
    assert not our_threads()
    got = []
    with pytest.raises(ZeroDivisionError):
        got.extend(chain(numbers(9, stream), lambda x: 1 // (5 - x)))
    assert len(got) == 5
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(chain(numbers(9, stream), lambda x: next(iter(()))))


def test_a_stuck_thread_does_not_keep_the_process_alive():
    script = (
        "import time, shardpipes as sp\n"
        "slow = sp.source(range(9)).map(lambda x: time.sleep(1000 * x), num_threads=2)\n"
        "items = iter(slow.prefetch(2))\n"
        "next(items)\n"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=100).returncode == 0


@pytest.mark.parametrize(
    "chain",
    [
        lambda pipe, fn: pipe.flatmap(fn),
        lambda pipe, fn: pipe.map_batches(fn, 2),
        lambda pipe, fn: pipe.random_map(fn),
        lambda pipe, fn: pipe.groupby(fn),
        lambda pipe, fn: pipe.bucketbatch(2, sort_key=fn),
        lambda pipe, fn: pipe.max_token_bucketize(5, fn),
        lambda pipe, fn: pipe.apply(fn),
    ],
)
def test_stop_iteration_in_any_function_is_an_error(chain):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(chain(prebuilt(5), lambda *_: next(iter(()))).map(str))


@pytest.mark.parametrize("source", ["memory", "stream", "indexed", "uncounted"])
def test_augmentation_is_the_same_on_any_layout_and_new_in_each_epoch_and_lap(tmp_path, source):
    in_memory = source in ("memory", "stream")
    base = (
        numbers(64, source == "stream") if in_memory else shards(tmp_path, [16] * 4, "txt", source)
    )
    pipe = base.shuffle().sharding_filter().random_map(draw)
    epochs = [sorted(flat(simulate(pipe, 2, 2, epoch))) for epoch in range(2)]
    assert len({value for epoch in epochs for _, value in epoch}) == 128
    assert epochs[0] == sorted(flat(simulate(pipe, 3, 1)))
    assert epochs[0] == sorted(base.random_map(draw))
    for laps in (pipe.cycle(2), base.cycle(2).random_map(draw)):
        assert len({value for _, value in laps}) == 128


@pytest.mark.parametrize("stream", [False, True])
def test_header_and_enumerate_count_over_all_consumers(stream):
    pipe = prebuilt(50, stream)
    assert sorted(flat(simulate(pipe.header(10), 3, 2))) == sorted(consumer(pipe)[:10])
    assert sorted(flat(simulate(pipe.enumerate(), 3, 2))) == list(enumerate(consumer(pipe)))


def test_header_after_the_shard_takes_the_first_records_of_files(tmp_path):
    pipe = (
        shards(tmp_path, [10] * 4, "parquet")
        .sharding_filter()
        .header(13)
        .map(lambda row: row["id"])
    )
    assert sorted(flat(simulate(pipe, 2, 2))) == list(range(13))


@pytest.mark.parametrize("stream", [False, True])
def test_cycle_shuffles_each_lap(stream):
    items = list(islice(prebuilt(10, stream).cycle(), 30))
    laps = [items[:10], items[10:20], items[20:]]
    assert all(sorted(lap) == list(range(10)) for lap in laps)
    assert len(set(map(tuple, laps))) == 3
    assert sorted(flat(simulate(prebuilt(7, stream).cycle(3), 2, 2))) == sorted([*range(7)] * 3)
    assert list(numbers(0, stream).cycle()) == list(numbers(3, stream).cycle(0)) == []


def test_later_laps_keep_each_consumer_to_its_own_parts():
    pipe = sp.source(range(1003), part_sizes=[59] * 17).shuffle(algo="py1s").sharding_filter()
    third_lap = flat(consumer(pipe.cycle(3).batch(8), 1, 2, 1, 2))[-230:]
    assert len({sample // 59 for sample in third_lap}) <= 6


@pytest.mark.parametrize("source", ["memory", "stream", "uncounted"])
@pytest.mark.parametrize("after_shard", [False, True])
def test_the_cache_makes_each_sample_once_and_epochs_still_differ(tmp_path, source, after_shard):
    made = []
    base = (
        shards(tmp_path, [10, 10], "txt", source)
        if source == "uncounted"
        else numbers(20, source == "stream")
    )
    pipe = base.map(lambda x: made.append(x) or int(x))
    if after_shard:
        pipe = pipe.shuffle().sharding_filter().in_memory_cache()
    else:
        pipe = pipe.in_memory_cache().shuffle().sharding_filter()
    next(iter(pipe))
    made.clear()
    first = list(pipe)
    made.clear()
    second = list(pipe)
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert not made


@given(
    st.integers(0, 400),
    st.lists(st.sampled_from([0, 0.1, 1, 3]), min_size=1, max_size=5).filter(any),
)
def test_random_split_is_an_exact_partition_in_source_order(size, weights):
    sizes = [size // 3, 0, size - size // 3]
    parts = sp.source(range(size), part_sizes=sizes).random_split(weights, seed=1)
    subsets = [list(part) for part in parts]
    assert sorted(flat(subsets)) == list(range(size))
    for part, subset, weight in zip(parts, subsets, weights, strict=True):
        assert subset == sorted(subset)
        assert abs(len(part) - size * weight / sum(weights)) <= 1
        by_part = [sample >= sizes[0] for sample in part.shuffle(algo="py1s")]
        assert by_part in (sorted(by_part), sorted(by_part, reverse=True))
        assert len(by_part) == len(subset)


@pytest.mark.parametrize("stream", [False, True])
def test_random_split_is_stable_after_the_shard(stream):
    train, test = prebuilt(200, stream).map(int).random_split({"train": 0.8, "test": 0.2}, seed=3)
    members = list(numbers(200, stream).random_split([0.8, 0.2], seed=3)[1])
    assert members != list(numbers(200, stream).random_split([0.8, 0.2], seed=4)[1])
    for epoch, ranks in enumerate((1, 2, 3)):
        assert sorted(flat(simulate(test, ranks, 2, epoch))) == members
        assert sorted(flat(simulate(train, ranks, 2, epoch)) + members) == list(range(200))
    assert stream or len(test) == 40


def test_pinned_split_and_a_vast_one():
    assert list(numbers(70).random_split([9, 1], seed=7)[1]) == [6, 11, 27, 40, 56, 61, 63]
    part = numbers(10**12).random_split([3, 1], seed=0)[1]
    assert len(set(islice(part.shuffle(), 100))) == 100
    assert len(part) == 25 * 10**10


def test_random_split_after_batches_is_refused():
    with pytest.raises(sp.PipeOrderError, match="before batch"):
        prebuilt(20).batch(2).random_split([1, 1], 0)


def test_the_one_shuffle_that_may_follow_the_shard():
    pipe = prebuilt(6).flatmap(lambda x: [x, x + 10]).shuffle()
    assert sorted(flat(simulate(pipe, 2, 2))) == [*range(6), *range(10, 16)]
    for before in (numbers(6).sharding_filter(), prebuilt(6).set_shuffle(False)):
        with pytest.raises(sp.PipeOrderError):
            before.flatmap(range).shuffle()


@pytest.mark.parametrize("mode", ["indexed", "counted", "uncounted"])
def test_packing_before_the_shuffle_does_not_make_everyone_read_everything(tmp_path, mode):
    tokenised = []
    documents = shards(tmp_path, [10] * 8, "txt", mode).map(
        lambda x: tokenised.append(x) or [int(x)] * 3
    )
    pipe = documents.pack(7).shuffle().sharding_filter()
    assert sorted(flat(simulate(pipe, 2, 2))) == sorted([*range(80)] * 3)
    assert len(tokenised) == 80
    assert set(flat(consumer(pipe, 0, 4))) != set(flat(consumer(pipe, 0, 4, epoch=1)))


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_pack_carries_over(kind):
    tokens = iter(range(21))
    documents = sp.source([kind(list(islice(tokens, size))) for size in (3, 3, 5, 2, 7, 1)])
    packs = list(documents.pack(8))
    assert [list(map(int, pack)) for pack in packs] == [
        [*range(8)],
        [*range(8, 16)],
        [*range(16, 21)],
    ]
    assert all(type(pack) is type(kind([0])) for pack in packs)
    assert len(list(documents.pack(8, drop_last=True))) == 2
    assert_resumable(lambda: documents.pack(8))
    with pytest.raises(TypeError, match="not a str"):
        list(sp.source(["text"]).pack(2))


def test_the_token_budget_counts_padding():
    items = ["x" * length for length in (100, 10, 10, 10, 100)]
    batches = list(sp.source(items).max_token_bucketize(150))
    assert sorted(flat(batches)) == sorted(items)
    assert all(len(batch) * max(map(len, batch)) <= 150 for batch in batches)
    with pytest.raises(ValueError, match=r"'yyy.*length 151.*max_len="):
        list(sp.source([*items, "y" * 151]).max_token_bucketize(150))
    assert list(sp.source([*items, "y" * 151]).max_token_bucketize(150, max_len=150)) == batches


def test_the_token_budget_may_be_in_seconds_and_its_batches_shuffled():
    clips = sp.source([n % 50 / 8 + 0.25 for n in range(200)])
    options = {"len_fn": float, "min_len": 0.3, "max_len": 6.2, "buffer_size": 100}
    plain = list(clips.max_token_bucketize(12.5, **options))
    assert sorted(flat(plain)) == sorted(clip for clip in clips if 0.3 <= clip <= 6.2)
    assert max(len(batch) * max(batch) for batch in plain) == 12.5
    mixed = clips.max_token_bucketize(12.5, **options, shuffle=True)
    first, second, half = list(mixed), list(mixed), len(plain) // 2
    assert sorted(first) == sorted(second) == sorted(plain)
    assert len({repr(one[:half]) for one in (plain, first, first[half:], second)}) == 4
    assert [one[-1] for one in first[:4]] == [6.0, 4.125, 5.875, 2.75]  # a format
    for budget in (0, -1.5, float("nan"), "9"):
        with pytest.raises((ValueError, TypeError), match="max_token_count must be"):
            clips.max_token_bucketize(budget)
    with pytest.raises(ValueError, match="'nan' a NaN length"):
        list(sp.source(["1", "nan"]).max_token_bucketize(2, float))


@given(st.integers(4, 120), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_bucketbatch_covers_in_equal_steps(size, ranks, workers, stream):
    by_rank = simulate(
        prebuilt(size, stream).bucketbatch(3, batch_num=4, sort_key=sorted), ranks, workers
    )
    assert sorted(flat(by_rank)) == list(range(size))
    assert stream or len(set(map(len, by_rank))) == 1


def test_bucketbatch_puts_like_with_like():
    words = prebuilt(200).map(lambda x: "x" * (x // 10))
    batches = words.bucketbatch(10, sort_key=BY_LENGTH)
    assert len(batches) == 20
    assert all(len(set(batch)) == 1 for batch in batches)
    with pytest.raises(ValueError, match="partial"):
        list(words.bucketbatch(10, sort_key=len))


def test_pad_collate():
    rows = [
        {"ids": [], "frames": np.ones((1, 2)), "label": 3, "words": ["a"], "name": "x"},
        {"ids": [5, 6], "frames": np.ones((3, 2)), "label": 4, "words": ["b", "c"], "name": "y"},
    ]
    batch = sp.pad_collate(rows, padding_value=-1)
    assert (batch["ids"].tolist(), batch["ids"].dtype) == ([[-1, -1], [5, 6]], torch.int64)
    assert batch["frames"].sum(dim=(1, 2)).tolist() == [-2, 6]
    assert (batch["label"].tolist(), batch["words"], batch["name"]) == (
        [3, 4],
        [["a"], ["b", "c"]],
        ["x", "y"],
    )


def test_rows2columnar():
    assert list(sp.source([{"a": 1}, {"a": 2}]).batch(2).rows2columnar()) == [{"a": [1, 2]}]


def test_a_resumable_stage_is_not_replayed():
    made = []
    pipe = numbers(100).map(lambda x: made.append(x) or x).apply(Windows())
    first, second = (sp.DataLoader(pipe, None, collate_fn=tuple) for _ in range(2))
    list(islice(first, 98))
    second.load_state_dict(first.state_dict())
    made.clear()
    assert (list(second), made) == ([(96, 97, 98), (97, 98, 99)], [98, 99])


@pytest.mark.parametrize(
    "stage", ["unbatch", "enumerate", "bucketbatch", "pack", "map_batches", "apply"]
)
def test_what_changes_with_the_order_is_never_served_from_a_cache(stage):
    with pytest.raises(sp.PipeOrderError, match="in_memory_cache before"):
        STAGES[stage](prebuilt(20, stream=True)).map(str).in_memory_cache()


def test_cached_packs_of_files_can_be_shuffled(tmp_path):
    packs = shards(tmp_path, [9, 9], "txt").map(lambda x: [int(x)] * 2).pack(3)
    pipe = packs.in_memory_cache().shuffle()
    assert sorted(pipe) == sorted(pipe) == sorted(packs)


@given(st.integers(0, 30), st.integers(0, 35), st.booleans(), st.integers(1, 3))
def test_take_and_skip_divide_an_epoch_on_any_layout(size, n, stream, ranks):
    assert list(numbers(size, stream).skip(n)) == list(range(n, size))
    pipe = prebuilt(size, stream)
    taken, rest = (
        flat(simulate(part, ranks, 2)) for part in (pipe.take(n), pipe.skip(n, varying=True))
    )
    assert (len(taken), sorted(taken + rest)) == (min(n, size), list(range(size)))


def test_skip_reads_nothing_that_it_leaves_out():
    read = []
    assert len(list(numbers(10).map(read.append).skip(7).cycle().skip(2).take(1))) == 1
    assert read == [9]
