"""Deciding which epoch and which share of the data a new iterator of a pipe gets.

`iter(pipe)` takes no arguments, so both follow from who is calling it:

- Plain code gets the rank's share, in the epoch that the pipe's own clock says.
- Under torch's `DataLoader`, it gets the epoch that the main process published or counted (see
  `loader_pass.py`), and the loader's options (see `loader_plan.py`). A worker gets only its own
  part of the share if the loader's data set yields the pipe's items (see `dataset_use.py`).
- A stream inside another pipe gets the epoch of that outer pipe.

`sp.DataLoader` does not come through here; see `loader/epoch_loop.py`.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from shardpipes.core.outer_run import inheriting
from shardpipes.core.run import FORMAT, Run
from shardpipes.core.user_code import CallingStage, calling_stage
from shardpipes.errors import PipeOrderError, StateError
from shardpipes.order.keys import derive
from shardpipes.plan.plan import Plan
from shardpipes.plan.switching import is_meant_whole
from shardpipes.runtime import dataset_use, loader_plan
from shardpipes.runtime.dataset_use import SHARDING_UNSPECIFIED, Use
from shardpipes.runtime.error_guard import guarded
from shardpipes.runtime.loader_pass import LoaderPass, calling_loader
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.runtime.side_by_side import OpenPass
from shardpipes.state.clock import EpochClock
from shardpipes.torch_compat import torch_internals, torch_iterators
from shardpipes.torch_compat.torch_iterators import Batching


class Start(NamedTuple):
    """How a new iterator runs."""

    plan: Plan
    run: Run
    finish: Callable[[], None] | None = None  # It is called if the iterator reaches its end.
    batching: Batching | None = None  # The loader's, if `plan` ends in that loader's batches.
    unknown_rank: str | None = None  # The error, if the pipe can't be split as it says.

    def checked(self, items: Iterator[Any]) -> Iterator[Any]:
        """`items`, but only the first if the rank is unknown. That one is a harmless look."""
        return items if self.unknown_rank is None else _only_first(items, self.unknown_rank)


def _only_first(items: Iterator[Any], error: str) -> Iterator[Any]:
    yield from islice(items, 1)
    raise PipeOrderError(error)


def items_of(runtime: PipeRuntime) -> Iterator[Any]:
    """The implementation of `iter(pipe)`."""
    if get_worker_info() is not None and torch_internals.in_worker_init():
        # `worker_init_fn` may make an iterator for the data set to yield from later, so wait for
        # the first `next()` to see who reads it.
        return chain.from_iterable(map(_items_now, [runtime]))
    return _items_now(runtime)


def _items_now(runtime: PipeRuntime) -> Iterator[Any]:
    started = start(runtime)
    items = started.checked(started.plan.open(started.run).items)
    return guarded(items, started.finish, OpenPass(started.plan, started.run))


def start(runtime: PipeRuntime, order_format: int = FORMAT) -> Start:
    """Decide the plan, the epoch and the share of the iterator that is being made."""
    if (caller := calling_stage()) is not None:
        return _inside_stage(runtime, caller)
    if (loader := calling_loader()) is not None:
        dataset, loader_pass = loader
        use = dataset_use.use_by_caller(dataset, runtime, loader_pass.wrapping)
        if use is not Use.NOTHING:
            return _under_loader(runtime, dataset, loader_pass, use, order_format)
    plan, world = runtime.plan, runtime.world()
    run = plan.run(world)
    if loader is None and (message := runtime.epoch_channel.take()) is not None:
        return Start(plan, message.applied_to(run))
    runtime.advise(run, on_ranks=False)
    unknown = plan.options.ranks.unknown(world) if loader is None and plan.graph.sharded else None
    return _counted_at_end(plan, run, runtime.clock)._replace(unknown_rank=unknown)


def _under_loader(
    runtime: PipeRuntime, dataset: Any, loader_pass: LoaderPass, use: Use, order_format: int
) -> Start:
    """Start a pipe that the data set of torch's loader is, or iterates."""
    info = get_worker_info()
    if info is not None and info.num_workers > 1:
        dataset_use.check_for_workers(use, dataset)
    shuffle = loader_plan.shuffle_for(runtime, dataset, loader_pass.wrapping)
    plan, batching = runtime.plan_with(shuffle), None
    if loader_pass.batching and plan.counted and order_format >= 3:
        fetcher = torch_iterators.fetcher_of_new_iterator()
        if fetcher is not None and loader_plan.is_dataset(runtime, fetcher.dataset):
            torch_iterators.fetch_whole_batches(fetcher)
            plan = runtime.plan_with(shuffle, batching := loader_pass.batching)
    worker_and_count = (info.id, info.num_workers) if info and use is Use.YIELDS else (0, 1)
    run = replace(plan.run(runtime.world(), *worker_and_count), order_format=order_format)

    finish = None
    if (message := runtime.epoch_channel.take()) is not None:
        run = message.applied_to(run)
    else:
        if info is None or info.id == 0:
            on_ranks = dataset_use.needs_shard(use, dataset, runtime.world())
            runtime.advise(run, on_ranks=on_ranks, plan=plan)
            if use is Use.YIELDS and not loader_pass.under_fullsync:
                runtime.advise_on_steps(plan, run)
        if info is None:
            epoch, finish = _epoch_in_main_process(runtime, dataset, loader_pass, use)
        else:
            warns = info.id == 0 and plan.varies and use is not Use.READS_WHOLE
            epoch = _epoch_in_worker(runtime, loader_pass, warns=warns)
        if loader_pass.error is not None:
            raise StateError(loader_pass.error)
        run = run.seeded(epoch=epoch)
    if use is Use.YIELDS:
        run = plan.padding(run)
    return Start(plan, run, finish, batching)


def _epoch_in_main_process(
    runtime: PipeRuntime, dataset: Any, loader_pass: LoaderPass, use: Use
) -> tuple[int, Callable[[], None] | None]:
    """The epoch of a pass that the loader has not announced, and what to call at its end."""
    announced = dataset_use.in_graph(runtime, loader_pass.wrapping(dataset)) is not None
    if announced or runtime.torch_loader_clock is runtime.clock:
        # The data set is reading the pipe once more in an announced pass, or counts by itself.
        return runtime.clock.upcoming, partial(runtime.clock.count, runtime.clock.upcoming)
    runtime.count_pass(loader_pass)
    return runtime.torch_loader_clock.take(), loader_pass.finish if use is Use.YIELDS else None


def _epoch_in_worker(runtime: PipeRuntime, loader_pass: LoaderPass, *, warns: bool) -> int:
    """The epoch of a pass that the loader has not announced, by this worker's copy of the clock."""
    clock = runtime.torch_loader_clock
    if (new_epoch := runtime.epoch_channel.newly_set_epoch()) is not None:
        runtime.clock.set_epoch(new_epoch)
        clock.set_epoch(new_epoch)
    runtime.catch_up(loader_pass.number_in_worker())
    follows_dataset = loader_pass.number is not None and runtime.plan.seed is None
    if warns and not (runtime.passes.latest or follows_dataset) and clock.last_set is None:
        runtime.warn(
            "new workers repeat this pipe's order in every epoch, because the DataLoader can't "
            "tell it which epoch it is. Build the pipe in your data set's __init__, and keep it in "
            "an attribute; or call set_epoch(n) on it before each epoch."
        )
    # Every pass counts, since after a `break` some workers have finished and some have not.
    return clock.take()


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
    run = inheriting(plan.run(runtime.world(), *worker_and_count), outer)
    may_split_ranks = caller.split_already == "all" or (
        stream_splits and outer is not None and outer.rank_of_ranks[1] == 1
    )
    if run.rank_of_ranks[1] > 1 and not may_split_ranks:
        raise PipeOrderError(
            "a sharded pipe is iterated inside another pipe, which would split it a second time. "
            "Chain on it directly, as in pipe.apply(generator_function); call .unsharded() on it; "
            "or write sp.source(..., presharded='all')."
        )
    if stream_splits and run.consumer.worker == 0:
        runtime.advise(run, on_ranks=caller.split_already == "all")
    if stream_splits and run.consumer.count > 1 and not runtime.graph.sharded:
        raise PipeOrderError(SHARDING_UNSPECIFIED)
    if (new_epoch := runtime.epoch_channel.newly_set_epoch()) is not None:
        runtime.clock.set_epoch(new_epoch)
    if outer is None or runtime.clock.last_set is not None:
        return _counted_at_end(plan, run, runtime.clock)
    epoch, lap = outer.seeds.epoch, outer.seeds.lap
    if outer.needs.fixed_streams:
        if plan.varies and (epoch or lap) and outer.consumer.worker == 0:
            runtime.warn(
                "a shuffled pipe inside a stream keeps its first order in every epoch, because "
                "in_memory_cache, random_split or a checkpoint of format 1 identifies that "
                "stream's items by position. Shuffle the outer pipe instead, or give random_split "
                "a function as key=."
            )
        epoch = lap = 0
    clock = caller.inner_clocks.setdefault(runtime, EpochClock(epoch))
    # If the stream reads the pipe again in this epoch, it must not get a later epoch's order.
    if epoch and clock.upcoming != epoch:
        lap = derive(lap, epoch)
    return _counted_at_end(plan, run.seeded(lap=lap), clock)


def _counted_at_end(plan: Plan, run: Run, clock: EpochClock) -> Start:
    """A pass over the next epoch of `clock`, which counts only if it reaches its end."""
    return Start(plan, run.seeded(epoch=clock.upcoming), partial(clock.count, clock.upcoming))
