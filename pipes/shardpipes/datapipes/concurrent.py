"""The function wrappers behind `threadpool_map` and `async_map_batches`."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

_thread = threading.local()


@dataclass(frozen=True, eq=False)
class Initialised:
    """A function that calls `initializer` before its first call in each thread."""

    __wrapped__: Callable[..., Any]
    initializer: Callable[[], Any]

    def __call__(self, *args: Any) -> Any:
        if self not in (done := vars(_thread).setdefault("initialised", set())):
            self.initializer()
            done.add(self)
        return self.__wrapped__(*args)


@dataclass(frozen=True)
class Awaiting:
    """A function of a batch that awaits a coroutine for all its items concurrently."""

    __wrapped__: Callable[[Any], Awaitable[Any]]
    # Makes the output from an item and its result, according to `output_col`.
    merge: Callable[[Any, Any], Any]
    max_concurrency: int

    def __call__(self, batch: list[Any]) -> list[Any]:
        # Use another thread, because this thread may run an event loop already, as in a notebook.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, self._await_batch(batch)).result()

    async def _await_batch(self, batch: list[Any]) -> list[Any]:
        semaphore = asyncio.Semaphore(self.max_concurrency)

        async def await_item(item: Any) -> Any:
            async with semaphore:
                return self.merge(item, await self.__wrapped__(item))

        return await asyncio.gather(*map(await_item, batch))
