"""Reporting a batch that does not come: a warning after a minute, and an error at `timeout=`.

Both say what the stuck thread is doing, which is read from its stack only then.
"""

import ctypes
import queue
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from shardpipes.callstack import own_frames
from shardpipes.core.cursor import tally
from shardpipes.core.user_code import activity
from shardpipes.errors import ShardpipesWarning, warn

T = TypeVar("T")

RESUME_ADVICE = (
    "No batch is lost: call loader.load_state_dict(loader.state_dict()) and iterate again."
)
NO_ANSWER = "does not say what it is doing; it may be starting, or be held by a library's own code"
SECONDS_TO_WARNING = 60.0
_SECONDS_TO_ANSWER = 1.0
# Programs hardly use this signal, and it is ignored by default. Windows does not have it.
_SIGNAL = getattr(signal, "SIGURG", None)


def activity_of(thread: int | None) -> str:
    """Say what a thread of this process is doing."""
    return activity(sys._current_frames().get(thread or 0))


def _warning(doing: str) -> str:
    return (
        f"a batch has not come for {SECONDS_TO_WARNING:g} seconds: {doing}. To get an error from a "
        "batch that takes too long, give the loader a timeout=."
    )


def _timed_out(timeout: float, doing: str) -> RuntimeError:
    return RuntimeError(f"DataLoader timed out after {timeout} seconds: {doing}. {RESUME_ADVICE}")


class ReplyWaiter:
    """Waits for the replies of one group of workers. It warns at most once."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._warns = not 0 < timeout <= SECONDS_TO_WARNING

    def reply(self, receive: Callable[[float], T], number: int, worker: Any) -> T:
        """Return the result of `receive`, which waits for `worker` and may raise `queue.Empty`."""
        timeout = self._timeout
        try:
            return receive(SECONDS_TO_WARNING if self._warns else timeout)
        except queue.Empty:
            doing = f"worker {number} {worker.activity()}"
        if self._warns:
            self._warns = False
            warn(_warning(doing))
            with suppress(queue.Empty):
                return receive(timeout and timeout - SECONDS_TO_WARNING)
            doing = f"worker {number} {worker.activity()}"
        raise _timed_out(timeout, doing)


def answer_questions(connection: Connection) -> None:
    """Make this worker process tell `ask` what its main thread is doing.

    A thread answers, which works while the main thread waits in a library's own code. If that code
    holds the GIL, as a regular expression does, a signal handler may still get to run.
    """

    def answer(*_: Any) -> None:
        connection.send(activity_of(threading.main_thread().ident))

    def serve() -> None:
        with suppress(EOFError, OSError):
            while True:
                connection.recv_bytes()
                answer()

    threading.Thread(target=serve, name="shardpipes stalls", daemon=True).start()
    if _SIGNAL is not None:
        signal.signal(_SIGNAL, lambda _, frame: connection.send(activity(frame)))


def ask(connection: Connection, send_signal: Callable[[int], None]) -> str:
    """Ask a worker process what it is doing. See `answer_questions`."""
    with suppress(EOFError, OSError):
        while connection.poll():  # This is a late answer to an earlier question.
            connection.recv_bytes()
        connection.send_bytes(b"?")
        if not connection.poll(_SECONDS_TO_ANSWER) and _SIGNAL is not None:
            send_signal(_SIGNAL)
        if connection.poll(_SECONDS_TO_ANSWER):
            return str(connection.recv())
    return NO_ANSWER


class _Interruption(BaseException):
    """Raised in a stuck thread. It is no `Exception`, which `on_error="skip"` would swallow."""


def watched(batches: Iterator[T], timeout: float) -> Iterator[T]:
    """Yield `batches`, which the calling thread makes itself, while another thread times each."""
    batches, made = tally(batches)

    def timed() -> Generator[T, None, None]:
        watch.start()
        try:
            yield from batches
        except _Interruption as interruption:
            raise watch.error.with_traceback(interruption.__traceback__) from None
        finally:
            watch.ended.set()

    watch = _Watch(generator := timed(), made, timeout)
    return generator


class _Watch:
    """A thread that looks now and then whether a generator is still making the same batch."""

    # The watch whose thread has sent the signal to the main thread, and the batch that it saw.
    _signalled: "tuple[_Watch, int] | None" = None

    def __init__(self, generator: Any, made: Callable[[], int], timeout: float) -> None:
        self._generator, self._made, self._timeout = weakref.ref(generator), made, timeout
        self._has_handler = False
        self.ended = threading.Event()
        self.error: Exception = RuntimeError()  # what an `_Interruption` stands for

    def start(self) -> None:
        self._has_handler = bool(self._timeout) and self._install_handler()
        threading.Thread(target=self._watch, name="shardpipes stalls", daemon=True).start()

    @property
    def _batch(self) -> int | None:
        """The number of the batch that is being made, or None between two batches."""
        return self._made() if getattr(self._generator(), "gi_running", False) else None

    @property
    def _thread(self) -> int:
        """The thread that is running the generator, or 0."""
        frame: Any = getattr(self._generator(), "gi_frame", None)
        threads = sys._current_frames()
        return next((thread for thread in threads if frame in own_frames(threads[thread])), 0)

    @classmethod
    def _install_handler(cls) -> bool:
        """Handle the signal, unless the program does. Only a signal ends a sleep or a read."""
        if _SIGNAL is None or threading.current_thread() is not threading.main_thread():
            return False
        if signal.getsignal(_SIGNAL) == signal.SIG_DFL:
            signal.signal(_SIGNAL, cls._on_signal)
        return signal.getsignal(_SIGNAL) == cls._on_signal

    @classmethod
    def _on_signal(cls, *_: Any) -> None:
        signalled, cls._signalled = cls._signalled, None
        if signalled is not None and signalled[0]._batch == signalled[1]:
            raise _Interruption

    def _watch(self) -> None:
        timeout, warns = self._timeout, True
        batch, since = self._batch, time.monotonic()
        while not self.ended.wait(min(timeout or SECONDS_TO_WARNING, SECONDS_TO_WARNING) / 20):
            if batch is None or self._batch != batch:
                batch, since = self._batch, time.monotonic()
            elif 0 < timeout <= time.monotonic() - since:
                self._interrupt(batch, _timed_out(timeout, self._doing()))
                if not self.ended.wait(_SECONDS_TO_ANSWER) and self._batch == batch:
                    with suppress(ShardpipesWarning):
                        warn(f"{self.error} The error is raised once that call returns to Python.")
                    return
            elif warns and time.monotonic() - since >= SECONDS_TO_WARNING:
                warns = False
                try:
                    warn(_warning(self._doing()))
                except ShardpipesWarning as error:  # The program treats warnings as errors.
                    self._interrupt(batch, error)

    def _doing(self) -> str:
        return f"the loader {activity_of(self._thread)}"

    def _interrupt(self, batch: int, error: Exception) -> None:
        self.error, thread = error, self._thread
        if self._has_handler and thread == threading.main_thread().ident and _SIGNAL:
            _Watch._signalled = self, batch
            signal.pthread_kill(thread, _SIGNAL)
        elif self._batch == batch:
            raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in_thread(ctypes.c_ulong(thread), ctypes.py_object(_Interruption))
