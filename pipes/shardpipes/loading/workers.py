"""Making batches in torch's worker processes, or in this one.

To torch this is a map-style data set whose indices are requests. That lets the main process tell
even persistent workers what to run, with no shared memory and no collective, and each batch
brings its lane's state along.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils.data import DataLoader, Dataset

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.run import Run
from shardpipes.integrations.torch_internals import stop_workers
from shardpipes.loading.driver import Driver
from shardpipes.order.keys import derive
from shardpipes.stages.expand import itself

# The arguments of torch's `DataLoader` that concern its processes.
OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "pin_memory_device"),
)


class Place(NamedTuple):
    """A lane's state before its batch `number`."""

    number: int
    state: State


class Opening(NamedTuple):
    run: Run
    place: Place
    isolated: bool  # whether the process may have other passes of the pipe open


class Request(NamedTuple):
    """Move a lane on to its batch `number`, and make that batch if it is for some `turn`."""

    worker: int
    lane: int
    number: int
    turn: int | None
    opening: Opening | None  # with the first request for a lane


# The batch, if one was asked for, and the lane's state after it. None once the lane has ended.
Reply: TypeAlias = tuple[Any, State] | None


@dataclass(slots=True)
class _OpenLane:
    cursor: Cursor
    number: int
    tracked: bool


class _LaneHost(Dataset[Reply]):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lanes: dict[int, _OpenLane] = {}
        self._pass = 0

    def __getitem__(self, index: tuple[int, Request | None]) -> Reply:
        number_of_pass, request = index
        if number_of_pass != self._pass:
            self._pass, self._lanes = number_of_pass, {}
        return None if request is None else self.serve(request)

    def serve(self, request: Request) -> Reply:
        _, name, number, turn, opening = request
        if opening is not None:
            run, place, isolated = opening
            plan = self._driver.plan
            cursor = (plan.open_lane if isolated else plan.open)(run, place.state)
            self._lanes[name] = _OpenLane(cursor, place.number, run.needs.states)
        if (lane := self._lanes.get(name)) is None:
            return None
        batch, stop = None, number + (turn is not None)
        for batch in islice(lane.cursor.items, stop - lane.number):  # noqa: B007
            lane.number += 1
        if lane.number < stop:
            del self._lanes[name]
            return None
        return None if turn is None else batch, lane.cursor.state() if lane.tracked else None


class _Indices:
    def __init__(self) -> None:
        self.make: Callable[[], Iterator[Any]] = lambda: iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.make()


class Workers:
    """The processes of one loader. `options` are those of torch's `DataLoader`."""

    def __init__(self, driver: Driver, options: dict[str, Any]) -> None:
        self.given = options
        self._driver = driver
        self._indices = _Indices()
        self._seeds = torch.Generator()
        self._options: dict[str, Any] = options | {"generator": options["generator"] or self._seeds}
        self._persistent = self._loader() if options["persistent_workers"] else None
        self._passes = 0

    @property
    def in_process(self) -> bool:
        return not (self._options["num_workers"] or self._options["pin_memory"])

    def replies(self, run: Run, requests: Iterator[Request]) -> Iterator[tuple[Request, Reply]]:
        """Each request with its reply, in order. The workers take requests a little ahead."""
        if self.in_process:
            serve = _LaneHost(self._driver).serve
            return ((request, serve(request)) for request in requests)
        return self._through_torch(run, requests)

    def _through_torch(
        self, run: Run, requests: Iterator[Request]
    ) -> Iterator[tuple[Request, Reply]]:
        self._passes = this_pass = self._passes + 1
        sent: deque[Request | None] = deque()

        def indices() -> Iterator[tuple[int, Request | None]]:
            """torch deals indices in turn, so a worker that is not asked gets an empty one."""
            due = 0
            for request in requests:
                for one in [None] * ((request.worker - due) % run.consumer.workers) + [request]:
                    sent.append(one)
                    yield this_pass, one
                due = request.worker + 1

        # Drawing from the global generator would make a resumed run differ from an unbroken one.
        place = (run.consumer.rank, run.seeds.offset, run.seeds.epoch, run.start)
        self._seeds.manual_seed(derive(torch.initial_seed(), *place))
        self._indices.make = indices
        replies = iter(self._loader() if self._persistent is None else self._persistent)
        try:
            for reply in replies:
                if (request := sent.popleft()) is not None:
                    yield request, reply
                if self._persistent is not None and self._passes != this_pass:
                    raise RuntimeError("a newer iterator of this loader has taken its workers")
        finally:
            if self._persistent is None and self._options["num_workers"]:
                stop_workers(replies)

    def _loader(self) -> DataLoader[Any]:
        host = _LaneHost(self._driver)
        return DataLoader(host, None, sampler=self._indices, collate_fn=itself, **self._options)
