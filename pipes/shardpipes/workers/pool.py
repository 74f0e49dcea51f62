"""The workers of one loader: starting them, keeping them busy, and stopping them."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import torch
import torch.multiprocessing

from shardpipes import late
from shardpipes.core.draws import with_loader_seed
from shardpipes.core.run import Run
from shardpipes.order.keys import derive
from shardpipes.plan.switching import with_own_sources
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.state.requests import Reply, Request
from shardpipes.torch_compat.batch_tensors import pinned
from shardpipes.torch_compat.torch_workers import ExceptionWrapper
from shardpipes.workers.lane_server import LaneServer
from shardpipes.workers.pinning import Pinner
from shardpipes.workers.stalls import ReplyWaiter, watched
from shardpipes.workers.transport.budget import MAX_PREFETCH, Unserved
from shardpipes.workers.transport.pinning_thread import PinningThread
from shardpipes.workers.transport.processes import WorkerProcess
from shardpipes.workers.transport.setup import Setup
from shardpipes.workers.transport.threads import WorkerThread

if TYPE_CHECKING:
    from shardpipes.workers.transport import ray_actors
else:
    ray_actors = late.Module("shardpipes.workers.transport.ray_actors")

# The arguments of torch's `DataLoader` that concern its processes.
OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "pin_memory_device"),
)
_LEAST_PREFETCH = 2
_MAX_PREFETCH_OF_OPENINGS = 8  # These requests are far larger than the others.

Seeder: TypeAlias = Callable[[Run], Run]
Worker: TypeAlias = "WorkerProcess | WorkerThread | ray_actors.WorkerActor"


class Workers:
    """Answers a loader's requests, with processes, threads or actors, or in the calling thread.

    `options` holds the loader's arguments that `OPTIONS` lists, and `worker_type` and `device`.
    """

    def __init__(
        self, runtime: PipeRuntime, options: dict[str, Any], *, is_loading: bool = True
    ) -> None:
        self._is_loading = is_loading  # It is false for `sp.write`.
        self.options = options
        self.runtime, self.graph = runtime, runtime.graph  # A loaded state may replace the graph.
        self._pinner = Pinner.of(options["device"]) if options["pin_memory"] else None
        self._persistent: _WorkerGroup | None = None

    @classmethod
    def for_writing(cls, runtime: PipeRuntime, count: int) -> "Workers":
        """Worker processes for `sp.write`, whose replies are small enough to prefetch many."""
        options = {"num_workers": count, "prefetch_factor": MAX_PREFETCH, "worker_type": "process"}
        return cls(
            runtime,
            dict.fromkeys((*OPTIONS, "device")) | options | {"timeout": 0},
            is_loading=False,
        )

    @property
    def is_direct(self) -> bool:
        """Whether there are no workers and no pinning, so the loader can read the pipe itself."""
        return not (self.options["num_workers"] or self._pinner)

    def replies(self, run: Run, requests: Iterator[Request]) -> Generator[tuple[Request, Reply]]:
        """Yield each request with its reply, in order. Requests are sent in advance."""
        with self.serving(run) as server:
            yield from server.replies(requests)

    @contextmanager
    def serving(self, run: Run) -> Iterator["Server"]:
        """Have workers for one pass. Unless they are persistent, they stop when the block ends."""
        if not self.options["num_workers"]:
            server, timeout = LaneServer(self.runtime), self.options["timeout"]
            yield _CallingThread(server, self._pinner, timeout, self.seeder())
            return
        if (group := self._persistent) is None or not group.is_ready():
            group = _WorkerGroup(self.runtime, self.options, self._base_seed(run), self._pinner)
        if self.options["persistent_workers"]:
            self._persistent = group
        group.seeder = self.seeder()
        try:
            yield group
        finally:
            if group is not self._persistent:
                group.stop()

    def seeder(self) -> Seeder:
        """Return the function that gives the runs of a new pass their seeds for users' code."""
        if not self._is_loading:
            return lambda run: run
        seed = (self.options["generator"] or torch.default_generator).initial_seed()
        rank = self.runtime.world().rank
        return partial(with_loader_seed, graph=self.runtime.graph, rank=rank, seed=seed)

    def pinned(self, batch: Any) -> Any:
        """Pin a batch that came from another rank, if these workers pin theirs."""
        return pinned(batch) if self._pinner else batch

    def _base_seed(self, run: Run) -> int:
        """The number from which each worker seeds its global random generators."""
        # Drawing from the global generator would make a resumed run differ from an unbroken one.
        position = (run.consumer.rank, run.seeds.offset, run.seeds.epoch, run.start)
        derived = torch.Generator().manual_seed(derive(torch.initial_seed(), *position))
        generator = self.options["generator"] or derived
        return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


class _CallingThread:
    """Stands in for a `_WorkerGroup` if there are no workers, and makes each batch on demand."""

    def __init__(
        self, server: LaneServer, pinner: Pinner | None, timeout: float, seeder: Seeder
    ) -> None:
        self._seeder = seeder
        self._serve, self._timeout = pinner.serving(server) if pinner else server.serve, timeout

    def replies(self, requests: Iterator[Request]) -> Iterator[tuple[Request, Reply]]:
        serve, seeder = self._serve, self._seeder
        replies = (
            (request, serve(request if request.opening is None else _seeded(request, seeder)))
            for request in requests
        )
        return watched(replies, self._timeout)

    def reply_to(self, request: Request) -> Reply:
        [(_, reply)] = self.replies(iter([request]))
        return reply


class _WorkerGroup:
    """A group of running workers, which serves one pass at a time."""

    seeder: Seeder  # that of the current pass

    def __init__(
        self, runtime: PipeRuntime, options: dict[str, Any], base_seed: int, pinner: Pinner | None
    ) -> None:
        self._waiter, threads = ReplyWaiter(options["timeout"]), options["worker_type"] == "thread"
        self._prefetch_factor: int | None = options["prefetch_factor"]
        self._workers: list[Worker] = []
        self._pinning = PinningThread(pinner) if pinner and not threads else None
        # The unanswered requests, oldest first, each with the function that receives its reply.
        self._pending: deque[tuple[Request, Callable[[float], Any]]] = deque()
        self._passes = 0
        self._taken = [0] * options["num_workers"]  # The latest pass's replies, by worker.
        # True while a Ctrl-C could leave `_pending` different from the requests that were sent.
        self._inconsistent = False
        self._owner_pid = os.getpid()
        self._stop = partial(_stop, self._workers, self._pinning, self._owner_pid)
        self._finalizer = weakref.finalize(self, self._stop, True)
        if threads:
            runtime.plan.check_threads()
        context = options["multiprocessing_context"] or torch.multiprocessing
        count, init = options["num_workers"], options["worker_init_fn"]
        budgeted = not self._prefetch_factor
        setups = [
            Setup(worker, count, base_seed, init, pinner, budgeted) for worker in range(count)
        ]
        if options["worker_type"] == "ray":
            self._workers += ray_actors.start_actors(runtime, setups)
            return
        for setup in setups:
            if threads:
                self._workers.append(
                    WorkerThread(LaneServer(PipeRuntime(with_own_sources(runtime.graph))), setup)
                )
            else:
                self._workers.append(WorkerProcess(LaneServer(runtime), setup, context))

    def is_ready(self) -> bool:
        """Discard an earlier pass's pending replies, and return whether the workers are alive."""
        if self._inconsistent:
            self.stop(patiently=False)
        self._inconsistent = True
        self._passes += 1
        try:
            self._withdraw()
            while self._pending and self._finalizer.alive:
                self._take_reply()
        except RuntimeError:
            return False
        self._inconsistent = False
        return self._finalizer.alive

    def replies(self, requests: Iterator[Request]) -> Iterator[tuple[Request, Reply]]:
        """Yield each request with its reply, in order, and raise any error from a worker."""
        self._passes = this_pass = self._passes + 1
        pending, in_flight, before = self._pending, [0] * len(self._workers), self._taken
        taken = self._taken = [0] * len(self._workers)
        request = next(requests, None)

        def send_requests() -> None:
            nonlocal request
            while request is not None and in_flight[request.worker] < self._depth(
                request, max(taken[request.worker], before[request.worker])
            ):
                pending.append((request, self._send(this_pass, request)))
                in_flight[request.worker] += 1
                request = next(requests, None)

        self._inconsistent = True
        send_requests()
        while pending:
            self._inconsistent = True
            answered, reply = self._take_reply()
            if not isinstance(reply, ExceptionWrapper | BaseException):
                in_flight[answered.worker] -= 1
                taken[answered.worker] += 1
                send_requests()
            self._inconsistent = False
            try:
                yield answered, _unless_error(reply)
            except BaseException:  # Nobody will take the other replies.
                if self._passes == this_pass and not self._inconsistent:
                    self._inconsistent = True
                    self._withdraw()
                    self._inconsistent = False
                raise
            if self._passes != this_pass:
                raise RuntimeError(
                    "this iterator can't continue: iter() was called on its loader again, and the "
                    "newer iterator uses the persistent workers. Use one iterator at a time."
                )
        self._inconsistent = False

    def reply_to(self, request: Request) -> Reply:
        """Answer one request ahead of the pending ones, whose replies are kept for `replies`."""
        self._inconsistent = True
        # A worker answers in order, so it must first give up the requests that it has not begun.
        self._withdraw()
        earlier = [self._next_reply() for _ in range(len(self._pending))]
        self._pending.append((request, self._send(self._passes, request)))
        reply = self._take_reply()[1]
        for asked, made in earlier:
            is_made = made is not Unserved.WITHDRAWN
            receive = partial(_kept, made) if is_made else self._send(self._passes, asked)
            self._pending.append((asked, receive))
        self._inconsistent = False
        return _unless_error(reply)

    def _depth(self, request: Request, taken: int) -> int:
        """How many requests its worker may have, once a pass has `taken` replies from it.

        By default that grows with the replies, so a pass that ends early wastes no more than it,
        or the pass before, has used. A worker whose batches are large pauses before it is through.
        """
        most = self._workers[request.worker].most_depth
        depth = self._prefetch_factor or max(min(taken, most), _LEAST_PREFETCH)
        if request.opening is None:
            return min(depth, MAX_PREFETCH)
        # A request with a saved state may be too large for the OS pipe. It goes only to an idle
        # worker, as a worker reads nothing while its reply waits to be read.
        return 1 if request.opening.position.state else min(depth, _MAX_PREFETCH_OF_OPENINGS)

    def _withdraw(self) -> None:
        """Keep the workers from beginning any more of the pending requests."""
        if self._finalizer.alive and os.getpid() == self._owner_pid:
            for worker in self._workers:
                worker.withdraw()

    def _send(self, pass_number: int, request: Request) -> Callable[[float], Any]:
        """Send a request, and return the function that receives its reply."""
        worker = self._workers[request.worker]
        worker.send(pass_number, _seeded(request, self.seeder))
        return self._pinning.submit(worker.receive) if self._pinning else worker.receive

    def stop(self, *, patiently: bool = True) -> None:
        """Stop the workers. With `patiently`, each gets some time to finish its batch."""
        if self._finalizer.detach():
            self._stop(patiently)

    def _take_reply(self) -> tuple[Request, Any]:
        """The oldest pending request and its reply, which leaves its worker's budget."""
        request, reply = self._next_reply()
        if reply is not Unserved.WITHDRAWN:
            self._workers[request.worker].release()
        return request, reply

    def _next_reply(self) -> tuple[Request, Any]:
        request, receive = self._pending.popleft()
        try:
            worker = request.worker
            return request, self._waiter.reply(receive, worker, self._workers[worker])
        except BaseException:  # a reply may be half read, so the workers are unusable
            self.stop(patiently=False)
            raise


Server: TypeAlias = _CallingThread | _WorkerGroup


def _seeded(request: Request, seeder: Seeder) -> Request:
    if (opening := request.opening) is None:
        return request
    return request._replace(opening=opening._replace(run=seeder(opening.run)))


def _kept(reply: Any, timeout: float) -> Any:
    return reply


def _unless_error(reply: Any) -> Reply:
    """Return a worker's reply, or raise it if it is an error."""
    if isinstance(reply, ExceptionWrapper):
        reply.reraise()
    if isinstance(reply, BaseException):
        raise reply
    return cast(Reply, reply)


def _stop(
    workers: list[Worker],
    pinning: PinningThread | None,
    owner_pid: int,
    patiently: bool,
) -> None:
    """Stop all workers. Each is told to exit before any is waited for, so they exit together."""
    if os.getpid() == owner_pid:  # and not a child that was forked with a copy of the group
        for worker in workers:
            worker.dismiss()
            if not patiently:
                worker.abort()
        if pinning is not None:
            pinning.stop()
        for worker in workers:
            worker.close()
        for worker in workers:
            worker.wait()
