"""Endless pipes don't end, and start at once."""

from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipes as sp
from example_pipes import numbers
from file_helpers import shards
from helpers import consumer, opened
from shardpipes.sources.files.parquet import Parquet


@pytest.mark.parametrize("workers", [1, 2])
def test_a_rank_with_an_empty_share_is_an_error(tmp_path, workers):
    kept = shards(tmp_path, [9, 9], "txt", "uncounted").map(int).filter(lambda x: x >= 9)
    for pipe in (kept.cycle().sharding_filter(by="file"), kept.sharding_filter(by="file").cycle()):
        assert len(list(islice(opened(pipe, 0, 2, 0, workers), 100))) == 100
        with pytest.raises(sp.DataError, match="rank 1 of 2 has an empty share of read_lines"):
            consumer(pipe, 1, 2, 0, workers)
    mended = kept.cycle().sharding_filter(by="sample")
    assert len(list(islice(opened(mended, 1, 2, 0, workers), 100))) == 100


def test_a_worker_with_an_empty_share_only_warns():
    with pytest.warns(sp.ShardpipesWarning, match="worker 1 of rank 1 has an empty share"):
        assert consumer(numbers(3, True).sharding_filter().cycle(), 1, 2, 1, 2) == []


def test_a_share_that_is_often_empty_by_chance_goes_on():
    pipe = numbers(8).shuffle().sharding_filter().filter(lambda x: x == 3).cycle()
    assert list(islice(opened(pipe, 5, 8), 200)) == [3] * 200


def test_batches_of_an_endless_nothing_are_not_empty_lists():
    assert list(islice(numbers(0).cycle().batch(2), 3)) == []


@pytest.mark.parametrize("ranks", [1, 64])
def test_the_first_batch_of_a_small_cycle_opens_few_laps(tmp_path, monkeypatch, ranks):
    pq.write_table(pa.table({"id": range(1000)}), tmp_path / "a.parquet")
    pipe = sp.read_parquet(tmp_path).shuffle().sharding_filter(rank=0, world_size=ranks).cycle()
    laps, open_view = set(), Parquet.open_view
    monkeypatch.setattr(
        Parquet, "open_view", lambda self, run: laps.add(run.seeds.lap) or open_view(self, run)
    )
    assert len(next(iter(pipe.batch(32)))) == 32
    assert len(laps) <= 3


@pytest.mark.filterwarnings("ignore:shardpipes. worker")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_leaves_its_rank_nothing_is_an_error(workers):
    pipe = sp.source(list, presharded="all").cycle().sharding_filter(rank=1, world_size=2)
    with pytest.raises(sp.DataError, match="rank 1 of 2 has an empty share"):
        list(sp.DataLoader(pipe, num_workers=workers))


def test_a_users_stage_may_end_an_endless_pipe():
    pipe = numbers(9).sharding_filter(rank=0, world_size=2).cycle().apply(lambda it: islice(it, 10))
    assert len(list(sp.DataLoader(pipe, 2))) == 5
    assert "No rank waits: no, apply may end it" in pipe.explain()
