"""An order of short runs of neighbouring records, drawn from all over the data.

It suits files in which reading one record costs about as much as reading a run.
"""

import numpy as np

from shardpipes.order.keys import Positions, below, derive, span
from shardpipes.order.permutation import Permutation, shuffled

# The number of runs in a block. More would mix better, but each costs one read request.
RUNS = 256


class Runs:
    """A permutation of `range(total)`, in constant memory.

    The data is cut into `RUNS` equal strata, and each of those into runs of `block / RUNS`. A round
    takes a random run from every stratum, which mixes sorted data better than drawing runs freely.
    What is left of the strata makes a last round of shorter runs.
    """

    def __init__(self, key: int, total: int, block: int) -> None:
        self._total, self._strata = total, max(min(RUNS, total), 1)
        self._size = max(total // self._strata, 1)
        self._run = min(max(block // self._strata, 1), self._size)
        self._rounds, self._rest = divmod(self._size, self._run)
        strata = span(0, self._strata)
        self._turns = shuffled(derive(key, "strata"), self._strata)
        self._choice = Permutation(derive(key, "rounds"), self._rounds)
        self._phases = below(derive(key, "phases"), strata, self._rounds)
        # Each stratum is rotated, so that a record's run has other members in each epoch.
        self._shifts = below(derive(key, "shifts"), strata, self._size)
        self._shift = derive(key, "shift") % max(total, 1)

    def __call__(self, positions: Positions) -> Positions:
        whole = self._rounds * self._run
        late = positions - whole * self._strata
        run, inside = np.divmod(positions, self._run)
        round_, turn = np.divmod(run, self._strata)
        inside += self._choice((round_ + self._phases[turn]) % self._rounds) * self._run
        if (last := np.flatnonzero(late >= 0)).size:
            turn[last], inside[last] = np.divmod(late[last], max(self._rest, 1))
            turn[last], inside[last] = turn[last] % self._strata, inside[last] + whole
        chosen = self._turns[turn] * self._size + (inside + self._shifts[turn]) % self._size
        # The last `total % strata` records belong to no stratum, and come at the end.
        chosen = np.where(positions < self._size * self._strata, chosen, positions)
        return (chosen + self._shift) % max(self._total, 1)
