"""The background threads that download files, and the queue of prefetches.

A download that a reader waits for gets a head start over large prefetches. A forked child starts
with an empty queue and no threads.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

THREADS = 16
# Small downloads mostly wait for the server, so many may run at once. Large downloads would take
# bandwidth from the file that is being read.
_LARGE_AT_ONCE = 4
_LARGE_BYTES = 4 << 20
_HEAD_START_STEPS = 25


class _Job(NamedTuple):
    """A queued prefetch. Jobs with equal keys download the same bytes."""

    key: Hashable
    run: Callable[[], object]
    large: bool


class _Queue:
    """A process's prefetches, which start in order as threads become free."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.waiting: deque[_Job] = deque()
        self.keys: set[Hashable] = set()  # of the waiting and running jobs
        self.running = self.large = 0  # how many jobs run, and how many of them are large
        self.urgent: set[object] = set()  # a marker for each download that a reader waits for
        self.unattended = threading.Semaphore(THREADS)

    def submit(self, job: _Job) -> None:
        with self.lock:
            if job.key not in self.keys:
                self.keys.add(job.key)
                self.waiting.append(job)
                self._start()

    def _start(self) -> None:
        """Start waiting jobs, as far as the limits allow. The caller holds the lock."""
        while self.waiting and self.running < THREADS:
            if self.large + self.waiting[0].large > _LARGE_AT_ONCE:
                return
            job = self.waiting.popleft()
            self.running, self.large = self.running + 1, self.large + job.large
            start(self._work, job)

    def _work(self, job: _Job) -> None:
        if job.large:
            self._wait_for_urgent()
        # A reader that needs these bytes repeats the download, and gets the error then.
        with suppress(Exception):
            job.run()
        with self.lock, suppress(RuntimeError):  # no thread starts while Python exits
            self.keys.discard(job.key)
            self.running, self.large = self.running - 1, self.large - job.large
            self._start()

    def _wait_for_urgent(self) -> None:
        """Sleep briefly while an urgent download runs. The first sleep allows one to begin."""
        for _ in range(_HEAD_START_STEPS):
            time.sleep(0.01)
            if not self.urgent:
                return


_queue = _Queue()


def start(function: Callable[..., object], *arguments: object) -> threading.Thread:
    """Call `function` in a daemon thread at once, bypassing the queue."""
    thread = threading.Thread(target=function, args=arguments, name="shardpipes-fetch", daemon=True)
    thread.start()
    return thread


def submit(key: Hashable, job: Callable[[], object], size: int) -> None:
    """Queue `job`, which downloads `size` bytes, unless a job with `key` is waiting or running."""
    _queue.submit(_Job(key, job, size > _LARGE_BYTES))


@contextmanager
def urgent() -> Iterator[None]:
    """Mark the block as a download that a reader is waiting for."""
    marks = _queue.urgent
    marks.add(mark := object())
    try:
        yield
    finally:
        marks.discard(mark)


def unattended_slots() -> threading.Semaphore:
    """Return the semaphore that limits the downloads whose readers have been closed."""
    return _queue.unattended


def _after_fork() -> None:
    global _queue
    _queue = _Queue()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
