"""Who is iterating a pipe, and so which share and which epoch it gets.

Only what a loader's data set yields is split over the loader's workers.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from shardpipes.core.graph import splits_itself
from shardpipes.core.run import Run
from shardpipes.core.user_code import Host, current_host, mentions
from shardpipes.errors import PipeOrderError
from shardpipes.order.keys import derive
from shardpipes.plan.switching import is_meant_whole
from shardpipes.runtime.pipe_runtime import PipeRuntime, guarded, runtime_of
from shardpipes.state.clock import EpochClock
from shardpipes.torch_compat import torch_datapipe, torch_internals

UNSAID = (
    "a pipe inside another data set has neither .sharding_filter() nor .unsharded(), so each "
    "worker gets a part of it. Add .sharding_filter() if the data set yields its items, or "
    ".unsharded() if every worker needs all of them, as for a table of classes."
)
_REPEATED = (
    "each worker gets all of an .unsharded() pipe inside a data set. If the data set yields those "
    "items, they are repeated; write .unsharded().sharding_filter(rank=0, world_size=1) to split "
    "them. If it is a table, and the data is split in some other way, all is well."
)


class Use(Enum):
    """What a loader's data set does with a pipe."""

    YIELDS = auto()
    MAY_YIELD = auto()  # the data set is the user's, and the pipe does not say
    READS_WHOLE = auto()  # the data set is the user's, and the pipe is `unsharded`
    SPLITS_IT = auto()  # with torch's own `sharding_filter`
    NOTHING = auto()  # other code in the worker reads it


class Start(NamedTuple):
    run: Run
    clock: EpochClock | None = None  # counts the pass if it reaches its end
    use: Use = Use.YIELDS


def items_of(runtime: PipeRuntime) -> Iterator[Any]:
    if get_worker_info() is not None and torch_internals.in_worker_init():
        # An iterator that is only made here may be for the data set to yield from.
        return chain.from_iterable(map(_items_now, [runtime]))
    return _items_now(runtime)


def _items_now(runtime: PipeRuntime) -> Iterator[Any]:
    run, clock, use = start(runtime)
    items = runtime.plan.open(run).items
    if use is Use.READS_WHOLE and _is_second_worker():
        items = _warning_if_yielded(runtime, items)
    return guarded(items, partial(clock.count, run.seeds.epoch) if clock else None)


def start(runtime: PipeRuntime) -> Start:
    """The next pass of this process."""
    if (host := current_host()) is not None:
        return _inside_stage(runtime, host)
    plan, clock, info = runtime.plan, runtime.clock, get_worker_info()
    use = Use.YIELDS if info is None else _use_in_worker(runtime, info.dataset)
    split = info is not None and use in (Use.YIELDS, Use.MAY_YIELD)
    run_of: Callable[..., Run] = partial(plan.run, runtime.world())
    if info is not None and split:
        run_of = partial(run_of, info.id, info.num_workers)
        if use is Use.MAY_YIELD and info.id == 0 and info.num_workers > 1:
            runtime.warn(UNSAID)
    if use is not Use.NOTHING and (announced := runtime.epoch_channel.take()) is not None:
        seed = announced.loader_seed if announced.seeds_order else None
        return Start(run_of(epoch=announced.epoch).seeded(loader=seed), None, use)
    if info is None or use is Use.NOTHING:
        run = run_of(epoch=clock.upcoming)
        runtime.advise(run, on_ranks=info is None)
        return Start(run, clock, use)
    if (named := runtime.epoch_channel.new_name()) is not None:
        clock.name(named)
    # Every pass counts, since after a `break` some workers have finished and some have not.
    run = run_of(epoch=clock.take())
    if info.id == 0:
        runtime.advise(run, on_ranks=use is not Use.SPLITS_IT)
        if plan.varies and clock.named is None and use is not Use.READS_WHOLE:
            runtime.warn(
                "the loader's hooks don't reach this pipe, so new workers repeat the same order "
                "in every epoch. Give the pipe straight to the loader, or call set_epoch(n) on "
                "it before each epoch."
            )
    return Start(run, None, use)


def use_by(dataset: Any, runtime: PipeRuntime, wrapping: Callable[[Any], Any]) -> Use:
    """What `dataset` does with the pipe of `driver`, if it is `dataset` that iterates it."""
    yielded = [runtime_of(one) for one in torch_datapipe.passed_on(dataset)]
    if runtime in yielded:
        return Use.YIELDS
    if all(yielded):
        # A stream that splits itself may read a pipe in a thread, where no stage is its host.
        if not any(splits_itself(one.graph) for one in yielded if one):
            return Use.NOTHING
    elif not isinstance(dataset, IterableDataset):
        return Use.NOTHING
    if runtime.graph.sharded:
        return Use.YIELDS
    graph = wrapping(dataset)
    found = next(
        (one for one in graph.pipes if one.listener.runtime.lineage == runtime.lineage), None
    )
    if graph.has_torch_shard if found is None else found.before_torch_shard:
        return Use.SPLITS_IT
    if found is not None and not found.before_users_code:
        return Use.YIELDS
    return Use.READS_WHOLE if is_meant_whole(runtime.graph) else Use.MAY_YIELD


def _use_in_worker(runtime: PipeRuntime, dataset: Any) -> Use:
    if torch_internals.in_collate():
        return Use.NOTHING
    if torch_internals.in_worker_init():
        is_users = isinstance(dataset, IterableDataset) and not all(
            map(runtime_of, torch_datapipe.passed_on(dataset))
        )
        if is_users and runtime.graph.sharded and _is_second_worker():
            runtime.warn(
                "a sharded pipe that is read in worker_init_fn gives every worker its rank's whole "
                "share. If the data set yields those items, read the pipe in its __iter__ instead."
            )
        return Use.NOTHING
    return use_by(dataset, runtime, lambda dataset: _wrapping_in_worker(id(dataset)))


@lru_cache(1)
def _wrapping_in_worker(dataset_id: int) -> torch_datapipe.Wrapping:
    """Walking torch's graph is slow, and a worker may start a pipe for every item."""
    info = get_worker_info()
    return torch_datapipe.wrapping(info and info.dataset)


def _inside_stage(runtime: PipeRuntime, host: Host) -> Start:
    """A pipe that a stream source reads follows that source; one in a function stands alone."""
    plan, outer = runtime.plan, host.run
    stream_splits = host.split_already in ("workers", "all") and not is_meant_whole(runtime.graph)
    if stream_splits and host.split_already == "workers" and outer and outer.consumer.workers > 1:
        raise PipeOrderError(
            "a stream with presharded='workers' reads a pipe, and either might be meant to split "
            "the samples. Write sp.source(stream, presharded='none').sharding_filter(), or "
            "pipe.apply(generator_function). If the stream itself goes by get_worker_info(), "
            "give it pipe.unsharded()."
        )
    place = (outer.consumer.worker, outer.consumer.workers) if outer and stream_splits else (0, 1)
    run = plan.run(runtime.world(), *place)
    if outer is not None:
        run = replace(run, order_format=outer.order_format)
    ranks_are_its_own = host.split_already == "all" or (
        stream_splits and outer is not None and outer.consumer.ranks == 1
    )
    if run.consumer.ranks > 1 and not ranks_are_its_own:
        raise PipeOrderError(
            "a sharded pipe is iterated inside another pipe, which would split it a second time. "
            "Chain on it directly, as in pipe.apply(generator_function); call .unsharded() on it; "
            "or say sp.source(..., presharded='all')."
        )
    if stream_splits and run.consumer.worker == 0:
        runtime.advise(run, on_ranks=host.split_already == "all")
        if run.consumer.workers > 1 and not runtime.graph.sharded:
            runtime.warn(UNSAID)
    if (named := runtime.epoch_channel.new_name()) is not None:
        runtime.clock.name(named)
    if outer is None or runtime.clock.named is not None:
        return Start(run.seeded(epoch=runtime.clock.upcoming), runtime.clock)
    epoch, lap = outer.seeds.epoch, outer.seeds.lap
    if outer.needs.fixed_streams:
        if plan.varies and (epoch or lap) and outer.consumer.worker == 0:
            runtime.warn(
                "a shuffled pipe inside a stream keeps its first order, because in_memory_cache, "
                "random_split or a state of format 1 goes by places in that stream. Shuffle the "
                "outer pipe instead, or split with key=."
            )
        epoch = lap = 0
    clock = host.guests.setdefault(runtime, EpochClock(epoch))
    if epoch and clock.upcoming != epoch:  # read again, it must not repeat the next epoch's order
        lap = derive(lap, epoch)
    return Start(run.seeded(epoch=clock.upcoming, lap=lap), clock)


def _is_second_worker() -> bool:
    """One worker warns for all, and only if there are several."""
    info = get_worker_info()
    return info is not None and info.id == 1


def _warning_if_yielded(runtime: PipeRuntime, items: Iterator[Any]) -> Iterator[Any]:
    """A table is read within one batch, by a data set that has some other data to split."""
    info, first = get_worker_info(), None

    def look() -> None:
        nonlocal first
        fetch = torch_internals.current_fetch()
        if (first := first or fetch) is not fetch:
            runtime.warn(_REPEATED)

    if info is not None and _has_nothing_else(info.dataset, runtime):
        runtime.warn(_REPEATED)
    for number, item in enumerate(items, 1):
        if number & (number - 1) == 0:
            look()
        yield item
    look()


def _has_nothing_else(dataset: Any, runtime: PipeRuntime) -> bool:
    """Whether this is the one pipe of a data set that shows no sign of splitting anything."""
    dataset = torch_datapipe.unwrapped(dataset)
    held = getattr(dataset, "__dict__", {}).values()
    if [runtime_of(one) for one in held if isinstance(one, IterableDataset)] != [runtime]:
        return False
    return not {"get_worker_info", "sharding_filter"} & mentions(type(dataset))
