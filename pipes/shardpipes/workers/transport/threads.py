"""A worker that is a thread."""

import atexit
import threading
import weakref
from queue import SimpleQueue
from typing import Any

from shardpipes.state.requests import Reply, Request
from shardpipes.torch_compat.torch_workers import is_worker_thread
from shardpipes.workers.lane_server import LaneServer
from shardpipes.workers.transport.setup import SECONDS_TO_EXIT, Setup

_running: "weakref.WeakSet[WorkerThread]" = weakref.WeakSet()


class WorkerThread:
    def __init__(self, host: LaneServer, setup: Setup) -> None:
        self._requests: SimpleQueue[tuple[int, Request] | None] = SimpleQueue()
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._dismissed = self._aborted = False
        name = f"shardpipes worker {setup.worker}"
        self._thread = threading.Thread(
            target=self._work, args=(host, setup), name=name, daemon=True
        )
        self._thread.start()
        _running.add(self)

    def send(self, number_of_pass: int, request: Request) -> None:
        self._requests.put((number_of_pass, request))

    def receive(self, timeout: float) -> Reply | BaseException:
        reply: Reply | BaseException = self._replies.get(timeout=timeout or None)
        return reply

    def dismiss(self) -> None:
        self._dismissed = True
        self._replies.put(None)

    def hang_up(self) -> None:
        self._requests.put(None)

    def abort(self) -> None:
        """A thread can't be killed, so it is left to finish its batch alone."""
        self._aborted = True

    def finish(self) -> None:
        self.dismiss()
        self.hang_up()
        self._thread.join(SECONDS_TO_EXIT)

    def wait(self) -> None:
        if not self._aborted and self._thread is not threading.current_thread():
            self._thread.join(SECONDS_TO_EXIT)

    def _work(self, host: LaneServer, setup: Setup) -> None:
        is_worker_thread.set(True)
        failure, serve = None, setup.pinner.serving(host) if setup.pinner else host.serve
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
    """A thread that is inside torch as the interpreter ends would abort the process."""
    for worker in list(_running):
        worker.finish()
