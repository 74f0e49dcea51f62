"""Saving and loading the state of a loader over a counted pipe.

All ranks read one global order, so the state is a single position in that order, and is the same on
every rank. After 3 steps of 2 ranks with a batch size of 4, the position is 24. Any number of ranks
can split the rest, with any batch size.

The exception is a pipe that is not `Plan.elastic`, because it regroups each rank's batches. Its
position counts batches, so its state records the batch size too, and only the ranks may change.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardpipes.core.ranks import World
from shardpipes.core.run import Run
from shardpipes.errors import StateError
from shardpipes.order.lanes import Lanes
from shardpipes.order.resized_batches import Resize
from shardpipes.plan.plan import Plan
from shardpipes.state import changes, format1
from shardpipes.state.checksummed_json import verified_fields, with_checksum
from shardpipes.state.counted_pass import CountedPass
from shardpipes.state.header import checked_header, common_fields, saved_header
from shardpipes.state.progress import Progress
from shardpipes.state.usage import Usage
from shardpipes.state.validation import checked_int, reporting_damage, warn_of_unused_lanes

_INTEGER_KEYS = ("epoch", "position", "steps", "ranks")
_LAYOUT_FIELDS = ("ranks", "workers", "batch")


class _Saved(NamedTuple):
    """What was read from a state."""

    progress: Progress
    ranks: int  # The number of ranks that saved it.
    fields: dict[str, Any]  # The content of its checksummed JSON.


class CountedStates:
    """Converts between a `Progress` and the state dict of a counted pipe."""

    def __init__(self, plan: Plan, world: World, run: Run) -> None:
        self._plan, self._world, self._run = plan, world, run

    def save(self, progress: Progress) -> dict[str, Any]:
        counted = self._pass_of(progress)
        run, (header, mix) = counted.run, counted.identities(self._world)
        done, steps = progress.steps_since_resume, counted.steps if progress.steps else None
        position = steps.position(done) if steps and done else progress.start
        if mix and position and counted.is_in_order:
            taken = counted.mix[1].taken(position).tolist()
            mix = mix | {"taken": dict(zip(mix["inputs"], taken, strict=True))}
        state = header | {
            "epoch": progress.epoch,
            "position": position,
            "steps": progress.steps,
            "ranks": run.consumer.ranks,
        }
        optional = {
            "ended": steps is not None and done >= steps.count,
            "usage": progress.usage and progress.usage.fields(),
            "changed_at": progress.changed_at,
            "mix": mix,
            "resizes": progress.resizes,
            "padded": progress.padded,
            "fixed": run.lanes.fixed,
        }
        fields = {name: getattr(run.lanes, name) for name in _LAYOUT_FIELDS}
        fields |= {name: value for name, value in optional.items() if value}
        fields |= common_fields(self._plan, self._world, run)
        # A state's keys can't change, so "lanes" holds the layout and every field added since.
        return state | {"lanes": with_checksum(fields, state)}

    def _pass_of(self, progress: Progress) -> CountedPass:
        """The running pass, or else a new one. After its last batch, the data may have changed."""
        run, known = progress.rest_of(self._run), progress.counted_pass
        if known is None or known.plan is not self._plan or known.run != run:
            return CountedPass(self._plan, run)
        is_running = 0 < progress.steps_since_resume < known.steps.of_rank(run.consumer.rank)
        return known if is_running else CountedPass(self._plan, run)

    def load(self, states: Sequence[Mapping[str, Any]]) -> Progress:
        plan = self._plan
        with reporting_damage():
            for state in states:
                checked_header(state, plan, self._world, batches=not plan.elastic)
            return self._for_these_ranks(self._read(states))

    def load_changed(self, states: Sequence[Mapping[str, Any]]) -> tuple[Progress, str]:
        """Load a different pipe's state, for `allow_changes`, and describe what has changed."""
        with reporting_damage():
            progress, ranks, fields = self._read(states)
            changed = changes.Changes(self._plan, self._world, states[0], fields.get("mix"))
        # At either end of an epoch, the changed pipe simply begins a whole epoch.
        if not progress.start or fields.get("ended"):
            epoch = progress.epoch + bool(progress.start)
            usage = progress.usage
            if usage and not self._plan.counted:
                usage = usage.of_rank(self._run.consumer.rank)
            return Progress(epoch, usage=usage), changed.between_epochs()
        description = changed.mid_epoch()
        if "taken" not in fields["mix"] or not self._pass_of(progress).is_in_order:
            raise changes.reordered_error()
        changed_at = progress.start, tuple(fields["mix"]["taken"].items())
        progress = replace(progress, changed=True, changed_at=changed_at)
        return self._for_these_ranks(_Saved(progress, ranks, fields)), description

    def _read(self, states: Sequence[Mapping[str, Any]]) -> _Saved:
        first, *others = map(self._read_one, states)
        if any(other.progress != first.progress for other in others):
            raise StateError(
                "the states were saved at different steps, but a pipe with a len() resumes from "
                "one position on all ranks. Save on all ranks at the same step, or load just one "
                "of the states."
            )
        return first

    def _read_one(self, state: Mapping[str, Any]) -> _Saved:
        numbers = {name: checked_int(state[name]) for name in _INTEGER_KEYS}
        epoch, position, steps, ranks = numbers.values()
        if state["format"] > 1:
            fields = verified_fields(state["lanes"], saved_header(state) | numbers)
        else:
            fields = format1.counted_fields(state["lanes"])
        usage = Usage.loaded(fields.get("usage", {})).over(self._run.consumer.ranks)
        if not position:
            return _Saved(Progress(epoch, usage=usage), ranks, fields)
        layout = {name: checked_int(fields[name], 1) for name in _LAYOUT_FIELDS}
        began_on = Lanes(**layout, fixed=fields.get("fixed", False))
        progress = Progress(
            epoch, steps, start=position, steps_before_resume=steps, lanes=began_on, usage=usage
        )
        progress.resizes = tuple(Resize(*resize) for resize in fields.get("resizes", ()))
        progress.padded = fields.get("padded", False)
        if "changed_at" in fields:
            first, taken = fields["changed_at"]
            progress.changed, progress.changed_at = True, (first, tuple(map(tuple, taken)))
        return _Saved(progress, ranks, fields)

    def _for_these_ranks(self, saved: _Saved) -> Progress:
        """Adapt the saved progress to this number of ranks."""
        progress, ranks, _ = saved
        if not (position := progress.start) or (lanes := progress.lanes) is None:
            return progress
        self._advise_on_lanes(lanes)
        plan, consumer = self._plan, self._run.consumer
        resized = ranks != consumer.ranks
        if resized and plan.splits_batches and lanes.fixed and not progress.resizes:
            # The position may lie among the batches that were split for the saving ranks.
            progress = replace(progress, resizes=(Resize(0, ranks, 1),))
        left = plan.steps(progress.rest_of(self._run))
        if position > left.total:
            raise StateError(
                f"the state is at sample {position}, but the epoch has only {left.total} samples"
            )
        if not resized or position == left.total:
            return progress
        if plan.splits_batches or (plan.regroups_laps and not lanes.fixed):
            resize = Resize(position, consumer.ranks, consumer.workers)
            progress = replace(progress, resizes=(*progress.resizes, resize))
        # A run from an older format is not padded, except where that format could not resume.
        is_new_case = left.total - position < left.ranks or not plan.elastic
        return replace(progress, padded=plan.may_pad and is_new_case and not self._run.padded)

    def _advise_on_lanes(self, began_on: Lanes) -> None:
        """Warn if a new `lanes=` would take effect with the next epoch, but there is none."""
        plan, wanted = self._plan, self._run.lanes
        if not (wanted.fixed and plan.root.endless):
            return
        differs = (began_on.ranks, began_on.workers) != (wanted.ranks, wanted.workers)
        if differs and plan.order_follows_layout(replace(self._run, lanes=Lanes())):
            warn_of_unused_lanes(wanted.count, began_on.count)
