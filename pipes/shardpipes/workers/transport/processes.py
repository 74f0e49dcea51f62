"""A worker that is a process, with a pipe to the main process and one back."""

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
from shardpipes.state.requests import Reply, Request
from shardpipes.torch_compat.torch_workers import ExceptionWrapper, become_worker
from shardpipes.workers.lane_server import LaneServer
from shardpipes.workers.pinning import Twins
from shardpipes.workers.transport.parcels import Receiver, Sender
from shardpipes.workers.transport.setup import SECONDS_TO_EXIT, Setup

TO_GO_ON = "No batch is lost: call loader.load_state_dict(loader.state_dict()) and iterate again."
_SECONDS_BETWEEN_CHECKS = 0.1

# A worker sees the main process go only if no other process holds that end of its pipe.
_main_ends: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class WorkerProcess:
    def __init__(self, host: LaneServer, setup: Setup, context: Any) -> None:
        # The first is a socket, which can also bring descriptors back. Replies have their own pipe,
        # as reading one from the socket would wake the worker for nothing.
        self._pipe, requests = context.Pipe()
        self._replies, replies = context.Pipe(duplex=False)
        _main_ends.update((self._pipe, self._replies))
        self._has_reply = _waiter(self._replies)
        self._pinner, self._twins, self._dismissed = setup.pinner, Twins(), False
        self._receiver = Receiver(
            self._twins.add if setup.pinner and setup.pinner.for_own_copy else None
        )
        self._process = context.Process(
            target=_work, args=(host, setup, requests, replies), daemon=True
        )
        with requests, replies:
            self._process.start()

    def send(self, number_of_pass: int, request: Request) -> None:
        message = pickle.dumps((number_of_pass, tuple(request), self._receiver.returns()))
        with suppress(ConnectionError):  # `receive` says what became of the worker
            self._pipe.send_bytes(message)

    def receive(self, timeout: float) -> Reply | ExceptionWrapper:
        deadline = time.monotonic() + timeout
        try:
            while not self._has_reply():
                if self._dismissed:
                    return None
                if not self._process.is_alive():  # and a child of its own holds the pipe
                    raise EOFError
                if timeout and time.monotonic() >= deadline:
                    raise queue.Empty
            parcel = pickle.loads(self._replies.recv_bytes())
            descriptors = [recv_handle(self._pipe) for _ in parcel[1]]
            if descriptors:
                _keep_blocking(self._pipe)
        except (EOFError, ConnectionError):
            raise self._death() from None
        reply: Reply | ExceptionWrapper = self._receiver.unpack(parcel, descriptors)
        if self._pinner and isinstance(reply, tuple):
            return self._pinner.received(reply[0], self._twins), *reply[1:]
        return reply

    def dismiss(self) -> None:
        """End any `receive` in another thread."""
        self._dismissed = True

    def hang_up(self) -> None:
        self._pipe.close()
        self._replies.close()

    def abort(self) -> None:
        self._process.kill()

    def wait(self) -> None:
        self._process.join(SECONDS_TO_EXIT)
        if self._process.is_alive():
            self._process.kill()
            self._process.join()
        self._process.close()

    def _death(self) -> RuntimeError:
        self._process.join(SECONDS_TO_EXIT)
        code = self._process.exitcode or 0
        how = (
            f"was killed by signal: {signal.strsignal(-code)}" if code < 0 else f"gave code {code}"
        )
        return RuntimeError(
            f"DataLoader worker (pid {self._process.pid}) exited unexpectedly: it {how}. {TO_GO_ON}"
        )


def _work(host: LaneServer, setup: Setup, pipe: Connection, replies: Connection) -> None:
    gc.freeze()  # the parent's garbage may hold CUDA memory, which a forked child can't free
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        where = f"in DataLoader worker process {setup.worker}"
        become_worker(setup.worker, setup.workers, setup.base_seed, host.dataset)
        buffers.use(sender := Sender())
        failure = None
        try:
            if setup.init is not None:
                setup.init(setup.worker)
        except Exception:
            failure = ExceptionWrapper(where=where)
        while True:
            number_of_pass, request, returns = pickle.loads(pipe.recv_bytes())
            sender.take_back(returns)
            try:
                reply = failure or host.serve(Request(*request), number_of_pass)
                parcel, descriptors = sender.pack(reply)
            except Exception:
                parcel, descriptors = sender.pack(ExceptionWrapper(where=where))
            reply = None
            replies.send_bytes(pickle.dumps(parcel, 5))
            for descriptor in descriptors:
                send_handle(pipe, descriptor, os.getppid())
                os.close(descriptor)
                _keep_blocking(pipe)


def _waiter(pipe: Connection) -> Callable[[], Any]:
    """`Connection.poll` builds a selector each time, which costs a tenth of a hand-over."""
    if not hasattr(select, "poll"):
        return partial(pipe.poll, _SECONDS_BETWEEN_CHECKS)
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return partial(poller.poll, _SECONDS_BETWEEN_CHECKS * 1000)


def _keep_blocking(pipe: Connection) -> None:
    """Passing a descriptor applies any `socket.setdefaulttimeout` to the pipe."""
    os.set_blocking(pipe.fileno(), True)


def _close_main_ends() -> None:
    for end in list(_main_ends):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_main_ends)
