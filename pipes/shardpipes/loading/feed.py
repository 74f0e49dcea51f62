"""The loop of `sp.DataLoader`: which pass is next, and how far it has come."""

import copy
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from shardpipes.core.run import Run
from shardpipes.loading.agreement import Agreement
from shardpipes.loading.clock import EpochClock
from shardpipes.loading.driver import Driver, guarded
from shardpipes.loading.progress import Progress
from shardpipes.loading.states import States
from shardpipes.loading.workers import Delivery
from shardpipes.plan.plan import Plan


class Route(NamedTuple):
    """How the batches of one pass get from the workers to the caller."""

    # Told the steps that are left, if known. Says whether the caller keeps a batch in reserve.
    begin: Callable[[int | None], bool]
    fetch: Callable[[Run, Progress], Iterator[Delivery]]
    # Takes and gives (batch, place) pairs. It may read ahead, and may end the epoch early.
    gate: Callable[[Iterator[Any]], Iterator[Any]]


@dataclass
class _Turn:
    """What the feed remembers of its latest iterator, which it must not keep alive."""

    iterator: "weakref.ref[Pass]"
    begun: bool = False
    # Whether it is the pass that was last named. Until its next batch, a new one replaces it.
    answers_name: bool = False


class Feed:
    def __init__(self, driver: Driver, clock: EpochClock, workers: int) -> None:
        self.driver, self.clock, self.workers = driver, clock, workers
        self.progress = Progress(clock.upcoming)
        self._turn: _Turn | None = None
        self._agreement = Agreement()

    @property
    def plan(self) -> Plan:
        return self.driver.plan

    @property
    def running_epoch(self) -> int | None:
        return None if self._running() is None else self.progress.epoch

    def states(self) -> States:
        return States(self.plan, self.driver.world(), self._run())

    def set_epoch(self, epoch: int) -> None:
        turn, running = self._turn, self._running()
        if turn is not None and running is not None and turn.begun:
            self.clock.name(epoch)
            turn.answers_name = False
            return
        spent = turn is not None and running is None and not turn.answers_name
        if epoch != self.progress.epoch or spent:
            if not spent and self._is_loaded_and_unfinished():
                self.driver.warn(
                    f"set_epoch({epoch}) gives up the rest of the loaded epoch "
                    f"{self.progress.epoch}. To finish it, start your loop at loader.epoch."
                )
            self.move_to(Progress(epoch))
        if turn is not None and running is not None:
            self.clock.name(epoch)
            self._turn, turn.answers_name, running.progress = turn, True, self.progress

    def let_running_pass_answer(self, epoch: int) -> None:
        """Take the last `set_epoch` to have meant the running pass, if that is over `epoch`."""
        if self._turn is not None and self.running_epoch == epoch:
            self._turn.answers_name = True

    def move_to(self, progress: Progress) -> None:
        self.progress, self._turn = progress, None
        self.clock.name(progress.epoch)

    def upcoming(self) -> Progress:
        """Where the next pass would begin."""
        if self._turn is None:
            return self.progress
        if self._turn.answers_name and not self._turn.begun:
            return copy.deepcopy(self.progress)
        return Progress(self.clock.upcoming)

    def length(self) -> int:
        over = self._running() is None or self.clock.pending
        progress = self.upcoming() if over else self.progress
        return progress.steps_before + self.plan.length(progress.rest_of(self._run()))

    def whole_length(self, epoch: int) -> int:
        return self.plan.length(Progress(epoch).rest_of(self._run()))

    def new_pass(self, route: Route) -> "Pass":
        self.move_to(self.upcoming())
        self.clock.take()
        running = Pass(self, route)
        self._turn = running.turn
        return running

    def batches(self, progress: Progress, route: Route) -> Iterator[Any]:
        plan, run = self.plan, progress.rest_of(self._run())
        self.driver.advise(run)
        self._agreement.begin(plan, self.driver.world(), run)
        keeps_reserve = route.begin(plan.length(run) if plan.sized else None)
        deliveries = route.fetch(run, progress)
        if plan.counted:
            deliveries = islice(deliveries, plan.steps(run).of_rank(run.consumer.rank))
        batches = ((batch, (worker, state)) for worker, batch, state in deliveries)

        def record(worker: int, state: Any) -> None:
            progress.workers[worker], progress.turn = state, (worker + 1) % run.consumer.workers

        if progress.replay:
            for _, place in islice(batches, progress.steps):
                record(*place)
            progress.replay = False
        for delivered, (batch, place) in enumerate(route.gate(batches), 1):
            self._agreement.step(delivered)
            if keeps_reserve:
                progress.hold_in_reserve()
            record(*place)
            progress.steps += 1
            yield batch
        self._agreement.confirm()
        if self.progress is progress:
            self.move_to(self.upcoming())

    def _running(self) -> "Pass | None":
        return None if self._turn is None else self._turn.iterator()

    def _run(self) -> Run:
        run = self.plan.run(self.driver.world(), 0, max(self.workers, 1))
        return run.needing(states=not self.plan.counted)

    def _is_loaded_and_unfinished(self) -> bool:
        progress, plan = self.progress, self.plan
        if not (progress.loaded and progress.steps):
            return False
        return not plan.counted or plan.steps(progress.rest_of(self._run())).count > 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on with the next pass."""
        progress, clock = copy.deepcopy(self.upcoming()), copy.copy(self.clock)
        return vars(self) | {"progress": progress, "clock": clock, "_turn": None}


class Pass:
    """One epoch. Nothing starts before the first batch, so that `set_epoch` can still name it."""

    def __init__(self, feed: Feed, route: Route) -> None:
        self.progress, self.turn = feed.progress, _Turn(weakref.ref(self))
        self._feed, self._route = feed, route
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        if self.turn.answers_name and self._feed.progress is self.progress:
            self.turn.answers_name = False
            self._feed.clock.count(self.progress.epoch)
        if self._batches is None:
            self.turn.begun = True
            self._batches = guarded(self._feed.batches(self.progress, self._route))
        return next(self._batches)

    def __len__(self) -> int:
        return self._feed.length()
