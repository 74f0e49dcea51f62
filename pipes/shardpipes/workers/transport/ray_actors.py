"""The handle of a Ray actor in the main process, for `worker_type="ray"`."""

import queue
from collections import deque
from typing import Any

from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.state.requests import Reply, Request
from shardpipes.torch_compat.torch_workers import ExceptionWrapper, become_worker
from shardpipes.workers.lane_server import LaneServer
from shardpipes.workers.transport.setup import Setup


def start_actors(runtime: PipeRuntime, setups: list[Setup]) -> list["WorkerActor"]:
    """Start one actor for each of `setups`."""
    return [WorkerActor(runtime, setup) for setup in setups]


class WorkerActor:
    """One Ray actor. Its methods do what those of `WorkerProcess` do."""

    def __init__(self, runtime: PipeRuntime, setup: Setup) -> None:
        import ray

        if not ray.is_initialized():
            raise RuntimeError("worker_type='ray' needs a running Ray; call ray.init() first")
        self._ray: Any = ray
        self._actor = self._ray.remote(_Actor).remote(runtime, setup._replace(pinner=None))
        self._replies: deque[Any] = deque()
        self.reply_bytes = 0  # the size of the reply that was received last

    def send(self, pass_number: int, request: Request) -> None:
        self._replies.append(self._actor.serve.remote(request, pass_number))

    def receive(self, timeout: float) -> Reply | ExceptionWrapper:
        if not self._ray.wait([self._replies[0]], timeout=timeout or None)[0]:
            raise queue.Empty
        reply: Reply = self._ray.get(self._replies.popleft())
        return reply

    def activity(self) -> str:
        return "is a Ray actor"

    def dismiss(self) -> None:
        self._ray.kill(self._actor)

    def close(self) -> None:
        self._replies.clear()

    def abort(self) -> None:
        self.dismiss()

    def wait(self) -> None:
        """Return at once, as Ray ends the actor."""


class _Actor:
    """Answers requests inside the actor."""

    def __init__(self, runtime: PipeRuntime, setup: Setup) -> None:
        self._server = LaneServer(runtime)
        become_worker(setup.worker, setup.workers, setup.base_seed, self._server.dataset)
        if setup.init is not None:
            setup.init(setup.worker)

    def serve(self, request: Request, pass_number: int) -> Reply:
        return self._server.serve(request, pass_number)
