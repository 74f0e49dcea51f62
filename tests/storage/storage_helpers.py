import multiprocessing
import random
import threading
from pathlib import Path

from helpers import wait_until
from shardpipes.storage.cache import cache_root
from shardpipes.storage.store import Store

SIZE = 1 << 20
FORK = multiprocessing.get_context("fork")


def content(number):
    return random.Random(number).randbytes(SIZE)


def read(file, store=None):
    with (store or Store()).open(file) as stream:
        return stream.read()


def check(file, store=None):
    assert read(file, store) == content(int(Path(file.name).stem))


def cached():
    return list((cache_root() / "remote").glob("[!.]*"))


def settle():
    wait_until(lambda: all(thread.name != "shardpipes-fetch" for thread in threading.enumerate()))


def started(target, *arguments):
    process = FORK.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def succeed(*processes):
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * len(processes)


def kill(process):
    process.kill()
    process.join()


def half_transferred():
    wait_until(lambda: any(p.stat().st_size > SIZE // 4 for p in cache_root().glob("*/.*.part")))
