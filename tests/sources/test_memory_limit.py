"""`memory_limit` bounds what a consumer holds, and changes no order."""

import gc
import gzip
import os
import tracemalloc
from itertools import islice

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipes as sp
from file_helpers import shards
from helpers import consumer, run_ranks
from shardpipes import settings
from shardpipes.formats import arrow_block
from shardpipes.sources.files import forward, requests

MiB = 1 << 20


@pytest.mark.parametrize("algo", ["py1b", "py1e"])
@pytest.mark.parametrize(
    ("kind", "mode"), [("csv", "uncounted"), ("tar", "counted"), ("parquet", "counted")]
)
def test_the_order_is_the_same_with_no_memory_at_all(tmp_path, monkeypatch, kind, mode, algo):
    pipe = shards(tmp_path, [90, 0, 3, 61], kind, mode).shuffle(algo=algo, block_size=40)
    pipes = pipe.sharding_filter(), pipe.sharding_filter().batch(7).collate().map(str)
    wanted = [consumer(one, 1, 2) for one in pipes]
    sp.configure(memory_limit=0)
    monkeypatch.setattr(arrow_block, "_MOST_BYTES_AT_ONCE", 0)
    assert [consumer(one, 1, 2) for one in pipes] == wanted


@pytest.mark.exhaustive
@pytest.mark.parametrize("lanes", [None, 4])
def test_all_inputs_and_lanes_have_one_budget(tmp_path, lanes):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress((b"x" * 4000 + b"\n") * 4000, 1))
    inputs = [sp.read_lines(tmp_path).shuffle(block_size=4000) for _ in range(6)]
    loader = sp.DataLoader(sp.mix(inputs, [1] * 6).sharding_filter().map(len), 50, lanes=lanes)
    sp.configure(memory_limit=8 * MiB)
    tracemalloc.start()
    try:
        assert len(list(islice(loader, 8))) == 8
        assert tracemalloc.get_traced_memory()[1] < 24 * MiB  # of 96
    finally:
        tracemalloc.stop()


def arrow_peak(items):
    """The number of items, and the most bytes that Arrow had at once, in a process of their own."""

    def body(rank):
        before, peak = pa.total_allocated_bytes(), 0
        for count, _ in enumerate(items(), 1):  # noqa: B007
            peak = max(peak, pa.total_allocated_bytes() - before)
        return count, peak

    return run_ranks(1, body)[0]


def test_parquet_that_grows_as_it_is_decoded_stays_within_the_limit(tmp_path):
    for number in range(10):
        pq.write_table(
            pa.table({"text": [str(number) * 20_000] * 1000}), tmp_path / f"{number}.parquet"
        )
    sp.configure(memory_limit=16 * MiB)
    count, peak = arrow_peak(lambda: sp.read_parquet(tmp_path).shuffle())
    assert count == 10_000
    assert peak < 48 * MiB  # of 190


def test_after_a_resize_a_consumer_keeps_only_its_own_rows(tmp_path):
    for number in range(8):
        table = pa.table({"noise": [os.urandom(4000) for _ in range(1000)]})
        pq.write_table(table, tmp_path / f"{number}.parquet", row_group_size=100)

    def loader(ranks):
        pipe = sp.read_parquet(tmp_path).shuffle().sharding_filter(rank=0, world_size=ranks)
        return sp.DataLoader(pipe.map(len), 10)

    next(iter(before := loader(8)))
    (after := loader(7)).load_state_dict(before.state_dict())
    count, peak = arrow_peak(lambda: after)
    assert count == len(after) - 1
    assert peak < 20 * MiB  # of 31


def test_spilled_records_leave_nothing_behind(tmp_path):
    sp.configure(memory_limit=0)
    process, items = psutil.Process(), iter(shards(tmp_path, [50], "txt", "uncounted").shuffle())
    gc.collect()
    before = process.num_fds()
    next(items)
    assert (process.num_fds(), os.listdir(os.environ["SHARDPIPES_CACHE"])) == (before + 1, [])
    assert (len(list(items)), process.num_fds()) == (49, before)


def test_a_cache_that_cannot_take_the_rest_is_named(tmp_path, monkeypatch):
    pipe = shards(tmp_path, [50], "txt", "uncounted")
    sp.configure(memory_limit=0)
    monkeypatch.setenv("SHARDPIPES_CACHE", os.devnull)
    with pytest.raises(OSError, match=r"memory_limit=0.*SHARDPIPES_CACHE"):
        list(pipe)


def current_settings(_):
    return vars(settings.current)


def test_naming_one_setting_leaves_the_others_and_spawned_workers_get_them():
    sp.configure(dataset_distribution="shard")
    sp.configure(memory_limit=5)
    sp.configure(retry_seconds=0.5)
    pipe = sp.source([0]).map(current_settings)
    assert list(sp.DataLoader(pipe, None, num_workers=1, multiprocessing_context="spawn")) == [
        {"dataset_distribution": "shard", "memory_limit": 5, "retry_seconds": 0.5}
    ]
    sp.configure()
    assert (settings.current.dataset_distribution, settings.current.memory_limit) == (None, 5)
    with pytest.raises(TypeError, match="in bytes"):
        sp.configure(memory_limit="1GB")
    with pytest.raises(ValueError, match="retry_seconds"):
        sp.configure(retry_seconds=-1)


def test_a_large_dictionary_is_not_carried_by_every_piece(tmp_path):
    words = pa.array([f"{n:0200}" for n in range(30_000)]).dictionary_encode()
    lists = pa.ListArray.from_arrays(pa.array(range(30_001), pa.int32()), words)
    table = pa.table({"word": words, "inner": pa.StructArray.from_arrays([lists], ["words"])})
    pq.write_table(table, tmp_path / "a.parquet")
    count, peak = arrow_peak(lambda: sp.read_parquet(tmp_path).shuffle())
    assert (count, list(sp.read_parquet(tmp_path))) == (30_000, table.to_pylist())
    assert peak < 64 * MiB


def test_the_last_blocks_of_many_row_groups_are_not_all_kept(tmp_path, monkeypatch):
    table = pa.table({"text": [f"{n:04}" * 1000 for n in range(10)] * 25})
    for number in range(24):  # of 1 MB each, though their footers say 40 KB
        pq.write_table(table, tmp_path / f"{number:02}.parquet")
    monkeypatch.setattr(forward, "_UNCOUNTED_BYTES", 2 * MiB)
    monkeypatch.setattr(requests, "_SLAB_BYTES", MiB)
    sp.configure(memory_limit=0)
    before, used, of = pa.total_allocated_bytes(), [], arrow_block.Table.of

    def measured(table):
        used.append(pa.total_allocated_bytes() - before)
        return of(table)

    monkeypatch.setattr(arrow_block.Table, "of", measured)
    next(iter(sp.read_parquet(tmp_path).shuffle()))
    assert max(used[:48]) < 8 * MiB


@pytest.mark.parametrize(
    ("read", "start", "rest"),
    [(sp.read_jsonl, b'"', b"xx"), (sp.read_csv, b"", b"xx"), (sp.read_csv, b'a,b\n1,"', b"x\n")],
)
def test_refusing_a_long_record_takes_little_more_than_the_limit(tmp_path, read, start, rest):
    (path := tmp_path / "a").write_bytes(start + rest.rjust(16, b"x") * (2 * MiB))
    tracemalloc.start()
    try:
        with pytest.raises(sp.DataError, match="longer than max_record_bytes"):
            list(read(path, max_record_bytes=24 * MiB))
        assert tracemalloc.get_traced_memory()[1] < 36 * MiB
    finally:
        tracemalloc.stop()
