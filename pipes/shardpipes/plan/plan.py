"""`Plan`: a pipe's stages, checked and rewritten so that they are ready to run."""

from dataclasses import replace
from functools import cached_property, partial

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import before_maps, fold, having, rewrite, sources, walk
from shardpipes.core.outer_run import handing_down
from shardpipes.core.ranks import World
from shardpipes.core.reading import read_share
from shardpipes.core.run import Consumer, Needs, Run, Seeds
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role
from shardpipes.order.lanes import Lanes
from shardpipes.order.steps import Steps
from shardpipes.plan import rules
from shardpipes.plan.counting import why_uncounted
from shardpipes.plan.mixes import last_mix, mixed_per_consumer, with_accounting
from shardpipes.plan.moving import move_work
from shardpipes.plan.roles import is_any_shuffle, is_batch, is_batch_by, is_buckets, is_shard
from shardpipes.plan.step_mixes import step_mix, with_sharded_inputs, with_whole_steps
from shardpipes.plan.switching import split_over_workers, with_own_sources
from shardpipes.stages.batch_by import with_cycled_batches
from shardpipes.stages.shard import WORKERS_ONLY


class Plan:
    """The stages as they will run, and what follows from them. Planning reads no data."""

    def __init__(self, graph: Stage) -> None:
        self.graph = graph  # the last stage of the pipe as it was written
        self.options = rules.sharding(graph) or WORKERS_ONLY
        split = with_sharded_inputs(graph if graph.sharded else split_over_workers(graph))
        root = move_work(mixed_per_consumer(split))
        if Role.STEP_MIX in root.upstream:
            root = with_whole_steps(
                root, "pad" if self._may_repeat else self.options.sample_remainder
            )
        # Whether every rank makes all the batches of a step, and keeps one; see `Run.dealt`.
        self.deals = Role.STEP_MIX in root.upstream and not root.counted
        rules.check_plan(
            root, replace(self.options, remainder="keep") if self.deals else self.options
        )
        self.counted = root.counted
        # The last stage of the pipe as it runs.
        self.root = rewrite(root, stop=_mark_last_batch) if self.counted else with_accounting(root)
        self.mix, self.step_mix = last_mix(self.root), step_mix(self.root)
        self.stages = list(walk(self.root))
        batches = list(filter(_batches_for_ranks, self.stages))
        resuming = [batch for batch in batches if is_batch(batch) and batch.resumes]
        # The batch stage whose input positions a checkpoint counts, if there is one.
        self.batch = next(iter(resuming), None)
        # Whether a position is valid with any batch size. One that counts batches is not.
        self.elastic = self.counted and not self.step_mix and batches == resuming
        # Whether a position counts batches that can be split, to give other ranks equal steps.
        self.splits_batches = self.counted and getattr(before_maps(self.root), "is_last", False)
        # Whether a position counts the batches of a cycled `batch_by`, which other ranks regroup.
        self.regroups_laps = any(is_batch_by(stage) and stage.is_cycled for stage in batches)
        self.varies = Behaviour.VARIES in root.upstream

    @cached_property
    def shuffled(self) -> bool:
        """Whether the pipe has an enabled shuffle, or a `sample`."""
        drawn = Behaviour.RESAMPLES in self.graph.upstream
        return drawn or any(is_any_shuffle(stage) and stage.enabled for stage in walk(self.graph))

    @cached_property
    def seed(self) -> int | None:
        """The first seed in the pipe, which also seeds the stages that have none."""
        seeds = (stage.arguments().get("seed") for stage in walk(self.graph))
        return next((seed for seed in seeds if seed is not None), None)

    @cached_property
    def _needs(self) -> Needs:
        uncounted = [stage.traits for stage in self.stages if not stage.counted]
        return Needs(
            samples=any(Behaviour.NEEDS_SAMPLES in traits for traits in uncounted),
            fixed_streams=any(Behaviour.NEEDS_FIXED_SAMPLES in traits for traits in uncounted),
        )

    @property
    def sized(self) -> bool:
        """Whether the pipe has a `len()`."""
        return self.counted and not self.root.endless

    def distribution(self, world: World) -> str:
        return self.options.distribution or world.distribution

    def run(self, world: World, worker: int = 0, workers: int = 1, *, epoch: int = 0) -> Run:
        """Return the run of one worker of this rank, from the start of an epoch."""
        rank, ranks = self.options.ranks.resolve(world)
        offset = 0
        if self.distribution(world) == "random_seed_offset":
            if self.step_mix and ranks > 1:
                raise ValueError(
                    "with distribution 'random_seed_offset' each rank has its own order, so the "
                    "ranks can't take the same input of mix(per='step'). Write "
                    "sharding_filter(distribution='shard'), or leave out per='step'."
                )
            rank, ranks, offset = 0, 1, rank
        dealt = (rank, ranks) if self.deals else None
        if dealt:
            rank, ranks = 0, 1
        return Run(
            Consumer(rank, ranks, worker, workers),
            Seeds(epoch, pipe=self.seed, offset=offset),
            self.options.sample_remainder,
            self.options.by,
            Lanes(ranks, workers, self.batch.size if self.batch else 1),
            dealt=dealt,
            needs=self._needs,
        )

    def open(self, run: Run, state: State = None) -> Cursor:
        """Return a cursor over the output of the worker of `run`, continuing from `state`."""
        return handing_down(run, partial(self._open, run, state))

    def _open(self, run: Run, state: State) -> Cursor:
        if not self.counted:
            return self.root.cursor(run, state)
        view = self.root.view(run).interleaved(run)
        return read_share(view, run, self._output_steps(run, view.length), state or 0)

    def open_lane(self, run: Run, state: State = None) -> Cursor:
        """Like `open`, for a process that may have other passes of this pipe open."""
        return handing_down(run, partial(with_own_sources(self.root).cursor, run, state))

    @cached_property
    def follows_real_ranks(self) -> bool:
        """Whether a stream may split itself by the job's real ranks, and so can't run in lanes."""
        return any(source.split_already in ("all", "unknown") for source in sources(self.root))

    def check_lanes(self) -> None:
        """Raise if the loader's `lanes=` can't work on this pipe."""
        if self.follows_real_ranks:
            raise ValueError(
                "lanes= can't divide a stream that may split itself over the ranks. Give sp.source "
                "the whole stream, with presharded='none' or 'workers', or omit lanes=."
            )

    def check_threads(self) -> None:
        """Raise if this pipe can't run in thread workers."""
        if any(source.split_already != "none" for source in sources(self.root)):
            raise ValueError(
                "worker_type='thread' can't run a stream that may split itself by "
                "get_worker_info(), which threads share. Use processes, or, if it does not split "
                "itself, give sp.source presharded='none'."
            )

    def in_lanes(self, run: Run, lanes: int | None) -> Run:
        """Return `run` with the loader's `lanes=` applied."""
        if lanes is None:
            return run
        if not self.counted:
            return run.in_lanes(lanes)
        fixed = Lanes(lanes, batch=run.lanes.batch, fixed=True)
        return replace(run, lanes=fixed) if run.order_format >= 3 else run

    @cached_property
    def may_pad(self) -> bool:
        """Whether a loader may repeat items to give all ranks a last batch, as in training."""
        return self._may_repeat and (self.sized or not self.counted)

    @property
    def _may_repeat(self) -> bool:
        shards = filter(is_shard, walk(self.graph))
        return all(shard.options.remainder == "auto" for shard in shards) and self.shuffled

    def padding(self, run: Run) -> Run:
        """Return `run` for a loader, which applies `remainder="auto"` to a counted pipe."""
        pads = self.counted and self.may_pad and run.order_format >= 3
        return replace(run, padded=True) if pads else run

    def load(self, run: Run) -> None:
        """Download and index the counted sources, and read rows' values, so workers need not."""
        for source in sources(self.root):
            if source.counted:
                source.view(run)
        for stage in having(self.root, {Behaviour.PLANS_FROM_VALUES}):
            stage.values_fingerprint()

    def steps(self, run: Run) -> Steps:
        """Return the steps of a counted pipe, over the positions that a checkpoint counts."""
        if self.batch:
            return self.batch.steps(run, self.batch.samples(run).length)
        return self._output_steps(run, self.root.view(run).length)

    def _output_steps(self, run: Run, length: int) -> Steps:
        return Steps(
            length, run.consumer.ranks, 1, 0 if self.batch else run.start, run.last_step_remainder
        )

    def length(self, run: Run) -> int:
        """Return the number of items that the rank of `run` has left."""
        if not self.counted:
            raise TypeError(f"the pipe has no len(), because {why_uncounted(self.root)}")
        if self.root.endless:
            raise TypeError("the pipe has no len(), because it never ends")
        return self.steps(run).of_rank(run.consumer.rank)

    def has_own_lanes(self, run: Run) -> bool:
        """Whether some order is cut into a lane for each consumer of the layout of `run`."""

        def at_split(stage: Stage) -> bool | None:
            if stage.counted:
                return stage.view(run).interleaved(run).arrangement.follows_layout
            return False if is_shard(stage) else None

        return fold(self.root, lambda stage, parents: any(parents), at_split)

    def order_follows_layout(self, run: Run) -> bool:
        """Whether the global order depends on the numbers of ranks and workers."""
        if run.lanes.fixed:
            return False
        # A source that is split by part on any layout is also split by part for a single consumer.
        alone = replace(run, consumer=Consumer(), lanes=Lanes())
        return Behaviour.PER_CONSUMER in self.root.upstream or self.has_own_lanes(alone)

    def needs_equal_workers(self, run: Run) -> bool:
        """Whether ranks with different numbers of workers would lose samples."""
        if run.lanes.fixed:
            return False
        if self.deals or any(
            source.sharded or source.split_already == "workers" for source in sources(self.root)
        ):
            return True
        # A random merge of per-worker orders spreads each worker's samples over all the others.
        merges = (stage for stage in self.stages if stage.counted and stage.effect is Effect.MERGE)
        return self.has_own_lanes(run) or any(
            Behaviour.VARIES in stage.traits and Behaviour.PER_CONSUMER in stage.upstream
            for stage in merges
        )


def _batches_for_ranks(stage: Stage) -> bool:
    """Whether a stage cuts its input into batches for each rank."""
    return stage.sharded and (is_batch(stage) or is_batch_by(stage))


def _mark_last_batch(stage: Stage) -> Stage | None:
    """Mark a sharded batching stage that only maps follow.

    It gets `resumes` if it is a `batch` and the first sharded one, and else `is_last`. A
    `batch_by` that only maps and one cycle follow gets `is_cycled`.
    """
    if stage.effect is Effect.ONE_TO_ONE:
        return None
    if is_batch(stage) and stage.sharded:
        earlier = any(map(_batches_for_ranks, walk(stage.parent)))
        return replace(stage, resumes=not earlier, is_last=earlier)
    if Behaviour.REPEATS in stage.traits:
        return with_cycled_batches(stage)
    if is_buckets(stage):
        return replace(stage, is_last=True)
    return replace(stage, is_last=True) if is_batch_by(stage) and stage.sharded else stage
