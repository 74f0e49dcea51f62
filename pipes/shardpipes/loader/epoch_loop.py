"""The loop of `sp.DataLoader`: which epoch is next, and how far the current one has come.

`iter(loader)` calls `EpochLoop.new_pass`, which returns an `EpochIterator` and starts nothing. The
first `next()` starts `EpochLoop.batches`, which takes batches from the workers and records each in
`EpochLoop.progress` as it yields it. `state_dict()` saves that progress, so batches that were only
prefetched are never counted.

The loop and its latest iterator share one `Progress` object. When the loader moves elsewhere, as on
`load_state_dict`, it takes a new object, and the old iterator no longer affects it.
"""

import copy
import weakref
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from shardpipes.core import buffers
from shardpipes.core.outer_run import inheriting
from shardpipes.core.run import FORMAT, Run
from shardpipes.loader import seeking
from shardpipes.loader.checkpointer import Checkpointer
from shardpipes.loader.deliveries import Delivery, deliveries
from shardpipes.loader.epoch_iterator import EpochIterator, PassSetup
from shardpipes.loader.iterator_phase import Event, IteratorStatus, Phase
from shardpipes.loader.ranks.attendance import FirstPass
from shardpipes.loader.ranks.coordinator import Coordinator, Joined, Levelled, Purpose, has_peers
from shardpipes.loader.stopwatch import Stopwatch
from shardpipes.order.steps import Steps
from shardpipes.plan.plan import Plan
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.runtime.rank_check import RankCheck, channel
from shardpipes.runtime.side_by_side import OpenPass
from shardpipes.state.clock import EpochClock
from shardpipes.state.header import saved_fields
from shardpipes.state.lanes import Cut
from shardpipes.state.progress import Change, Progress, Repeat
from shardpipes.state.usage import Usage, by_step, has_usage
from shardpipes.torch_compat import distributed_checkpoint, hooks
from shardpipes.workers.pool import Workers


class EpochLoop:
    """The mutable part of a loader: its position, its next epoch and its latest iterator."""

    def __init__(
        self,
        runtime: PipeRuntime,
        clock: EpochClock,
        workers: int,
        lanes: int | None,
        *,
        splits_unasked: bool,
    ) -> None:
        self.runtime, self.clock, self.workers, self.lanes = runtime, clock, workers, lanes
        self.progress = Progress(clock.upcoming)
        self.stopwatch = Stopwatch()
        self.resumed = False  # Whether a state was ever loaded.
        self._order_format = FORMAT  # See `Run.order_format`.
        self._status = IteratorStatus(Phase.DETACHED)  # That of the latest iterator.
        self._iterator: weakref.ref[EpochIterator] | None = None
        self._loaded: Progress | None = None  # The loaded position, if this epoch was resumed.
        self._rank_check = RankCheck()
        self._checkpointer = Checkpointer()
        self._coordinator = Coordinator(
            splits_unasked=splits_unasked, is_counted=runtime.graph.counted
        )
        self.levelled: Levelled = "auto"
        self.repeated = 0  # The items that this rank has delivered as padding.
        self.too_long = dict.fromkeys(Cut._fields, 0)  # The sum of the delivered `Cut`s.
        self._loads, self._is_unused = 0, True  # It is unused until a pass, and again after a load.
        self._first_pass: FirstPass | None = None  # Set while the latest iterator is the first.

    @property
    def plan(self) -> Plan:
        return self.runtime.plan

    @property
    def running_epoch(self) -> int | None:
        """The epoch of the iterator that is in use, or None if there is none."""
        return None if self._running() is None else self.progress.epoch

    def save(self, *, gather: bool, earlier: Progress | None = None) -> dict[str, Any]:
        """The state at the current position, or at an `earlier` one."""
        progress = earlier or self.progress.before_last_batch or self.progress
        loaded = self._loaded and (self._loaded.epoch, self._loaded.steps)
        return self._checkpointer.save(
            self.plan,
            self.runtime.world(),
            self._run(),
            progress,
            self._coordinator.latest,
            is_as_loaded=loaded == (progress.epoch, progress.steps),
            gather=gather,
        )

    def sources(self) -> dict[str, dict[str, float]]:
        """The "sources" of `DataLoader.stats`."""
        mix, rank = self.plan.mix, self._run().consumer.rank
        usage = (self.progress.before_last_batch or self.progress).usage or Usage()
        names = mix.stage.names if mix and mix.traceable else ()
        return (usage.of_rank(rank) if self.plan.counted else usage).report(names)

    def load(self, state: Any, *, allow_changes: bool) -> None:
        states = state if isinstance(state, list | tuple) and state else [state]
        states = list(map(distributed_checkpoint.with_all_ranks, states))
        order_format = saved_fields(states[0])["order_format"]
        run = self._run(order_format)
        progress = self._checkpointer.load(
            self.plan,
            self.runtime.world(),
            run,
            states,
            allow_changes=allow_changes,
        )
        is_in_place = (progress.epoch, progress.steps) == (self.progress.epoch, self.progress.steps)
        if is_reload := is_in_place and not self._is_unused:
            self._rank_check.note_retry()
        self._order_format = order_format
        self._loads, self._is_unused = self._loads + 1, True
        self._coordinator.note_load(is_reload=is_reload)
        self._status.record(Event.LOAD)
        if (unstarted := self._running()) is not None:
            self._set_progress(progress)
            unstarted.progress = progress
            self._note_first_pass()
        else:
            self.move_to(progress)
        self._loaded, self.resumed = self.progress.copy(), True

    def skip(self, count: int, workers: Workers) -> None:
        """Move `count` batches ahead. A running iterator follows, or ends if its epoch is over."""

        def deliver(progress: Progress) -> Iterator[Delivery]:
            with self._joined(progress, workers, "skip") as joined:
                yield from joined.deliveries

        if self._running() is None and (start := self._start_of_peek()) is not None:
            self.move_to(start)
        running, before = self._running(), self.progress
        next_epoch = self.clock.upcoming if self.clock.pending else before.epoch
        self._set_progress(seeking.skipped(self.plan, self._run(), before, count, deliver))
        continues = running is not None and self.progress.epoch == before.epoch
        self._status.record(Event.SKIP if continues else Event.MOVE)
        if running is not None:
            running.continue_from(self.progress if continues else None)
            # A trainer will still use the batch that it fetched ahead, so a state must not skip it.
            self.progress.before_last_batch = before.before_last_batch
        if continues:
            self.clock.set_epoch(next_epoch)
            self.apply_epoch_to_iterator(next_epoch)
        self._first_pass, self._is_unused = None, not continues

    def batch_at(self, step: int, workers: Workers) -> Any:
        known = [progress for progress in (self.progress, self._loaded) if progress is not None]
        deliver = partial(self._deliveries, workers=workers)
        return seeking.batch_at(self.plan, self._run(), known, step, deliver)

    def rehearsed(self, progress: Progress, workers: Workers) -> Generator[Any]:
        """The epoch's batches after `progress`, levelled with all ranks. The loader stays put."""
        progress = progress.copy()
        with copy.copy(self)._joined(progress, workers, "skip") as joined:
            for batch, changes in joined.deliveries:
                progress.record(changes)
                progress.steps += 1
                yield batch

    def first_run(self) -> Run:
        """The `Run` of this rank's first lane, from the start of the epoch."""
        run = self._run().seeded(epoch=self.progress.epoch)
        return (
            run if self.plan.counted else run.of_lane(min(Progress(0).lane_progress(run).positions))
        )

    def from_the_start(self, workers: Workers) -> Iterator[Delivery]:
        """This epoch's batches from its start, without moving the loader."""
        return self._deliveries(Progress(self.progress.epoch), workers)

    def set_epoch(self, epoch: int) -> None:
        """Apply `epoch` to an iterator that has not started yet, or else to the next iterator."""
        phase, running = self._status.phase, self._running()
        if running is not None:
            if not phase.is_running:
                self._change_epoch(epoch)
                running.progress = self.progress
                self._note_first_pass()
            self.clock.set_epoch(epoch)
            self._status.record(Event.SET_EPOCH)
        elif phase.is_attached and not phase.has_epoch_set:
            # The last iterator was dropped, and has used its epoch up unless it was a peek.
            start = self._start_of_peek()
            self.move_to(start if start and start.epoch == epoch else Progress(epoch))
        elif epoch != self.progress.epoch:
            self._change_epoch(epoch)
            self._status.record(Event.MOVE)

    def apply_epoch_to_iterator(self, epoch: int) -> None:
        """Take the last `set_epoch` to mean the current iterator, if that is in `epoch`."""
        if self.running_epoch == epoch:
            self._status.record(Event.APPLY_EPOCH)

    def move_to(self, progress: Progress) -> None:
        """Make the next iterator start at `progress`."""
        self._set_progress(progress)
        self._status.record(Event.MOVE)
        self._first_pass = None

    def upcoming(self) -> Progress:
        """Where the next pass would begin."""
        if not self._status.phase.is_attached:
            return self.progress
        if self._status.phase is Phase.EPOCH_SET:
            return copy.deepcopy(self.progress)
        start = self._start_of_peek()
        if start and not (self.clock.pending and self.clock.upcoming != start.epoch):
            return start
        return Progress(self.clock.upcoming, usage=self.progress.usage)

    def length(self) -> int:
        """`len(loader)`: the steps of the running epoch, or else of the next one."""
        over = self._running() is None or self.clock.pending
        progress = self.upcoming() if over else self.progress
        return progress.steps_before_resume + self.plan.length(progress.rest_of(self._run()))

    def whole_length(self, epoch: int) -> int:
        """The number of steps that `epoch` has if it runs from its start."""
        return self.plan.length(Progress(epoch).rest_of(self._run()))

    def steps(self, progress: Progress) -> Steps:
        """The `Steps` of a counted pipe, from the position at which `progress` resumed."""
        return self.plan.steps(progress.rest_of(self._run()))

    def new_pass(self, setup: PassSetup) -> EpochIterator:
        """Make the iterator for `iter(loader)`, and detach the previous one."""
        self.move_to(self.upcoming())
        if not self.progress.loaded:  # A stream may iterate this loader inside a resumed pipe.
            self._order_format = min(self._order_format, inheriting(self._run()).order_format)
        self.clock.take()
        self._status = IteratorStatus(Phase.CREATED)
        self._note_first_pass()
        iterator = EpochIterator(self, setup, self._status)
        self._iterator = weakref.ref(iterator)
        return iterator

    def batches(self, progress: Progress, setup: PassSetup) -> Iterator[Any]:
        """Yield the rest of the epoch, and record each batch in `progress`."""
        plan, world, run = self.plan, self.runtime.world(), progress.rest_of(self._run())
        lanes = self.lanes if run.lanes.fixed or not plan.counted else None
        self.runtime.advise(run)
        start = progress.start if plan.counted else progress.lane_progress(run).schedule.start
        self._rank_check.begin(plan, world, run, lanes, start, loaded=progress.loaded)
        open_pass = OpenPass(plan, run)
        done = progress.steps_since_resume
        setup.on_begin(max(plan.length(run) - done, 0) if plan.sized else None)
        fetches_ahead = hooks.fetches_ahead()
        is_followed = self.progress is progress
        first_pass = self._first_pass if is_followed else None
        purpose: Purpose = "first" if first_pass else "later"
        self._is_unused = False
        pool = buffers.use()  # The reference keeps the reusable buffers alive during the pass.
        with self._joined(
            progress, setup.get_workers(), purpose if is_followed else "detached"
        ) as (batches, post):
            for delivered, (batch, changes) in enumerate(setup.wrap(batches), 1):
                self._rank_check.step(delivered)
                if fetches_ahead:
                    progress.before_last_batch = progress.copy()
                if changes:
                    progress.record(changes, delivered=True)
                    self.repeated += isinstance(changes[-1], Repeat)
                    self._count_cuts(changes)
                progress.steps += 1
                if post:
                    post()
                try:
                    yield batch
                except GeneratorExit:
                    if first_pass:
                        first_pass.note_break(progress)
                    raise
        del pool, open_pass
        if progress.by_lane:
            self._count_cuts(progress.by_lane.late_cuts)
        if (counted := progress.counted_pass) and has_usage(plan):
            # The usage is that of all ranks, so it includes a last step that this rank is not in.
            made = progress.steps_since_resume
            if made < counted.steps.count:
                progress.record(next(by_step(counted, made)), delivered=True)
        self._rank_check.confirm()
        if self.progress is progress:
            self._first_pass = None
            self.move_to(self.upcoming())

    def _count_cuts(self, changes: Iterable[Change]) -> None:
        for cut in changes:
            if isinstance(cut, Cut):
                self.too_long["documents"] += cut.documents
                self.too_long["tokens"] += cut.tokens

    def _joined(
        self, progress: Progress, workers: Workers, purpose: Purpose
    ) -> AbstractContextManager[Joined]:
        run, world = progress.rest_of(self._run()), self.runtime.world()
        return self._coordinator.joined(
            self.plan, world, run, progress, workers, purpose, self.levelled
        )

    def _note_first_pass(self) -> None:
        """Remember where the latest iterator starts, if it is the first since a load."""
        if self._is_unused:
            plan, key = self.plan, None
            if has_peers(plan, self.runtime.world()):
                name = f"{self._rank_check.name}/break/{self._loads}"
                key = channel(name, plan.options.ranks.group)
            start = replace(self.progress.copy(), usage=self.progress.usage or Usage())
            self._first_pass = FirstPass(start, key)

    def _start_of_peek(self) -> Progress | None:
        """Where the latest iterator started, if it was only a peek and so does not count."""
        if (first_pass := self._first_pass) is None or not first_pass.is_peek(self.progress):
            return None
        return first_pass.start.copy()

    def _running(self) -> EpochIterator | None:
        """The latest iterator, if the caller still holds it and the loader still follows it."""
        return self._iterator() if self._iterator and self._status.phase.is_attached else None

    def _change_epoch(self, epoch: int) -> None:
        if epoch == self.progress.epoch:
            return
        if self._is_loaded_and_unfinished():
            self.runtime.warn(
                f"set_epoch({epoch}) discards the rest of the loaded epoch "
                f"{self.progress.epoch}. To finish it, start your loop at loader.epoch."
            )
        self._set_progress(Progress(epoch))

    def _set_progress(self, progress: Progress) -> None:
        if progress.epoch != self.progress.epoch or not progress.steps:
            self._loaded = None
        progress.usage = progress.usage or self.progress.usage
        self.progress = progress
        self.clock.set_epoch(progress.epoch)

    def _deliveries(self, progress: Progress, workers: Workers) -> Iterator[Delivery]:
        return deliveries(self.plan, progress.rest_of(self._run()), progress, workers)

    def _run(self, order_format: int | None = None) -> Run:
        """This rank's `Run`, before the epoch and the position are applied to it."""
        run = self.plan.run(self.runtime.world(), 0, max(self.workers, 1))
        run = replace(run, order_format=order_format or self._order_format)
        if self.levelled == "auto":
            run = self.plan.padding(run)
        elif self.levelled == "always" and self.plan.sized:
            run = replace(run, padded=True)
        return self.plan.in_lanes(run, self.lanes).needing(states=not self.plan.counted)

    def _is_loaded_and_unfinished(self) -> bool:
        progress = self.progress
        if not (progress.loaded and progress.steps):
            return False
        return not self.plan.counted or self.steps(progress).count > progress.steps_since_resume

    def __getstate__(self) -> dict[str, Any]:
        """A copy begins where the next iterator would."""
        progress, clock = copy.deepcopy(self.upcoming()), copy.copy(self.clock)
        replaced = {
            "progress": progress,
            "clock": clock,
            "_checkpointer": copy.copy(self._checkpointer),
            "stopwatch": Stopwatch(),
            "_status": IteratorStatus(Phase.DETACHED),
            "_iterator": None,
            "_coordinator": copy.copy(self._coordinator),
            "_first_pass": None,
            "_loaded": self._loaded if progress.steps else None,
        }
        return vars(self) | replaced
