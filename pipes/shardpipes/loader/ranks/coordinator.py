"""One loader's dealings with its counterparts on the other ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch.distributed as dist

from shardpipes.callstack import user_location
from shardpipes.core.ranks import World
from shardpipes.core.run import Run
from shardpipes.loader.deliveries import Delivery, deliveries
from shardpipes.loader.ranks.attendance import LoneRankCheck
from shardpipes.loader.ranks.peers import Activity, known_sites
from shardpipes.loader.ranks.shared_pass import SharedPass, has_peers, pipe_channel
from shardpipes.order.keys import derive
from shardpipes.plan.plan import Plan
from shardpipes.state.progress import Progress
from shardpipes.workers.pool import Workers

# "auto" levels the ranks as `remainder=` says. "always" pads where that would leave a short last
# step. "never" gives each rank just its own samples, for a caller that can handle uneven ranks.
Levelled: TypeAlias = Literal["auto", "always", "never"]
# Why batches are made. A "first" pass may turn out to be a peek. A "detached" one is that of an
# iterator whose position the loader no longer follows.
Purpose: TypeAlias = Literal["first", "later", "detached", "skip"]


class Joined(NamedTuple):
    """A rank's batches in one pass."""

    deliveries: Iterator[Delivery]
    post: Callable[[], None] | None  # If it is set, call it after recording each delivery.


class Coordinator:
    """Joins the other ranks for each pass of a loader that needs them."""

    def __init__(self, *, splits_unasked: bool) -> None:
        self.latest: SharedPass | None = None  # The pass whose positions a state needs.
        self._splits_unasked = splits_unasked  # Whether the loader has added the shard itself.
        self._site = f"{derive(user_location()):x}"
        known_sites.add(self._site)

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
            lone_rank_check = LoneRankCheck(pipe_channel(plan, world))
            lone_rank_check.begin()
        needs_peers = not plan.counted and levelled != "never" and has_peers(plan, world)
        shared = self._shared(plan, world, progress, workers, purpose) if needs_peers else None
        if shared is None:
            yield Joined(deliveries(plan, run, progress, workers), None)
        else:
            shared.may_be_peek = purpose == "first"
            attempt = shared.begin(run, progress)
            post = partial(shared.post, progress, attempt)
            must_be_level = levelled == "always"
            outcome = Activity.LEFT
            try:
                yield Joined(
                    shared.deliveries(run, progress, workers, attempt, must_be_level), post
                )
                outcome = Activity.FINISHED
            except Exception:
                outcome = Activity.PAUSED
                raise
            finally:
                if purpose == "skip":
                    post()
                shared.stop(attempt, outcome)
        if lone_rank_check is not None:
            lone_rank_check.end()

    def note_load(self) -> None:
        """Forget the latest pass, unless the loaded state may be for retrying it after an error."""
        if self.latest and not self.latest.has_failed:
            self.latest = None

    def _shared(
        self, plan: Plan, world: World, progress: Progress, workers: Workers, purpose: Purpose
    ) -> SharedPass | None:
        if self.latest and purpose != "skip" and self.latest.can_continue_at(progress):
            return self.latest
        kind, timeout = "skip" if purpose == "skip" else "pass", workers.options["timeout"]
        try:
            shared = SharedPass(plan, world, progress, self._site, kind, timeout)
        except dist.DistError:  # The process that held the store has exited.
            return None
        if purpose != "detached":
            self.latest = shared
        return shared

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest": None}
