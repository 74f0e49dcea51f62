"""The stage behind `.batch_by()`. Its order is in `order/by_length.py`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipes.core.graph import expands_by_count, having, rewrite, walk
from shardpipes.core.reading import MOST_LOOKAHEAD
from shardpipes.core.recipes import Memo
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, Role, Trait, Traits
from shardpipes.core.view import View
from shardpipes.errors import DataError, PipeOrderError
from shardpipes.order.by_length import Epoch, LengthClasses
from shardpipes.order.keys import Positions, span
from shardpipes.order.lanes import Lanes
from shardpipes.order.resized_batches import Resize
from shardpipes.stages.batch import batched, resizes_of
from shardpipes.stages.clip_values import values_for
from shardpipes.stages.row_values import RowValues
from shardpipes.stages.shuffle import AnyShuffle

_AT_ONCE = 1 << 18  # the lengths that are converted and sorted at a time


@dataclass(eq=False)
class _Memo(Memo):
    """What the planner's copies of one `BatchBy` share."""

    lengths: Any  # the user's argument, until it has been sorted
    sorted: tuple[LengthClasses, str] | None = None  # the classes, and the lengths' fingerprint
    epoch: tuple[Any, Epoch] | None = None  # the latest order of batches, and what decided it
    field_name: str | None = None

    def renewed(self, new: Any) -> "_Memo":
        # A sequence does not depend on the data, and a state has its fingerprint.
        return _Memo(self.field_name, field_name=self.field_name) if self.field_name else self


@dataclass(frozen=True, eq=False)
class BatchBy(Stage):
    """Implements `.batch_by()`: cuts the samples into batches of like lengths, without reading any.

    Its view holds the batches of all ranks, one step after another. It reads its input in source
    order: the planner removes the shuffles before it, and it shuffles in their place.
    """

    memo: _Memo = field(repr=False)
    field_name: str | None  # the field that has the lengths, unless they were given as a sequence
    budget: float
    max_size: int | None
    # The planner sets these from the shuffles that it removes.
    shuffled: bool = False
    seed: int | None = None
    # The planner sets these if checkpoints count these batches, or those of a cycle over them.
    is_last: bool = False
    is_cycled: bool = False

    name = "batch_by"

    @classmethod
    def checked(cls, parent: Stage, lengths: Any, budget: float, max_size: int | None) -> "BatchBy":
        """Return the stage, or raise if `lengths` can't describe the items of `parent`."""
        for stage in _inputs(parent):
            _check_members(stage)
            values_for("lengths", lengths, stage)
        field_name = lengths if isinstance(lengths, str) else None
        return cls((parent,), _Memo(lengths, field_name=field_name), field_name, budget, max_size)

    @property
    def effect(self) -> Effect:
        return Effect.GROUP

    def own_traits(self) -> Traits:
        traits: set[Trait] = {
            Behaviour.KEEPS_COUNT,
            Behaviour.REGROUPS,
            Behaviour.PASSES_ON,
            Behaviour.PLANS_FROM_VALUES,
            Role.BY_LENGTH,
        }
        return traits | {Behaviour.VARIES} if self.shuffled else traits

    def arguments(self) -> dict[str, Any]:
        return {
            "lengths": self.field_name,
            "budget": int(self.budget) if self.budget % 1 == 0 else self.budget,
            "max_size": self.max_size,
            "shuffle": self.shuffled or None,
            "seed": self.seed,
        }

    def with_own_shuffle(self) -> "BatchBy":
        """Return a copy that does the work of the shuffles before it, which it leaves out."""
        shuffles = [one for one in walk(self.parent, _ignores_order) if isinstance(one, AnyShuffle)]
        if not shuffles:
            return self
        parent = rewrite(
            self.parent,
            lambda stage: stage.parent if isinstance(stage, AnyShuffle) else stage,
            stop=lambda stage: None if _ignores_order(stage) else stage,
        )
        seed = next((shuffle.seed for shuffle in shuffles if shuffle.seed is not None), None)
        return replace(self, parents=(parent,), shuffled=True, seed=seed)

    def check(self) -> None:
        for stage in _inputs(self.parent):
            if shuffles := having(stage, ANY_SHUFFLE):
                raise PipeOrderError(
                    f"batch_by plans the same samples for every epoch, but {stage.name} follows "
                    f"{shuffles[0].name} (which a loader's shuffle=True also switches on). Put "
                    f"{stage.name} before the shuffle, or after batch_by."
                )

    def values_fingerprint(self) -> str:
        return self._sorted()[1]

    def open_view(self, run: Run) -> View:
        samples, classes = self.parent.view(run), self._sorted()[0]
        key = run.key(self.seed, self.name) if self.shuffled else None
        epoch, samples_at = self._epoch(run, key), classes.members(key)

        def members(positions: Positions) -> tuple[Positions, Positions]:
            places, sizes = epoch.places(positions)
            return samples_at(places), sizes

        length = len(epoch.batches)
        view = batched(samples, length, members, max(classes.samples // max(length, 1), 1))
        order = (key, self.values_fingerprint(), self.budget, self.max_size)
        # A source that only reads forward must know a consumer's whole share, to read each part
        # just once. To look further ahead would make a later cycle plan many laps at its start.
        share = -(-length // run.consumer.count) * view.arrangement.samples_per_item
        lookahead = samples.pacing.lookahead and min(share, MOST_LOOKAHEAD)
        view = view.arranged(lanes=None, permutations=(order,))
        return view.paced(lookahead=lookahead, scattered=bool(lookahead))

    def _epoch(self, run: Run, key: int | None) -> Epoch:
        """Return the batches of all ranks, in the order in which they are delivered."""
        lanes = Lanes(run.lanes.ranks, fixed=run.lanes.fixed) if self.sharded else Lanes()
        resizes: tuple[Resize, ...] = ()
        if self.is_last or (self.is_cycled and not lanes.fixed):
            resizes = resizes_of(run)
        memo, decided_by = self.memo.epoch, (key, lanes, resizes, self.is_last)
        if memo is not None and memo[0] == decided_by:
            return memo[1]
        epoch = self._sorted()[0].epoch(lanes.ranks, key)
        if lanes.fixed:
            epoch = epoch.with_last_steps_split(lanes, resizes)
        else:
            for resize in resizes:
                epoch = (epoch.cut_again if self.is_last else epoch.regrouped)(resize, key)
        self.memo.epoch = decided_by, epoch
        return epoch

    def _sorted(self) -> tuple[LengthClasses, str]:
        """Read and sort the lengths, once. Only their classes and their fingerprint are kept."""
        memo, lengths = self.memo, self.memo.lengths
        if memo.sorted is None:
            inputs = _inputs(self.parent)
            values = _values_of(lengths, inputs)
            pairs = zip(inputs, values, strict=True)
            chunks = (chunk for stage, own in pairs for chunk in self._lengths_of(stage, own))
            classes = LengthClasses(chunks, self.budget, self.max_size)
            memo.sorted = classes, " + ".join(own.fingerprint(own.numbers) for own in values)
            memo.lengths = None
        return memo.sorted

    def _lengths_of(self, stage: Stage, values: RowValues) -> Iterator[NDArray[np.float64]]:
        """Yield the lengths of the items of `stage`, which may be a subset of its source."""
        numbers, view = values.numbers, stage.view(Run())
        for start in range(0, view.length, _AT_ONCE):
            rows = span(start, min(start + _AT_ONCE, view.length))
            rows = values.indices(view, rows) if stage.parents else rows
            lengths = numbers[rows].astype(np.float64)
            if (over := lengths > self.budget).any():
                bad = np.zeros(numbers.size, bool)
                bad[rows[over]] = True
                values.refuse(
                    bad,
                    f"is more than batch_by's budget={self.budget}. Raise the budget, crop such "
                    "samples and give their cropped lengths, or leave them out before the "
                    "shuffle, as in "
                    "rows = sp.source(list(rows.unsharded().set_shuffle(False).filter(...)))",
                )
            yield lengths


def with_cycled_batches(cycle: Stage) -> Stage:
    """Set `is_cycled` on a sharded `batch_by` that reaches `cycle` through maps alone."""

    def marked(stage: Stage) -> Stage | None:
        if isinstance(stage, BatchBy) and stage.sharded:
            return replace(stage, is_cycled=True)
        return None if stage is cycle or stage.effect is Effect.ONE_TO_ONE else stage

    return rewrite(cycle, stop=marked)


def _keeps_members(stage: Stage) -> bool:
    """Whether a stage yields one item for each item of its inputs, whatever their order."""
    passes = ANY_SHUFFLE | {Role.SHARD, Behaviour.CHAINS}
    return stage.effect is Effect.ONE_TO_ONE or bool(stage.traits & passes)


def _ignores_order(stage: Stage) -> bool:
    """Whether a stage yields the same items, whatever the order of its inputs."""
    return _keeps_members(stage) or expands_by_count(stage)


def _inputs(root: Stage) -> list[Stage]:
    """Return the sources, or their subsets or clips, whose samples `root` yields, in order."""
    inputs, waiting = [], [root]
    while waiting:
        if _keeps_members(stage := waiting.pop()):
            waiting += reversed(stage.parents)
        else:
            inputs.append(stage)
    return inputs


def _values_of(lengths: Any, inputs: list[Stage]) -> list[RowValues]:
    """Return the lengths for each input. A sequence covers their sources one after another."""
    if isinstance(lengths, str) or len(inputs) == 1:
        return [values_for("lengths", lengths, stage) for stage in inputs]
    sizes = [values_for("lengths", lengths, stage).size for stage in inputs]
    if len(lengths) != sum(sizes):
        raise DataError(
            f"lengths has {len(lengths)} values, but the sources of concat have {sizes} samples. "
            "Give those of each whole source, one source after another."
        )
    return [
        values_for(f"lengths[{start}:{stop}]", lengths[start:stop], stage)
        for stage, (start, stop) in zip(inputs, pairwise([0, *accumulate(sizes)]), strict=True)
    ]


def _check_members(root: Stage) -> None:
    """Raise if a stage up to `root` repeats samples, or mixes those of several inputs."""
    for stage in walk(root):
        if Behaviour.REPEATS in stage.traits:
            remedy = "Write .batch_by(...).cycle()."
        elif stage.effect is Effect.MERGE and Behaviour.VARIES in stage.traits:
            remedy = "Write sp.mix([a.batch_by(...), b.batch_by(...)], weights, per='step')."
        elif Behaviour.RESAMPLES in stage.traits:
            remedy = "Use max_token_bucketize, which batches items as they come."
        else:
            continue
        raise PipeOrderError(
            f"batch_by plans each sample once, so it can't follow {stage.name}. {remedy}"
        )
