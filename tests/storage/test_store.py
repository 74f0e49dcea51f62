import multiprocessing
import os
import pickle
import random
import sys
import time
from types import SimpleNamespace

import fsspec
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

from helpers import run, wait_until
from servers import http_server, s3_server
from shardpipes import DataError
from shardpipes.storage import filesystems
from shardpipes.storage.cache import build_once, cache_root
from shardpipes.storage.paths import expand
from shardpipes.storage.store import Store


def test_eight_consumers_share_one_slow_transfer(server, files):
    server.bytes_per_second = 2 * SIZE
    succeed(*[started(check, files[0]) for _ in range(8)])
    assert (server.count(), server.sent) == (1, SIZE)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_off_reply_is_resumed(server, files, ranges):
    server.cut_off, server.failures, server.ranges = 2, 1, ranges
    check(files[0])
    assert server.sent == SIZE * (1 if ranges else 2)


def test_a_reply_that_is_always_cut_off_is_an_error(server, files):
    server.cut_off, server.ranges = 1000, False
    with pytest.raises(DataError, match=r"0\.bin.*cut off"):
        read(files[0])
    assert not cached()


def test_an_emptied_cache_file_is_transferred_again(server, files):
    check(files[0])
    cached()[0].write_bytes(b"")
    check(files[0])
    check(files[0])
    assert server.count() == 2


def test_a_killed_transfer_leaves_no_file_and_no_lock_and_is_resumed(server, files):
    server.hold_at = SIZE // 2
    process = started(check, files[0])
    half_transferred()
    kill(process)
    assert not cached()
    server.hold_at = None
    check(files[0])
    assert int(server.headers[-1]["Range"].strip("bytes=-")) > SIZE // 4


def test_a_changed_file_is_neither_mixed_nor_stale(folder, server, files):
    check(files[0])
    for name in ("0.bin", "1.bin"):
        (folder / name).write_bytes(content(9))
    with pytest.raises(DataError, match="changed"):
        read(files[1])
    assert read(*expand(files[0].url)) == content(9)


def test_empty_files(folder, server):
    (folder / "empty").touch()
    (file,) = expand(f"{server.url}/empty")
    assert read(file) == Store().open_ranges(file).read() == b""


def test_credentials_are_sent_to_their_own_host_alone(folder, server):
    store = Store({"headers": {"X-Key": "hunter2"}})
    with http_server(folder) as other:
        server.redirects = {"/0.bin": "/moved", "/moved": f"{other.url}/0.bin"}
        url = server.url.replace("//", "//me:hunter2@") + "/0.bin"
        check(*expand(url, storage_options=store.storage_options), store)
    assert {(sent["X-Key"], sent["Authorization"]) for sent in server.headers} == {
        ("hunter2", "Basic bWU6aHVudGVyMg==")
    }
    assert [method for method, _ in other.requests] == ["HEAD", "GET"]
    assert not any(sent.keys() & {"X-Key", "Authorization"} for sent in other.headers)
    assert "hunter2" not in repr(store) + repr(cached())


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"X-Key": "1"}, "auth": ("me", "hunter2"), "timeout": 30},
        {
            "client_kwargs": {
                "headers": {"X-Key": "1"},
                "auth": ("me", "hunter2"),
                "timeout": SimpleNamespace(total=3600),  # as aiohttp's ClientTimeout
                "trust_env": True,
            }
        },
    ],
)
def test_the_options_for_http(server, options):
    check(*expand(f"{server.url}/0.bin", storage_options=options), Store(options))
    assert {(sent["X-Key"], sent["Authorization"]) for sent in server.headers} == {
        ("1", "Basic bWU6aHVudGVyMg==")
    }


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"verify": False}, "SSL_CERT_FILE"),
        ({"proxy": "hunter2"}, "https_proxy"),
        ({"client_kwargs": {"cookies": {"a": "hunter2"}}}, "Cookie"),
        ({"get_client": print}, "get_client=, leave it out"),
    ],
)
def test_an_option_that_http_lacks_says_what_to_write(server, options, remedy):
    for path in ("0.bin", "*.bin"):
        with pytest.raises(TypeError, match=remedy) as caught:
            expand(f"{server.url}/{path}", storage_options=options)
        assert "hunter2" not in str(caught.value)
    assert not server.requests


def test_the_limit_evicts_the_least_recently_used_and_spares_readers(server, files):
    store = Store(cache_limit=2 * SIZE)
    with store.open(files[5]) as early:
        assert early.read() == content(5)
        early.seek(0)
        for number in (0, 1, 0, 2, 0):
            check(files[number], store)
            assert len(cached()) <= 2
        assert early.read() == content(5)
    assert server.count() == 4


def test_consumers_under_a_limit_smaller_than_one_file(files):
    def read_all(seed):
        for file in random.Random(seed).choices(files, k=12):
            Store(cache_limit=1).prefetch(files)
            check(file, Store(cache_limit=1))

    succeed(*[started(read_all, seed) for seed in range(4)])
    assert len(cached()) <= 4


def test_prefetching_transfers_each_file_once(server, files):
    for _ in range(3):
        Store().prefetch(files)
    wait_until(lambda: len(cached()) == 6)
    for file in files:
        check(file)
    assert server.count() == 6


def test_prefetching_does_not_evict_what_it_fetched(server, files):
    store = Store(cache_limit=3 * SIZE)
    for number, file in enumerate(files):
        store.prefetch(files[number:])
        settle()
        check(file, store)
        assert len(cached()) <= 3
    assert server.count() == 6


def test_a_prefetch_error_waits_for_open(folder, files):
    (folder / "0.bin").unlink()
    Store().prefetch(files[:1])
    settle()
    with pytest.raises(DataError, match="404"):
        read(files[0])


def test_a_child_does_not_keep_the_lock_of_a_killed_parent(server, files):
    def prefetch_and_fork(report):
        Store().prefetch(files[:1])
        half_transferred()
        if os.fork() == 0:
            report.send("forked")
            check(files[0])
            report.send("read")
            os._exit(0)
        time.sleep(60)

    server.hold_at = SIZE // 2
    ours, theirs = FORK.Pipe()
    parent = started(prefetch_and_fork, theirs)
    assert ours.poll(60)
    assert ours.recv() == "forked"
    parent.kill()
    server.hold_at = None
    assert ours.poll(60)
    assert ours.recv() == "read"
    parent.join()


def test_a_stalled_prefetch_does_not_delay_the_exit(server):
    server.hold_at = SIZE // 2
    script = """if True:
        import sys, time
        from shardpipes.storage import cache, paths, store
        store.Store().prefetch(paths.expand(sys.argv[1]))
        while not list(cache.cache_root().glob("*/.*.part")):
            time.sleep(0.01)
    """
    run([sys.executable, "-c", script, f"{server.url}/{{0..5}}.bin"], timeout=50)
    assert not cached()


def test_ranges_transfer_only_what_is_read(server, files):
    with Store().open_ranges(files[0]) as stream:
        stream.seek(-8, os.SEEK_END)
        assert stream.read() == content(0)[-8:]
        stream.seek(SIZE - 5000)
        assert stream.read(100) == content(0)[-5000:-4900]
        assert (server.count(), server.sent) == (1, 1 << 16)
        server.ranges = False
        stream.seek(70_000)
        assert stream.read(200_000) == content(0)[70_000:270_000]
    check(files[0])
    server.reset()
    with Store().open_ranges(files[0]) as stream:
        assert (stream.read(), server.requests) == (content(0), [])


def test_s3_after_a_fork_and_under_spawn(folder):
    with s3_server(folder) as server:
        store = Store(server.options)
        files = expand(f"{server.url}/*.bin", storage_options=server.options)
        check(files[0], store)
        store.prefetch(files[1:3])
        succeed(*[started(check, file, store) for file in files[:5] * 2])
        spawned = multiprocessing.get_context("spawn").Process(target=check, args=(files[5], store))
        spawned.start()
        succeed(spawned)
        assert (server.count(), server.sent) == (6, 6 * SIZE)


def test_pieces_of_two_versions_are_not_joined(folder):
    with s3_server(folder) as server:
        store = Store(server.options)
        files = expand(f"{server.url}/*.bin", storage_options=server.options)
        check(files[0], store)
        assert store.open_ranges(files[3]).read(10) == content(3)[:10]
        system, _ = filesystems.connect(server.url, server.options)
        system.pipe_file("bucket/1.bin", content(9))
        system.pipe_file("bucket/2.bin", content(2) + b"more")
        for file in files[1:3]:
            with pytest.raises(DataError, match="changed"):
                read(file, store)
            with pytest.raises(DataError, match="changed"):
                store.fetch(file, 5, 10)


def test_local_files_leave_the_cache_alone(folder):
    files = expand(folder)
    Store().prefetch(files)
    check(files[0])
    assert not list(cache_root().iterdir())
    os.remove(files[0].url)
    with pytest.raises(DataError, match=r"0\.bin: No such file"):
        read(files[0])


def test_a_store_checks_its_arguments_and_pickles():
    assert pickle.loads(pickle.dumps(Store({"a": 1}, 5))) == Store({"a": 1}, 5)
    with pytest.raises(TypeError, match="storage_options"):
        Store("key")
    with pytest.raises(TypeError, match="in bytes"):
        Store(cache_limit="10GB")
    with pytest.raises(ValueError, match="cache_limit"):
        Store(cache_limit=-1)


def test_build_once_among_many_and_after_a_kill(tmp_path):
    target, log = tmp_path / "new" / "index", tmp_path / "log"

    def stall(path):
        path.write_text("half")
        log.touch()
        time.sleep(60)

    def build(path):
        with path.open("x") as out, log.open("a") as calls:
            calls.write("built\n")
            time.sleep(0.2)
            out.write("whole")

    process = started(build_once, target, stall)
    wait_until(log.exists)
    kill(process)
    assert not target.exists()
    succeed(*[started(build_once, target, build) for _ in range(8)])
    assert (target.read_text(), log.read_text()) == ("whole", "built\n")


def test_a_failed_build_leaves_nothing(tmp_path):
    def fail(path):
        path.mkdir()
        raise KeyError

    with pytest.raises(KeyError):
        build_once(tmp_path / "index", fail)
    assert [path.suffix for path in tmp_path.iterdir()] in ([], [".lock"])


def test_seeks_forward_without_a_cache_do_not_each_restart_a_download(tmp_path):
    data = random.Random(0).randbytes(16 * SIZE)
    (tmp_path / "a.bin").write_bytes(data)
    with http_server(tmp_path, ranges=False) as served:
        [file] = expand(f"{served.url}/a.bin")
        served.requests.clear()
        with Store(cache_limit=0).open(file) as stream:
            for offset in range(0, len(data), 3 * SIZE):
                stream.seek(offset)
                assert stream.read(9) == data[offset : offset + 9]
        # The first request, the one that finds that ranges are ignored, and the one after it.
        assert served.count("GET") == 3


def test_a_seek_without_a_cache_never_joins_two_versions_of_a_file(tmp_path):
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/a.bin"
    memory.pipe_file(url, b"a" * 16 * SIZE)
    with Store(cache_limit=0).open(*expand(url)) as stream:
        assert stream.read(1) == b"a"
        memory.pipe_file(url, b"b" * 16 * SIZE)
        stream.seek(-9, os.SEEK_END)
        with pytest.raises(DataError, match="changed"):
            stream.read()
    memory.rm(url)
