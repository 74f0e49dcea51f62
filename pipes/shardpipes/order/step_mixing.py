"""Interleaving the batches of several inputs by whole steps, as a function of the position.

Positions count batches. A step takes the next batch of one input for each rank, so a resume on
another number of ranks begins a new `Stretch`. States depend on this order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardpipes.order.keys import Positions
from shardpipes.order.mixing import Phased
from shardpipes.order.routing import groups, segment_of
from shardpipes.order.steps import ENDLESS


class Stretch(NamedTuple):
    """The part of a mix that one number of ranks delivers."""

    start: int  # its first position
    ranks: int
    first_step: int
    before: Positions  # how many batches each input had given at `start`
    left: Positions  # how many more each input may give
    steps: Phased  # gives the input of each step, and the number of the step within that input

    @property
    def end(self) -> int:
        """The position at which the mix ends, if the ranks stay the same."""
        return min(self.start + (self.steps.length - self.first_step) * self.ranks, ENDLESS)

    def step_at(self, position: int) -> int:
        return self.first_step + (position - self.start) // self.ranks

    def taken(self, position: int) -> Positions:
        """Return how many batches each input has given before the step at `position`."""
        given = self.steps.taken(self.step_at(position)) * self.ranks
        return self.before + np.minimum(given, self.left)

    def locate(self, positions: Positions) -> tuple[Positions, Positions, Positions]:
        """Return each position's input, its position there, and 1 if it is a repeat, or else 0.

        If an input's last step has fewer batches than ranks, the other ranks repeat those.
        """
        step, rank = np.divmod(positions - self.start, self.ranks)
        inputs, own_step = self.steps(step + self.first_step)
        in_step = self.left[inputs] - own_step * self.ranks
        inner = self.before[inputs] + own_step * self.ranks + rank % in_step
        return inputs, inner, (rank >= in_step).astype(np.int64)


@dataclass(frozen=True)
class StepOrder:
    """The order of a counted mix with `per="step"`."""

    stretches: Sequence[Stretch]

    @property
    def length(self) -> int:
        return self.stretches[-1].end

    def __call__(self, positions: Positions) -> tuple[Positions, Positions]:
        """Return the input of each position, and the position in that input."""
        inputs, inner, _ = self._locate(positions)
        return inputs, inner

    def repeats(self, positions: Positions) -> Positions:
        """Return those of `positions` that repeat the batch of another rank."""
        repeated: Positions = positions[self._locate(positions)[2] > 0]
        return repeated

    def _locate(self, positions: Positions) -> Positions:
        starts = np.array([stretch.start for stretch in self.stretches])
        located = np.empty((3, positions.size), np.int64)
        for number, indices in groups(segment_of(starts, positions)):
            located[:, indices] = self.stretches[number].locate(positions[indices])
        return located
