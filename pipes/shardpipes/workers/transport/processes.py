"""The worker process: its handle in the main process, and its loop.

A "pipe" in this file is an OS pipe or socket between the two processes.
"""

import gc
import os
import pickle
import queue
import select
import signal
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

from shardpipes.core import buffers
from shardpipes.state.requests import Reply
from shardpipes.torch_compat.torch_workers import ExceptionWrapper, become_worker
from shardpipes.workers.lane_server import LaneServer
from shardpipes.workers.pinning import PinnedMappings
from shardpipes.workers.stalls import RESUME_ADVICE, answer_questions, ask
from shardpipes.workers.transport.budget import Inbox, Outbox, Unserved, Update
from shardpipes.workers.transport.setup import SECONDS_TO_EXIT, Setup
from shardpipes.workers.transport.shared_memory import Receiver, Sender

_SECONDS_BETWEEN_CHECKS = 0.1

# The main process's ends of all pipes, which every forked child closes. A worker notices that the
# main process has died only if no other process holds that end of its pipe.
_main_ends: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class WorkerProcess(Outbox):
    """Starts one worker process, sends it requests and receives its replies."""

    def __init__(self, server: LaneServer, setup: Setup, context: Any) -> None:
        super().__init__(setup.is_budgeted)
        # Requests go through a socket, which can also bring file descriptors back. Replies have
        # their own pipe, as reading a reply from the socket would wake the worker for nothing.
        self._pipe, requests = context.Pipe()
        self._replies, replies = context.Pipe(duplex=False)
        self._questions, questions = context.Pipe()
        _main_ends.update((self._pipe, self._replies, self._questions))
        self._has_reply = _waiter(self._replies, _SECONDS_BETWEEN_CHECKS)
        self._pinner, self._mappings, self._dismissed = setup.pinner, PinnedMappings(), False
        self._receiver = Receiver(
            self._mappings.add if setup.pinner and setup.pinner.loader_copies else None
        )
        self._process = context.Process(
            target=_work, args=(server, setup, requests, replies, questions), daemon=True
        )
        with requests, replies, questions:
            self._process.start()

    def receive(self, timeout: float) -> Reply | Unserved | ExceptionWrapper:
        """Wait for the next reply. Raises `queue.Empty` after `timeout` seconds, unless it is 0."""
        deadline = time.monotonic() + timeout
        try:
            while not self._has_reply():
                if self._dismissed:
                    return None
                if not self._process.is_alive():  # it died, but its child holds the pipe open
                    raise EOFError
                if timeout and time.monotonic() >= deadline:
                    raise queue.Empty
            message, cost = pickle.loads(self._replies.recv_bytes())
            descriptors = [recv_handle(self._pipe) for _ in message[1]]
            if descriptors:
                _keep_blocking(self._pipe)
        except (EOFError, ConnectionError):
            raise self._death_error() from None
        reply: Reply | Unserved | ExceptionWrapper = self._receiver.unpack(message, descriptors)
        self._note_reply(reply, cost)
        if self._pinner and isinstance(reply, tuple):
            return self._pinner.received(reply[0], self._mappings), *reply[1:]
        return reply

    def activity(self) -> str:
        """Say what the worker is doing."""
        return ask(self._questions, partial(os.kill, self._process.pid))

    def dismiss(self) -> None:
        """Make a `receive` that is waiting in another thread return."""
        self._dismissed = True

    def close(self) -> None:
        """Close the pipes, which makes the worker exit after its current batch."""
        self._pipe.close()
        self._replies.close()
        self._questions.close()

    def abort(self) -> None:
        self._process.kill()

    def wait(self) -> None:
        """Wait for the worker to exit, and kill it if that takes too long."""
        self._process.join(SECONDS_TO_EXIT)
        if self._process.is_alive():
            self._process.kill()
            self._process.join()
        self._process.close()

    def _write(self, update: Update) -> None:
        pickled = pickle.dumps((update, self._receiver.returns()))
        with suppress(ConnectionError):  # `receive` reports a dead worker
            self._pipe.send_bytes(pickled)

    def _death_error(self) -> RuntimeError:
        self._process.join(SECONDS_TO_EXIT)
        code = self._process.exitcode or 0
        cause = (
            f"was killed by signal: {signal.strsignal(-code)}"
            if code < 0
            else f"had exit code {code}"
        )
        return RuntimeError(
            f"DataLoader worker (pid {self._process.pid}) exited unexpectedly: it {cause}. "
            f"{RESUME_ADVICE}"
        )


def _work(
    server: LaneServer, setup: Setup, pipe: Connection, replies: Connection, questions: Connection
) -> None:
    """The worker's main function, which answers requests until the pipe is closed."""
    gc.freeze()  # the parent's garbage may hold CUDA memory, which a forked child can't free
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        where = f"in DataLoader worker process {setup.worker}"
        become_worker(setup.worker, setup.workers, setup.base_seed, server.dataset)
        answer_questions(questions)
        buffers.use(sender := Sender())
        failure = None
        try:
            if setup.init is not None:
                setup.init(setup.worker)
        except Exception:
            failure = ExceptionWrapper(where=where)

        def read() -> Any:
            update, returns = pickle.loads(pipe.recv_bytes())
            sender.take_back(returns)
            return update

        for pass_number, request in (inbox := Inbox(read, _waiter(pipe, 0))):
            reply: Any = Unserved.WITHDRAWN
            try:
                if request is not None:
                    reply = failure or server.serve(request, pass_number)
                message, descriptors = sender.pack(reply, inbox.unreceived)
            except Exception:
                message, descriptors = sender.pack(ExceptionWrapper(where=where))
            reply = None  # free the batch, so that its buffers can be reused
            cost = inbox.charge(sender.cost) if request and setup.is_budgeted else 0
            replies.send_bytes(pickle.dumps((message, cost), 5))
            for descriptor in descriptors:
                send_handle(pipe, descriptor, os.getppid())
                os.close(descriptor)
                _keep_blocking(pipe)


def _waiter(pipe: Connection, seconds: float) -> Callable[[], Any]:
    """A function that waits up to `seconds`, and returns whether `pipe` can be read.

    `Connection.poll` builds a selector at each call, which costs a tenth of a batch's transfer.
    """
    if not hasattr(select, "poll"):
        return partial(pipe.poll, seconds)
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return partial(poller.poll, seconds * 1000)


def _keep_blocking(pipe: Connection) -> None:
    """Undo any `socket.setdefaulttimeout`, which passing a descriptor applies to the pipe."""
    os.set_blocking(pipe.fileno(), True)


def _close_main_ends() -> None:
    for end in list(_main_ends):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_main_ends)
