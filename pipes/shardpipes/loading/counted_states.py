"""The state of a counted pipe's loader: one position, the same on every rank."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardpipes.core.ranks import World
from shardpipes.core.run import Run
from shardpipes.errors import StateError
from shardpipes.loading.progress import Progress
from shardpipes.loading.sealing import seal, unseal
from shardpipes.loading.states import fitting_header, header, other_layout, refusing_damage, whole
from shardpipes.order.lanes import Lanes
from shardpipes.plan.plan import Plan

_NUMBERS = ("epoch", "position", "steps", "ranks")


class CountedStates:
    def __init__(self, plan: Plan, world: World, run: Run) -> None:
        self._plan, self._world, self._run = plan, world, run

    def save(self, progress: Progress) -> dict[str, Any]:
        run = progress.rest_of(self._run)
        done = progress.steps_here
        state = header(self._plan, self._world, batches=not self._plan.elastic) | {
            "epoch": progress.epoch,
            "position": self._plan.steps(run).position(done) if done else progress.start,
            "steps": progress.steps,
            "ranks": run.consumer.ranks,
        }
        lanes = {"ranks": run.lanes.ranks, "workers": run.lanes.workers, "batch": run.lanes.batch}
        return state | {"lanes": seal(lanes, state)}

    def load(self, states: Sequence[Mapping[str, Any]]) -> Progress:
        with refusing_damage():
            first, *others = map(self._load, states)
        if any(one != first for one in others):
            raise StateError(
                "the states were saved at different steps, and a counted pipe has one place for "
                "all ranks. Save on all ranks at the same step, or load just one of the states."
            )
        return first

    def _load(self, state: Mapping[str, Any]) -> Progress:
        expected = fitting_header(state, self._plan, self._world, batches=not self._plan.elastic)
        numbers = {name: whole(state[name]) for name in _NUMBERS}
        epoch, position, steps, ranks = numbers.values()
        lanes = state["lanes"]
        if expected["format"] > 1:
            lanes = unseal(lanes, expected | numbers).values()
        if not position:
            return Progress(epoch)
        began_on = Lanes(*(whole(number, 1) for number in lanes))
        progress = Progress(epoch, steps, start=position, steps_before=steps, lanes=began_on)
        left = self._plan.steps(progress.rest_of(self._run))
        if position > left.total:
            raise StateError(f"the state is at position {position} of only {left.total} samples")
        if ranks != left.ranks and position < left.total:
            if not self._plan.elastic:
                raise other_layout(f"{ranks} ranks", f"{left.ranks}")
            if 0 < left.size < left.ranks:
                raise StateError(
                    f"only {left.size} samples of epoch {epoch} are left for {left.ranks} ranks, "
                    "so some would wait for ever. Resume on fewer ranks, or give "
                    "sharding_filter remainder='pad' or 'drop'."
                )
        return progress
