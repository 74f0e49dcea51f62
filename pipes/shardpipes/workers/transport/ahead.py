"""A thread that receives and pins replies while the main one computes."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch

from shardpipes.workers.pinning import Pinner


class ReceivingAhead:
    """Not an executor, which the interpreter would wait for before the workers are dismissed."""

    def __init__(self, pinner: Pinner) -> None:
        self._jobs: SimpleQueue[Callable[[float], Any] | None] = SimpleQueue()
        self._results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._thread = threading.Thread(
            target=self._work, args=(pinner,), name="shardpipes pinning", daemon=True
        )
        self._stopped = False

    def submit(self, receive: Callable[[float], Any]) -> Callable[[float], Any]:
        """What stands for `receive`. These must be called in the order of their submission."""
        if self._thread.ident is None:  # only now, so that no worker is forked beside it
            self._thread.start()
        self._jobs.put(receive)
        return self._next

    def stop(self) -> None:
        """The workers must have been dismissed."""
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
