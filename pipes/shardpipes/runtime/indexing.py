"""`pipe[i]`: reading one item of the next epoch, without advancing the epoch."""

import operator
import reprlib
from typing import Any

from shardpipes.core.graph import sharing_rows
from shardpipes.core.user_code import calling_stage
from shardpipes.errors import PipeOrderError
from shardpipes.order.keys import span
from shardpipes.order.steps import Steps
from shardpipes.plan.counting import why_uncounted
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.runtime.starting import start


def item_at(runtime: PipeRuntime, index: Any) -> Any:
    plan, index = runtime.plan, _checked(index)
    if not plan.counted:
        raise TypeError(
            f"the pipe can't be indexed, because {why_uncounted(plan.root)}. To read up to item i, "
            "write next(iter(pipe.skip(i))); for the first n items, list(pipe.take(n))."
        )
    if index < 0 and plan.root.endless:
        raise IndexError(f"index {index} counts from the end, but the pipe never ends")
    if calling_stage() is None:
        run = plan.run(runtime.world(), epoch=runtime.clock.upcoming)
    else:
        # Inside another pipe, as in sp.source(Subset(sharded_pipe, ...)), `start` refuses to split
        # the data a second time. An index must mean the same item there as anywhere else.
        run = start(runtime).run.needing(fixed_orders=False)
    view, consumer = plan.root.view(run).interleaved(run), run.consumer
    length = Steps(view.length, consumer.ranks, remainder=run.remainder).of_rank(consumer.rank)
    if not -length <= index < length:
        where = f" on rank {consumer.rank} of {consumer.ranks}" if consumer.ranks > 1 else ""
        raise IndexError(f"index {index} is out of range for a pipe of {length} items{where}")
    # Under `remainder="pad"`, positions past the end wrap around to the start.
    position = (index % length * consumer.ranks + consumer.rank) % view.length
    [item] = view.take(span(position, position + 1))
    return item


def check_torch_subset(runtime: PipeRuntime, callers: list[str], *, is_new: bool) -> None:
    """Raise if torch's `Subset` is a caller, and its subsets would leak into each other.

    `is_new` says that the caller is measuring the pipe, as torch's `random_split` does first.
    """
    if "random_split" in callers and (sharing := sharing_rows(runtime.graph)):
        raise PipeOrderError(
            f"the items of {sharing[0].name} share rows, which torch's random_split would put in "
            "several subsets. Write pipe.random_split([0.9, 0.1], seed=0), which keeps them apart."
        )
    if {"Subset", "random_split"}.isdisjoint(callers) or not runtime.plan.shuffled:
        return
    if is_new or runtime.epoch_of_indices is None:
        runtime.epoch_of_indices = runtime.clock.upcoming
    elif runtime.epoch_of_indices != runtime.clock.upcoming:
        raise PipeOrderError(
            "torch's Subset and random_split go by indices, but this shuffled pipe has moved on "
            "to another epoch, so samples would change subsets. Write pipe.random_split(...), or "
            "give torch the pipe from before its shuffle."
        )


def _checked(index: Any) -> int:
    if isinstance(index, slice):
        raise TypeError(
            "a pipe can't be sliced; for pipe[a:b], write pipe.skip(a).take(b - a), "
            "where a and b count the items of all ranks"
        )
    try:
        return operator.index(index)
    except TypeError:
        raise TypeError(
            f"a pipe's index must be one integer, not {reprlib.repr(index)}; "
            "for a field of each item, use .map"
        ) from None
