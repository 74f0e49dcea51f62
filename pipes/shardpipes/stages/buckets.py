"""The stages that batch similar items: `bucketbatch`, `max_token_bucketize` and `groupby`."""

import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from numbers import Number
from operator import length_hint
from typing import Any

import numpy as np

from shardpipes.core.cursor import Cursor, Sample, State
from shardpipes.core.draws import call_seeded
from shardpipes.core.graph import having
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Effect, Role, SourceTrait, Trait, Traits
from shardpipes.core.user_code import call, label
from shardpipes.core.view import View
from shardpipes.order.keys import Positions, derive, span
from shardpipes.order.permutation import shuffled
from shardpipes.stages.batch import Batch, for_these_ranks
from shardpipes.stages.columns.channels import is_recording
from shardpipes.stages.replay import Replay
from shardpipes.stages.sparse_replay import SparseReplay, resume_cost_of

_CHECKED_ITEMS = 8  # how many items of each pool are checked for whether `len` measures them
# The fewest inputs after which `groupby` records what it holds, with a small and a large buffer.
_LEAST_INTERVAL, _USUAL_INTERVAL = 32, 1024


@dataclass(frozen=True, eq=False)
class Rebucket(Stage):
    """Implements `.bucketbatch()`, together with the `Batch` stage that is its parent.

    It joins a worker's next `pool_batches` batches into a pool, sorts the pool's items, cuts them
    into batches of the same sizes as before, and shuffles those batches.
    """

    pool_batches: int
    sort: Callable[[list[Any]], Iterable[Any]] | None
    # The planner sets this if checkpoints count these batches; see `for_these_ranks`.
    is_last: bool = False

    name = "bucketbatch"

    @property
    def effect(self) -> Effect:
        return Effect.GROUP

    def own_traits(self) -> Traits:
        traits: set[Trait] = {
            Behaviour.REGROUPS,
            Behaviour.VARIES,
            Behaviour.PER_CONSUMER,
            Role.BUCKETS,
        }
        # If an unsharded pipe stayed counted, a later shuffle or split would read scattered
        # batches, and load a whole pool for each.
        if self.sharded:
            traits.add(Behaviour.KEEPS_COUNT)
        return traits

    def arguments(self) -> dict[str, Any]:
        return {"batch_num": self.pool_batches, "sort_key": self.sort and True}

    def open_view(self, run: Run) -> View:
        batches, stride = self.parent.view(run), run.lanes.count
        key, pool_span = run.key(None, self.name), stride * self.pool_batches
        # For each lane, the first position of its latest pool, and a function that loads the pool.
        latest: dict[int, tuple[int, Callable[[], list[Any]]]] = {}

        def loaded(members: Iterator[Any], key: int) -> list[Any]:
            return call_seeded(self, run, key, lambda: self._sorted(list(members), key, run))

        def pool(first: int) -> Callable[[], list[Any]]:
            if latest.get(first % stride, (None,))[0] != first:
                members = batches.take(span(first, min(first + pool_span, batches.length), stride))
                latest[first % stride] = (
                    first,
                    cache(lambda: loaded(members, derive(key, first))),
                )
            return latest[first % stride][1]

        def take(positions: Positions) -> Iterator[Any]:
            pools = list(
                map(pool, (positions - positions % pool_span + positions % stride).tolist())
            )
            indices = (positions % pool_span // stride).tolist()
            return (batches()[index] for batches, index in zip(pools, indices, strict=True))

        view = batches.yielding(take)
        return self._for_these_ranks(view, run) if self.is_last else view

    def _for_these_ranks(self, view: View, run: Run) -> View:
        batch, stride, key = self.parent, run.lanes.count, run.key(None, self.name)
        assert isinstance(batch, Batch)
        steps, pool_span = batch.steps(run, batch.samples(run).length), stride * self.pool_batches

        def size_of(position: int) -> int:
            """Return the size of the batch at `position`, without loading its pool."""
            index = position % pool_span // stride
            first = position - index * stride
            pool = span(first, min(first + pool_span, view.length), stride)
            before_shuffle = pool[self._order(pool.size, derive(key, first), run)[[index]]]
            _, sizes = steps.positions(before_shuffle)
            return int(sizes[0])

        return for_these_ranks(view, run, self.pool_batches, None if batch.drop_last else size_of)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        replay = Replay(self.parent.cursor, run, state)
        key = run.key(None, self.name, run.consumer.number if self.sharded else 0)
        pools = replay.chunks(replay.parent.items, self.pool_batches)

        def batches(pool: list[list[Any]]) -> list[list[Any]]:
            pool_key = derive(key, replay.carry)
            return call_seeded(self, run, pool_key, self._sorted, pool, pool_key, run)

        return replay.cursor(chain.from_iterable(map(batches, pools)))

    def _sorted(self, batches: list[list[Any]], key: int, run: Run) -> list[list[Any]]:
        """Sort the items of `batches`, cut them to the same sizes, and shuffle the new batches."""
        items = iter(self._arranged(list(chain.from_iterable(batches)), key, run))
        batches = [list(islice(items, len(batch))) for batch in batches]
        return [batches[index] for index in self._order(len(batches), key, run).tolist()]

    def _arranged(self, pool: list[Any], key: int, run: Run) -> list[Any]:
        """Return the items of a pool in the order in which they are cut into batches."""
        if self.sort is None:
            return _sorted_by_length(pool) if run.order_format >= 3 else pool
        size, result = len(pool), call(label(self.name, self.sort), self.sort, pool)
        if not isinstance(result, Iterable) or len(pool := list(result)) != size:
            raise ValueError(
                "bucketbatch's sort_key takes a list of items and returns them all, sorted, "
                f"as in partial(sorted, key=len); it returned {reprlib.repr(result)}"
            )
        return pool

    def _order(self, count: int, key: int, run: Run) -> Positions:
        """Return the order in which the `count` batches of a pool are delivered."""
        return shuffled(key, count)


def follows_a_shuffle(stage: Stage) -> bool:
    """Whether an enabled shuffle, or a `sample`, comes before `stage`."""
    shuffles = having(stage, {SourceTrait.SHUFFLES_ITSELF, Behaviour.RESAMPLES} | ANY_SHUFFLE)
    return any(getattr(shuffle, "enabled", True) for shuffle in shuffles)


def _sorted_by_length(pool: list[Any]) -> list[Any]:
    if all(isinstance(one, Number | np.bool_) or getattr(one, "ndim", 1) == 0 for one in pool):
        return pool
    if example := _how_to_measure(pool):
        raise TypeError(
            f"bucketbatch sorts by length, but len() does not measure {reprlib.repr(pool[0])}. Say "
            f"what does, as in sort_key=lambda pool: sorted(pool, key={example}). For batches "
            "that are not sorted, use .batch()."
        )
    return sorted(pool, key=len)


def _how_to_measure(pool: list[Any]) -> str | None:
    """The code of a function for the items' lengths, or None if `len` is right for them.

    It is not right where it would count a record's fields or a waveform's channels.
    """
    for item in pool[:_CHECKED_ITEMS]:
        # Tuples that differ in length are sequences, whatever they hold.
        may_be_record = isinstance(item, tuple) and all(length_hint(t) == len(item) for t in pool)
        if isinstance(item, Mapping) or (may_be_record and _is_record(item)):
            fields = dict(item) if isinstance(item, Mapping) else dict(enumerate(item))
            sized = [key for key, field in fields.items() if _has_length(field)]
            key = "input_ids" if "input_ids" in sized else next(iter(sized or fields), "input_ids")
            return f"lambda row: len(row[{key!r}])"
        if not _has_length(item):
            return "lambda row: row.length"
        if is_recording(getattr(item, "shape", ())):
            return "lambda waveform: waveform.shape[-1]"
    return None


def _has_length(value: Any) -> bool:
    return isinstance(value, Sized) and getattr(value, "ndim", 1) != 0


def _is_record(item: tuple[Any, ...]) -> bool:
    """Whether a tuple is something like `(text, label)`, and not a sequence of tokens or words."""
    if hasattr(item, "_fields"):
        return True
    if all(isinstance(field, str) for field in item):
        return any(" " in field.strip() for field in item)
    return any(map(_has_length, item))


def _permuted(batches: list[list[Any]], key: int) -> list[list[Any]]:
    return [batches[index] for index in shuffled(key, len(batches)).tolist()]


@dataclass(frozen=True, eq=False)
class TokenBuckets(Stage):
    """Implements `.max_token_bucketize()`: batches items of similar length up to a token budget."""

    budget: float  # max_token_count
    len_fn: Callable[[Any], float]
    min_len: float
    max_len: float | None
    buffer_size: int
    # Whether each buffer's batches come in a random order. None means if the pipe is shuffled.
    shuffle: bool | None
    padded: bool = True  # whether each row counts as long as the batch's longest

    name = "max_token_bucketize"

    @property
    def effect(self) -> Effect:
        return Effect.GROUP

    def own_traits(self) -> Traits:
        # After a shuffle the pipe varies already.
        return {Behaviour.REGROUPS, Behaviour.VARIES} if self.shuffle else {Behaviour.REGROUPS}

    def arguments(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("min_len", "max_len", "buffer_size")}
        options |= {
            "shuffle": self.shuffle or None,
            # Formats 1 and 2 do not record `shuffle=False`, so it needs a name of its own.
            "shortest_first": (self.shuffle is False and follows_a_shuffle(self)) or None,
            "include_padding": None if self.padded else False,
        }
        return {"max_token_count": self.budget, **options}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        replay = Replay(self.parent.cursor, run, state)
        key = run.key(None, self.name, run.consumer.number if self.sharded else 0)
        pools: Iterator[Iterable[list[Any]]] = map(
            self._batches, replay.chunks(replay.parent.items, self.buffer_size)
        )
        by_default = run.order_format >= 3 and follows_a_shuffle(self)
        if by_default if self.shuffle is None else self.shuffle:
            pools = (_permuted(list(batches), derive(key, replay.carry)) for batches in pools)
        return replay.cursor(chain.from_iterable(pools))

    def _batches(self, pool: list[Any]) -> Iterator[list[Any]]:
        """Sort `pool` by length, and cut it into batches that each fit the budget."""
        if self.len_fn is len and (example := _how_to_measure(pool)):
            raise TypeError(
                f"max_token_bucketize needs each item's length, but len() does not measure "
                f"{reprlib.repr(pool[0])}. Say what does, as in len_fn={example}."
            )
        stage = label(self.name, self.len_fn)
        lengths = [call(stage, self.len_fn, item) for item in pool]
        batch: list[Any] = []
        total = 0.0
        for index in np.argsort(lengths, kind="stable").tolist():
            length = lengths[index]
            if length < self.min_len or (self.max_len is not None and length > self.max_len):
                continue
            if length != length:  # a NaN would fit every batch, however large
                raise ValueError(f"{stage} gave the item {reprlib.repr(pool[index])} a NaN length")
            if length > self.budget:
                raise ValueError(
                    f"the item {reprlib.repr(pool[index])} has length {length}, which is more "
                    f"than max_token_count={self.budget}; raise max_token_count, or leave such "
                    "items out with max_len="
                )
            if ((len(batch) + 1) * length if self.padded else total + length) > self.budget:
                yield batch
                batch, total = [], 0.0
            batch.append(pool[index])
            total += length
        if batch:
            yield batch


@dataclass(frozen=True, eq=False)
class GroupBy(Stage):
    """Implements `.groupby()`: collects the items that have the same key, in a bounded buffer."""

    key_fn: Callable[[Any], Any]
    keep_key: bool
    buffer_size: int
    group_size: int | None
    least_size: int | None  # guaranteed_group_size
    drop_remaining: bool

    name = "groupby"

    def arguments(self) -> dict[str, Any]:
        return {
            "buffer_size": self.buffer_size,
            "group_size": self.group_size,
            "guaranteed_group_size": self.least_size,
            "drop_remaining": self.drop_remaining or None,
        }

    def own_traits(self) -> Traits:
        return {Behaviour.REGROUPS, Behaviour.HAS_LARGE_STATE}

    def resume_cost(self) -> str:
        return resume_cost_of(self.name, self.parent)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        replay = SparseReplay(self.parent, run, state, self.buffer_size)
        stage = label(self.name, self.key_fn)
        interval = min(max(self.buffer_size, _LEAST_INTERVAL), _USUAL_INTERVAL)
        groups: dict[Any, list[Any]] = {}
        numbers: dict[Any, list[int]] = {}  # where each group's items are in the input
        made = replay.carry or 0  # the groups since the buffer was last empty

        def add(key: Any, number: int, item: Any) -> None:
            groups.setdefault(key, []).append(item)
            numbers.setdefault(key, []).append(number)

        def grouped() -> Iterator[tuple[Any, list[Any]]]:
            """Yield a group when it is complete, the buffer is full, or the input ends."""
            nonlocal made
            # A group has every item of its key from its first item on.
            firsts, due = set(replay.listed), interval if run.needs.states else math.inf
            for number, item in replay.earlier():
                if (key := call(stage, self.key_fn, item)) in groups or number in firsts:
                    add(key, number, item)
            buffered = sum(map(len, groups.values()))
            for number, item in replay.inputs:
                add(key := call(stage, self.key_fn, item), number, item)
                buffered += 1
                is_complete = len(groups[key]) == self.group_size
                if is_complete or buffered >= self.buffer_size:
                    if not is_complete:
                        key = max(groups, key=lambda group_key: len(groups[group_key]))
                    buffered -= len(numbers.pop(key))
                    if self._is_kept(key, group := groups.pop(key)):
                        made += 1
                        yield key, group
                if not buffered:
                    made = 0
                    replay.mark()
                    due = max(due, number + interval)
                elif number >= due:
                    held = chain.from_iterable(numbers.values())
                    replay.mark_holding(held, [group[0] for group in numbers.values()], made)
                    due = number + max(interval, replay.interval)
            for key_and_group in groups.items():
                made += 1
                yield key_and_group

        def sample() -> Sample:
            source, lap = replay.parent.sample()
            return derive(source, made), lap

        items = grouped() if self.keep_key else (group for _, group in grouped())
        return replay.cursor(items, sample)

    def _is_kept(self, key: Any, group: list[Any]) -> bool:
        """Whether a group that leaves the buffer is delivered. Raise if it may not be dropped."""
        if len(group) < (self.least_size or 0) and not self.drop_remaining:
            raise ValueError(
                f"groupby's buffer is full, and its largest group ({key!r}) has only "
                f"{len(group)} of {self.least_size} items; raise buffer_size, or pass "
                "drop_remaining=True"
            )
        return len(group) >= (self.least_size or 0)
