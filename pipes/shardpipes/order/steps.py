"""Which positions of the global order make each rank's batches."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from shardpipes.order.keys import Positions, span

# What happens to the last samples if the ranks can't all get equally many. In `Steps`, "auto" pads
# only if a rank would otherwise have no batch in the last step.
Remainder: TypeAlias = Literal["auto", "keep", "pad", "drop"]

# The length that stands for an endless sequence.
ENDLESS = 1 << 62


@dataclass(frozen=True)
class Steps:
    """Positions `start` to `total`, cut into steps of `ranks * batch`.

    A rank takes every `ranks`-th position of a step. If the last step would leave a rank empty, one
    position per rank moves to it from the step before. Batches are numbered `step * ranks + rank`.
    """

    total: int
    ranks: int = 1
    batch: int = 1
    start: int = 0
    remainder: Remainder = "keep"
    drop_last: bool = False

    @cached_property
    def size(self) -> int:
        """The number of positions that are delivered, after padding or dropping."""
        left = max(self.total - self.start, 0)
        if self.drop_last:
            return left - left % (self.ranks * self.batch)
        if self.pads:
            return left + -left % self.ranks
        return left - left % self.ranks if self.remainder == "drop" else left

    @cached_property
    def pads(self) -> bool:
        """Whether the last step is filled up with positions from the start of the order."""
        too_few = self.batch == 1 or self.total - self.start < self.ranks
        return self.remainder == "pad" or (self.remainder == "auto" and too_few)

    def repeats_on(self, rank: int) -> bool:
        """Whether the last batch of `rank` ends with a position that is repeated as padding."""
        left = max(self.total - self.start, 0)
        return self.size > left and rank >= left % self.ranks

    @cached_property
    def count(self) -> int:
        """The number of steps."""
        return -(-self.size // (self.ranks * self.batch))

    @cached_property
    def batches(self) -> int:
        """The number of batches over all ranks."""
        if not self.count:
            return 0
        in_last = self.size - (self.position(self.count - 1) - self.start)
        return (self.count - 1) * self.ranks + min(self.ranks, in_last)

    def of_rank(self, rank: int) -> int:
        """The number of batches that `rank` gets."""
        return len(range(rank, self.batches, self.ranks))

    def position(self, step: int) -> int:
        """The first position that is left once every rank has had `step` batches."""
        return min(self.start + int(self._edges(np.array([step]))[0]), self.total)

    def positions(self, batches: Positions) -> tuple[Positions, Positions]:
        """The positions in `batches`, end to end, and the size of each batch."""
        step, rank = np.divmod(batches, self.ranks)
        first = self._edges(step) + rank
        sizes = -((first - self._edges(step + 1)) // self.ranks)
        before = np.cumsum(sizes) - sizes
        flat = np.repeat(first - before * self.ranks + self.start, sizes)
        flat += span(0, flat.size * self.ranks, self.ranks)
        return (flat % self.total if self.pads else flat), sizes

    def _edges(self, steps: Positions) -> Positions:
        """Return where each of these steps begins, counted from `start`."""
        width = self.ranks * self.batch
        edges = np.minimum(steps * width, self.size)
        if self.batch > 1 and self.count > 1 and 0 < self.size % width < self.ranks:
            edges[steps == self.count - 1] -= self.ranks
        return edges
