"""One pass over an uncounted pipe that several ranks make together.

A rank that stops closes the pass, and the others go on with their own batches. If it stopped after
a peek or an error, it may begin again where it was. Its new pass is then the "successor" of the old
one, and the ranks that are still in that move over to it.
"""

import weakref
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from shardpipes.core.graph import stopping
from shardpipes.core.run import Run
from shardpipes.errors import warn
from shardpipes.loader.deliveries import Delivery, uncounted
from shardpipes.loader.ranks import waiting
from shardpipes.loader.ranks.exchange import Exchange
from shardpipes.loader.ranks.levelling import LevelledStep, Levelling
from shardpipes.loader.ranks.peers import Activity, Peers, Status, named
from shardpipes.loader.ranks.positions import Position, Positions, Window
from shardpipes.loader.ranks.rules import Rules
from shardpipes.loader.ranks.store import StoreGone
from shardpipes.loader.ranks.waiting import Grace, wait
from shardpipes.plan.plan import Plan
from shardpipes.state import rank_records
from shardpipes.state.progress import Progress
from shardpipes.state.requests import Opening, Request, Samples
from shardpipes.torch_compat.torch_internals import collectives_begun
from shardpipes.workers.pool import Workers

# A peek may have run this many steps, as a device and a trainer each fetch ahead.
_STEPS_OF_A_PEEK = 4


class _Membership:
    """This rank's place in one numbered pass, whose step 0 is `first_step` of the epoch."""

    def __init__(self, peers: Peers, first_step: int, *, is_resumed: bool) -> None:
        self.peers, self.first_step = peers, first_step
        self.exchange, self.positions = Exchange(peers, is_resumed=is_resumed), Positions(peers)
        weakref.finalize(self, _retire, peers, self.exchange).atexit = False


class SharedPass:
    """This rank's part in the pass that begins at `progress`, which it has joined as `peers`."""

    def __init__(self, plan: Plan, run: Run, progress: Progress, peers: Peers) -> None:
        self._plan, self._run, self._progress = plan, run, progress
        self.epoch, self.first_step, self.rank = progress.epoch, progress.steps, peers.rank
        self._is_resumed = progress.loaded and progress.steps > 0
        self._own = _Membership(peers, progress.steps, is_resumed=self._is_resumed)
        self._predecessor: _Membership | None = None  # Some ranks may still post there.
        self._workers = rank_records.workers_of(progress, run)
        self._window: Window = sum(collectives_begun().values()), 0
        self.peeked_steps: dict[int, LevelledStep] = {}
        self.last_levelled = -1  # a step of the epoch
        self.ended_unevenly = self._has_warned = self._has_waited_for_successor = False
        self.post(Activity.LOADING)

    @property
    def status(self) -> Status:
        return self._own.peers.status

    @property
    def step(self) -> int:
        """The steps of the epoch that this rank has posted."""
        return self._own.first_step + self.status.delivered

    @property
    def has_seen_collectives(self) -> bool:
        return self._window[1] > 0

    @property
    def in_lockstep(self) -> bool:
        """Whether the user's loop runs collectives, and not just one."""
        return self._window[1] > 1

    def succeed(self, earlier: "SharedPass") -> None:
        """Call the ranks that are still in `earlier`, which this rank has stopped, to this pass."""
        self._predecessor = old = earlier._own
        step_there = self.first_step - old.first_step
        with suppress(StoreGone):
            old.peers.store.set(
                f"{old.peers.prefix}/successor",
                f"{self._own.peers.prefix} {step_there} {earlier.status.delivered}",
            )

    def deliveries(self, workers: Workers, *, must_be_level: bool) -> Iterator[Delivery]:
        """Yield this rank's batches. Call `post` after recording each."""
        plan, run, progress = self._plan, self._run, self._progress
        with workers.serving(run) as server:
            if plan.root.endless and not stopping(plan.root):
                self._enter_endless_step()
                for delivery in uncounted(plan, run, progress, server.replies):
                    yield delivery
                    self._enter_endless_step()
                return

            def finish(samples: Samples) -> Any:
                lane, position = next(iter(Progress(0).lane_progress(run).positions.items()))
                assert position is not None
                opening = Opening(run.of_lane(lane), position, isolated=False)
                reply = server.reply_to(Request(0, lane, 0, None, opening, samples))
                return reply and reply[0]

            rules = Rules.of(plan, run, self._own.peers.ranks, must_be_level=must_be_level)
            levelling = Levelling(self, rules, finish, workers.pinned)
            with closing(uncounted(plan, run, progress, server.replies, rules.lane_reserve)) as own:
                yield from levelling.deliveries(own, progress.steps)

    def _enter_endless_step(self) -> None:
        """No rank runs short, but they must meet, or one might leave before another has joined."""
        before = self._own
        with suppress(StoreGone):
            before.exchange.is_decided()
            found = self.exchange_for(self._progress.steps)
            if found and (self._own is not before or self._progress.steps == self.first_step):
                found[0].vote(0, is_short=False)
                found[0].is_any_short(0)

    def exchange_for(self, step: int) -> tuple[Exchange, int] | None:
        """Tell the other ranks that this one is in the loader, and return where they meet."""
        if self.status.activity.has_stopped:
            return None
        before, self._window = self._window[1], self._current_window()
        if self._predecessor and before < self._window[1] <= _STEPS_OF_A_PEEK:
            self._own.exchange.wait_again()  # A collective has kept the others from following.
        self._own.peers.update(activity=Activity.LOADING)
        self._follow(may_wait=True)
        exchange = self._own.exchange
        exchange.in_lockstep = self.in_lockstep
        if (
            (before, self._window[1]) == (1, 2)
            and exchange.goes_without_some
            and not self._predecessor
        ):
            self._warn_of_absent(self._statuses())
        return (exchange, step - self._own.first_step) if exchange.is_open else None

    def _current_window(self) -> Window:
        begun = sum(collectives_begun().values())
        return begun, self._window[1] + (begun != self._window[0])

    def _follow(self, *, may_wait: bool) -> None:
        """If the pass is closed and has a successor, move over to that."""
        with suppress(StoreGone):
            while not self._own.exchange.is_open and (successor := self._successor(may_wait)):
                old, (prefix, step_there) = self._own.peers, successor
                if not (peers := Peers(old.store, old.member, prefix)).take_place():
                    return
                activity, first_step = self.status.activity, self._own.first_step + step_there
                self._own = _Membership(peers, first_step, is_resumed=self._is_resumed)
                self._has_waited_for_successor = False
                self.post(activity)

    def _successor(self, may_wait: bool) -> tuple[str, int] | None:
        """The successor's prefix, and the step of this pass at which it begins.

        It counts only once this rank has gone as far as the one that stopped. Until then this rank
        may be making just the same peek.
        """
        peers, key = self._own.peers, f"{self._own.peers.prefix}/successor"

        def is_paused(rank: int, status: Status) -> bool:
            return status.activity is Activity.PAUSED and status.delivered <= self.status.delivered

        if may_wait and not self._has_waited_for_successor:
            statuses = peers.statuses().items()
            if any(is_paused(*entry) for entry in statuses):
                wait(
                    peers,
                    lambda: peers.store.check([key]),
                    is_paused,
                    Grace.short(is_optional=True),
                )
            self._has_waited_for_successor = all(
                is_paused(rank, status) or status.activity is not Activity.PAUSED
                for rank, status in statuses
            )
        if (text := peers.store.peek(key)) is None:
            return None
        prefix, step_there, stopped_at = text.decode().split()
        return (prefix, int(step_there)) if int(stopped_at) <= self.status.delivered else None

    def note_levelled(self, step: int, levelled: LevelledStep) -> None:
        self.last_levelled = step
        if self.in_lockstep and any(levelled.plan.batches) and not all(levelled.plan.batches):
            warn(
                "too few items are left to give every rank a last batch, so a collective in that "
                "step will hang. Use a batch size of 2 or more, or sp.fullsync(loader), which "
                "repeats an item."
            )
        if step < self.first_step + _STEPS_OF_A_PEEK:
            self.peeked_steps[step] = levelled
        else:
            self.peeked_steps.clear()

    def post(self, activity: Activity = Activity.OUTSIDE) -> None:
        """Post the position after a delivered batch."""
        if not self.status.activity.has_stopped:
            own, progress = self._own, self._progress
            delivered = progress.steps - own.first_step
            own.positions.post(delivered, self._window, progress, self._workers, activity)

    def stop(self, activity: Activity) -> None:
        """Leave the pass, which closes it."""
        own = self._own
        if not self.status.activity.has_stopped:
            own.peers.update(activity=activity)
            own.exchange.close()
            if own.peers.member.global_rank == 0:
                with suppress(StoreGone):
                    own.exchange.wait_for_readers()

    def positions_of_others(self, step: int) -> dict[int, Position]:
        """The other ranks' positions, for a state that this rank saves at `step` of the epoch."""
        self._follow(may_wait=False)
        window = None if self._current_window() == self._window else self._window
        seconds = waiting.LONG_GRACE if self.in_lockstep else waiting.SHORT_GRACE
        is_expected = not (self._own.exchange.goes_without_some or self.status.activity.has_stopped)
        grace = Grace(seconds * is_expected, seconds, is_optional=True)
        positions: dict[int, Position] = {}
        with suppress(StoreGone):
            for own in filter(None, (self._own, self._predecessor)):
                if step >= own.first_step and len(positions) < own.peers.ranks - 1:
                    delivered, back = self.step - own.first_step, self.step - step
                    positions = own.positions.of_others(delivered, back, window, grace) | positions
                window = None
        if self.in_lockstep:  # A rank that has left, and yet trains on, posts elsewhere.
            return {rank: own for rank, own in positions.items() if not own.has_left_earlier}
        return positions

    def _statuses(self) -> dict[int, Status]:
        with suppress(StoreGone):
            return self._own.peers.statuses()
        return {}

    def note_uneven_end(self, rules: Rules) -> None:
        """Say why the ranks may have unequal steps, unless one of them has chosen to stop."""
        if self.status.activity.has_stopped:
            return
        self.ended_unevenly, statuses = True, self._statuses()
        if self._warn_of_absent(statuses) or rules.needs_collectives:
            return
        stopped = {rank for rank, status in statuses.items() if status.activity.has_stopped}
        if stopped and not self.in_lockstep:
            return
        own_step = self.status.mark[0]
        others = {rank: status for rank, status in statuses.items() if rank != self.rank}
        behind = {rank for rank, status in others.items() if status.mark[0] < own_step}
        if others and self._plan.shuffled and not (stopped or behind or self.status.delivered):
            raise RuntimeError(
                f"rank {self.rank} has no batch in epoch {self.epoch}, and came too late to be "
                "given one, so the other ranks would wait for it for ever. Call "
                "torch.distributed.barrier() right before the loop over the loader."
            )
        if apart := stopped or behind or (self.in_lockstep and others):
            warn(
                f"rank {self.rank} has finished its share of an epoch without {named(apart)}, "
                "which had stopped, or was at another step. The ranks may have made unequal "
                "numbers of steps."
            )

    def _warn_of_absent(self, statuses: dict[int, Status]) -> bool:
        """Warn once if some ranks have never joined, and return whether that is so."""
        absent = set(range(self._own.peers.ranks)) - set(statuses) if statuses else set()
        if absent and not self._has_warned:
            self._has_warned = True
            warn(
                f"rank {self.rank} is iterating a sharded pipe without {named(absent)}, so it gets "
                "only its own share, and the steps are not levelled. To read all the data on one "
                "rank, use .unsharded(). Otherwise build the same pipe and loader on every rank, "
                "and load, skip and iterate them together."
            )
        return bool(absent)


def _retire(peers: Peers, exchange: Exchange) -> None:
    if not peers.status.activity.has_stopped:
        peers.update(activity=Activity.LEFT)
        exchange.close()
    peers.retire()
