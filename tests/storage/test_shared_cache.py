"""The cache on a full disk, with changing files, with suspended jobs, and across machines."""

import errno
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
from storage_helpers import (
    FORK,
    SIZE,
    cached,
    check,
    content,
    half_transferred,
    kill,
    read,
    settle,
    started,
    succeed,
)

from helpers import wait_until
from shardpipes import DataError, read_lines
from shardpipes.datasets.catalogue import Download
from shardpipes.datasets.download import fetch
from shardpipes.storage import cache, cached_reader, eviction
from shardpipes.storage.cache import build_once, cache_root, writer_slot
from shardpipes.storage.files import File
from shardpipes.storage.paths import expand
from shardpipes.storage.store import Store


@pytest.fixture
def disk(monkeypatch):
    """The cache's disk, with room for 3.5 files. `others` is what other programs take of it."""

    def usage(folder):
        used = disk.others
        for path in folder.iterdir():
            with suppress(FileNotFoundError):
                used += path.stat().st_size
        return SimpleNamespace(total=disk.total, free=disk.total - used)

    disk = SimpleNamespace(total=7 * SIZE // 2, others=0)
    monkeypatch.setattr(shutil, "disk_usage", usage)
    return disk


def test_the_least_recently_used_make_room_on_the_disk(server, files, disk):
    for number in (0, 1, 2, 0, 3, 0, 4, 5, 0):
        check(files[number])
        assert len(cached()) <= 3
    assert (len(cached()), server.count()) == (3, 6)


def test_a_prefetch_stops_at_a_full_disk(server, files, disk):
    for file in files:
        Store().prefetch([file])
        settle()
    assert server.count() == 3
    for file in files:
        check(file)
    assert (len(cached()), server.count()) == (3, 6)


def test_room_that_others_take_during_a_transfer_is_made_up_for(server, files, disk, monkeypatch):
    monkeypatch.setattr(eviction, "ROOM_CHECK_BYTES", SIZE // 8)
    check(files[0])
    server.hold_at = SIZE // 2
    with Store().open(files[1]) as stream:
        stream.read(SIZE // 2)
        disk.others, server.hold_at = 2 * SIZE, SIZE * 3 // 4
        wait_until(lambda: not cached())
        server.hold_at = None
        assert stream.read() == content(1)[SIZE // 2 :]


def test_running_downloads_count_with_their_full_size(server, files, disk):
    for file in files[:3]:
        check(file)
    server.hold_at = 0
    for count, file in enumerate(files[3:5], 4):
        Store().prefetch([file])
        wait_until(lambda count=count: server.count() == count)
    assert len(cached()) == 1


def test_a_file_that_is_larger_than_the_room_is_streamed(folder, server, files, disk):
    check(files[0])
    (folder / "large").write_bytes(content(1) * 4)
    (file,) = expand(f"{server.url}/large")
    assert read(file) == content(1) * 4
    assert [path.read_bytes() for path in cached()] == [content(0)]
    server.ranges = False
    with pytest.raises(DataError, match=r"No space.*SHARDPIPES_CACHE"):
        Store().fetch(file, 5, 10)


def test_a_disk_that_fills_up_during_a_transfer(server, files, monkeypatch):
    def write_half(descriptor, data, offset, write=os.pwrite):
        if offset >= SIZE // 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[: SIZE // 2 - offset], offset)

    monkeypatch.setattr(os, "pwrite", write_half)
    check(files[0])
    assert server.headers[-1]["Range"] == f"bytes={SIZE // 2}-"
    with pytest.raises(DataError, match="No space"):
        read(File(files[1].url, SIZE, ""))  # the two halves might be of different files


def test_a_disk_of_unknown_size_evicts_nothing(files, disk):
    disk.total = 0
    for file in files:
        check(file)
    assert len(cached()) == 6


def test_what_a_killed_job_left_is_evicted(server, files):
    server.hold_at = SIZE // 2
    job = started(check, files[0])
    half_transferred()
    (partial,) = cache_root().glob("*/.*.part")
    assert eviction.make_room(partial.with_name("other"), SIZE, SIZE, SIZE, ahead=True) is False
    kill(job)
    server.hold_at = None
    check(files[1], Store(cache_limit=SIZE))
    assert not partial.exists()


def test_a_changed_file_keeps_one_copy(folder, server, files):
    check(files[1])
    for number in range(5):
        (folder / "0.bin").write_bytes(content(number)[number:])
        (file,) = expand(files[0].url)
        with Store().open_ranges(file) as stream:
            assert stream.read(10) == content(number)[number:][:10]
        assert read(file) == content(number)[number:]
        settle()
        assert len(cached()) == 3  # the range, the whole file, and the other file
    with pytest.raises(DataError, match="changed"):
        read(files[0])
    assert len(cached()) == 3


def test_a_running_job_keeps_its_copy_of_a_changed_file(folder, server):
    def job():
        pipe = read_lines(url)
        listed.set()
        changed.wait(60)
        assert list(pipe) == ["old"]

    def change_and_read(text):
        (folder / "a.txt").write_text(text)
        assert list(read_lines(url)) == [text]
        return sorted(path.read_text() for path in cached())

    url, listed, changed = f"{server.url}/a.txt", FORK.Event(), FORK.Event()
    assert change_and_read("old") == ["old"]
    running = started(job)
    assert listed.wait(60)
    assert change_and_read("newer") == ["newer", "old"]
    assert change_and_read("newest") == ["newest", "old"]
    changed.set()
    succeed(running)
    assert change_and_read("last") == ["last"]
    assert len(list(cache_root().glob("listed/*/[!.]*"))) == 1


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(cache, "_HEARTBEAT_SECONDS", 0.02)
    cache._heartbeat.cache_clear()  # An earlier thread may still sleep for the full interval.
    monkeypatch.setattr(cache, "_SUSPENDED_SECONDS", 0.2)


@contextmanager
def suspended(process):
    """Stop a process for the block, and check that it then ends well."""
    os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)
    succeed(process)


@pytest.mark.parametrize("versioned", [True, False])
def test_a_suspended_transfer_is_taken_over(server, files, impatient, versioned):
    file = files[0] if versioned else File(files[0].url, SIZE, "")
    server.hold_at = SIZE // 2
    job = started(check, file)
    half_transferred()
    with suspended(job):
        server.hold_at = None
        check(file)
    assert [path.read_bytes() for path in cached()] == [content(0)]
    assert not list(cache_root().glob("*/.*.part"))


def test_a_suspended_download_of_a_data_set_is_taken_over(server, impatient):
    arguments = cache_root() / "set", [Download("0.bin", urls=(f"{server.url}/0.bin",))]
    server.hold_at = SIZE // 2
    job = started(fetch, *arguments)
    half_transferred()
    with suspended(job):
        server.hold_at = None
        assert (path := fetch(*arguments)).read_bytes() == content(0)
    assert path.read_bytes() == content(0)


def test_a_suspended_build_is_taken_over(tmp_path, impatient):
    def slowly(path):
        path.write_text("first")
        wait_until(target.exists)

    target = tmp_path / "built"
    job = started(build_once, target, slowly)
    wait_until(cache.partial_for(target).exists)
    with suspended(job):
        build_once(target, lambda path: path.write_text("second"))
    assert target.read_text() == "second"


def test_a_slow_writer_is_not_taken_for_a_suspended_one(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_HEARTBEAT_SECONDS", 0.02)
    cache._heartbeat.cache_clear()  # An earlier thread may still sleep for the full interval.
    with writer_slot(tmp_path / "a"), ThreadPoolExecutor() as pool:
        (lock,) = tmp_path.glob(".*.lock")
        os.utime(lock, (0, 0))
        wait_until(lambda: lock.stat().st_mtime > time.time() - 60)
        other = pool.submit(writer_slot(tmp_path / "a", wait=False).__enter__)
        assert isinstance(other.exception(), cache.BeingWritten)


def test_a_new_holder_of_an_old_lock_is_not_taken_for_a_suspended_one(tmp_path, monkeypatch):
    with cache.lock_for(tmp_path / "a") as lock:
        os.utime(lock.lock_file, (0, 0))
        monkeypatch.setattr(time, "sleep", lambda seconds: os.utime(lock.lock_file))
        with pytest.raises(cache.BeingWritten):
            writer_slot(tmp_path / "a", wait=False).__enter__()


def test_a_follower_does_not_join_two_downloads_with_no_version(folder, server, files):
    file, server.hold_at = File(files[0].url, SIZE, ""), SIZE // 2
    job = started(check, file)
    half_transferred()
    with Store().open(file) as stream:
        assert stream.read(1000) == content(0)[:1000]
        kill(job)
        (folder / "0.bin").write_bytes(content(1))
        server.hold_at = None
        with pytest.raises(DataError, match="changed"):
            stream.read()
    assert read(file) == content(1)


def test_only_finished_files_are_trusted_across_machines(server, files, monkeypatch):
    check(files[1])
    server.hold_at = SIZE // 2
    job = started(check, files[0])
    half_transferred()
    # NFS may show another machine zeros where the writer's pages have yet to arrive.
    (partial,) = cache_root().glob("*/.*.part")
    with partial.open("r+b") as out:
        out.write(bytes(1000))
    monkeypatch.setattr(cached_reader, "machine", lambda: "another")
    with Store().open(files[0]) as stream:
        assert stream.read(1000) == content(0)[:1000]
        kill(job)
        server.hold_at = None
        assert stream.read() == content(0)[1000:]
    check(files[1])
    assert server.count() == 3
