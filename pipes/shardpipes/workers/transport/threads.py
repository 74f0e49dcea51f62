"""The worker thread, for `worker_type="thread"`."""

import atexit
import threading
import weakref
from queue import SimpleQueue
from typing import Any

from shardpipes.state.requests import Reply, Request
from shardpipes.torch_compat.torch_workers import is_worker_thread
from shardpipes.workers.lane_server import LaneServer
from shardpipes.workers.stalls import activity_of
from shardpipes.workers.transport.setup import SECONDS_TO_EXIT, Setup

_running: "weakref.WeakSet[WorkerThread]" = weakref.WeakSet()


class WorkerThread:
    """One worker thread. Its methods do what those of `WorkerProcess` do."""

    def __init__(self, server: LaneServer, setup: Setup) -> None:
        self._requests: SimpleQueue[tuple[int, Request] | None] = SimpleQueue()
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._dismissed = self._aborted = False
        name = f"shardpipes worker {setup.worker}"
        self._thread = threading.Thread(
            target=self._work, args=(server, setup), name=name, daemon=True
        )
        self._thread.start()
        _running.add(self)

    def send(self, pass_number: int, request: Request) -> None:
        self._requests.put((pass_number, request))

    def receive(self, timeout: float) -> Reply | BaseException:
        reply: Reply | BaseException = self._replies.get(timeout=timeout or None)
        return reply

    def activity(self) -> str:
        return activity_of(self._thread.ident)

    def dismiss(self) -> None:
        self._dismissed = True
        self._replies.put(None)

    def close(self) -> None:
        self._requests.put(None)

    def abort(self) -> None:
        """Make `wait` return at once. A thread can't be killed, so it finishes its batch."""
        self._aborted = True

    def finish(self) -> None:
        """Stop the thread and wait for it, even after `abort`."""
        self.dismiss()
        self.close()
        self._thread.join(SECONDS_TO_EXIT)

    def wait(self) -> None:
        if not self._aborted and self._thread is not threading.current_thread():
            self._thread.join(SECONDS_TO_EXIT)

    def _work(self, server: LaneServer, setup: Setup) -> None:
        is_worker_thread.set(True)
        failure, serve = None, setup.pinner.serving(server) if setup.pinner else server.serve
        try:
            if setup.pinner is not None:
                setup.pinner.enter_thread()
            if setup.init is not None:
                setup.init(setup.worker)
        except BaseException as error:
            failure = error
        while (message := self._requests.get()) is not None and not self._dismissed:
            try:
                self._replies.put(failure or serve(message[1], message[0]))
            except BaseException as error:
                self._replies.put(error)


@atexit.register
def _finish_all() -> None:
    """Stop all threads at exit, as a thread that is then inside torch would abort the process."""
    for worker in list(_running):
        worker.finish()
