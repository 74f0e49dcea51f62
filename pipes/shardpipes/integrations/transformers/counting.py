"""Counting the batches of a pipe that has no length, so that `num_train_epochs` gives steps."""

import math
from collections.abc import Sized
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from shardpipes.core.ranks import has_process_group
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Role
from shardpipes.loader.data_loader import DataLoader
from shardpipes.loader.equal_steps import from_each_rank
from shardpipes.order.keys import derive
from shardpipes.plan.switching import with_own_sources
from shardpipes.runtime.pipe_runtime import PipeRuntime
from shardpipes.sources.stream import Stream
from shardpipes.stages.columns.collate import Collate
from shardpipes.state.identity import identity
from shardpipes.state.progress import Progress
from shardpipes.workers.pool import Workers

FORMAT = 1
# Epochs are counted until they hold this many optimizer steps. In a longer run, a few steps more or
# less make no difference to the learning rate, so its other epochs are estimated.
EXACT_STEPS = 1000
# Nothing tells whether a user's stream ends, so its count is given up after this many batches.
STREAM_BATCHES = 10_000


class Ratio(NamedTuple):
    """Every `steps` steps of a loader give the Trainer `batches` batches. GRPO's differ from 1."""

    steps: int = 1
    batches: int = 1

    def batches_in(self, steps: int) -> int:
        return steps // self.steps * self.batches


ONE_TO_ONE = Ratio()


@dataclass
class Counts:
    """The batches that each rank has in some epochs. Other epochs are taken to have their mean."""

    first_epoch: int
    batches: list[int]  # for each whole epoch from `first_epoch` on
    # The batch at which `first_epoch` ends. It differs from the epoch's length if that
    # began on other ranks.
    first_end: int
    loader: str = ""  # a hash of the pipe, the batch size and the number of ranks
    # The `num_train_epochs` and accumulation of the learning rate's schedule, and its steps.
    schedule: tuple[float, int, int] | None = None

    def of_epoch(self, epoch: int) -> int:
        index = epoch - self.first_epoch
        if 0 <= index < len(self.batches):
            return self.batches[index]
        return math.ceil(sum(self.batches) / len(self.batches))

    def end_of(self, epoch: int) -> int:
        return self.first_end if epoch == self.first_epoch else self.of_epoch(epoch)

    def updates_before(self, epoch: int, accumulation: int) -> int:
        """The optimizer steps of the whole epochs from `first_epoch` until `epoch` begins."""
        epochs = epoch - self.first_epoch
        updates = [math.ceil(batches / accumulation) for batches in self.batches]
        if epochs <= len(updates):
            return sum(updates[:epochs])
        return math.ceil(sum(updates) * epochs / len(updates))

    def saved(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


def counts_of(
    loader: DataLoader[Any], epochs: float, accumulation: int, saved: Any, ratio: Ratio = ONE_TO_ONE
) -> Counts:
    """Count from the loader's position on, except what `saved` has. All ranks must call this."""
    loop = loader._epoch_loop
    if loop.plan.root.endless:
        raise ValueError(
            "the training pipe never ends, so it has no epochs for num_train_epochs to count. Set "
            "max_steps, or make the pipe end: remove its cycle, or chain .header(n)."
        )
    world = loop.runtime.world()
    layout = world.size, *(() if ratio == ONE_TO_ONE else ratio)
    key = f"{derive(ascii(identity(loop.plan, world, batches=True)), *layout):016x}"
    workers = _workers(loader)
    limit = STREAM_BATCHES + 1 if _may_never_end(loop.runtime.graph) else None

    def count(progress: Progress) -> int:
        _most_of_any_rank(0)  # A rank that came late would be left out of the levelling.
        description = f"Counting epoch {progress.epoch}, as max_steps is not set"
        batches = loop.rehearsed(progress, workers)
        bar = tqdm(batches, description, unit="batch", delay=1, leave=False, disable=world.rank > 0)
        with closing(batches):
            steps = sum(1 for _ in islice(bar, limit))
        if (steps := _most_of_any_rank(steps)) == limit:
            raise ValueError(
                "num_train_epochs needs the length of an epoch, but the training pipe reads a "
                f"stream that has not ended after {STREAM_BATCHES:,} batches, and may never end. "
                "Set max_steps, or chain .header(n) with an n that is at least the stream's length."
            )
        return ratio.batches_in(steps)

    counts = _loaded(saved)
    if counts is None or counts.loader != key or counts.first_epoch > loader.epoch:
        start, whole = loop.progress, count(Progress(loader.epoch))
        has_begun = start.steps or start.others_have_begun
        end = ratio.batches_in(start.steps) + count(start) if has_begun else whole
        counts = Counts(start.epoch, [whole], end, key)
    while (epoch := counts.first_epoch + len(counts.batches)) < epochs:
        if not counts.batches[-1] or counts.updates_before(epoch, accumulation) >= EXACT_STEPS:
            break
        counts.batches.append(count(Progress(epoch)))
    return counts


def _may_never_end(stage: Stage) -> bool:
    """Whether `stage` reads a user's stream that neither a `len` nor a `header` limits."""
    if isinstance(stage, Stream):
        return not isinstance(stage.data, Sized)
    return Role.TAKE not in stage.traits and any(map(_may_never_end, stage.parents))


def _loaded(saved: Any) -> Counts | None:
    """The counts of a checkpoint, or None if it has none that this version can use."""
    try:
        if saved["format"] != FORMAT or min(saved["batches"]) < 1:
            return None
        epochs, accumulation, steps = saved["schedule"]
        return Counts(
            int(saved["first_epoch"]),
            list(map(int, saved["batches"])),
            int(saved["first_end"]),
            saved["loader"],
            (epochs, accumulation, int(steps)),
        )
    except (KeyError, TypeError, ValueError):
        return None


def _workers(loader: DataLoader[Any]) -> Workers:
    """Workers like the loader's, which call no collator and leave its generator alone."""
    graph = loader._epoch_loop.runtime.graph
    assert isinstance(graph, Collate)
    generator = loader.generator and torch.Generator().manual_seed(loader.generator.initial_seed())
    options = {"persistent_workers": True, "pin_memory": False, "generator": generator}
    runtime = PipeRuntime(with_own_sources(replace(graph, fn=_discarded)))
    return Workers(runtime, loader._options() | options)


def _discarded(rows: Any) -> int:
    return 0


def _most_of_any_rank(count: int) -> int:
    return max(from_each_rank(count, None)) if has_process_group() else count
