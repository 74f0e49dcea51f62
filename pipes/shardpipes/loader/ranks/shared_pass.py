"""One pass over an uncounted pipe that several ranks make together."""

from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from shardpipes.core.graph import stopping
from shardpipes.core.run import Run
from shardpipes.errors import warn
from shardpipes.loader.deliveries import Delivery, uncounted
from shardpipes.loader.ranks import absences, waiting
from shardpipes.loader.ranks.exchange import Exchange
from shardpipes.loader.ranks.levelling import LevelledStep, Levelling
from shardpipes.loader.ranks.membership import Membership
from shardpipes.loader.ranks.peers import Activity, Status
from shardpipes.loader.ranks.positions import Position, Window
from shardpipes.loader.ranks.rules import Rules
from shardpipes.loader.ranks.signs_of_life import report_common_end
from shardpipes.loader.ranks.store import StoreGone
from shardpipes.loader.ranks.waiting import Grace
from shardpipes.plan.plan import Plan
from shardpipes.state import rank_records
from shardpipes.state.progress import Progress
from shardpipes.state.requests import Opening, Request, Samples
from shardpipes.torch_compat.torch_internals import collectives_begun
from shardpipes.workers.pool import Workers

# A peek may have run this many steps, as a device and a trainer each fetch ahead.
STEPS_OF_A_PEEK = 4


class Interruption(NamedTuple):
    """What is kept of a pass that stopped early, in case it is begun again."""

    membership: Membership
    epoch: int
    first_step: int
    # The steps that were levelled, or None if there were more than a peek can have.
    levelled: dict[int, LevelledStep] | None

    def is_retried_by(self, epoch: int, step: int) -> bool:
        """Whether a pass from that step begins where an error or a peek has paused this one."""
        is_paused = self.membership.peers.status.activity is Activity.PAUSED
        return is_paused and (self.epoch, self.membership.step) == (epoch, step)


class SharedPass:
    """This rank's part in the pass that begins at `progress`, in which it has the place `own`.

    `was_in_lockstep` says whether an earlier pass of the loader was.
    """

    def __init__(
        self,
        plan: Plan,
        run: Run,
        progress: Progress,
        own: Membership,
        rules: Rules,
        *,
        was_in_lockstep: bool,
    ) -> None:
        self._plan, self._run, self._progress, self._rules = plan, run, progress, rules
        self.epoch, self.first_step, self.rank = progress.epoch, progress.steps, own.peers.rank
        self._own, self.store = own, own.peers.store
        self._predecessor: Membership | None = None  # Some ranks may still post there.
        self._worker_fields = rank_records.workers_of(progress, run)
        group: Any = plan.options.ranks.group or dist.group.WORLD
        self._group_name = group.group_name
        self._collectives = collectives_begun()
        self._window = Window(self._collectives.get(self._group_name, 0), 0)
        self.steps_with_collectives, self._was_in_lockstep = 0, was_in_lockstep
        self.peeked_steps: dict[int, LevelledStep] = {}
        self.last_levelled = -1  # a step of the epoch
        self.ended_unevenly = False
        self.post(Activity.LOADING)

    @property
    def status(self) -> Status:
        return self._own.peers.status

    @property
    def step(self) -> int:
        """The steps of the epoch that this rank has posted."""
        return self._own.step

    @property
    def in_lockstep(self) -> bool:
        """Whether the user's loop runs collectives, in which the ranks wait for each other."""
        return self._was_in_lockstep or self.steps_with_collectives > 0

    @property
    def _repeats_collectives(self) -> bool:
        """Whether several steps had one. A single one may be a barrier after the first batch."""
        return self.steps_with_collectives > 1

    @property
    def may_level(self) -> bool:
        """Whether batches may change hands. In doubt they do only if the loop would hang."""
        is_in_doubt = self._rules.needs_collectives or self._own.peers.is_out_of_turn
        return self.in_lockstep or not is_in_doubt

    def interruption(self) -> Interruption:
        is_whole = self.last_levelled < self.first_step + STEPS_OF_A_PEEK
        levelled = self.peeked_steps if is_whole else None
        return Interruption(self._own, self.epoch, self.first_step, levelled)

    def succeed(self, earlier: Membership, peeked_steps: dict[int, LevelledStep]) -> None:
        self._predecessor, self.peeked_steps = earlier, dict(peeked_steps)
        earlier.name_successor(self._own)

    def deliveries(self, workers: Workers) -> Iterator[Delivery]:
        """Yield this rank's batches. Call `post` after recording each."""
        plan, run, progress, rules = self._plan, self._run, self._progress, self._rules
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
        self._own.peers.update(activity=Activity.LOADING)
        if (collectives := collectives_begun()) != self._collectives:
            self._note_collectives(collectives)
        self.follow(may_wait=True)
        exchange = self._own.exchange
        exchange.in_lockstep = self.in_lockstep
        return (exchange, step - self._own.first_step) if exchange.is_open else None

    def _note_collectives(self, collectives: dict[str, int]) -> None:
        """Note that the user's code has run a collective since the last step."""
        self._collectives, exchange = collectives, self._own.exchange
        self._window = self._window.after(collectives.get(self._group_name, 0))
        self.steps_with_collectives += 1
        if self._predecessor is not None:
            if self.steps_with_collectives <= STEPS_OF_A_PEEK:
                exchange.wait_again()  # That collective has kept the others from following.
        elif self.steps_with_collectives == 2 and exchange.goes_without_some:
            absences.warn_of_absent(self._own.peers, in_lockstep=True)

    def follow(self, *, may_wait: bool) -> None:
        """If the pass is closed and has a successor, move over to that."""
        with suppress(StoreGone):
            while not self._own.exchange.is_open:
                if (successor := self._own.join_successor(may_wait=may_wait)) is None:
                    return
                activity, self._own = self.status.activity, successor
                self.post(activity)

    def note_levelled(self, step: int, levelled: LevelledStep) -> None:
        self.last_levelled = step
        if levelled.is_last:
            report_common_end(self.store, self._own.peers.member.global_rank)
        is_short = any(levelled.plan.batches) and not all(levelled.plan.batches)
        if is_short and self._repeats_collectives:
            warn(
                "too few items are left to give every rank a last batch, so a collective in that "
                "step will hang. Use a batch size of 2 or more, or sp.fullsync(loader), which "
                "repeats an item."
            )
        if step < self.first_step + STEPS_OF_A_PEEK:
            self.peeked_steps[step] = levelled
        else:
            self.peeked_steps.clear()

    def post(self, activity: Activity = Activity.OUTSIDE) -> None:
        """Post the position after a delivered batch."""
        if not self.status.activity.has_stopped:
            own, progress = self._own, self._progress
            delivered = progress.steps - own.first_step
            own.positions.post(delivered, self._window, progress, self._worker_fields, activity)

    def stop(self, activity: Activity) -> None:
        if not self.status.activity.has_stopped:
            self._own.stop(activity)

    def positions_of_others(self, step: int) -> dict[int, Position]:
        """The other ranks' positions, for a state that this rank saves at `step` of the epoch."""
        self.follow(may_wait=False)
        own, earlier, has_stopped = self._own, self._predecessor, self.status.activity.has_stopped
        has_left_window = collectives_begun().get(self._group_name, 0) != self._window.collectives
        window, back = self._window if has_left_window else None, self.step - step
        seconds = waiting.LONG_GRACE if self.in_lockstep else waiting.SHORT_GRACE
        expects_others = not (own.exchange.goes_without_some or has_stopped)
        grace = Grace(seconds if expects_others else 0, seconds, is_optional=True)
        positions: dict[int, Position] = {}
        with suppress(StoreGone):
            if step >= own.first_step:
                delivered = self.step - own.first_step
                positions = own.positions.of_others(
                    delivered, back, window, grace, has_stopped=has_stopped
                )
            exact = {rank: known for rank, known in positions.items() if not known.is_too_late}
            if earlier is not None and len(exact) < own.peers.ranks - 1:
                delivered, at_once = self.step - earlier.first_step, Grace(0, 0, is_optional=True)
                found = earlier.positions.of_others(
                    delivered, back, None, at_once, has_stopped=False
                )
                positions |= found | exact
        if self._repeats_collectives:
            # A rank that has left, yet trains on, posts elsewhere.
            return {rank: known for rank, known in positions.items() if not known.has_left_earlier}
        return positions

    def note_uneven_end(self) -> None:
        if self.status.activity.has_stopped:
            return
        peers = self._own.peers
        in_lockstep = self._was_in_lockstep or self._repeats_collectives
        self.ended_unevenly = True
        if not absences.warn_of_absent(peers, in_lockstep=in_lockstep) and self.may_level:
            absences.report_uneven_end(
                peers, in_lockstep=in_lockstep, is_training=self._plan.shuffled
            )
