"""A pool of daemon threads, which block neither the process's exit nor a forked child."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from functools import cached_property, lru_cache, partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonPool:
    """A minimal pool of daemon threads, which start as jobs are submitted.

    With a `ThreadPoolExecutor`, Ctrl-C and an exit would wait until a network outage ends.
    """

    def __init__(self, threads: int) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._max_threads, self._started, self._abandoned = threads, 0, False

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        self._jobs.put((future := Future[T](), partial(function, *arguments)))
        if self._started < self._max_threads:
            self._started += 1
            threading.Thread(target=self._work, name="shardpipes", daemon=True).start()
        return future

    def close(self) -> None:
        """Let the threads end once they have run all submitted jobs."""
        for _ in range(self._started):
            self._jobs.put(None)

    def abandon(self) -> None:
        """Close the pool, and discard the jobs that have not started."""
        self._abandoned = True
        self.close()

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None and not self._abandoned:
            future, run = job
            try:
                future.set_result(run())
            except BaseException as error:
                future.set_exception(error)


def in_threads(
    function: Callable[[Any], T], arguments: Iterable[Any], threads: int, ahead: int
) -> Generator[T, None, None]:
    """Yield `function` of each argument in order, with up to `ahead` more calls submitted."""
    pool, pending = DaemonPool(threads), deque[Future[T]]()
    try:
        for argument in arguments:
            pending.append(pool.submit(function, argument))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.abandon()


@lru_cache(1)
def _cached_properties(module_count: int) -> list[Any]:
    """Return every `cached_property` of shardpipes' classes.

    `module_count` is only a cache key, so that the search is repeated after further imports.
    """
    return [
        member
        for name, module in sys.modules.copy().items()
        if name.startswith("shardpipes.")
        for cls in list(vars(module).values())
        if isinstance(cls, type) and cls.__module__ == name
        for member in list(vars(cls).values())
        if isinstance(member, cached_property)
    ]


def _after_fork() -> None:
    for member in _cached_properties(len(sys.modules)):
        member.lock = threading.RLock()


# Before Python 3.12, a cached_property has one lock for all instances. A thread of the parent may
# hold it during a fork, so the child replaces it. The search runs in the parent, where it causes no
# copy-on-write of pages.
if sys.version_info < (3, 12) and hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _cached_properties(len(sys.modules)), after_in_child=_after_fork
    )
