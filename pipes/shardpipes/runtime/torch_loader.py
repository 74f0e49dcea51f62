"""The base class of pipes, and how a pipe reacts to torch's own `DataLoader`."""

from collections.abc import Iterator
from typing import Any, SupportsIndex, TypeVar

import torch.distributed as dist
from torch.utils.data import default_collate, get_worker_info

from shardpipes.core.ranks import has_process_group
from shardpipes.core.stage import Stage
from shardpipes.errors import StateError
from shardpipes.plan.switching import is_meant_whole
from shardpipes.runtime.dataset_use import SHARDING_UNSPECIFIED, Use, use_by
from shardpipes.runtime.epoch_channel import EpochMessage
from shardpipes.runtime.indexing import item_at
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.runtime.rank_check import compare_workers
from shardpipes.runtime.starting import items_of
from shardpipes.showing import reprs
from shardpipes.stages.columns.collate import makes_packs, warn_of_token_lists
from shardpipes.torch_compat import hooks, torch_datapipe, torch_internals

T_co = TypeVar("T_co", covariant=True)


class BasePipe(torch_datapipe.DataPipe[T_co]):
    """A graph of stages that can be iterated and loaded, but has no chain methods yet."""

    def __init__(self, graph: Stage, epoch: int | None = None) -> None:
        self._runtime = PipeRuntime(graph, epoch)
        super().__init__(_TorchLoaderListener(self._runtime), sharded=graph.sharded)

    def __len__(self) -> int:
        return self._runtime.length()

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


class _TorchLoaderListener:
    """Handles the calls that torch's loaders make to one pipe. See `torch_datapipe.Listener`."""

    def __init__(self, runtime: PipeRuntime) -> None:
        self.runtime = runtime
        self._shuffle_flag: bool | None = None  # The last `shuffle=` that a loader applied.
        self._loader_collates_packs = False

    def __iter__(self) -> Iterator[Any]:
        items = items_of(self.runtime)
        collated, self._loader_collates_packs = self._loader_collates_packs, False
        return warn_of_token_lists(items, batched=False) if collated else items

    def set_shuffle(self, shuffle: bool, dataset: Any) -> None:
        if is_meant_whole(self.runtime.graph) and self._may_be_a_table(shuffle, dataset):
            return
        if self._shuffle_flag not in (None, shuffle):
            self.runtime.warn(
                f"two loaders share this pipe, and shuffle={shuffle} now holds for both. "
                "Give each its own, for example sp.source(pipe), or use sp.DataLoader."
            )
        self._shuffle_flag = shuffle
        self.runtime.set_shuffle(shuffle)

    def _may_be_a_table(self, shuffle: bool, dataset: Any) -> bool:
        """Whether a user's DataPipe may read this pipe as a lookup table, whose order must stay."""
        pipes = torch_datapipe.wrapping(dataset).pipes
        if not any(pipe.listener is self and pipe.before_users_code for pipe in pipes):
            return False
        all_unsharded = all(is_meant_whole(pipe.listener.runtime.graph) for pipe in pipes)
        if all_unsharded and shuffle != self.runtime.plan.shuffled:
            self.runtime.warn(
                f"shuffle={shuffle} leaves an .unsharded() pipe inside your DataPipe as it is, "
                "since that may be a table to look things up in. If it is the data, call "
                f".set_shuffle({shuffle}) on it."
            )
        return True

    def joins_pass(self, seed: int) -> bool:
        return self.runtime.epoch_channel.join(seed, persistent=get_worker_info() is not None)

    def workers_started(self, loader: Any) -> None:
        runtime = self.runtime
        runtime.epoch_channel.forget_latest()
        self._loader_collates_packs = False
        # If a rank raised any earlier, the others would wait for it in torch's collectives.
        run = runtime.plan.run(runtime.world(), 0, loader.num_workers)
        compare_workers(runtime.plan, runtime.world(), run)

    def starts_pass(self, seed: int, loader: Any) -> None:
        if torch_internals.is_resuming_by_replay(loader):
            raise StateError(
                "StatefulDataLoader can't see the state of a pipe, and would lose and repeat "
                "samples. Use sp.DataLoader, or give it pipe.as_dataset()."
            )
        hooks.refuse_skip()
        runtime, world = self.runtime, self.runtime.world()
        workers = 0 if loader is None else loader.num_workers
        use = (
            use_by(loader.dataset, runtime, torch_datapipe.wrapping) if loader is not None else None
        )
        runtime.advise(runtime.plan.run(world), on_ranks=use is not Use.SPLITS_IT)
        runtime.advise_on_steps(runtime.plan.run(world))
        if use is Use.MAY_YIELD and workers > 1:
            runtime.warn(SHARDING_UNSPECIFIED)
        pipe = None if loader is None else pipe_of(loader.dataset)
        if pipe is not None and loader.batch_size is not None:
            self._check_batching(loader)
        # The loader's seed can decide the order only if all ranks share it. torch broadcasts it
        # over the default process group, and not to ranks outside of that.
        ranks = runtime.plan.options.ranks.resolve(world)[1]
        seed_is_shared = ranks <= (dist.get_world_size() if has_process_group() else 1)
        clock = runtime.torch_loader_clock
        message = EpochMessage(seed, clock.take(), seed_is_shared and clock.last_set is None)
        if seed_is_shared and clock.last_set is None and runtime.plan.shuffled:
            hooks.warn_of_skip()
        runtime.epoch_channel.publish(message, to_workers=workers > 0)

    def _check_batching(self, loader: Any) -> None:
        """Warn if `len(loader)` is wrong: it ignores that each worker batches its own items."""
        size, workers, plan = loader.batch_size, loader.num_workers, self.runtime.plan
        self._loader_collates_packs = loader.collate_fn is default_collate and makes_packs(
            plan.root
        )
        if workers < 2 or not plan.sized:
            return

        def batches(items: int) -> int:
            return int(items // size if loader.drop_last else -(-items // size))

        items = self.runtime.length()
        made = sum(batches(len(range(worker, items, workers))) for worker in range(workers))
        if made != batches(items):
            cost = (
                "each worker drops a last batch of its own"
                if loader.drop_last
                else "a trainer that stops at len(loader), as Lightning does, loses samples"
            )
            self.runtime.warn(
                f"len(loader) is {batches(items)}, but the {workers} workers make {made} batches: "
                f"{cost}. Use sp.DataLoader, whose len is exact."
            )
