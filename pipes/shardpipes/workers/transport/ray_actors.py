"""The handle of a Ray actor in the main process, for `worker_type="ray"`."""

import atexit
import math
import os
import threading
import time
import uuid
import weakref
from collections import deque
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from shardpipes import settings
from shardpipes.core import buffers
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.state.requests import Reply, Request
from shardpipes.torch_compat.ray_internals import Notice
from shardpipes.torch_compat.torch_workers import ExceptionWrapper
from shardpipes.workers import portable
from shardpipes.workers.pinning import PinnedMappings
from shardpipes.workers.stalls import NO_ANSWER, RESUME_ADVICE
from shardpipes.workers.transport.budget import BUDGET
from shardpipes.workers.transport.open_lanes import OpenLanes
from shardpipes.workers.transport.ray_cluster import Cluster
from shardpipes.workers.transport.ray_pickling import PickledWork
from shardpipes.workers.transport.ray_server import SECONDS_TO_NOTICE, ActorServer, Surroundings
from shardpipes.workers.transport.setup import SECONDS_TO_EXIT, Setup

_MOST_DEPTH = 16
_MOST_LOSSES = 3  # of one worker's actors, with no reply in between
_LEAST_SECONDS_TO_START = 60.0  # An actor has to import torch.

_running: "weakref.WeakSet[WorkerActor]" = weakref.WeakSet()


class _Job(NamedTuple):
    """What all actors of a loader start with."""

    cluster: Cluster
    work: PickledWork
    stored_work: Any  # Ray's reference to the work's data, which it sends to each node once
    surroundings: Surroundings
    counted: bool


def start_actors(runtime: PipeRuntime, setups: list[Setup]) -> list["WorkerActor"]:
    """Start a worker for each of `setups`, without waiting for its actor."""
    work, cluster = PickledWork((runtime, setups[0].init)), Cluster(len(setups))
    stored, work.data = cluster.ray.put(work.data), b""
    job = _Job(cluster, work, stored, Surroundings.current(), runtime.plan.counted)
    _stop_all_at_exit()
    return [WorkerActor(job, setup) for setup in setups]


class WorkerActor:
    """One worker, which is one actor at a time. Its methods do what those of `WorkerProcess` do.

    A thread starts the actor, fetches its replies while the main thread computes, and replaces it
    if it is lost. The new actor gets the requests that were not answered.
    """

    def __init__(self, job: _Job, setup: Setup) -> None:
        self._job, self._cluster, self._setup = job, job.cluster, setup
        self._pool, self._owner_pid = buffers.use(), os.getpid()
        self._notice = Notice(f"shardpipes/{uuid.uuid4().hex}")
        self._replies: SimpleQueue[tuple[Any, int]] = SimpleQueue()
        # An actor never pauses, so its largest reply limits how many requests it may have.
        self.most_depth = _MOST_DEPTH
        self._wake_ups: SimpleQueue[None] = SimpleQueue()  # They end the waits of the thread.
        self._lock = threading.RLock()  # It guards the attributes below.
        self._lanes = OpenLanes(counted=job.counted)
        self._unanswered: deque[tuple[int, Request]] = deque()
        self._calls: deque[Future[Any]] = deque()  # the coming replies to the first of those
        self._actor: Any = None
        self._has_started = self._has_answered = self._dismissed = False
        self._thread = threading.Thread(
            target=self._work, name=f"shardpipes worker {setup.worker}", daemon=True
        )
        self._thread.start()
        _running.add(self)

    def send(self, pass_number: int, request: Request) -> None:
        self._job.work.check_unchanged()
        with self._lock:
            self._unanswered.append((pass_number, request))
            self._wake_ups.put(None)
            if self._has_answered and self._cluster.is_connected:
                self._call()

    def receive(self, timeout: float) -> Reply | ExceptionWrapper:
        reply, size = self._replies.get(timeout=timeout or None)
        self.most_depth = min(self.most_depth, BUDGET // max(size, 1))
        if isinstance(reply, BaseException):
            raise reply
        if self._setup.pinner and isinstance(reply, tuple):
            return self._setup.pinner.received(reply[0], PinnedMappings()), *reply[1:]
        return reply  # type: ignore[no-any-return]

    def release(self) -> None:
        """Do nothing, as an actor does not wait for room."""

    def withdraw(self) -> None:
        """Do nothing, as an actor answers every request that it was sent."""

    def activity(self) -> str:
        if not self._has_started:
            return f"is starting or waits for a CPU, and {self._cluster.cpus()}"
        for _ in range(4):
            if self._cluster.is_connected and (text := self._notice.read()):
                return text
            time.sleep(SECONDS_TO_NOTICE)
        return f"{NO_ANSWER}, or its node may have failed"

    def dismiss(self) -> None:
        self._dismissed = True
        self._wake_ups.put(None)
        self._replies.put((None, 0))

    def close(self) -> None:
        """End the actor at once, as its replies would be of no use."""
        with self._lock:
            actor, self._actor = self._actor, None
            self._has_started = self._has_answered = False
            self._calls.clear()
            self._lanes.note_new_worker()
        if actor is not None and self._cluster.is_connected:
            self._cluster.ray.kill(actor)
            self._notice.remove()

    def abort(self) -> None:
        """Do nothing, as `close` does not wait for the batch either."""

    def wait(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(SECONDS_TO_EXIT)

    def _work(self) -> None:
        losses = 0
        try:
            while True:
                try:
                    self._start_actor()
                    while True:
                        self._fetch()
                        losses = 0
                except self._cluster.Error as error:
                    if (losses := losses + 1) == _MOST_LOSSES:
                        raise self._death_error(error) from None
                finally:
                    self.close()
        except BaseException as error:
            self._replies.put((error, 0))

    def _start_actor(self) -> None:
        """Start an actor, which must first find a free CPU."""
        job, cluster = self._job, self._cluster
        self._check_wanted()
        seconds = max(settings.current.retry_seconds, _LEAST_SECONDS_TO_START)
        self._actor = actor = cluster.new_actor(ActorServer)
        if not self._wait_for(ready := actor.__ray_ready__.remote().future(), seconds):
            raise RuntimeError(
                f"DataLoader worker {self._setup.worker} did not start in {seconds:g} seconds: "
                f"{cluster.cpus()}, and this loader needs {self._setup.workers} beside those of "
                "other loaders and ranks. Lower num_workers or add nodes; to wait longer for new "
                f"nodes, call sp.configure(retry_seconds=). {RESUME_ADVICE}"
            )
        ready.result()
        self._has_started, setup = True, self._setup._replace(init=None, pinner=None)
        arguments = job.stored_work, setup, job.surroundings, self._notice.key
        self._wait_for(started := actor.start.remote(*arguments).future())
        started.result()

    def _wait_for(self, call: Future[Any], seconds: float = math.inf) -> bool:
        """Return whether a call has ended in time.

        This waits outside Ray, as a thread in `ray.get` would make `ray.shutdown` end the process.
        """
        deadline = time.monotonic() + seconds
        while not self._wake_ups.empty():
            self._wake_ups.get()
        call.add_done_callback(lambda _: self._wake_ups.put(None))
        while not call.done() and time.monotonic() < deadline:
            self._check_wanted()
            with suppress(Empty):
                self._wake_ups.get(timeout=SECONDS_TO_NOTICE)
        self._check_wanted()
        return call.done()

    def _call(self) -> None:
        """Pass the waiting requests on to the actor.

        A new actor gets only one until it has answered, so that a death can be laid to one batch.
        """
        while len(self._calls) < (len(self._unanswered) if self._has_answered else 1):
            pass_number, request = self._unanswered[len(self._calls)]
            pickled = portable.dumps(self._lanes.completed(pass_number, request))
            self._calls.append(self._actor.serve.remote(pass_number, pickled).future())

    def _fetch(self) -> None:
        """Wait for the next reply, and keep it for `receive`."""
        while not (self._unanswered or self._dismissed):
            self._wake_ups.get()
        with self._lock:
            self._check_wanted()
            self._call()
            call = self._calls[0]
        self._wait_for(call)
        reply = call.result().unpacked()
        with self._lock:
            self._check_wanted()
            self._calls.popleft()
            self._has_answered, answered = True, self._unanswered.popleft()
            if not isinstance(reply, ExceptionWrapper):
                self._lanes.record(*answered, reply)
        self._replies.put((reply, call.result().size))

    def _check_wanted(self) -> None:
        """Raise, which ends the thread, once the worker is dismissed or Ray is shut down."""
        if self._dismissed:
            raise CancelledError
        self._cluster.check_connected()

    def _death_error(self, error: Exception) -> RuntimeError:
        when, cause = "as it started", "Its node may lack torch or this version of shardpipes"
        if self._has_started and self._unanswered:
            _, lane, number, turn, *_ = self._unanswered[0][1]
            when = f"at step {turn}" if self._job.counted else f"at batch {number} of lane {lane}"
            cause = "It may crash or run out of memory there, or in worker_init_fn"
        return RuntimeError(
            f"DataLoader worker {self._setup.worker} was lost {_MOST_LOSSES} times in a row, the "
            f"last time {when}, so it is not replaced again. {cause}. {RESUME_ADVICE} "
            f"Ray says: {error}"
        )


@cache
def _stop_all_at_exit() -> None:
    """Stop all workers before Ray's own exit handler, which a thread inside Ray would crash."""

    @atexit.register
    def stop_all() -> None:
        workers = [worker for worker in _running if worker._owner_pid == os.getpid()]
        for worker in workers:
            worker.dismiss()
            worker.close()
        for worker in workers:
            worker.wait()
