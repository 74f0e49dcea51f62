"""The base class of pipes, and how a pipe reacts to torch's own `DataLoader`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

import torch.distributed as dist
from torch.utils.data import Subset, default_collate, get_worker_info

from shardpipes import late
from shardpipes.callstack import callers_in
from shardpipes.core.ranks import has_process_group
from shardpipes.core.stage import Stage
from shardpipes.errors import PipeOrderError, StateError
from shardpipes.plan.advice import is_under_fullsync
from shardpipes.plan.plan import Plan
from shardpipes.runtime import loader_plan
from shardpipes.runtime.dataset_use import Use, needs_shard, use_by
from shardpipes.runtime.epoch_channel import EpochMessage
from shardpipes.runtime.indexing import check_torch_subset, item_at
from shardpipes.runtime.loader_pass import PassCounter
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.runtime.rank_check import compare_pass
from shardpipes.runtime.side_by_side import OpenPass
from shardpipes.runtime.starting import items_of
from shardpipes.stages.columns.collate import makes_packs, tokens_as_tensors
from shardpipes.torch_compat import hooks, torch_datapipe, torch_internals
from shardpipes.torch_compat.torch_iterators import Batching

if TYPE_CHECKING:
    from shardpipes.showing import reprs
else:
    reprs = late.Module("shardpipes.showing.reprs")

T_co = TypeVar("T_co", covariant=True)


class BasePipe(torch_datapipe.DataPipe[T_co]):
    """A graph of stages that can be iterated and loaded, but has no chain methods yet."""

    def __init__(self, graph: Stage, epoch: int | None = None) -> None:
        self._runtime = PipeRuntime(graph, epoch)
        super().__init__(_TorchLoaderListener(self._runtime), sharded=graph.sharded)

    def __len__(self) -> int:
        check_torch_subset(self._runtime, callers_in(Subset.__module__), is_new=True)
        return loader_plan.length(self._runtime)

    def __getitem__(self, index: SupportsIndex) -> T_co:
        """What `list(pipe)[index]` would give now, on this rank. It reads only that item.

        The epoch does not move. The pipe must be counted; for a slice, use `skip` and `take`.

        Args:
            index: A negative index counts from the end.

        Examples:
            >>> pipe = sp.source(range(6)).shuffle(seed=1)
            >>> pipe[0], pipe[-1], list(pipe)
            (5, 4, [5, 2, 3, 1, 0, 4])
        """
        check_torch_subset(self._runtime, callers_in(Subset.__module__), is_new=False)
        item: T_co = item_at(self._runtime, index)
        return item

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return reprs.as_text(self._runtime.graph)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return reprs.as_html(self._runtime.graph)


def pipe_of(dataset: Any) -> BasePipe[Any] | None:
    """The pipe inside torch's wrapper of a loader's `dataset`, or None if it is not a pipe."""
    pipe = torch_datapipe.unwrapped(dataset)
    return pipe if isinstance(pipe, BasePipe) else None


def _follows_flag(graph: torch_datapipe.Wrapping, shuffle: bool) -> bool:
    """Whether something in `graph` takes the loader's `shuffle=`, or is in that order already."""
    runtimes = [pipe.listener.runtime for pipe in graph.pipes]
    return (
        graph.has_other_shuffle
        or not all(loader_plan.may_be_a_table(runtime, graph) for runtime in runtimes)
        or any(runtime.plan.shuffled for runtime in runtimes) == shuffle
    )


class _TorchLoaderListener:
    """Handles the calls that torch's loaders make to one pipe. See `torch_datapipe.Listener`."""

    def __init__(self, runtime: PipeRuntime) -> None:
        self.runtime = runtime
        self._message: EpochMessage | None = None  # That of the latest pass.
        self._loader_collates_packs = False

    def __iter__(self) -> Iterator[Any]:
        collated = self._loader_collates_packs
        if get_worker_info() is None:  # A persistent worker serves the same loader in every pass.
            self._loader_collates_packs = False
        items = items_of(self.runtime)
        return map(tokens_as_tensors, items) if collated else items

    def set_shuffle(self, shuffle: bool, dataset: Any) -> None:
        runtime = self.runtime
        if dataset is None:
            runtime.set_shuffle(shuffle)
            return
        graph = torch_datapipe.wrapping(dataset)
        if not loader_plan.may_be_a_table(runtime, graph):
            runtime.plan_with(shuffle)  # A pipe that can't be shuffled fails here.
        elif not _follows_flag(graph, shuffle):
            raise PipeOrderError(
                f"shuffle={shuffle} would have no effect, because the .unsharded() pipe inside "
                "your DataPipe may be a table to look things up in, whose order must stay. If it "
                f"is the data, call .set_shuffle({shuffle}) on it. If it is a table, leave "
                "shuffle= out, and set the order of the data itself."
            )

    def joins_pass(self, seed: int) -> bool:
        return self.runtime.epoch_channel.join(seed, persistent=get_worker_info() is not None)

    def starts_pass(self, seed: int, loader: Any) -> OpenPass | None:
        if torch_internals.is_resuming_by_replay(loader):
            raise StateError(
                "StatefulDataLoader can't see the state of a pipe, and would lose and repeat "
                "samples. Use sp.DataLoader, or give it pipe.as_dataset()."
            )
        hooks.refuse_skip()
        runtime, world, plan = self.runtime, self.runtime.world(), self._plan_under(loader)
        run = plan.run(world)
        if loader is None:
            runtime.advise(run, on_ranks=False)
        else:
            use = use_by(loader.dataset, runtime, torch_datapipe.wrapping)
            runtime.advise(run, on_ranks=needs_shard(use, loader.dataset, world), plan=plan)
            if use is Use.YIELDS and not is_under_fullsync():
                runtime.advise_on_steps(plan, run)
            self._loader_collates_packs = (
                loader_plan.is_dataset(runtime, loader.dataset)
                and loader.collate_fn is default_collate
                and loader.batch_size is not None
                and makes_packs(runtime.plan.root)
            )
        # The loader's seed can decide the order only if all ranks share it. torch broadcasts it
        # over the default process group, and not to ranks outside of that.
        ranks = plan.options.ranks.resolve(world)[1]
        seed_is_shared = ranks <= (dist.get_world_size() if has_process_group() else 1)
        clock, runtime.passes = runtime.torch_loader_clock, PassCounter()
        self._message = EpochMessage(seed, clock.take(), seed_is_shared and clock.last_set is None)
        if self._message.seeds_order and plan.shuffled:
            hooks.warn_of_skip()
        to_workers = loader is not None and loader.num_workers > 0
        runtime.epoch_channel.publish(self._message, to_workers=to_workers)
        return OpenPass(plan, self._message.applied_to(run)) if to_workers else None

    def pass_has_begun(self, loader: Any) -> None:
        if loader.num_workers:
            self.runtime.epoch_channel.forget_latest()
            self._loader_collates_packs = False
        # If a rank raised any earlier, the others would wait for it in torch's collectives.
        if has_process_group() and self._message is not None:
            plan, world = self._plan_under(loader), self.runtime.world()
            run = self._message.applied_to(plan.run(world, 0, max(loader.num_workers, 1)))
            compare_pass(plan, world, run, self._message.loader_seed)

    def _plan_under(self, loader: Any) -> Plan:
        """The plan that the workers of `loader` run."""
        runtime = self.runtime
        if loader is None:
            return runtime.plan
        plan = runtime.plan_with(shuffle := loader_plan.shuffle_for(runtime, loader.dataset))
        if plan.counted and loader_plan.is_dataset(runtime, loader.dataset):
            return runtime.plan_with(shuffle, Batching.of(loader))
        return plan
