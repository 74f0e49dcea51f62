"""The warning about slow stages before the shard. The tests move the clock themselves."""

from itertools import islice

import pytest

import shardpipes as sp
from example_pipes import numbers
from shardpipes.testing import assert_resumable

RANK = {"rank": 3, "world_size": 8}


@pytest.fixture
def spend(monkeypatch):
    """A function that lets some seconds pass."""
    spent = []
    monkeypatch.setattr("shardpipes.stages.repeated_work.perf_counter", lambda: sum(spent))
    return spent.append


def decoder(spend, seconds):
    def decode(video):
        spend(seconds(video))
        return [(video, frame) for frame in range(4)]

    return decode


def test_expanding_paths_before_the_shard_warns_at_once_and_the_better_chain_divides_them(tmp_path):
    videos, decoded = [tmp_path / f"{number}.mp4" for number in range(16)], []
    for video in videos:
        video.write_bytes(b"frames")

    def decode(video):
        decoded.append(video)
        return video.read_bytes()

    with pytest.warns(
        sp.ShardpipesWarning, match=r"source\(...\).sharding_filter\(...\).flatmap\("
    ):
        list(sp.source(videos).flatmap(decode).sharding_filter(**RANK))
    list(sp.source(videos).sharding_filter(**RANK).flatmap(decode))
    assert decoded == videos + videos[3::8]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("chain", "better"),
    [
        (lambda pipe, fn: pipe.flatmap(fn), "sp.source(...).sharding_filter(...).flatmap(...)"),
        (lambda pipe, fn: pipe.apply(lambda items: map(fn, items)), ".sharding_filter(...).apply("),
        (lambda pipe, fn: pipe.filter(fn), "sp.source(...).sharding_filter(...).filter("),
        (
            lambda pipe, fn: pipe.flatmap(fn).shuffle(buffer_size=2),
            ".flatmap(...).local_shuffle(2)",
        ),
        (lambda pipe, fn: pipe.flatmap(fn).batch(2), ".sharding_filter(...).flatmap(...).batch("),
    ],
)
def test_slow_stages_warn_once_and_keep_their_items(chain, better, stream, spend):
    pipe = chain(numbers(16, stream), decoder(spend, lambda _: 0.5))
    with pytest.warns(sp.ShardpipesWarning, match="shard earlier") as caught:
        own = list(pipe.sharding_filter(**RANK))
    assert own == list(pipe)[3::8]
    [warning] = caught
    assert better in str(warning.message)


def test_fast_stages_a_slow_start_a_slow_stream_and_a_chosen_split_do_not_warn(spend):
    def slow_stream():
        for video in range(16):
            spend(1)
            yield video

    fast, slow = decoder(spend, lambda _: 0.001), decoder(spend, lambda _: 1)
    for pipe in (
        numbers(16).flatmap(fast).sharding_filter(**RANK),
        numbers(16)
        .flatmap(decoder(spend, lambda video: 60 * (video == 0)))
        .sharding_filter(**RANK),
        sp.source(slow_stream).flatmap(fast).sharding_filter(**RANK),
        numbers(16).flatmap(slow).sharding_filter(by="sample", **RANK),
    ):
        assert list(pipe) == [(video, 3) for video in range(0, 16, 2)]
    assert len(list(numbers(16).flatmap(slow).sharding_filter())) == 64


def test_items_and_states_go_on_after_the_timed_ones(monkeypatch):
    monkeypatch.setattr("shardpipes.stages.repeated_work._TIMED_ITEMS", 5)

    def make():
        return numbers(20, True).flatmap(lambda x: [x, x]).sharding_filter(rank=0, world_size=2)

    assert list(islice(make(), 99)) == list(range(20))
    assert_resumable(make)
