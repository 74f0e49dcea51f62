"""The stage behind `.batch(unique=)`."""

import reprlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Set
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from shardpipes.core.cursor import NO_SAMPLE, Cursor, Sample, State, unpack
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Effect, Traits
from shardpipes.core.user_code import call, label
from shardpipes.errors import DataError
from shardpipes.order.keys import derive

# The larger of these limits the items that wait. Changing them changes orders.
_WAITING_ITEMS, _WAITING_BATCHES = 1024, 8


class _Entry(NamedTuple):
    """An item that has been read, and is in no delivered batch yet."""

    item: Any
    keys: Set[Hashable]
    number: int  # its place among the items that this cursor has read
    sample: Sample
    # A state of the parent from before this item, and the number of the item that follows it.
    mark: tuple[State, int]


@dataclass(frozen=True, eq=False)
class UniqueBatch(Stage):
    """Implements `.batch(unique=)`: groups items into lists in which no key occurs twice.

    An item that clashes with the batch waits, and the waiting items are tried first for the next
    one. A batch ends short if too many wait. The stage lacks `Role.BATCH`, so the loader may split
    its last batches, but never joins two of them.
    """

    size: int
    drop_last: bool
    unique: Callable[[Any], Any]

    name = "batch"

    @property
    def effect(self) -> Effect:
        return Effect.GROUP

    def own_traits(self) -> Traits:
        return {Behaviour.REGROUPS, *([Behaviour.DROPS_LAST] if self.drop_last else [])}

    def arguments(self) -> dict[str, Any]:
        return {"batch_size": self.size, "drop_last": self.drop_last or None, "unique": True}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        # "read" items have followed the state "input", and those at the offsets "waiting" are left.
        upstream, read_before, offsets = unpack(state, input=None, read=0, waiting=())
        parent, stage = self.parent.cursor(run, upstream), label("batch's unique", self.unique)
        mark, read, identity = (upstream, 0), 0, NO_SAMPLE

        def entries() -> Iterator[_Entry]:
            nonlocal read
            for item in parent.items:
                keys = _keys(stage, call(stage, self.unique, item))
                sample = parent.sample() if run.needs.samples else NO_SAMPLE
                read += 1
                yield _Entry(item, keys, read - 1, sample, mark)

        unread, wanted = entries(), set(offsets)
        waiting = [entry for entry in islice(unread, read_before) if entry.number in wanted]

        def batches() -> Iterator[list[Any]]:
            nonlocal mark, waiting, identity
            while True:
                mark = parent.state() if run.needs.states else None, read
                batch, waiting = self._filled(waiting, unread)
                if not batch:
                    return
                if len(batch) == self.size or not self.drop_last:
                    identity = derive(batch[0].sample[0], self.name), batch[0].sample[1]
                    yield [entry.item for entry in batch]

        def current() -> State:
            before, first = waiting[0].mark if waiting else (parent.state(), read)
            left = [entry.number - first for entry in waiting]
            return {"input": before, "read": read - first, "waiting": left}

        return Cursor(batches(), current, lambda: identity)

    def _filled(
        self, waiting: list[_Entry], unread: Iterator[_Entry]
    ) -> tuple[list[_Entry], list[_Entry]]:
        """Return the next batch, and the items that wait after it."""
        batch: list[_Entry] = []
        left: list[_Entry] = []
        taken: set[Hashable] = set()

        def offer(entry: _Entry) -> None:
            if len(batch) < self.size and taken.isdisjoint(entry.keys):
                batch.append(entry)
                taken.update(entry.keys)
            else:
                left.append(entry)

        for entry in waiting:
            offer(entry)
        limit = max(_WAITING_ITEMS, _WAITING_BATCHES * self.size)
        while len(batch) < self.size and len(left) < limit and (new := next(unread, None)):
            offer(new)
        if self.drop_last and len(batch) < self.size and len(left) >= limit:
            [(key, times)] = Counter(key for entry in left for key in entry.keys).most_common(1)
            raise DataError(
                f"batch can't find {self.size} items with distinct keys: {limit:,} items wait, and "
                f"{times:,} of them have the key {reprlib.repr(key)}. Shuffle the items, lower "
                "batch_size, or leave out drop_last=True to get shorter batches."
            )
        return batch, left


def _keys(stage: str, result: Any) -> Set[Hashable]:
    """Return the keys that a result of `unique` stands for."""
    if isinstance(result, Set):
        return {_key(stage, key) for key in result}
    if isinstance(result, tuple | list):
        raise TypeError(
            f"{stage} returned {reprlib.repr(result)}, which may be several keys or one. If none "
            "of the values may occur twice in a batch, return a set, as in {a, b} or set(values). "
            "If they are one key together, return {(a, b)} or {tuple(values)}."
        )
    return {_key(stage, result)}


def _key(stage: str, value: Any) -> Hashable:
    """Return `value` in a form that is equal for equal values, which a tensor is not."""
    if type(value) in (str, int, bytes) or value is None:
        return value  # type: ignore[no-any-return]
    if isinstance(value, tuple):
        return tuple(_key(stage, part) for part in value)
    if (dimensions := getattr(value, "ndim", None)) == 0:
        value = value.item()
    hashing: Any = type(value).__hash__
    if dimensions or hashing in (None, object.__hash__) or value != value:
        raise TypeError(
            f"{stage} gave the key {reprlib.repr(value)}, which can't be compared by its value. "
            "Return a str, a number or bytes, or a set of them for several keys."
        )
    return value  # type: ignore[no-any-return]
