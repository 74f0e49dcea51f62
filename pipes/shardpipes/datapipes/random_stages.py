"""The DataPipes' own stages that shuffle, make buckets or split at random."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice, starmap
from typing import Any

import numpy as np

from shardpipes.core.cursor import NO_SAMPLE, Cursor, Sample, State, chunks, discard, tally, unpack
from shardpipes.core.graph import depth
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Role, SourceTrait, Traits
from shardpipes.core.user_code import call, label
from shardpipes.datapipes.lengths import LengthOf, total_of_lengths
from shardpipes.errors import DataError
from shardpipes.order import splitting
from shardpipes.order.keys import Positions, derive, draws, span
from shardpipes.order.permutation import shuffled
from shardpipes.stages.buckets import Rebucket, follows_a_shuffle
from shardpipes.stages.expand import checked_outputs, itself
from shardpipes.stages.random_map import RandomMap
from shardpipes.stages.sparse_replay import SparseReplay, packed, resume_cost_of, unpacked

# How many random draws or memberships are computed in one NumPy call.
_AT_ONCE = 1024
_DRAWS_BETWEEN_MARKS = 64  # the fewest after which `shuffled_flatmap` records its open items
_END = object()


@dataclass(frozen=True, eq=False)
class InBatchShuffle(RandomMap):
    """Permutes the items inside each batch, by the seed and the identity of the batch."""

    seed: int | None = None
    enabled: bool = True

    name = "in_batch_shuffle"

    def own_traits(self) -> Traits:
        return {Role.SWITCHED} | (super().own_traits() if self.enabled else {Behaviour.KEEPS_COUNT})

    def arguments(self) -> dict[str, Any]:
        return {"seed": self.seed, "enabled": None if self.enabled else False}

    def _applier(self, run: Run) -> Callable[[Iterator[Any], Iterable[Sample]], Iterator[Any]]:
        key = run.key(self.seed, self.name, depth(self, {Behaviour.DRAWS}))

        def permuted(batch: Any, sample: Sample) -> list[Any]:
            return [batch[index] for index in shuffled(derive(key, *sample), len(batch)).tolist()]

        return partial(map, permuted) if self.enabled else lambda batches, samples: batches


@dataclass(slots=True)
class _OpenItem:
    """An input of `shuffled_flatmap` whose outputs are being delivered."""

    number: int  # its place in the input
    outputs: Iterator[Any]
    sample: Sample
    taken: int  # the outputs that have been delivered


@dataclass(frozen=True, eq=False)
class ShuffledFlatMap(Stage):
    """Keeps up to `buffer_size` results of `fn` open, and yields from a random one each time."""

    fn: Callable[[Any], Iterable[Any]]
    buffer_size: int
    input_col: Any  # `fn` applies it already; this is for the state
    seed: int | None = None
    enabled: bool = True

    name = "shuffled_flatmap"

    @property
    def effect(self) -> Effect:
        return Effect.EXPAND

    def own_traits(self) -> Traits:
        varies = {Behaviour.VARIES} if self.enabled else set()
        return {Role.SWITCHED, Behaviour.HAS_LARGE_STATE, *varies}

    def arguments(self) -> dict[str, Any]:
        return {
            "buffer_size": self.buffer_size if self.enabled else 1,
            "seed": self.seed,
            "input_col": self.input_col,
        }

    def nominal_length(self, of: LengthOf) -> int:
        if self.fn is not itself:
            raise TypeError("the length of shuffled_flatmap depends on what its function returns")
        # `list(pipe)` asks for the length first, which would use up a stream such as a queue.
        if SourceTrait.STREAM in self.upstream:
            raise TypeError("shuffled_flatmap would have to read a stream to find its length")
        return total_of_lengths(self.parent)

    def resume_cost(self) -> str:
        return resume_cost_of(self.name, self.parent)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        size, stage, last = self.arguments()["buffer_size"], label(self.name, self.fn), NO_SAMPLE
        replay = SparseReplay(self.parent, run, state, size)
        key = run.key(self.seed, self.name, run.consumer.number if self.sharded else 0)
        first_draw, taken = unpack(replay.carry, drawn=0, taken=packed([]))
        draw_blocks = (
            draws(key, span(start, start + _AT_ONCE)).tolist()
            for start in count(first_draw, _AT_ONCE)
        )

        def opened(number: int, item: Any, done: int = 0) -> _OpenItem:
            outputs = call(stage, lambda: iter(checked_outputs(self.fn(item), self.name)))
            call(stage, discard, outputs, done)
            sample = replay.parent.sample() if run.needs.samples else NO_SAMPLE
            return _OpenItem(number, outputs, sample, done)

        def reopened() -> list[_OpenItem]:
            """Return the items that were open at the saved mark, each in its slot."""
            done = dict(zip(replay.listed, unpacked(taken), strict=True))
            found = {n: opened(n, item, done[n]) for n, item in replay.earlier() if n in done}
            return [found[number] for number in done]

        def items() -> Iterator[Any]:
            nonlocal last
            waiting = starmap(opened, replay.inputs)
            active = reopened() if replay.carry else list(islice(waiting, size))
            interval = max(4 * size, _DRAWS_BETWEEN_MARKS)
            due = first_draw + interval if run.needs.states else None
            for drawn, draw in enumerate(chain.from_iterable(draw_blocks), first_draw):
                if not active:
                    return
                if drawn == due:
                    numbers = [one.number for one in active]
                    carry = {"drawn": drawn, "taken": packed(one.taken for one in active)}
                    replay.mark_holding(numbers, numbers, carry)
                    due = drawn + max(interval, replay.interval)
                chosen = active[slot := draw % len(active)]
                if (item := call(stage, next, chosen.outputs, _END)) is _END:
                    active[slot : slot + 1] = islice(waiting, 1)
                    continue
                chosen.taken += 1
                if run.needs.samples:
                    last = derive(chosen.sample[0], chosen.taken), chosen.sample[1]
                if run.watcher:
                    run.watcher.chose([chosen.number])
                yield item

        return replay.cursor(items(), lambda: last)


@dataclass(frozen=True, eq=False, kw_only=True)
class ShuffledBuckets(Rebucket):
    """The DataPipes' `bucketbatch`, which shuffles a pool's items and then sorts each bucket."""

    bucket_num: int  # the buckets in a pool
    bucket_size: int  # the items in a bucket
    use_in_batch_shuffle: bool

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {
            "bucket_num": self.bucket_num if self.bucket_num > 1 else None,
            "use_in_batch_shuffle": None if self.use_in_batch_shuffle else False,
        }

    def _arranged(self, pool: list[Any], key: int, run: Run) -> list[Any]:
        sort = partial(super()._arranged, key=key, run=run)
        if run.order_format <= 2 or (self.sort is not None and self.bucket_num == 1):
            return sort(pool)
        pool = [pool[index] for index in shuffled(derive(key, "items"), len(pool)).tolist()]
        if self.sort is None:
            return pool
        return list(chain.from_iterable(map(sort, chunks(iter(pool), self.bucket_size))))

    def _order(self, count: int, key: int, run: Run) -> Positions:
        order = super()._order(count, key, run)
        if run.order_format <= 2 or not self.use_in_batch_shuffle or follows_a_shuffle(self):
            return order
        # Only each `bucket_num` neighbouring batches change places.
        return order[np.argsort(order // self.bucket_num, kind="stable")]


@dataclass(frozen=True, eq=False)
class SubsetOfTotal(Stage):
    """One subset of `random_split` over an uncounted pipe, sized exactly by `total_length`."""

    weights: Sequence[float]
    subset_index: int  # among the weights
    split_seed: int
    total: int

    name = "random_split"

    def own_traits(self) -> Traits:
        return {Behaviour.CUTS_SHORT, Behaviour.SELECTS_BY_POSITION}

    def arguments(self) -> dict[str, Any]:
        split = {"weights": list(self.weights), "split_seed": self.split_seed}
        return split | {"subset": self.subset_index, "total_length": self.total}

    def code(self) -> str:
        return f"{super().code()}[{self.subset_index}]"

    def stability(self) -> str:
        return "by place; it changes with total_length"

    def nominal_length(self, of: LengthOf) -> int:
        return self._subset.length

    @property
    def _subset(self) -> splitting.Subset:
        key = derive(self.name, self.split_seed, self.total)
        return splitting.Subset(key, self.total, self.weights, self.subset_index)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        upstream, done = unpack(state, input=None, taken=0)
        parent, subset = self.parent.cursor(run, upstream), self._subset
        items, taken = tally(parent.items, done)
        edges = (
            span(start, min(start + _AT_ONCE, self.total) + 1)
            for start in range(done, self.total, _AT_ONCE)
        )
        memberships = chain.from_iterable(
            np.diff(subset.count_below(chunk)).tolist() for chunk in edges
        )

        def kept() -> Iterator[Any]:
            for item in items:
                if (is_member := next(memberships, None)) is None:
                    raise self._wrong_total("more")
                if is_member:
                    yield item
            if taken() < self.total:
                raise self._wrong_total(f"only {taken()}")

        return Cursor(kept(), lambda: {"input": parent.state(), "taken": taken()}, parent.sample)

    def _wrong_total(self, found: str) -> DataError:
        return DataError(
            f"random_split has total_length={self.total}, but there are {found} items. Another "
            "total_length gives other subsets, so held-out items would be trained on. For data "
            "that changes, replace it by a key= that returns an item's id."
        )
