"""What the threads of one process do to its exit, and to its children."""

import os
import signal
import sys
import threading
from contextlib import contextmanager

import pytest
from storage_helpers import check, kill, started

import shardpipes as sp
from helpers import wait_until
from hub_server import hub_server
from shardpipes.order.permutation import Permutation
from shardpipes.sources.files.requests import Request
from shardpipes.storage import filesystems
from shardpipes.storage.daemon_pool import DaemonPool
from shardpipes.storage.paths import expand
from shardpipes.storage.store import Store


@contextmanager
def held_by_a_thread(*locks):
    held, done = threading.Event(), threading.Event()

    def hold():
        for lock in locks:
            lock.__enter__()
        held.set()
        done.wait()
        for lock in locks:
            lock.__exit__(None, None, None)

    (thread := threading.Thread(target=hold)).start()
    held.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def exit_code(process):
    process.join(20)
    kill(process)
    return process.exitcode


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="cached_property has no lock")
def test_a_child_reads_though_a_thread_of_its_parent_was_in_a_cached_property(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\nc\n")
    members = [*vars(Permutation).values(), *vars(Request).values()]
    with held_by_a_thread(*(member.lock for member in members if hasattr(member, "lock"))):
        child = started(list, sp.read_lines(tmp_path).shuffle(algo="runs"))
    assert exit_code(child) == 0


@pytest.mark.parametrize("hub_hook_first", [False, True])
def test_a_child_reads_from_the_hub_though_a_thread_of_its_parent_was_in_a_request(
    folder, monkeypatch, hub_hook_first
):
    from huggingface_hub import close_session, get_session

    if hub_hook_first:  # as when the Hub is imported before shardpipes
        own = filesystems._hub
        parent = os.getpid()
        monkeypatch.setattr(
            filesystems, "_hub", lambda: (os.getpid() != parent and close_session()) or own()
        )
    with hub_server() as hub:
        hub.commit("me/data", folder)
        hub.commit("me/other", folder)
        expand("hf://datasets/me/data/0.bin")
        client = get_session()
        locks = client._transport._pool._optional_thread_lock, filesystems._hub()["_CLIENT_LOCK"]
        with held_by_a_thread(*locks):
            child = started(lambda: check(*expand("hf://datasets/me/other/0.bin"), Store()))
        assert exit_code(child) == 0
    close_session()
    assert client.is_closed


def test_an_interrupt_ends_a_listing_that_waits_out_an_outage(server):
    def listing():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sp.configure(retry_seconds=300)
        with pytest.raises(KeyboardInterrupt):
            expand(f"{server.url}/{{0..3}}.bin")

    server.failures = 10**6
    child = started(listing)
    wait_until(lambda: server.count("HEAD") > 8)
    os.kill(child.pid, signal.SIGINT)
    assert exit_code(child) == 0


def test_an_abandoned_pool_begins_nothing_more():
    pool, begun, go_on, done = DaemonPool(1), threading.Event(), threading.Event(), []
    first = pool.submit(lambda: begun.set() or (go_on.wait() and threading.current_thread()))
    pool.submit(done.append, "second")
    begun.wait()
    pool.abandon()
    go_on.set()
    first.result().join()
    assert not done
