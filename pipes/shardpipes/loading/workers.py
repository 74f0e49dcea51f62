"""Running a pass in torch's worker processes.

To torch this is a map-style data set whose indices are requests. That lets the main process tell
even persistent workers what to run, with no shared memory and no collective, and each batch
brings its worker's state along.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, cycle, repeat
from typing import Any, Literal, TypeAlias

import torch
from torch.utils.data import DataLoader, Dataset

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.run import Run
from shardpipes.core.traits import Trait
from shardpipes.integrations.torch_internals import stop_workers
from shardpipes.loading.driver import Driver
from shardpipes.order.keys import derive
from shardpipes.stages.cycle import rank_ran_dry
from shardpipes.stages.expand import itself

# Open this pass and take a batch; take the next batch; or do nothing, to let a turn go by.
Request: TypeAlias = tuple[Run, State] | Literal["next", "wait"]
# The worker, its batch, and its state after that batch.
Delivery: TypeAlias = tuple[int, Any, State]

# The arguments of torch's `DataLoader` that concern its processes.
OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "pin_memory_device"),
)


class _RequestServer(Dataset[Any]):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._open: tuple[Cursor, bool] | None = None

    def __getitem__(self, request: Request) -> tuple[Any, State] | None:
        if request == "wait":
            return None
        if not isinstance(request, str):
            run, state = request
            self._open = None
            self._open = self._driver.plan.open(run, state), run.needs.states
        if self._open is None:
            return None
        cursor, tracked = self._open
        for batch in cursor.items:
            return batch, cursor.state() if tracked else None
        self._open = None
        return None


class _Requests:
    def __init__(self) -> None:
        self.make: Callable[[], Iterator[Request]] = lambda: iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.make()


class Workers:
    """The processes of one loader. `options` are those of torch's `DataLoader`."""

    def __init__(self, driver: Driver, options: dict[str, Any]) -> None:
        self.given = options
        self._driver = driver
        self._requests = _Requests()
        self._seeds = torch.Generator()
        self._options: dict[str, Any] = options | {"generator": options["generator"] or self._seeds}
        self._persistent = self._loader() if options["persistent_workers"] else None
        self._passes = 0

    def deliveries(self, run: Run, states: dict[int, State], turn: int) -> Iterator[Delivery]:
        """The workers' batches in turn, beginning with worker `turn`, until all have ended."""
        order = [(turn + offset) % run.consumer.workers for offset in range(run.consumer.workers)]
        openers = [
            (replace(run, consumer=replace(run.consumer, worker=worker)), states.get(worker))
            for worker in order
        ]
        replies = self._replies(run, openers, turn)
        self._passes = this_pass = self._passes + 1
        ended: set[int] = set()
        try:
            for worker in cycle(order):
                if self._persistent is not None and self._passes != this_pass:
                    raise RuntimeError("a newer iterator of this loader has taken its workers")
                if (reply := next(replies)) is not None:
                    yield worker, reply[0], reply[1]
                    continue
                ended.add(worker)
                if len(ended) < run.consumer.workers:
                    continue
                # No worker can tell by itself that the others of its rank have nothing either.
                root = self._driver.plan.root
                endless = root.endless and not (root.counted or Trait.MAY_STOP in root.upstream)
                if endless and run.consumer.ranks > 1:
                    raise rank_ran_dry(run.consumer, root)
                return
        finally:
            if self._persistent is None and self._options["num_workers"]:
                stop_workers(replies)

    def _replies(self, run: Run, openers: list[tuple[Run, State]], turn: int) -> Iterator[Any]:
        def requests() -> Iterator[Request]:
            waits: list[Request] = ["wait"] * turn
            return chain(waits, openers, repeat("next"))

        if not self._options["num_workers"] and not self._options["pin_memory"]:
            return map(_RequestServer(self._driver).__getitem__, requests())
        # Drawing from the global generator would make a resumed run differ from an unbroken one.
        place = (run.consumer.rank, run.seeds.offset, run.seeds.epoch, run.start)
        self._seeds.manual_seed(derive(torch.initial_seed(), *place))
        self._requests.make = requests
        replies = iter(self._loader() if self._persistent is None else self._persistent)
        for _ in range(turn):
            next(replies)
        return replies

    def _loader(self) -> DataLoader[Any]:
        server = _RequestServer(self._driver)
        return DataLoader(server, None, sampler=self._requests, collate_fn=itself, **self._options)
