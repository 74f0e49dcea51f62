"""The state of a counted pipe's loader: one position, the same on every rank."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardpipes.core.ranks import World
from shardpipes.core.run import Run
from shardpipes.core.view import lanes_for
from shardpipes.errors import StateError, warn
from shardpipes.order.lanes import Lanes
from shardpipes.order.resized_batches import Resize
from shardpipes.plan.plan import Plan
from shardpipes.state import changes, format1
from shardpipes.state.checksummed_json import verified_fields, with_checksum
from shardpipes.state.identity import mix_identity
from shardpipes.state.progress import Progress
from shardpipes.state.states import (
    common_fields,
    fitting_header,
    header,
    is_sampled,
    other_layout,
    own_header,
    refusing_damage,
    whole,
)
from shardpipes.state.usage import Usage

_NUMBERS = ("epoch", "position", "steps", "ranks")
_LANES = ("ranks", "workers", "batch")


class _Saved(NamedTuple):
    progress: Progress
    ranks: int
    fields: dict[str, Any]


class CountedStates:
    def __init__(self, plan: Plan, world: World, run: Run) -> None:
        self._plan, self._world, self._run = plan, world, run

    def save(self, progress: Progress) -> dict[str, Any]:
        run = progress.rest_of(self._run)
        done, steps = progress.steps_here, self._plan.steps(run) if progress.steps else None
        position = steps.position(done) if steps and done else progress.start
        state = header(self._plan, self._world, batches=not self._plan.elastic) | {
            "epoch": progress.epoch,
            "position": position,
            "steps": progress.steps,
            "ranks": run.consumer.ranks,
        }
        more = {
            "ended": steps is not None and done >= steps.count,
            "usage": progress.usage and progress.usage.fields(),
            "changed_at": progress.changed_at,
            "mix": self._mix(run, position),
            "resizes": progress.resizes,
            "padded": progress.padded,
        }
        fields = {name: getattr(run.lanes, name) for name in _LANES}
        fields |= {name: value for name, value in more.items() if value}
        fields |= common_fields(self._plan, self._world, run)
        return state | {"lanes": with_checksum(fields, state)}

    def _mix(self, run: Run, position: int) -> dict[str, Any] | None:
        plan = self._plan
        mix = mix_identity(plan, batches=not plan.elastic, sampled=is_sampled(plan, self._world))
        if mix and plan.mix and position and self._is_in_order(run):
            taken = plan.mix.stage.order(run)[1].taken(position).tolist()
            mix["taken"] = dict(zip(plan.mix.stage.names, taken, strict=True))
        return mix

    def _is_in_order(self, run: Run) -> bool:
        """Whether the samples before a position are the first ones of the mix."""
        if (mix := self._plan.mix) is None or not mix.keeps_positions:
            return False
        lanes = mix.stage.view(run).arrangement.lanes
        return lanes is None or lanes_for(lanes, run).count == 1

    def load(self, states: Sequence[Mapping[str, Any]]) -> Progress:
        plan = self._plan
        with refusing_damage():
            for state in states:
                fitting_header(state, plan, self._world, batches=not plan.elastic)
            return self._checked(self._read(states))

    def load_changed(self, states: Sequence[Mapping[str, Any]]) -> tuple[Progress, str]:
        """The progress in this pipe of another pipe's state, and what differs."""
        with refusing_damage():
            progress, ranks, fields = self._read(states)
            found = changes.Changes(self._plan, self._world, states[0], fields.get("mix"))
        if not progress.start or fields.get("ended"):
            epoch = progress.epoch + bool(progress.start)
            usage = progress.usage
            if usage and not self._plan.counted:
                usage = usage.of_rank(self._run.consumer.rank)
            return Progress(epoch, usage=usage), found.between_epochs()
        said = found.mid_epoch()
        if "taken" not in fields["mix"] or not self._is_in_order(progress.rest_of(self._run)):
            raise changes.reordered()
        changed_at = progress.start, tuple(fields["mix"]["taken"].items())
        progress = replace(progress, changed=True, changed_at=changed_at)
        return self._checked(_Saved(progress, ranks, fields)), said

    def _read(self, states: Sequence[Mapping[str, Any]]) -> _Saved:
        first, *others = map(self._read_one, states)
        if any(one.progress != first.progress for one in others):
            raise StateError(
                "the states were saved at different steps, and a counted pipe has one place for "
                "all ranks. Save on all ranks at the same step, or load just one of the states."
            )
        return first

    def _read_one(self, state: Mapping[str, Any]) -> _Saved:
        numbers = {name: whole(state[name]) for name in _NUMBERS}
        epoch, position, steps, ranks = numbers.values()
        if state["format"] > 1:
            fields = verified_fields(state["lanes"], own_header(state) | numbers)
        else:
            fields = format1.counted_fields(state["lanes"])
        usage = Usage.loaded(fields.get("usage", {})).over(self._run.consumer.ranks)
        if not position:
            return _Saved(Progress(epoch, usage=usage), ranks, fields)
        began_on = Lanes(*(whole(fields[name], 1) for name in _LANES))
        progress = Progress(
            epoch, steps, start=position, steps_before=steps, lanes=began_on, usage=usage
        )
        progress.resizes = tuple(Resize(*resize) for resize in fields.get("resizes", ()))
        progress.padded = fields.get("padded", False)
        if "changed_at" in fields:
            first, taken = fields["changed_at"]
            progress.changed, progress.changed_at = True, (first, tuple(map(tuple, taken)))
        return _Saved(progress, ranks, fields)

    def _checked(self, saved: _Saved) -> Progress:
        """The saved progress, made to fit this number of ranks."""
        progress, ranks, _ = saved
        if not (position := progress.start):
            return progress
        plan, consumer = self._plan, self._run.consumer
        left = plan.steps(progress.rest_of(self._run))
        if position > left.total:
            raise StateError(f"the state is at position {position} of only {left.total} samples")
        if ranks == consumer.ranks or position == left.total:
            return progress
        if plan.resizes_buckets:
            resize = Resize(position, consumer.ranks, consumer.workers)
            progress = replace(progress, resizes=(*progress.resizes, resize))
        elif not plan.elastic:
            raise other_layout(f"{ranks} ranks", f"{consumer.ranks}")
        return self._with_equal_steps(replace(progress, padded=False))

    def _with_equal_steps(self, progress: Progress) -> Progress:
        """Pad the last step of a training pass if too few samples are left for all the ranks."""
        left = self._plan.steps(progress.rest_of(self._run))
        too_few = left.size < left.ranks or self._plan.resizes_buckets
        if self._plan.root.endless or not (too_few and (missing := -left.size % left.ranks)):
            return progress
        cause = (
            f"too few samples of epoch {progress.epoch} are left to give each of the {left.ranks} "
            f"ranks a last batch, so {missing} of them will"
        )
        if not self._plan.shuffled:
            warn(f"{cause} make one step fewer. A pipe that is not shuffled never repeats samples.")
            return progress
        warn(f"{cause} get a batch that repeats samples of that epoch.")
        return replace(progress, padded=True)
