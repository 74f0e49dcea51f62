"""Building the Trainer's loaders from pipes, and checking the loaders that users give it."""

from dataclasses import replace
from typing import Any

from shardpipes.core.graph import rewrite, stopping
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Effect, Role
from shardpipes.errors import PipeOrderError
from shardpipes.integrations.transformers import shuffling
from shardpipes.loader.data_loader import DataLoader
from shardpipes.plan.plan import Plan
from shardpipes.plan.roles import is_shard
from shardpipes.plan.switching import before_tail
from shardpipes.runtime.torch_loader import BasePipe
from shardpipes.stages.elementwise import Filter
from shardpipes.stages.shard import Shard, Sharding


def for_training(
    pipe: BasePipe[Any],
    args: Any,
    batch_size: int,
    collate_fn: Any,
    *,
    lanes: int | None,
    keep_order: bool,
) -> DataLoader[Any]:
    """The training loader for a pipe of rows. With `keep_order`, `args` don't shuffle or seed."""
    graph = sharded_rows(pipe)
    return _loader(
        graph if keep_order else shuffling.as_asked(graph, args),
        args,
        batch_size=batch_size,
        collate_fn=collate_fn,
        drop_last=args.dataloader_drop_last,
        persistent_workers=args.dataloader_persistent_workers,
        lanes=lanes,
    )


def for_evaluation(pipe: BasePipe[Any], args: Any, collate_fn: Any) -> DataLoader[Any]:
    """A loader whose steps hold each row once, in the order of one process with no workers."""
    plan = Plan(graph := rewrite(sharded_rows(pipe), _giving_each_row_once))
    if plan.counted and plan.order_follows_layout(plan.run(pipe._runtime.world())):
        graph = Filter((graph,), _always)  # only an uncounted pipe runs in lanes
    lanes = None if graph.counted or plan.follows_real_ranks else 1
    return _loader(graph, args, batch_size=args.eval_batch_size, collate_fn=collate_fn, lanes=lanes)


def check_split(loader: DataLoader[Any], args: Any) -> None:
    """Raise unless the pipe is sharded over exactly the Trainer's processes."""
    runtime = loader._epoch_loop.runtime
    rank, ranks = runtime.plan.options.ranks.resolve(runtime.world())
    if (rank, ranks) != (args.process_index, args.world_size):
        raise PipeOrderError(
            f"the pipe gives the share of rank {rank} of {ranks}, but this is the Trainer's "
            f"process {args.process_index} of {args.world_size}. Chain a .sharding_filter() with "
            "no rank=, world_size= or group=."
        )


def check_evaluable(loader: DataLoader[Any]) -> None:
    """Raise unless the loader ends, and gives each row once over all ranks."""
    plan, world = loader._epoch_loop.plan, loader._epoch_loop.runtime.world()
    if plan.root.endless and not stopping(plan.root):
        raise ValueError("the Trainer can't evaluate a pipe that never ends; chain .header(n)")
    options = plan.options.sample_remainder, plan.distribution(world)
    if world.size > 1 and options != ("keep", "shard"):
        raise PipeOrderError(
            "this loader would not give each row once. Evaluate its pipe instead, or write "
            ".sharding_filter(distribution='shard'), with no remainder=."
        )


def sharded_rows(pipe: BasePipe[Any]) -> Stage:
    """The pipe's graph, with a `sharding_filter` added if it has none. It must give rows."""
    graph = pipe._runtime.graph
    if _ends_in_batches(graph):
        raise TypeError(
            "the Trainer batches and collates a pipe's rows, but this pipe gives batches. Remove "
            "its batching stages, or give the Trainer sp.DataLoader(pipe, batch_size=None)."
        )
    return graph if graph.sharded else before_tail(graph, lambda stage: Shard((stage,), Sharding()))


def _ends_in_batches(stage: Stage) -> bool:
    while stage.effect is Effect.ONE_TO_ONE and Role.UNRECORDED in stage.traits:
        stage = stage.parent
    return stage.effect is Effect.GROUP


def _giving_each_row_once(stage: Stage) -> Stage:
    if not is_shard(stage):
        return stage
    return replace(stage, options=replace(stage.options, remainder="keep", distribution="shard"))


def _always(row: Any) -> bool:
    return True


def _loader(graph: Stage, args: Any, **options: Any) -> DataLoader[Any]:
    return DataLoader(BasePipe(graph), **worker_options(args), **options)


def worker_options(args: Any) -> dict[str, Any]:
    """The Trainer's `dataloader_*` arguments that apply to every loader."""
    names = "num_workers", "pin_memory", "prefetch_factor", "multiprocessing_context", "in_order"
    return {name: getattr(args, f"dataloader_{name}") for name in names}
