"""The workers of one loader: starting them, keeping them busy, and stopping them."""

import os
import queue
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import torch
import torch.multiprocessing

from shardpipes.core.run import Run
from shardpipes.order.keys import derive
from shardpipes.plan.switching import with_own_sources
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.state.requests import Reply, Request
from shardpipes.torch_compat.torch_workers import ExceptionWrapper
from shardpipes.workers.lane_server import LaneServer
from shardpipes.workers.pinning import Pinner
from shardpipes.workers.transport.ahead import ReceivingAhead
from shardpipes.workers.transport.processes import TO_GO_ON, WorkerProcess
from shardpipes.workers.transport.setup import Setup
from shardpipes.workers.transport.threads import WorkerThread

# The arguments of torch's `DataLoader` that concern its processes.
OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "pin_memory_device"),
)
_USUAL_PREFETCH = 2
_MOST_PREFETCH = 64  # more requests could fill a pipe while the worker waits to reply


class Workers:
    """`options` are `OPTIONS`, `worker_type` and `device`."""

    def __init__(self, runtime: PipeRuntime, options: dict[str, Any]) -> None:
        self.given = options
        self.runtime = runtime
        self._pinner = Pinner.of(options["device"]) if options["pin_memory"] else None
        self._persistent: _Crew | None = None

    @classmethod
    def plain(cls, runtime: PipeRuntime, count: int) -> "Workers":
        """Processes with no loader, whose replies are so small that they may run far ahead."""
        given = {"num_workers": count, "prefetch_factor": _MOST_PREFETCH, "worker_type": "process"}
        return cls(runtime, dict.fromkeys((*OPTIONS, "device")) | given | {"timeout": 0})

    @property
    def is_direct(self) -> bool:
        """Whether batches come straight from the pipe."""
        return not (self.given["num_workers"] or self._pinner)

    def replies(self, run: Run, requests: Iterator[Request]) -> Generator[tuple[Request, Reply]]:
        """Each request with its reply, in order. The workers take requests a little ahead."""
        if not self.given["num_workers"]:
            host = LaneServer(self.runtime)
            serve = self._pinner.serving(host) if self._pinner else host.serve
            yield from ((request, serve(request)) for request in requests)
            return
        if (crew := self._persistent) is None or not crew.is_ready():
            crew = _Crew(self.runtime, self.given, self._base_seed(run), self._pinner)
        if self.given["persistent_workers"]:
            self._persistent = crew
        try:
            yield from crew.replies(requests)
        finally:
            if crew is not self._persistent:
                crew.stop()

    def _base_seed(self, run: Run) -> int:
        # Drawing from the global generator would make a resumed run differ from an unbroken one.
        place = (run.consumer.rank, run.seeds.offset, run.seeds.epoch, run.start)
        own = torch.Generator().manual_seed(derive(torch.initial_seed(), *place))
        generator = self.given["generator"] or own
        return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


class _Crew:
    """Running workers, which serve one pass at a time."""

    def __init__(
        self, runtime: PipeRuntime, options: dict[str, Any], base_seed: int, pinner: Pinner | None
    ) -> None:
        self._timeout, threads = options["timeout"], options["worker_type"] == "thread"
        self._ahead = min(options["prefetch_factor"] or _USUAL_PREFETCH, _MOST_PREFETCH)
        self._members: list[WorkerProcess | WorkerThread] = []
        self._pinning = ReceivingAhead(pinner) if pinner and not threads else None
        self._pending: deque[tuple[Request, Callable[[float], Any]]] = deque()
        self._passes = 0
        # Set while a Ctrl-C would leave `_pending` unlike what the workers were asked.
        self._out_of_step = False
        self._stop = partial(_stop, self._members, self._pinning, os.getpid())
        self._finalizer = weakref.finalize(self, self._stop, True)
        if threads:
            runtime.plan.check_threads()
        context = options["multiprocessing_context"] or torch.multiprocessing
        for worker in range(count := options["num_workers"]):
            setup = Setup(worker, count, base_seed, options["worker_init_fn"], pinner)
            if threads:
                self._members.append(
                    WorkerThread(LaneServer(PipeRuntime(with_own_sources(runtime.graph))), setup)
                )
            else:
                self._members.append(WorkerProcess(LaneServer(runtime), setup, context))

    def is_ready(self) -> bool:
        """Wait for what an earlier pass asked for, and say whether the workers are still there."""
        if self._out_of_step:
            self.stop(patiently=False)
        self._out_of_step = True
        try:
            while self._pending and self._finalizer.alive:
                self._next_reply()
        except RuntimeError:
            return False
        self._out_of_step = False
        return self._finalizer.alive

    def replies(self, requests: Iterator[Request]) -> Iterator[tuple[Request, Reply]]:
        self._passes = this_pass = self._passes + 1
        pending, asked = self._pending, [0] * len(self._members)
        request = next(requests, None)

        def ask() -> None:
            nonlocal request
            # An opening may be long, and a worker reads nothing while its reply waits to be read.
            while request is not None and asked[request.worker] < (
                1 if request.opening and request.opening.place.state else self._ahead
            ):
                member = self._members[request.worker]
                member.send(this_pass, request)
                asked[request.worker] += 1
                receive = self._pinning.submit(member.receive) if self._pinning else member.receive
                pending.append((request, receive))
                request = next(requests, None)

        self._out_of_step = True
        ask()
        while pending:
            self._out_of_step = True
            answered, reply = self._next_reply()
            if not isinstance(reply, ExceptionWrapper | BaseException):
                asked[answered.worker] -= 1
                ask()
            self._out_of_step = False
            if isinstance(reply, ExceptionWrapper):
                reply.reraise()
            if isinstance(reply, BaseException):
                raise reply
            yield answered, reply
            if self._passes != this_pass:
                raise RuntimeError("a newer iterator of this loader has taken its workers")
        self._out_of_step = False

    def stop(self, *, patiently: bool = True) -> None:
        if self._finalizer.detach():
            self._stop(patiently)

    def _next_reply(self) -> tuple[Request, Any]:
        request, receive = self._pending.popleft()
        try:
            return request, receive(self._timeout)
        except BaseException as error:  # the pipe may be in the middle of a message
            self.stop(patiently=False)
            if isinstance(error, queue.Empty):
                raise RuntimeError(
                    f"DataLoader timed out after {self._timeout} seconds. {TO_GO_ON}"
                ) from None
            raise


def _stop(
    members: list[WorkerProcess | WorkerThread],
    pinning: ReceivingAhead | None,
    owner: int,
    patiently: bool,
) -> None:
    if os.getpid() == owner:  # and not a child that was forked with a copy of the crew
        for member in members:
            member.dismiss()
            if not patiently:
                member.abort()
        if pinning is not None:
            pinning.stop()
        for member in members:
            member.hang_up()
        for member in members:
            member.wait()
