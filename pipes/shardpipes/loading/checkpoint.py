"""A loader's progress through an epoch, and the dict that it is saved as (see docs/resuming.md)."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardpipes.errors import StateError
from shardpipes.loading.opaque import seal, unseal
from shardpipes.order.lanes import Lanes
from shardpipes.plan.identity import differences, identity
from shardpipes.plan.plan import Plan
from shardpipes.stages.cursor import State
from shardpipes.stages.ranks import World
from shardpipes.stages.run import Run

FORMAT = 1


@dataclass
class Progress:
    """How much of an epoch was delivered."""

    epoch: int
    steps: int = 0
    # Counted pipes: where this loader took the epoch up, after how many steps, and in whose lanes.
    start: int = 0
    steps_before: int = 0
    lanes: Lanes | None = None
    # Other pipes: each worker's state, and whose turn it is. With `replay`, only `steps` is known.
    workers: dict[int, State] = field(default_factory=dict)
    turn: int = 0
    replay: bool = False

    def aim(self, run: Run) -> Run:
        return replace(run, epoch=self.epoch, start=self.start, lanes=self.lanes or run.lanes)


def check_header(state: Any, expected: dict[str, Any]) -> None:
    if not isinstance(state, Mapping) or "format" not in state:
        raise StateError("this is not a state that shardpipes saved: it has no 'format'")
    if state["format"] != FORMAT:
        raise StateError(
            f"the state has format {state['format']!r}, and this version of shardpipes reads "
            f"format {FORMAT}; upgrade shardpipes"
        )
    if different := differences(expected, dict(state), "in the state"):
        raise StateError(f"the state does not fit: {different}")


class Checkpoints:
    """Saves and loads the progress of one rank's loader."""

    def __init__(self, plan: Plan, world: World, run: Run) -> None:
        self._plan, self._run = plan, run
        self._rank, self._ranks = plan.options.ranks.resolve(world)
        self._identity = identity(plan, world, batches=not plan.elastic)

    def save(self, progress: Progress) -> dict[str, Any]:
        state = {"format": FORMAT, **self._identity}
        if not self._plan.counted:
            workers = [progress.workers.get(worker) for worker in range(self._run.workers)]
            own = [
                progress.epoch,
                progress.steps,
                progress.turn,
                None if progress.replay else workers,
            ]
            layout = {"ranks": self._ranks, "workers": self._run.workers}
            return state | layout | {f"rank_{self._rank}": seal(own)}
        run = progress.aim(self._run)
        done = progress.steps - progress.steps_before
        return state | {
            "epoch": progress.epoch,
            "position": self._plan.steps(run).position(done) if done else progress.start,
            "steps": progress.steps,
            "ranks": run.ranks,
            "lanes": [run.lanes.ranks, run.lanes.workers, run.lanes.batch],
        }

    def load(self, state: Mapping[str, Any]) -> Progress:
        check_header(state, self._identity)
        try:
            return self._load_counted(state) if self._plan.counted else self._load_per_rank(state)
        except StateError:
            raise
        except (KeyError, TypeError, ValueError, StopIteration) as error:
            raise StateError(f"the state is damaged or incomplete: {error!r}") from error

    def _load_counted(self, state: Mapping[str, Any]) -> Progress:
        epoch, position, steps = (_whole(state[name]) for name in ("epoch", "position", "steps"))
        if not position:
            return Progress(epoch)
        lanes = Lanes(*(_whole(number, 1) for number in state["lanes"]))
        progress = Progress(epoch, steps, position, steps, lanes)
        left = self._plan.steps(progress.aim(self._run))
        if position > left.total:
            raise StateError(f"the state is at position {position} of only {left.total} samples")
        if state["ranks"] != left.ranks and position < left.total:
            if not self._plan.elastic:
                raise self._other_layout(f"{state['ranks']} ranks", f"{left.ranks}")
            if 0 < left.size < left.ranks:
                raise StateError(
                    f"only {left.size} samples of epoch {epoch} are left for {left.ranks} ranks, "
                    "so some would wait for ever. Resume on fewer ranks, or give "
                    "sharding_filter remainder='pad' or 'drop'."
                )
        return progress

    def _load_per_rank(self, state: Mapping[str, Any]) -> Progress:
        own = f"rank_{self._rank}"
        name = own if own in state else next(key for key in state if key.startswith("rank_"))
        epoch, steps, turn, workers = unseal(state[name])
        if not _whole(steps):
            return Progress(_whole(epoch))
        if (state["ranks"], state["workers"]) != (self._ranks, self._run.workers):
            raise self._other_layout(
                f"{state['ranks']} ranks x {state['workers']} workers",
                f"{self._ranks} x {self._run.workers}",
            )
        if name == own and workers is not None:
            return Progress(epoch, steps, workers=dict(enumerate(workers)), turn=_whole(turn))
        warnings.warn(
            f"shardpipes: the state has no place for rank {self._rank}, which will replay "
            f"{steps} steps to find it. Save with state_dict(gather=True) to avoid this.",
            stacklevel=4,
        )
        return Progress(epoch, steps, replay=True)

    def _other_layout(self, saved: str, current: str) -> StateError:
        return StateError(
            f"the state was saved mid-epoch on {saved}, and can't resume on {current}; "
            "pipe.explain() says why. Resume on the saved layout, or from the end of an epoch."
        )


def _whole(value: Any, minimum: int = 0) -> int:
    if not isinstance(value, int) or value < minimum:
        raise ValueError(f"{value!r} is not a whole number of at least {minimum}")
    return value
