"""The dict that a loader's progress is saved as (see docs/resuming.md).

Its keys never change: `torch.distributed.checkpoint` asks a saved folder for the keys of the new
loader, and takes dicts apart. So whatever a later format adds goes inside a string.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from shardpipes.core.ranks import World
from shardpipes.core.run import Run
from shardpipes.core.traits import Trait
from shardpipes.errors import StateError, warn
from shardpipes.loading.progress import Progress
from shardpipes.loading.sealing import parse, seal, unseal
from shardpipes.order.lanes import Lanes
from shardpipes.plan.identity import FORMAT, differences, identity
from shardpipes.plan.plan import Plan

_SAMPLED = re.compile(r" holding #\w+")
_COUNTED = ("epoch", "position", "steps", "ranks")


def header(plan: Plan, world: World, *, batches: bool) -> dict[str, Any]:
    """What a new state says of its pipe."""
    # A rank that splits nothing may hold data of its own, yet its state must serve all ranks.
    sampled = world.size == 1 or plan.options.ranks.resolve(world)[1] > 1
    return {"format": FORMAT, **identity(plan, world, batches=batches, sampled=sampled)}


def fitting_header(state: Any, plan: Plan, world: World, *, batches: bool) -> dict[str, Any]:
    """This pipe's header in the form that `state` has, which must agree with it."""
    format = _format_of(state)
    for sampled in (False, True):
        expected = identity(plan, world, batches=batches, format=format, sampled=sampled)
        if expected["data"] == state.get("data"):
            break
    bare = (_SAMPLED.sub("", str(one.get("data"))) for one in (state, expected))
    if expected["data"] != state.get("data") and len(set(bare)) == 1:
        raise StateError(
            "the state does not fit: the data is as long as it was, but has other content or "
            "another order. Build it as it was. Where it differs on purpose, give sp.source a "
            "fingerprint= from the start."
        )
    check_fit(state, expected)
    return {"format": format, **expected}


def _format_of(state: Any) -> int:
    if not isinstance(state, Mapping) or "format" not in state:
        raise StateError("this is not a state that shardpipes saved: it has no 'format'")
    if state["format"] not in range(1, FORMAT + 1):
        raise StateError(
            f"the state has format {state['format']!r}, and this version of shardpipes reads "
            f"formats 1 to {FORMAT}; upgrade shardpipes"
        )
    return int(state["format"])


def check_fit(state: Mapping[str, Any], expected: dict[str, Any]) -> None:
    if different := differences(expected, dict(state), "in the state"):
        raise StateError(f"the state does not fit: {different}")


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except StateError:
        raise
    except (KeyError, TypeError, ValueError, StopIteration) as error:
        raise StateError(f"the state is damaged or incomplete: {error!r}") from error


def had_one_order(plan: Plan, format: int) -> bool:
    """Whether pipes inside this one's streams were stuck in their first order when it was saved."""
    return format == 1 and Trait.STREAM in plan.root.upstream


class States:
    """Saves and loads the progress of one rank's loader."""

    def __init__(self, plan: Plan, world: World, run: Run) -> None:
        self._plan, self._world, self._run = plan, world, run
        self._rank, self._ranks = plan.options.ranks.resolve(world)

    def save(self, progress: Progress) -> dict[str, Any]:
        state = header(self._plan, self._world, batches=not self._plan.elastic)
        if self._plan.counted:
            return self._save_counted(state, progress)
        state |= {"ranks": self._ranks, "workers": self._run.consumer.workers}
        places = list(map(progress.workers.get, range(state["workers"])))
        fields = {
            "epoch": progress.epoch,
            "steps": progress.steps,
            "turn": progress.turn,
            "places": None if progress.replay else places,
        } | ({"fixed_streams": True} if progress.fixed_streams else {})
        name = f"rank_{self._rank}"
        return state | {name: seal(fields, state | {"of": name})}

    def load(self, state: Mapping[str, Any]) -> Progress:
        expected = fitting_header(state, self._plan, self._world, batches=not self._plan.elastic)
        with refusing_damage():
            load = self._load_counted if self._plan.counted else self._load_per_rank
            progress = load(state, expected)
        progress.loaded = True
        return progress

    def _save_counted(self, state: dict[str, Any], progress: Progress) -> dict[str, Any]:
        run = progress.rest_of(self._run)
        done = progress.steps - progress.steps_before
        state |= {
            "epoch": progress.epoch,
            "position": self._plan.steps(run).position(done) if done else progress.start,
            "steps": progress.steps,
            "ranks": run.consumer.ranks,
        }
        lanes = {"ranks": run.lanes.ranks, "workers": run.lanes.workers, "batch": run.lanes.batch}
        return state | {"lanes": seal(lanes, state)}

    def _load_counted(self, state: Mapping[str, Any], expected: dict[str, Any]) -> Progress:
        numbers = {name: _whole(state[name]) for name in _COUNTED}
        epoch, position, steps, ranks = numbers.values()
        lanes = state["lanes"]
        if expected["format"] > 1:
            lanes = unseal(lanes, expected | numbers).values()
        if not position:
            return Progress(epoch)
        began_on = Lanes(*(_whole(number, 1) for number in lanes))
        progress = Progress(epoch, steps, start=position, steps_before=steps, lanes=began_on)
        left = self._plan.steps(progress.rest_of(self._run))
        if position > left.total:
            raise StateError(f"the state is at position {position} of only {left.total} samples")
        if ranks != left.ranks and position < left.total:
            if not self._plan.elastic:
                raise _other_layout(f"{ranks} ranks", f"{left.ranks}")
            if 0 < left.size < left.ranks:
                raise StateError(
                    f"only {left.size} samples of epoch {epoch} are left for {left.ranks} ranks, "
                    "so some would wait for ever. Resume on fewer ranks, or give "
                    "sharding_filter remainder='pad' or 'drop'."
                )
        return progress

    def _load_per_rank(self, state: Mapping[str, Any], expected: dict[str, Any]) -> Progress:
        own, layout = f"rank_{self._rank}", {name: state[name] for name in ("ranks", "workers")}
        name = own if own in state else next(key for key in state if key.startswith("rank_"))
        if expected["format"] > 1:
            fields = unseal(state[name], expected | layout | {"of": name})
        else:
            fields = dict(
                zip(("epoch", "steps", "turn", "places"), parse(state[name]), strict=True)
            )
        epoch, steps = _whole(fields["epoch"]), _whole(fields["steps"])
        if not steps:
            return Progress(epoch)
        if (layout["ranks"], layout["workers"]) != (self._ranks, self._run.consumer.workers):
            raise _other_layout(
                f"{layout['ranks']} ranks x {layout['workers']} workers",
                f"{self._ranks} x {self._run.consumer.workers}",
            )
        fixed = fields.get("fixed_streams", had_one_order(self._plan, expected["format"]))
        progress = Progress(epoch, steps, fixed_streams=fixed)
        if name == own and fields["places"] is not None:
            progress.workers = dict(enumerate(fields["places"]))
            progress.turn = _whole(fields["turn"])
            return progress
        warn(
            f"the state has no place for rank {self._rank}, which will replay {steps} steps to "
            "find it. Save with state_dict(gather=True) to avoid this."
        )
        progress.replay = True
        return progress


def _other_layout(saved: str, current: str) -> StateError:
    return StateError(
        f"the state was saved mid-epoch on {saved}, and can't resume on {current}; "
        "pipe.explain() says why. Resume on the saved layout, or from the end of an epoch."
    )


def _whole(value: Any, minimum: int = 0) -> int:
    if not isinstance(value, int) or value < minimum:
        raise ValueError(f"{value!r} is not a whole number of at least {minimum}")
    return value
