"""A thread that receives and pins replies while the main thread computes."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch

from shardpipes.workers.pinning import Pinner


class PinningThread:
    """Calls the workers' `receive` methods, which pin the batches, in a background thread.

    It is not an executor, as the interpreter would wait for an executor at exit, before the workers
    have been stopped.
    """

    def __init__(self, pinner: Pinner) -> None:
        self._jobs: SimpleQueue[Callable[[float], Any] | None] = SimpleQueue()
        self._results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._thread = threading.Thread(
            target=self._work, args=(pinner,), name="shardpipes pinning", daemon=True
        )
        self._stopped = False

    def submit(self, receive: Callable[[float], Any]) -> Callable[[float], Any]:
        """Queue a call of `receive`, and return a function that waits for its result.

        The returned functions take a timeout, and must be called in the order of submission.
        """
        if self._thread.ident is None:  # start late, so that no worker is forked while it runs
            self._thread.start()
        self._jobs.put(receive)
        return self._next

    def stop(self) -> None:
        """End the thread. Call `dismiss` on the workers first, or a `receive` may block it."""
        self._stopped = True
        self._jobs.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _next(self, timeout: float) -> Any:
        reply, error = self._results.get(timeout=timeout or None)
        if error is not None:
            raise error
        return reply

    def _work(self, pinner: Pinner) -> None:
        torch.set_num_threads(1)
        while (receive := self._jobs.get()) is not None and not self._stopped:
            try:
                pinner.enter_thread()
                self._results.put((receive(0), None))
            except BaseException as error:
                self._results.put((None, error))
