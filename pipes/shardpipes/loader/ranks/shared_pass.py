"""One pass over an uncounted pipe that several ranks make together."""

import os
import weakref
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import torch.distributed as dist

from shardpipes.core.graph import stopping
from shardpipes.core.ranks import World, has_process_group
from shardpipes.core.run import Run
from shardpipes.errors import warn
from shardpipes.loader.deliveries import Delivery, uncounted
from shardpipes.loader.ranks import peers as timing
from shardpipes.loader.ranks.exchange import Exchange
from shardpipes.loader.ranks.levelling import Levelling
from shardpipes.loader.ranks.peers import Activity, Grace, Peers, named
from shardpipes.loader.ranks.positions import Positions
from shardpipes.loader.ranks.rules import Rules
from shardpipes.order.keys import derive
from shardpipes.plan.plan import Plan
from shardpipes.runtime.rank_check import channel
from shardpipes.state import rank_records
from shardpipes.state.identity import identity
from shardpipes.state.progress import Progress
from shardpipes.state.requests import Opening, Request, Samples
from shardpipes.state.usage import has_usage
from shardpipes.torch_compat.torch_internals import default_store
from shardpipes.workers.pool import Workers


def has_peers(plan: Plan, world: World) -> bool:
    """Whether the pipe is split over several ranks, and the process group can reach them."""
    ranks = plan.options.ranks.resolve(world)[1]
    return ranks > 1 and has_process_group() and world.size % ranks == 0


def pipe_channel(plan: Plan, world: World, *purpose: Any) -> str:
    """The prefix of the store's keys for a pipe. It is the same on ranks with the same pipe."""
    # torchrun's store outlives a restart. Only on one machine do all ranks count restarts alike.
    is_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(world.size)
    attempt = is_one_machine and os.environ.get("TORCHELASTIC_RESTART_COUNT")
    ranks = plan.options.ranks.resolve(world)[1]
    facts = identity(plan, world, batches=True, format=1), plan.shuffled, ranks, attempt, purpose
    return channel(f"shardpipes/{derive(ascii(facts)):016x}", plan.options.ranks.group)


class SharedPass:
    """This rank's part in the pass that begins at `progress`. Making it joins the other ranks.

    `site` is where the loader was made. A pass of another `kind` never joins this one.
    """

    def __init__(
        self, plan: Plan, world: World, progress: Progress, site: str, kind: str, timeout: float
    ) -> None:
        self._plan, self.epoch, self.first_step = plan, progress.epoch, progress.steps
        rank, ranks = plan.options.ranks.resolve(world)
        name = pipe_channel(plan, world, kind, progress.epoch)
        self._peers = Peers(default_store(), name, site, rank, ranks, timeout)
        self._positions = Positions(self._peers)
        self._exchange = Exchange(self._peers, is_resumed=progress.loaded and progress.steps > 0)
        self._workers: dict[str, int] = {}  # See `rank_records.workers_of`.
        self._ended_unevenly = self._has_warned = False
        # How often this rank has begun the pass. It begins again after a peek or an error, and the
        # earlier iterator then takes no part.
        self._attempts = 0
        self.may_be_peek = False
        self.has_failed = False  # Whether an error has paused it.
        weakref.finalize(self, _retire, self._peers, self._exchange).atexit = False

    def can_continue_at(self, progress: Progress) -> bool:
        """Whether a pass from `progress` takes this one up again, after a peek or an error."""
        status = self._peers.status
        if progress.epoch != self.epoch or status.activity.is_over:
            return False
        if self.may_be_peek and status.delivered <= 1 and progress.steps == self.first_step:
            return True
        is_retry = progress.steps == self.first_step + status.delivered
        return is_retry and self.has_failed and self._exchange.stays_open()

    def begin(self, run: Run, progress: Progress) -> int:
        """Begin at `progress`, and return the `attempt` that the other methods take."""
        self._attempts, self.has_failed = self._attempts + 1, False
        self._workers = rank_records.workers_of(progress, run)
        self.post(progress, self._attempts, Activity.LOADING)
        return self._attempts

    def deliveries(
        self, run: Run, progress: Progress, workers: Workers, attempt: int, must_be_level: bool
    ) -> Iterator[Delivery]:
        """Yield this rank's batches. Call `post` after recording each."""
        plan, peers = self._plan, self._peers
        with workers.serving(run) as server:
            if plan.root.endless and not stopping(plan.root):
                # No rank runs short. They only meet once, or one might leave before another joins.
                if exchange := self._exchange_for_step(attempt):
                    with suppress(dist.DistError):
                        exchange.meet()
                for delivery in uncounted(plan, run, progress, server.replies):
                    yield delivery
                    self._exchange_for_step(attempt)
                return

            def finish(samples: Samples) -> Any:
                lane, position = next(iter(Progress(0).lane_progress(run).positions.items()))
                assert position is not None
                opening = Opening(run.of_lane(lane), position, isolated=False)
                reply = server.reply_to(Request(0, lane, 0, None, opening, samples))
                return reply and reply[0]

            rules = Rules.of(plan, run, peers.ranks, must_be_level=must_be_level)
            levelling = Levelling(
                lambda: self._exchange_for_step(attempt),
                rules,
                peers.rank,
                self.first_step,
                finish,
                workers.pinned,
                lambda: self._note_uneven_end(attempt, rules),
            )
            with closing(
                uncounted(plan, run, progress, server.replies, rules.lane_reserve)
            ) as batches:
                yield from levelling.deliveries(batches, progress.steps - self.first_step)

    def _exchange_for_step(self, attempt: int) -> Exchange | None:
        """Tell the other ranks that this one is in the loader, unless its iterator is outdated."""
        exchange, peers = self._exchange, self._peers
        if attempt != self._attempts or peers.status.activity.is_over:
            return None
        peers.update(activity=Activity.LOADING)
        if not (exchange.is_open and peers.can_post):
            return None
        was_in_lockstep = exchange.in_lockstep
        exchange.begin_step()
        if exchange.in_lockstep and not was_in_lockstep and exchange.goes_without_some:
            self._warn_of_absent(self._statuses())
        return exchange

    def post(self, progress: Progress, attempt: int, activity: Activity = Activity.OUTSIDE) -> None:
        """Post the position after a delivered batch."""
        if attempt == self._attempts:
            delivered = progress.steps - self.first_step
            self._positions.post(delivered, progress, self._workers, activity)

    def stop(self, attempt: int, outcome: Activity) -> None:
        """Leave the pass. `outcome` is `PAUSED` after an error.

        After a peek or an error the pass stays open, as this rank may take it up again.
        """
        peers = self._peers
        if attempt != self._attempts or peers.status.activity.is_over:
            return
        if outcome is Activity.PAUSED:
            may_return = self._exchange.last_offered < peers.status.delivered
        else:
            may_return = (
                outcome is Activity.LEFT and self.may_be_peek and peers.status.delivered <= 1
            )
        if may_return and len(self._statuses()) > 1:
            self.has_failed = outcome is Activity.PAUSED
            peers.update(activity=Activity.PAUSED)
        else:
            peers.update(activity=outcome if outcome.is_over else Activity.LEFT)
            self._exchange.close()
        if peers.can_post and has_process_group() and dist.get_rank() == 0:
            with suppress(dist.DistError):
                self._exchange.wait_for_readers()

    def records_of_others(self, progress: Progress) -> dict[int, dict[str, Any]]:
        """The other ranks' records, for a state in which this rank stands at `progress`."""
        peers = self._peers
        is_within = progress.epoch == self.epoch and progress.steps >= max(self.first_step, 1)
        has_finished = peers.status.activity is Activity.FINISHED
        # After an uneven end, other ranks may still be in the epoch that this one has finished.
        is_ahead = has_finished and self._ended_unevenly and progress.epoch == self.epoch + 1
        if not (is_within or (not progress.steps and (is_ahead or has_usage(self._plan)))):
            return {}
        is_start = (progress.epoch, progress.steps) == (self.epoch, self.first_step)
        delivered = progress.steps - self.first_step if is_within or is_start else None
        seconds = timing.LONG_GRACE if self._exchange.in_lockstep else timing.SHORT_GRACE
        grace = Grace(0 if self._exchange.goes_without_some or has_finished else seconds, seconds)
        try:
            positions = self._positions.of_others(
                peers.status.delivered if delivered is None else delivered, grace
            )
        except dist.DistError:
            positions = {}
        if is_within and self._exchange.in_lockstep:
            # A rank that has left, and yet trains on, no longer posts its position here.
            positions = {rank: own for rank, own in positions.items() if not own.has_left_earlier}
        if is_within and (missing := set(range(peers.ranks)) - {peers.rank, *positions}):
            warn(
                f"this state lacks the position of {named(missing)}, which did not post one for "
                "this pass. It resumes only with the same ranks and num_workers, by replaying the "
                "epoch there. For a complete one, call state_dict(gather=True) on all ranks."
            )
        if is_within and (late := [rank for rank, own in positions.items() if own.is_too_late]):
            warn(
                f"{named(late)} ran too far ahead to be saved at step {progress.steps}, so a "
                "resume from this state skips what was delivered there since."
            )
        at_start = rank_records.fields_of(Progress(progress.epoch)) | self._workers
        return {
            rank: own.fields
            if is_within or (is_ahead and not own.has_finished)
            else at_start | {name: own.fields[name] for name in own.fields.keys() & {"usage"}}
            for rank, own in positions.items()
        }

    def _statuses(self) -> dict[int, timing.Status]:
        if self._peers.can_post:
            with suppress(dist.DistError):
                return self._peers.statuses()
        return {}

    def _note_uneven_end(self, attempt: int, rules: Rules) -> None:
        """Say why the ranks may have unequal steps, unless one of them has chosen to stop."""
        if attempt != self._attempts:
            return
        self._ended_unevenly, peers, statuses = True, self._peers, self._statuses()
        if self._warn_of_absent(statuses) or rules.needs_collectives:
            return
        in_lockstep = self._exchange.in_lockstep
        stopped = {
            rank
            for rank, status in statuses.items()
            if status.activity not in (Activity.LOADING, Activity.OUTSIDE)
        }
        if stopped and not in_lockstep:
            return
        if behind := stopped or {
            rank
            for rank, status in statuses.items()
            if status.activity is Activity.OUTSIDE and status.mark[0] < peers.status.mark[0]
        }:
            warn(
                f"rank {peers.rank} has finished its share of epoch {self.epoch} without "
                f"{named(behind)}, which had stopped asking for batches. The ranks may have made "
                "unequal numbers of steps."
            )
        elif statuses and self._plan.shuffled and (in_lockstep or not peers.status.delivered):
            raise RuntimeError(
                f"rank {peers.rank} has no batch for its next step, and came too late to be given "
                "one, so the other ranks would wait for it for ever. Call "
                "torch.distributed.barrier() right before the loop over the loader."
            )

    def _warn_of_absent(self, statuses: dict[int, timing.Status]) -> bool:
        """Warn once if some ranks have never joined, and return whether that is so."""
        absent = set(range(self._peers.ranks)) - set(statuses) if statuses else set()
        if absent and not self._has_warned:
            self._has_warned = True
            warn(
                f"rank {self._peers.rank} is iterating epoch {self.epoch} of a sharded pipe "
                f"without {named(absent)}, so it gets only its own share, and the steps are not "
                "levelled. To read all the data on one rank, use .unsharded(). Otherwise build the "
                "same pipe and loader on every rank, and start them in the same epoch."
            )
        return bool(absent)


def _retire(peers: Peers, exchange: Exchange) -> None:
    if not peers.status.activity.is_over:
        peers.update(activity=Activity.LEFT)
        exchange.close()
    peers.retire()
