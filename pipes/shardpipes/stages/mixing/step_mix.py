"""The stage behind `sp.mix(per="step")`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from shardpipes.core.run import Run
from shardpipes.core.traits import Behaviour, Role, Traits
from shardpipes.core.view import View
from shardpipes.order.keys import Positions, span
from shardpipes.order.resized_batches import Resize
from shardpipes.order.step_mixing import StepOrder, Stretch
from shardpipes.order.steps import Remainder
from shardpipes.stages.mixing.dealing import incomplete_step_error
from shardpipes.stages.mixing.named_mix import NamedMix


@dataclass(frozen=True, eq=False)
class StepMix(NamedMix):
    """Implements `sp.mix(per="step")`: in each step, all ranks get a batch of the same input.

    If it is counted, a `StepOrder` is its order. Otherwise all ranks run the same `NamedMix`, over
    inputs in which a `Deal` keeps each rank's batch of a step. See `plan/step_mixes.py`.
    """

    # The planner sets this. It says what happens to a step that an input can't fill.
    remainder: Remainder = "keep"

    is_last = True  # Checkpoints count its batches, and record each change of the ranks.

    def own_traits(self) -> Traits:
        return super().own_traits() | {Behaviour.KEEPS_COUNT, Role.STEP_MIX}

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"per": "step"}

    def open_view(self, run: Run) -> View:
        views, order = self.step_order(run)
        view = self._merged(run, views, order.length, order)
        if not run.needs.plain or self.endless:
            return view
        # The audit compares with this pass, which must therefore have each sample once.
        kept = np.setdiff1d(everything := span(0, view.length), order.repeats(everything))
        return replace(view.reindexed(kept.__getitem__), length=kept.size)

    def step_order(self, run: Run) -> tuple[list[View], StepOrder]:
        """The inputs' views, and the map from the mix's positions to positions in those."""
        first = run.consumer if run.lanes.fixed else run.lanes
        layouts = list(run.resizes)
        if not layouts or layouts[0].position:
            layouts.insert(0, Resize(0, first.ranks, first.workers))
        # Each input is told of a resize by its own position, so that it can split its last batches.
        resizes: list[tuple[Resize, ...]] = [()] * len(self.parents)
        before, step, limits = np.zeros(len(self.parents), np.int64), 0, None
        stretches: list[Stretch] = []
        for layout in layouts:
            if stretches:
                last = stretches[-1]
                before, step = last.taken(layout.position), last.step_at(layout.position)
            if stretches or run.lanes.fixed:
                resizes = [
                    (*earlier, layout._replace(position=position))
                    for earlier, position in zip(resizes, before.tolist(), strict=True)
                ]
            if len(stretches) + 1 < len(layouts):
                left = self._earlier_lengths(run, resizes) - before
            else:
                views = self._views(run, resizes)
                left = np.array([view.length for view in views]) - before
            if limits is not None:  # An input that `stop="first"` cuts short fills its last step.
                wanted = np.maximum(limits - before, 0)
                left = np.where(limits < 0, left, np.minimum(left, wanted + -wanted % layout.ranks))
            counts = self._steps(left, layout.ranks, run)
            until_first = self.stop == "first" and not (self.endless or stretches)
            steps = self._phased(run, counts, step, [0] * len(counts), until_first=until_first)
            stretches.append(Stretch(layout.position, layout.ranks, step, before, left, steps))
            if until_first:  # An input that is used up has no limit, which is written as -1.
                given = steps.taken(steps.length)
                limits = np.where(given < counts, given * layout.ranks, -1)
        return views, StepOrder(stretches)

    def _views(self, run: Run, resizes: Sequence[tuple[Resize, ...]]) -> list[View]:
        run = replace(run.of_input(1), lane_bytes=run.lane_bytes, start=0, padded=False)
        return [
            parent.view(replace(run, resizes=own)).interleaved(run)
            for parent, own in zip(self.parents, resizes, strict=True)
        ]

    def _earlier_lengths(self, run: Run, resizes: Sequence[tuple[Resize, ...]]) -> Positions:
        """The inputs' lengths on an earlier layout. They are kept, as planning one may be slow."""
        if (key := (run.seeds, run.lanes, *resizes)) not in self._lengths:
            self._lengths[key] = np.array([view.length for view in self._views(run, resizes)])
        return self._lengths[key]

    @cached_property
    def _lengths(self) -> dict[Any, Positions]:
        return {}

    def _steps(self, left: Positions, ranks: int, run: Run) -> list[int]:
        """The number of steps that each input makes of the batches that it has `left`."""
        counts = []
        for name, parent, batches in zip(self.names, self.parents, left.tolist(), strict=True):
            steps, rest = divmod(batches, ranks)
            is_used = any(weights[name] for _, weights in self.phases)
            if rest and is_used and self.remainder != "drop" and not parent.endless:
                if self.remainder != "pad" and not (run.padded or run.needs.plain):
                    raise incomplete_step_error(name, rest, ranks)
                steps += 1
            counts.append(steps)
        return counts
