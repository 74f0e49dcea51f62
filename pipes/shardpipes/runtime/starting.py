"""Deciding which epoch and which share of the data a new iterator of a pipe gets.

`iter(pipe)` takes no arguments, so both follow from who is calling it:

- Plain code gets the rank's share, in the epoch that the pipe's own clock says.
- A worker of torch's `DataLoader` gets the epoch that the main process published. It gets only its
  own part of the share if the loader's data set yields the pipe's items (see `dataset_use.py`).
- A stream inside another pipe gets the epoch of that outer pipe.

`sp.DataLoader` does not come through here; see `loader/epoch_loop.py`.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from shardpipes.core.run import Run
from shardpipes.core.user_code import CallingStage, calling_stage
from shardpipes.errors import PipeOrderError
from shardpipes.order.keys import derive
from shardpipes.plan.switching import is_meant_whole
from shardpipes.runtime.dataset_use import (
    SHARDING_UNSPECIFIED,
    Use,
    is_second_worker,
    use_in_worker,
    warning_if_yielded,
)
from shardpipes.runtime.error_guard import guarded
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.state.clock import EpochClock
from shardpipes.torch_compat import torch_internals


class Start(NamedTuple):
    """How a new iterator runs."""

    run: Run
    clock: EpochClock | None = None  # The clock that counts this pass, if it reaches its end.
    use: Use = Use.YIELDS


def items_of(runtime: PipeRuntime) -> Iterator[Any]:
    """The implementation of `iter(pipe)`."""
    if get_worker_info() is not None and torch_internals.in_worker_init():
        # `worker_init_fn` may make an iterator for the data set to yield from later, so wait for
        # the first `next()` to see who reads it.
        return chain.from_iterable(map(_items_now, [runtime]))
    return _items_now(runtime)


def _items_now(runtime: PipeRuntime) -> Iterator[Any]:
    run, clock, use = start(runtime)
    items = runtime.plan.open(run).items
    if use is Use.READS_WHOLE and is_second_worker():
        items = warning_if_yielded(runtime, items)
    return guarded(items, partial(clock.count, run.seeds.epoch) if clock else None)


def start(runtime: PipeRuntime) -> Start:
    """Decide the epoch and the share of the iterator that is being made."""
    if (caller := calling_stage()) is not None:
        return _inside_stage(runtime, caller)
    plan, clock, info = runtime.plan, runtime.clock, get_worker_info()
    use = Use.YIELDS if info is None else use_in_worker(runtime, info.dataset)
    split = info is not None and use in (Use.YIELDS, Use.MAY_YIELD)
    run_of: Callable[..., Run] = partial(plan.run, runtime.world())
    if info is not None and split:
        run_of = partial(run_of, info.id, info.num_workers)
        if use is Use.MAY_YIELD and info.id == 0 and info.num_workers > 1:
            runtime.warn(SHARDING_UNSPECIFIED)
    if use is not Use.NOTHING and (message := runtime.epoch_channel.take()) is not None:
        seed = message.loader_seed if message.seeds_order else None
        return Start(run_of(epoch=message.epoch).seeded(loader=seed), None, use)
    if info is None or use is Use.NOTHING:
        run = run_of(epoch=clock.upcoming)
        runtime.advise(run, on_ranks=info is None)
        runtime.advise_on_steps(run)
        return Start(run, clock, use)
    if (new_epoch := runtime.epoch_channel.newly_set_epoch()) is not None:
        clock.set_epoch(new_epoch)
    # Every pass counts, since after a `break` some workers have finished and some have not.
    run = run_of(epoch=clock.take())
    if info.id == 0:
        runtime.advise(run, on_ranks=use is not Use.SPLITS_IT)
        runtime.advise_on_steps(run)
        if plan.varies and clock.last_set is None and use is not Use.READS_WHOLE:
            runtime.warn(
                "the DataLoader can't tell this pipe which epoch it is, so new workers repeat the "
                "same order in every epoch. Pass the pipe directly to the loader, or call "
                "set_epoch(n) on the pipe before each epoch."
            )
    return Start(run, None, use)


def _inside_stage(runtime: PipeRuntime, caller: CallingStage) -> Start:
    """Start a pipe that the user's code iterates inside a stage of another pipe.

    If that stage is a stream source, the inner pipe follows the outer pipe's epoch. In a function,
    such as that of a `map`, it counts its own epochs.
    """
    plan, outer = runtime.plan, caller.run
    stream_splits = caller.split_already in ("workers", "all") and not is_meant_whole(runtime.graph)
    if stream_splits and caller.split_already == "workers" and outer and outer.consumer.workers > 1:
        raise PipeOrderError(
            "a stream with presharded='workers' reads a pipe, and either might be meant to split "
            "the samples. Write sp.source(stream, presharded='none').sharding_filter(), or "
            "pipe.apply(generator_function). If the stream splits itself with get_worker_info(), "
            "give it pipe.unsharded()."
        )
    worker_and_count = (
        (outer.consumer.worker, outer.consumer.workers) if outer and stream_splits else (0, 1)
    )
    run = plan.run(runtime.world(), *worker_and_count)
    if outer is not None:
        run = replace(run, order_format=outer.order_format)
    may_split_ranks = caller.split_already == "all" or (
        stream_splits and outer is not None and outer.consumer.ranks == 1
    )
    if run.consumer.ranks > 1 and not may_split_ranks:
        raise PipeOrderError(
            "a sharded pipe is iterated inside another pipe, which would split it a second time. "
            "Chain on it directly, as in pipe.apply(generator_function); call .unsharded() on it; "
            "or write sp.source(..., presharded='all')."
        )
    if stream_splits and run.consumer.worker == 0:
        runtime.advise(run, on_ranks=caller.split_already == "all")
        if run.consumer.workers > 1 and not runtime.graph.sharded:
            runtime.warn(SHARDING_UNSPECIFIED)
    if (new_epoch := runtime.epoch_channel.newly_set_epoch()) is not None:
        runtime.clock.set_epoch(new_epoch)
    if outer is None or runtime.clock.last_set is not None:
        return Start(run.seeded(epoch=runtime.clock.upcoming), runtime.clock)
    epoch, lap = outer.seeds.epoch, outer.seeds.lap
    if outer.needs.fixed_streams:
        if plan.varies and (epoch or lap) and outer.consumer.worker == 0:
            runtime.warn(
                "a shuffled pipe inside a stream keeps its first order in every epoch, because "
                "in_memory_cache, random_split or a checkpoint of format 1 identifies that "
                "stream's items by position. Shuffle the outer pipe instead, or give random_split "
                "a key=."
            )
        epoch = lap = 0
    clock = caller.inner_clocks.setdefault(runtime, EpochClock(epoch))
    # If the stream reads the pipe again in this epoch, it must not get a later epoch's order.
    if epoch and clock.upcoming != epoch:
        lap = derive(lap, epoch)
    return Start(run.seeded(epoch=clock.upcoming, lap=lap), clock)
