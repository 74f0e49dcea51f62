"""A pipe made ready to run."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardpipes.order.lanes import Lanes
from shardpipes.order.steps import Steps
from shardpipes.plan import rules
from shardpipes.plan.moving import move_work
from shardpipes.plan.switching import is_meant_whole, split_over_workers
from shardpipes.stages.base import Effect, Stage
from shardpipes.stages.batch import Batch
from shardpipes.stages.cursor import Cursor, State
from shardpipes.stages.ranks import World
from shardpipes.stages.run import Run
from shardpipes.stages.shard import WORKERS_ONLY, Shard
from shardpipes.stages.shuffle import AnyShuffle, LocalShuffle, Shuffle
from shardpipes.stages.view import read_share


class Plan:
    """The stages as they will run, and what follows from them. Planning reads no data."""

    def __init__(self, graph: Stage) -> None:
        self.graph = graph
        self.options = rules.sharding(graph) or WORKERS_ONLY
        root = move_work(graph if graph.sharded else split_over_workers(graph))
        rules.check_plan(root, self.options)
        self.counted = root.counted
        self.root = _mark_resuming_batch(root) if self.counted else root
        self.stages = list(self.root.walk())
        batches = [one for one in self.stages if isinstance(one, Batch) and one.sharded]
        self.batch = next((batch for batch in batches if batch.resumes), None)
        # A position counted in per-rank batches means nothing on another layout.
        self.elastic = self.counted and all(batch.resumes for batch in batches)
        self.shuffled = any(isinstance(one, AnyShuffle) and one.enabled for one in graph.walk())
        self.varies = any(stage.varies for stage in self.stages)
        seeds = (getattr(stage, "seed", None) for stage in graph.walk())
        self.seed: int | None = next((seed for seed in seeds if seed is not None), None)

    def distribution(self, world: World) -> str:
        return self.options.distribution or world.distribution

    def run(self, world: World, worker: int = 0, workers: int = 1, **settings: Any) -> Run:
        """The pass of one consumer, from the start of an epoch."""
        rank, ranks = self.options.ranks.resolve(world)
        seed_offset = 0
        if self.distribution(world) == "random_seed_offset":
            rank, ranks, seed_offset = 0, 1, rank
        return Run(
            rank,
            ranks,
            worker,
            workers,
            seed=self.seed,
            seed_offset=seed_offset,
            remainder=self.options.remainder,
            by=self.options.by,
            lanes=Lanes(ranks, workers, self.batch.size if self.batch else 1),
            identified=any(stage.needs_samples and not stage.counted for stage in self.stages),
            **settings,
        )

    def open(self, run: Run, state: State = None) -> Cursor:
        if not self.counted:
            return self.root.open(run, state)
        view = self.root.view(run).dealt(run)
        return read_share(view, run, self._output_steps(run, view.length), state or 0)

    def steps(self, run: Run) -> Steps:
        """The steps of a counted pipe, over the positions that a checkpoint counts."""
        if self.batch:
            return self.batch.steps(run, self.batch.samples(run).length)
        return self._output_steps(run, self.root.view(run).length)

    def _output_steps(self, run: Run, length: int) -> Steps:
        return Steps(length, run.ranks, 1, 0 if self.batch else run.start, run.remainder)

    def length(self, run: Run) -> int:
        """The number of items that the rank of `run` has left."""
        if not self.counted:
            raise TypeError(f"the pipe has no len(), because {self.why_uncounted()}")
        if self.root.endless:
            raise TypeError("the pipe has no len(), because it never ends")
        return self.steps(run).of_rank(run.rank)

    def why_uncounted(self) -> str:
        stage = next(stage for stage in self.stages if not stage.counted)
        if stage.parents:
            return f"{stage.name} makes the count depend on the data"
        if stage.sources()[0].reads_files:
            return f"the files of {stage.name} are not counted (see `shardpipes count`)"
        return "its source is a stream"

    def layout_shapes_order(self, run: Run) -> bool:
        """Whether the global order of a counted pipe depends on the layout of `run`."""
        local = any(isinstance(stage, LocalShuffle) for stage in self.stages)
        return local or _has_own_lanes(self.root, run)

    def split_needs_equal_workers(self, run: Run) -> bool:
        """Whether ranks with different numbers of workers would lose samples."""
        by_itself = any(source.split_already == "workers" for source in self.root.sources())
        return by_itself or self._deals_files or _has_own_lanes(self.root, run)

    @property
    def _deals_files(self) -> bool:
        return any(source.sharded for source in self.root.sources())

    def advice(self, world: World, run: Run) -> Iterator[str]:
        if world.size > 1 and not (self.graph.sharded or is_meant_whole(self.graph)):
            yield (
                f"the pipe has no .sharding_filter(), so each of the {world.size} ranks gets all "
                "of its samples. Add one after .shuffle(), or .unsharded() if that is intended."
            )
        shares_all = self.distribution(world) == "random_seed_offset"
        if shares_all and not self.shuffled and self.options.ranks.resolve(world)[1] > 1:
            yield (
                "with distribution 'random_seed_offset' and shuffling off, all ranks get the "
                "same batches. Pass shuffle=True, or use distribution='shard'."
            )
        if self._deals_files and run.ranks > 1 and not self.root.endless:
            yield (
                "the files are not counted, so the ranks will get different numbers of samples. "
                "Run `shardpipes count` and pass counts=, or wrap the loader in sp.fullsync."
            )
        if self.counted:
            # Also loads and indexes the sources, once, before any worker starts.
            extra = self.steps(run).batches % run.ranks
            if extra and self.shuffled and not self.root.endless:
                yield (
                    f"the ranks are uneven: {extra} of {run.ranks} get one item more, so a "
                    "collective on the last step may hang. Use sp.DataLoader or .batch() with a "
                    "batch size above 1, or sharding_filter(remainder='pad') or 'drop'."
                )
        else:
            for source in self.root.sources():
                if source.counted:
                    source.view(run)  # likewise
        for stage in self.stages:
            yield from stage.advice(run)


def _mark_resuming_batch(root: Stage) -> Stage:
    if root.effect is Effect.ONE_TO_ONE:
        return root.on(_mark_resuming_batch(root.parent))
    if type(root) is Batch and root.sharded:
        earlier = any(isinstance(stage, Batch) and stage.sharded for stage in root.parent.walk())
        return replace(root, resumes=not earlier)
    return root


def _has_own_lanes(stage: Stage, run: Run) -> bool:
    if not stage.counted and (isinstance(stage, Shard) or not stage.parents):
        return False
    if isinstance(stage, Shuffle) and stage.counted:
        return stage.uses_lanes(run.by) and stage.lanes is None and run.by != "sample"
    if not stage.parents:
        return stage.view(run).lanes is not None
    return any(_has_own_lanes(parent, run) for parent in stage.parents)
