"""One loader's dealings with its counterparts on the other ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple, TypeAlias

import torch.distributed as dist

from shardpipes.callstack import user_location
from shardpipes.core.ranks import World, has_process_group
from shardpipes.core.run import Run
from shardpipes.loader.deliveries import Delivery, deliveries
from shardpipes.loader.ranks.attendance import LoneRankCheck
from shardpipes.loader.ranks.levelling import LevelledStep
from shardpipes.loader.ranks.membership import Membership
from shardpipes.loader.ranks.peers import Activity, Member, Peers, known_sites
from shardpipes.loader.ranks.rules import Rules
from shardpipes.loader.ranks.shared_pass import STEPS_OF_A_PEEK, Interruption, SharedPass
from shardpipes.loader.ranks.signs_of_life import restart_count, start_reporting
from shardpipes.loader.ranks.store import Store, StoreGone
from shardpipes.order.keys import derive
from shardpipes.plan.plan import Plan
from shardpipes.runtime.rank_check import channel
from shardpipes.state.identity import identity
from shardpipes.state.progress import Progress
from shardpipes.workers.pool import Workers

# "auto" levels the ranks as `remainder=` says. "always" pads where that would leave a short last
# step. "never" gives each rank just its own samples, for a caller that can handle uneven ranks.
Levelled: TypeAlias = Literal["auto", "always", "never"]
# Why batches are made. A "first" pass may turn out to be a peek. A "detached" one is that of an
# iterator whose position the loader no longer follows.
Purpose: TypeAlias = Literal["first", "later", "detached", "skip"]

_MOST_PEEKS = 8


class Joined(NamedTuple):
    """A rank's batches in one pass."""

    deliveries: Iterator[Delivery]
    post: Callable[[], None] | None  # If it is set, call it after recording each delivery.


class _Peeks(dict[str, Interruption]):
    """This process's latest peeks, by the name of their pass.

    They outlive their loaders, since a peek may be into a loader that is made only for that.
    """


def has_peers(plan: Plan, world: World) -> bool:
    """Whether the pipe is split over several ranks, and the process group can reach them."""
    given = plan.options.ranks
    ranks = 1 if plan.deals else given.resolve(world)[1]
    # With `world_size=`, each of the pipe's ranks must stand for equally many processes.
    return ranks > 1 and has_process_group() and (given.size is None or world.size % ranks == 0)


class Coordinator:
    """Joins the other ranks for each pass of a loader that needs them."""

    def __init__(self, *, splits_unasked: bool, is_counted: bool) -> None:
        self.latest: SharedPass | None = None  # The pass whose positions a state needs.
        self._splits_unasked = splits_unasked  # Whether the loader has added the shard itself.
        self._site = f"{derive(user_location()):x}"
        known_sites.add(self._site)
        self._latest_name = ""
        self._interruption: tuple[str, Interruption] | None = None  # with the name of its pass
        self._was_in_lockstep = self._is_reload = False
        may_need_others = splits_unasked or not is_counted
        if may_need_others and has_process_group() and dist.get_world_size() > 1:
            start_reporting()

    @contextmanager
    def joined(
        self,
        plan: Plan,
        world: World,
        run: Run,
        progress: Progress,
        workers: Workers,
        purpose: Purpose,
        levelled: Levelled,
    ) -> Iterator[Joined]:
        """Take part in the pass from `progress`. A block that ends normally has had all batches."""
        lone_rank_check = None
        if self._splits_unasked and purpose != "skip" and has_peers(plan, world):
            lone_rank_check = LoneRankCheck(_pass_name(plan, world))
            lone_rank_check.begin()
        shared = None
        if not plan.counted and levelled != "never" and has_peers(plan, world):
            # A resume in mid-epoch has another name, so that no rank takes a peek before it for it.
            is_mid_epoch = progress.loaded and (progress.steps > 0 or progress.others_have_begun)
            name = _pass_name(plan, world, purpose == "skip", progress.epoch, is_mid_epoch)
            with suppress(StoreGone):
                start_reporting()
                store = Store.current()
                earlier, peeked_steps = self._interrupted(name, progress, store)
                member = _member(plan, world, self._site, workers.options["timeout"])
                if progress.loaded:
                    member = member._replace(is_loaded=None if self._is_reload else True)
                was_a_look = earlier and earlier.peers.member.is_loaded is False
                if was_a_look and member.is_loaded and not is_mid_epoch:
                    earlier, peeked_steps = None, {}  # Ranks that still look must not follow it.
                own = _place(store, member, name, progress, earlier)
                rules = Rules.of(plan, run, member.ranks, must_be_level=levelled == "always")
                shared = SharedPass(
                    plan, run, progress, own, rules, was_in_lockstep=self._was_in_lockstep
                )
                if earlier is not None:
                    shared.succeed(earlier, peeked_steps)
        if shared is None:
            yield Joined(deliveries(plan, run, progress, workers), None)
        else:
            if purpose != "detached":
                self.latest, self._latest_name = shared, name
            outcome = Activity.LEFT
            try:
                yield Joined(shared.deliveries(workers), shared.post)
                outcome = Activity.FINISHED
            except GeneratorExit:
                is_peek = purpose == "first" and shared.status.delivered <= 1
                outcome = Activity.PAUSED if is_peek else outcome
                raise
            except Exception:
                # It can be retried, unless the error came after the ranks had agreed on a step.
                outcome = Activity.PAUSED if shared.last_levelled < shared.step else outcome
                raise
            finally:
                if purpose == "skip":
                    shared.post()
                self._stop(shared, name, outcome)
        if lone_rank_check is not None:
            lone_rank_check.end()

    def note_load(self, *, is_reload: bool) -> None:
        """Forget the latest pass, whose positions no longer apply.

        A reload is of the position that this rank was at, so the others may or may not load too.
        """
        self._is_reload = is_reload
        latest, self.latest = self.latest, None
        if latest is not None:
            self._stop(latest, self._latest_name, Activity.PAUSED)  # Its iterator may be held.
            if latest.status.activity is Activity.PAUSED:
                latest.follow(may_wait=False)  # Another rank may have begun again a step earlier.

    def _stop(self, shared: SharedPass, name: str, outcome: Activity) -> None:
        if shared.status.activity.has_stopped:
            return
        self._was_in_lockstep = shared.in_lockstep
        is_look = outcome is Activity.LEFT and shared.status.delivered < STEPS_OF_A_PEEK
        # A rank that only looked makes its levelled steps again, so one that went on must too.
        is_cut_short = outcome is Activity.LEFT or shared.ended_unevenly
        if outcome is Activity.PAUSED or is_look or (is_cut_short and shared.peeked_steps):
            self._interruption = name, shared.interruption()
        if outcome is Activity.PAUSED and shared.last_levelled < 0:
            peeks = shared.store.local(_Peeks)
            peeks[name] = shared.interruption()
            if len(peeks) > _MOST_PEEKS:
                del peeks[next(iter(peeks))]
        shared.stop(outcome)

    def _interrupted(
        self, name: str, progress: Progress, store: Store
    ) -> tuple[Membership | None, dict[int, LevelledStep]]:
        """The pass that one from `progress` repeats or retries, and the steps to make again."""
        # The caller still holds an iterator from the same position, so that one was a peek.
        if self.latest and (self._latest_name, self.latest.first_step) == (name, progress.steps):
            self._stop(self.latest, name, Activity.PAUSED)
        any_peek = store.local(_Peeks).pop(name, None)
        (own_name, own), self._interruption = self._interruption or ("", None), None
        if own and (own_name, own.first_step) == (name, progress.steps):
            if own.levelled is not None:  # Batches that changed hands must do so again.
                return own.membership, own.levelled
        elif own and own.is_retried_by(progress.epoch, progress.steps):
            return own.membership, {}
        elif any_peek and any_peek.first_step == progress.steps:
            return any_peek.membership, {}
        return None, {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest": None, "_interruption": None}


def _place(
    store: Store, member: Member, name: str, progress: Progress, earlier: Membership | None
) -> Membership:
    """Join a pass, unless a state or a load has taken this rank to the successor of `earlier`."""
    if earlier and (own := earlier.open_successor(progress.steps)):
        own.peers.rejoin(name)
        return own
    is_resumed = progress.loaded and progress.steps > 0
    return Membership(Peers.join(store, member, name), progress.steps, is_resumed=is_resumed)


def _pass_name(plan: Plan, world: World, *more: Any) -> str:
    """The prefix of the store's keys for a pipe. It is the same on ranks with the same pipe."""
    ranks = plan.options.ranks.resolve(world)[1]
    facts = (
        identity(plan, world, batches=True, format=1),
        plan.shuffled,
        ranks,
        restart_count(),
        more,
    )
    return channel(f"shardpipes/{derive(ascii(facts)):016x}", plan.options.ranks.group)


def _member(plan: Plan, world: World, site: str, timeout: float) -> Member:
    given = plan.options.ranks
    rank, ranks = given.resolve(world)
    if given.size is None or (rank, ranks) == (world.rank, world.size):
        global_ranks = dist.get_process_group_ranks(given.group or dist.group.WORLD)
        return Member(rank, ranks, world.rank, global_ranks, (), site, timeout)
    # Jobs number their processes as a grid, on one axis of which the data is split.
    copies = world.size // ranks
    strides = [
        stride
        for stride in range(1, copies + 1)
        if copies > 1 and copies % stride == 0 and world.rank // stride % ranks == rank
    ]
    return Member(rank, ranks, world.rank, None, strides, site, timeout)
