"""Ranges, files that are still arriving, and reading with no cache."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from storage_helpers import (
    SIZE,
    check,
    content,
    half_transferred,
    kill,
    read,
    settle,
    started,
    succeed,
)

import shardpipes as sp
from helpers import wait_until
from shardpipes import DataError
from shardpipes.storage import background, streams
from shardpipes.storage.cache import build_once, cache_root
from shardpipes.storage.files import ByteRange, File
from shardpipes.storage.paths import expand
from shardpipes.storage.store import Store


def test_48_ranges_take_one_connection_and_store_nothing(server):
    (file,) = expand(f"{server.url}/0.bin")
    data = content(0)
    for start in range(0, 48 * 20_000, 20_000):
        assert Store().fetch(file, start, start + 30_000) == data[start : start + 30_000]
    assert (server.count(), server.connections) == (48, 1)
    assert not list(cache_root().iterdir())


def test_ranges_from_threads_and_after_a_fork(server, files):
    def fetch_all():
        data, starts = content(0), range(0, SIZE, SIZE // 32)
        with ThreadPoolExecutor(16) as pool:
            parts = pool.map(lambda at: Store().fetch(files[0], at, at + SIZE // 32), starts)
        assert b"".join(parts) == data

    server.cut_off = 3
    fetch_all()
    children = [started(fetch_all) for _ in range(2)]
    fetch_all()
    succeed(*children)


@pytest.mark.parametrize("remote", [False, True])
def test_a_range_of_a_changed_file_is_an_error(folder, server, remote):
    (file,) = expand(f"{server.url if remote else folder}/0.bin")
    unversioned = File(file.url, file.size, "")
    assert Store().fetch(unversioned, 5, 9) == Store().fetch(file, 5, 9) == content(0)[5:9]
    assert Store().fetch(file, 5, 5) == b""
    with pytest.raises(DataError, match="has 1048576 bytes"):
        Store().fetch(file, 5, SIZE + 1)
    (folder / "0.bin").write_bytes(content(1))
    with pytest.raises(DataError, match="changed"):
        Store().fetch(file, 5, 9)
    os.truncate(folder / "0.bin", 100)
    for start in (5, 500):
        with pytest.raises(DataError, match="changed"):
            Store().fetch(unversioned, start, start + 4)


def test_without_ranges_the_file_is_taken_once(server, files):
    server.ranges = False
    with pytest.raises(DataError, match=r"ignores range requests.*cache_limit=0"):
        Store(cache_limit=0).fetch(files[0], 5, 9)
    with pytest.raises(DataError, match=r"ignores range requests.*cache_limit=0"):
        Store(cache_limit=0).open_ranges(files[0], [(5, SIZE // 2)]).read(100_000 + 5)
    server.reset()
    for start in range(5, 50_000, 5000):
        assert Store().fetch(files[0], start, start + 9) == content(0)[start : start + 9]
    assert server.count() == 2
    check(files[1], Store(cache_limit=SIZE))
    with pytest.warns(sp.ShardpipesWarning, match="increase cache_limit"):
        Store(cache_limit=SIZE).fetch(files[0], 5, 9)


@pytest.mark.parametrize("limit", [None, 0])
def test_parquet_transfers_only_the_spans_that_are_read(folder, server, limit):
    table = pq.read_table(write_table(folder / "a.parquet"))
    (file,), store = expand(f"{server.url}/a.parquet"), Store(cache_limit=limit)
    for _ in range(2):
        with store.open_ranges(file) as stream:
            group = pq.ParquetFile(stream).metadata.row_group(0)
        spans = [
            (column.data_page_offset, column.data_page_offset + column.total_compressed_size)
            for column in map(group.column, range(2))
        ]
        with store.open_ranges(file, spans) as stream:
            assert pq.ParquetFile(stream).read(["id"]) == table.select(["id"])
    assert server.count() == (2 if limit is None else 6)
    assert server.sent < SIZE // 3
    with store.open_ranges(file, spans) as stream:
        assert stream.read() == (folder / "a.parquet").read_bytes()


def write_table(path):
    noise = content(0)
    table = pa.table({"id": range(1024), "x": [noise[n << 10 : n + 1 << 10] for n in range(1024)]})
    pq.write_table(table, path, use_dictionary=False)
    return path


def test_pieces_are_fetched_ahead_many_at_a_time(server, files):
    pieces = [ByteRange(files[0], at, at + 1000) for at in range(1000, 21_000, 1000)]
    server.hold_at = 0
    Store().prefetch(pieces)
    wait_until(lambda: server.count() == background.THREADS)
    server.hold_at = None
    with Store().open_ranges(files[0], [piece[1:] for piece in pieces]) as stream:
        stream.seek(1000)
        assert stream.read(20_000) == content(0)[1000:21_000]
    settle()
    assert (server.count(), server.sent) == (20, 20_000)


@pytest.mark.parametrize("limit", [None, 0])
def test_the_first_bytes_come_before_the_last_have_arrived(server, files, limit):
    server.hold_at = SIZE // 2
    with Store(cache_limit=limit).open(files[0]) as stream:
        assert stream.read(1000) == content(0)[:1000]
        server.hold_at = None
        assert stream.read() == content(0)[1000:]
    assert server.count() == 1


@pytest.mark.parametrize("versioned", [True, False])
def test_a_follower_takes_over_from_a_killed_writer(server, files, versioned):
    file = files[0] if versioned else File(files[0].url, SIZE, "")
    server.hold_at = SIZE // 2
    writer = started(check, file)
    half_transferred()
    with Store().open(file) as stream:
        assert (stream.read(1000), server.count()) == (content(0)[:1000], 1)
        kill(writer)
        server.hold_at = None
        assert stream.read() == content(0)[1000:]
    assert (server.count(), "Range" in server.headers[-1]) == (2, versioned)


@pytest.mark.parametrize("limit", [None, 0])
def test_a_stream_goes_on_in_both_halves_of_a_fork(server, files, limit):
    def finish():
        assert stream.read() == content(0)[1000:]

    server.hold_at = SIZE // 2
    with Store(cache_limit=limit).open(files[0]) as stream:
        stream.read(1000)
        child = started(finish)
        server.hold_at = None
        finish()
    succeed(child)


def test_a_transfer_goes_on_after_its_reader_has_left(server, files):
    server.hold_at = SIZE // 2
    with Store().open(files[0]) as stream:
        stream.read(10)
    server.hold_at = None
    settle()
    check(files[0])
    assert server.count() == 1


@pytest.mark.parametrize("limit", [None, 0])
def test_a_far_seek_does_not_wait_for_what_lies_before(server, files, monkeypatch, limit):
    monkeypatch.setattr(streams, "_FAR_BYTES", SIZE // 4)
    monkeypatch.setattr(streams, "_STEP_BYTES", SIZE // 16)
    with Store(cache_limit=limit).open(files[0]) as stream:
        stream.seek(SIZE // 2 + 7)
        assert stream.read() == content(0)[SIZE // 2 + 7 :]
        assert server.sent <= SIZE // 2
        stream.seek(0)
        assert stream.read() == content(0)
    server.ranges = False
    with Store(cache_limit=limit).open(files[1]) as stream:
        stream.seek(SIZE // 2)
        assert stream.read() == content(1)[SIZE // 2 :]


@pytest.mark.parametrize("has_ranges", [True, False])
def test_with_no_cache_nothing_is_stored_and_a_cut_is_resumed(server, files, has_ranges):
    store, server.cut_off, server.ranges = Store(cache_limit=0), 2, has_ranges
    store.prefetch(files)
    check(files[0], store)
    assert server.sent == SIZE * (1 if has_ranges else 2)
    assert not list(cache_root().iterdir())


@pytest.mark.parametrize("limit", [None, 9 * SIZE])
@pytest.mark.parametrize("damage", ["deleted", "emptied"])
def test_the_cache_is_damaged_mid_transfer(server, files, damage, limit):
    server.hold_at, store = SIZE // 2, Store(cache_limit=limit)
    with store.open(files[0]) as first, store.open(files[0]) as second:
        assert first.read(SIZE // 2) == content(0)[: SIZE // 2]
        if damage == "deleted":
            shutil.rmtree(cache_root())
        else:
            os.truncate(*cache_root().glob("*/.*.part"), 0)
        with ThreadPoolExecutor() as pool:
            whole = pool.submit(second.read)
            time.sleep(0.02)
            server.hold_at = None
            assert first.read() == content(0)[SIZE // 2 :]
        assert whole.result() == content(0)
    check(files[0], store)


def test_a_build_survives_the_deletion_of_the_cache():
    def build(path):
        path.write_text("whole")
        if not calls:
            calls.append(shutil.rmtree(cache_root()))

    calls = []
    assert build_once(cache_root() / "index" / "a", build).read_text() == "whole"


def test_a_cache_that_cant_be_written_is_named(folder, files, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE", str(folder / "0.bin"))
    with pytest.raises(DataError, match=r"to the cache .*SHARDPIPES_CACHE"):
        read(files[0])
