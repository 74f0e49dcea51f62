"""The worker thread, for `worker_type="thread"`."""

import atexit
import threading
import weakref
from queue import SimpleQueue
from typing import Any

from shardpipes.state.requests import Reply
from shardpipes.torch_compat.torch_workers import is_worker_thread
from shardpipes.workers.lane_server import LaneServer
from shardpipes.workers.stalls import activity_of
from shardpipes.workers.transport.budget import Inbox, Outbox, Unserved, Update, estimated_bytes
from shardpipes.workers.transport.setup import SECONDS_TO_EXIT, Setup

_running: "weakref.WeakSet[WorkerThread]" = weakref.WeakSet()


class WorkerThread(Outbox):
    """One worker thread. Its methods do what those of `WorkerProcess` do."""

    def __init__(self, server: LaneServer, setup: Setup) -> None:
        super().__init__(setup.is_budgeted)
        self._updates: SimpleQueue[Update | None] = SimpleQueue()
        self._replies: SimpleQueue[tuple[Reply | Unserved | BaseException, int]] = SimpleQueue()
        self._dismissed = self._aborted = False
        name = f"shardpipes worker {setup.worker}"
        self._thread = threading.Thread(
            target=self._work, args=(server, setup), name=name, daemon=True
        )
        self._thread.start()
        _running.add(self)

    def receive(self, timeout: float) -> Reply | Unserved | BaseException:
        reply, cost = self._replies.get(timeout=timeout or None)
        self._note_reply(reply, cost)
        return reply

    def activity(self) -> str:
        return activity_of(self._thread.ident)

    def dismiss(self) -> None:
        self._dismissed = True
        self._replies.put((None, 0))

    def close(self) -> None:
        self._updates.put(None)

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

    def _write(self, update: Update) -> None:
        self._updates.put(update)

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
        inbox = Inbox(self._updates.get, self._updates.qsize)
        for pass_number, request in inbox:
            if self._dismissed:
                return
            try:
                reply: Any = Unserved.WITHDRAWN
                if request is not None:
                    reply = failure or serve(request, pass_number)
                is_counted = setup.is_budgeted and isinstance(reply, tuple)
                self._replies.put(
                    (reply, inbox.charge(estimated_bytes(reply[0])) if is_counted else 0)
                )
            except BaseException as error:
                self._replies.put((error, 0))
            reply = None  # An idle worker must not keep a batch alive.


@atexit.register
def _finish_all() -> None:
    """Stop all threads at exit, as a thread that is then inside torch would abort the process."""
    for worker in list(_running):
        worker.finish()
