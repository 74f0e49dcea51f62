"""Lanes: contiguous ranges of a sequence, interleaved so that each consumer reads one of them."""

from dataclasses import dataclass

import numpy as np

from shardpipes.order.keys import Positions, span
from shardpipes.order.routing import divided, edges_of


@dataclass(frozen=True)
class Lanes:
    """Maps between positions of the global order and offsets in lanes, one lane per consumer.

    Positions go to the ranks in turn, and a rank's positions go to its workers in turn, `batch` at
    a time. `phase` is the number of positions that came earlier, as on a later lap of a cycle.
    `Lanes(n)` is the plain interleaving of `n` lanes.
    """

    ranks: int = 1
    workers: int = 1
    batch: int = 1
    phase: int = 0
    # Whether the loader's `lanes=` cut a counted pipe into these lanes, and not the layout. Each
    # lane then counts as a rank with one worker.
    fixed: bool = False

    @property
    def count(self) -> int:
        return self.ranks * self.workers

    def sizes(self, total: int) -> Positions:
        """Return how many of `total` positions each lane has."""
        lanes = span(0, self.count)
        return self._count_below(lanes, total + self.phase) - self._count_below(lanes, self.phase)

    def cuts(self, total: int) -> Positions:
        """Return the edges of the lanes when they are laid end to end."""
        return edges_of(self.sizes(total))

    def locate(self, positions: Positions) -> tuple[Positions, Positions]:
        """The lane of each position, and its offset in that lane."""
        shifted = positions + self.phase
        turn, rank = divided(shifted, self.ranks)
        batches, inside = divided(turn, self.batch)
        rounds, worker = divided(batches, self.workers)
        lanes, offsets = rank * self.workers + worker, rounds * self.batch + inside
        return lanes, offsets - self._count_below(lanes, self.phase) if self.phase else offsets

    def position(self, lanes: Positions, offsets: Positions) -> Positions:
        """The inverse of `locate`."""
        rank, worker = divided(lanes, self.workers)
        batches, inside = divided(offsets + self._count_below(lanes, self.phase), self.batch)
        turn = (batches * self.workers + worker) * self.batch + inside
        positions: Positions = turn * self.ranks + rank - self.phase
        return positions

    def _count_below(self, lanes: Positions, stop: int) -> Positions:
        """How many positions below `stop` belong to each lane."""
        rank, worker = divided(lanes, self.workers)
        of_rank = (stop - rank + self.ranks - 1) // self.ranks
        rounds, rest = divided(of_rank, self.batch * self.workers)
        counts: Positions = rounds * self.batch + np.clip(rest - worker * self.batch, 0, self.batch)
        return counts
