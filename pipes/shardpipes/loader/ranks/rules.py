"""How the passes of an uncounted pipe are levelled."""

from typing import NamedTuple

from shardpipes.core.run import Run
from shardpipes.order.steps import Remainder
from shardpipes.plan.plan import Plan
from shardpipes.workers.last_batches import Batching

# Cutting the last steps anew needs up to two uncollated samples for each rank. Each lane keeps that
# many, but for no more than this many ranks. That is enough while one rank in this many has data.
_MOST_RANKS_PER_LANE = 8


class Rules(NamedTuple):
    """What all ranks of a pass go by. A checkpoint resumes by them, so they must never change."""

    lane_reserve: int  # A worker collates a batch only if this many samples follow it in its lane.
    rank_reserve: int  # A rank keeps this many of its last samples for the epoch's last steps.
    batch_size: int | None  # See `closing_step`.
    remainder: Remainder
    # Whether to level only once the user's loop has run a collective, and otherwise keep the order.
    needs_collectives: bool

    @classmethod
    def of(cls, plan: Plan, run: Run, ranks: int, *, must_be_level: bool = False) -> "Rules":
        """With `must_be_level`, the last step is padded even if the pipe is not shuffled."""
        batching, reserve = Batching.of(plan.root), 0
        if batching is not None and batching.can_be_cut:
            reserve = 2 * max(min(ranks, _MOST_RANKS_PER_LANE), -(-ranks // run.lanes.count))
        remainder: Remainder = "pad" if must_be_level or plan.may_pad else run.remainder
        if run.remainder == "drop" or (batching is not None and batching.drops_last):
            remainder = "drop"
        # A run that began under an older format keeps its order: no rank holds a reserve, and
        # batches change hands only under `sp.fullsync`, or where the loop would hang.
        is_old, size = run.order_format < 3, batching.size if batching else None
        return cls(reserve, 0 if is_old else reserve, size, remainder, is_old and not must_be_level)
