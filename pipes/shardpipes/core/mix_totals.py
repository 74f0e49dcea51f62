"""How a mix with named inputs shares its totals with the stages after it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

# A schedule of weights: pairs of the count from which they apply, and the weights by name.
Phases: TypeAlias = list[tuple[int, dict[str, float]]]
# A mix's totals, as JSON. "sources" maps each input's name to its [items, size, laps].
Account: TypeAlias = dict[str, Any]


@dataclass
class MixTotals:
    """Gives later stages a mix's current totals per input.

    The mix's saved state can lag behind these: a later stage that buffers items saves the state
    from before it read them.
    """

    # The weights before each resume with `allow_changes`. A stage that buffers items needs them to
    # read those items again.
    changes: list[dict[str, Any]] = field(default_factory=list)
    # Each input's fraction of a lane's memory. It decides the input's order, so it stays the same
    # when the weights change.
    shares: dict[str, float] = field(default_factory=dict)
    # The mix sets this to a function that returns its totals.
    read: Callable[[], Account] = lambda: {"sources": {}}


@dataclass
class Laps:
    """Tells a mix which lap one of its inputs is on. The input's endless cycle sets `read`."""

    read: Callable[[], int] = int
