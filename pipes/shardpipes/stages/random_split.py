"""The stages behind `.random_split()`. Each stage yields one of the subsets.

Which samples go into which subset must never change between releases, or users would validate their
models on data that they trained on.
"""

import os
import reprlib
import unicodedata
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from shardpipes.core.cursor import Cursor, State
from shardpipes.core.graph import fold, sources, splits_itself, walk
from shardpipes.core.run import Run
from shardpipes.core.stage import RECORDS_PER_FILE, Stage
from shardpipes.core.traits import Behaviour, Effect, Traits
from shardpipes.core.user_code import call, code_of, label
from shardpipes.core.view import View
from shardpipes.errors import DataError
from shardpipes.order import splitting
from shardpipes.order.keys import Positions, derive, span
from shardpipes.order.routing import edges_of, segment_of
from shardpipes.stages.expand import ITEMS_PER_ROW
from shardpipes.stages.row_values import RowValues
from shardpipes.storage.compression import strip_compression

# Of uncounted files, the subsets of this many records in a row are computed together.
_BLOCK_RECORDS = 2048
_BLOCKS_KEPT = 4096
# Files of one name are split alike. That is refused if it leaves fewer independent choices than
# this, and each then decides for more than `_MOST_RECORDS_PER_CHOICE` records.
_FEWEST_CHOICES = 100
_MOST_RECORDS_PER_CHOICE = 10
# To find a key that divides groups, this many pairs among the first items of all ranks are read.
_PROBED_PAIRS, _SEARCHED_ITEMS = 4, 1024


@dataclass(frozen=True, eq=False)
class _Subset(Stage):
    """The base class of the stages that yield one subset of a `.random_split()`."""

    weights: Sequence[float]
    subset: int  # the index of this subset in `weights`
    split_seed: int

    name = "random_split"

    @property
    def effect(self) -> Effect:
        return Effect.FILTER

    def arguments(self) -> dict[str, Any]:
        return {"weights": list(self.weights), "split_seed": self.split_seed, "subset": self.subset}

    def code(self) -> str:
        arguments = f"{list(self.weights)}, seed={self.split_seed}, key={self._key_code()}"
        return f"{self.name}({arguments})[{self.subset}]"

    def _key_code(self) -> str:
        return "'record'" if Behaviour.SELECTS_BY_RECORD in self.traits else "'place'"

    def _filtered(self, parent: Cursor, hashed: Callable[[Any], int]) -> Cursor:
        """Keep the items whose 64-bit hash falls into this subset's range."""
        edges = splitting.cuts(1 << 64, self.weights)
        return parent.through(
            lambda items: (
                item for item in items if bisect_right(edges, hashed(item)) - 1 == self.subset
            )
        )


@dataclass(frozen=True, eq=False)
class SubsetByPosition(_Subset):
    """Implements `.random_split(key="place")`: selects samples by position.

    With `by_index` it selects an exact number of indices. Otherwise it filters by a hash of each
    sample's position in its source, so the subset's size is approximate.
    """

    by_index: bool  # whether the input is counted, and has the same order in every epoch

    @property
    def effect(self) -> Effect:
        return Effect.BARRIER if self.by_index else Effect.FILTER

    def own_traits(self) -> Traits:
        traits = {
            Behaviour.NEEDS_SAMPLES,
            Behaviour.NEEDS_FIXED_SAMPLES,
            Behaviour.SELECTS_BY_POSITION,
            Behaviour.PASSES_ON,
        }
        if self.by_index:
            traits.add(Behaviour.KEEPS_COUNT)
        return traits

    def stability(self) -> str:
        return "by place; it changes with any new data, and when files are counted or indexed"

    def advice(self, run: Run) -> Iterator[str]:
        if run.consumer.count > 1 and splits_itself(self):
            yield (
                "random_split(key='place') chooses samples by their position, but this source "
                "gives each worker different samples (presharded=). So the subsets overlap unless "
                "all loaders have the same number of ranks, num_workers and lanes=. Give key= a "
                "function that returns a sample's id."
            )

    @property
    def _key(self) -> int:
        # The key includes the number of splits so far, so that a split of a subset differs from it.
        depth = sum(isinstance(stage, SubsetByPosition) for stage in walk(self))
        return derive(self.name, self.split_seed, depth)

    def open_view(self, run: Run) -> View:
        source = self.parent.view(run)
        subset = splitting.Subset(self._key, source.length, self.weights, self.subset)
        if (parts := source.arrangement.parts) is not None:
            parts = np.diff(subset.count_below(edges_of(parts)))
        return replace(source.reindexed(subset, parts=parts), length=subset.length)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        parent, key = self.parent.cursor(run, state), self._key
        return self._filtered(parent, lambda item: derive(key, parent.sample()[0]))


@dataclass(frozen=True, eq=False)
class SubsetByRecord(_Subset):
    """Implements `.random_split(key="record")`: selects samples by file name and record number.

    It is placed on the source, or on another such subset. It then numbers a file's records within
    that subset.
    """

    @property
    def effect(self) -> Effect:
        return Effect.BARRIER if self.counted else Effect.FILTER

    def own_traits(self) -> Traits:
        traits = {Behaviour.NEEDS_SAMPLES, Behaviour.SELECTS_BY_RECORD, Behaviour.PASSES_ON}
        return traits | {Behaviour.KEEPS_COUNT} if self.parent.counted else traits

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"key": "record"}

    def stability(self) -> str:
        return "by file name and record number; the same after new files, appended rows or an index"

    @cached_property
    def names(self) -> list[str]:
        """The files' names, which stay the same if they are decompressed or copied from a Mac."""
        [source] = sources(self)
        names = map(strip_compression, source.file_names())
        return [unicodedata.normalize("NFC", name) for name in names]

    @property
    def _splits(self) -> "list[SubsetByRecord]":
        """The splits by record up to this one, from the source on."""
        return [stage for stage in walk(self) if isinstance(stage, SubsetByRecord)]

    @cached_property
    def _members(self) -> splitting.RecordSubset:
        key = derive(self.name, "record", self.split_seed, len(self._splits))
        return splitting.RecordSubset(key, self.names, self.weights, self.subset)

    def open_view(self, run: Run) -> View:
        source = self.parent.view(run)
        if "_layout" not in vars(self):  # It is the same in every run, and slow for many files.
            vars(self)["_layout"] = self._layout_of(source)
        starts, edges, parts = vars(self)["_layout"]

        def records(positions: Positions) -> Positions:
            files = segment_of(edges, positions)
            found: Positions = starts[files] + self._members(files, positions - edges[files])
            return found

        return replace(source.reindexed(records, parts=parts), length=int(edges[-1]))

    def _layout_of(self, source: View) -> tuple[Positions, Positions, Positions | None]:
        """Return the files' edges in `source` and in the subset, and the subset's part sizes."""
        count, has_parts = len(self.names), source.arrangement.parts is not None
        sizes, files = (
            source.files_of_parts() if has_parts else (np.ones(count, np.int64), span(0, count))
        )
        # The first part of each file, and one past the last part.
        firsts = np.searchsorted(files, span(0, count + 1))
        starts = edges_of(sizes)[firsts]
        self._check_names(np.diff(starts))
        to_end = self._members.count_below(files, np.cumsum(sizes) - starts[files])
        continues_file = np.diff(files, prepend=-1) == 0
        parts = to_end - np.roll(to_end, 1) * continues_file
        return starts, edges_of(parts)[firsts], parts if has_parts else None

    def _check_names(self, sizes: Positions) -> None:
        """Raise if so many small files share a name that the subsets would not be random."""
        longest: dict[str, int] = {}
        for name, size in zip(self.names, sizes.tolist(), strict=True):
            longest[name] = max(longest.get(name, 0), size)
        if sum(longest.values()) < min(_FEWEST_CHOICES, sizes.sum() / _MOST_RECORDS_PER_CHOICE):
            raise DataError(
                f"random_split(key='record') goes by file name and record number, but these "
                f"{len(self.names)} small files have only the names {reprlib.repr(list(longest))}. "
                "Give key= a function that returns a sample's id, or write key='place'."
            )

    def open_cursor(self, run: Run, state: State) -> Cursor:
        parent, splits = self.parent.cursor(run, state), [one._members for one in self._splits]

        @lru_cache(_BLOCKS_KEPT)
        def memberships(block: int) -> bytes:
            """Return a byte for each record of a block, which is 1 for a member."""
            file, first = divmod(block * _BLOCK_RECORDS, RECORDS_PER_FILE)
            bounds = np.array([first, first + _BLOCK_RECORDS])
            for split in splits:
                bounds = split.count_below(np.full(2, file), bounds)
            numbers = span(*bounds.tolist())
            for split in reversed(splits):
                numbers = split(np.full(numbers.size, file), numbers)
            return np.bincount(numbers - first, minlength=_BLOCK_RECORDS).astype(bool).tobytes()

        def members(items: Iterator[Any]) -> Iterator[Any]:
            for item in items:
                block, offset = divmod(parent.sample()[0], _BLOCK_RECORDS)
                if memberships(block)[offset]:
                    yield item

        def measured(items: Iterator[Any]) -> Iterator[Any]:
            """Yield the items, and then check the names by the sizes that the files showed."""
            sizes = [0] * len(self.names)
            for item in items:
                file, number = divmod(parent.sample()[0], RECORDS_PER_FILE)
                sizes[file] = max(sizes[file], number + 1)
                yield item
            self._check_names(np.array(sizes))

        # Only files that mostly share their names can fail that check.
        if len(set(self.names)) < len(self.names) / _MOST_RECORDS_PER_CHOICE:
            return parent.through(lambda items: members(measured(items)))
        return parent.through(members)


@dataclass(frozen=True, eq=False)
class SubsetByKey(_Subset):
    """Implements `.random_split(key=fn)`: selects items by a hash of `key_fn(item)`.

    An item therefore stays in its subset wherever it is stored.
    """

    key_fn: Callable[[Any], Any]

    def own_traits(self) -> Traits:
        return set()

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"by": "key"}

    def _key_code(self) -> str:
        return code_of(self.key_fn)

    def stability(self) -> str:
        return "by key; the same however the data is stored"

    def open_cursor(self, run: Run, state: State) -> Cursor:
        return self._filtered(self.parent.cursor(run, state), self._hasher())

    def _hasher(self) -> Callable[[Any], int]:
        # A subset that is split again, with the same seed and key, needs hashes of its own.
        depth: int = fold(
            self, lambda earlier, depths: max([0, *depths]) + isinstance(earlier, SubsetByKey)
        )
        key, stage = derive(self.name, "key", self.split_seed, depth), label(self.name, self.key_fn)
        return lambda item: derive(key, _key_text(call(stage, self.key_fn, item)))


@dataclass(frozen=True, eq=False)
class SubsetOfGroupsByKey(SubsetByKey):
    """The base class of the splits by key that raise if two items of one group differ in key.

    Each worker compares the items that it reads. A shard before the split may give it only one of
    each group, so the first worker also compares a few pairs from the shares of all.
    """

    values: RowValues  # those of the stage that made the items

    def own_traits(self) -> Traits:
        return {Behaviour.NEEDS_SAMPLES}

    def _groups(self) -> int:
        """Return the number of groups."""
        raise NotImplementedError

    def _group_of(self, identity: int) -> int:
        raise NotImplementedError

    def _division(self, identity: int) -> str:
        """Return the message for an item whose key is not that of its group."""
        raise NotImplementedError

    def open_cursor(self, run: Run, state: State) -> Cursor:
        hashed, seen = self._hasher(), np.zeros(self._groups(), np.uint32).data

        def checked(item: Any, identity: int) -> int:
            value, group = hashed(item), self._group_of(identity)
            short = value >> 32 or 1  # 0 marks a group of which no item has come.
            if seen[group] not in (0, short):
                raise DataError(self._division(identity))
            seen[group] = short
            return value

        for item, identity in self._probes(run) if state is None else ():
            checked(item, identity)
        parent = self.parent.cursor(run, state)
        return self._filtered(parent, lambda item: checked(item, parent.sample()[0]))

    def _probes(self, run: Run) -> Iterable[tuple[Any, int]]:
        """Return the first neighbours that share a group, with their identities."""
        is_first_of_several = run.consumer.count > 1 and not run.consumer.number
        if run.watcher or not (is_first_of_several and self.sharded and self.parent.counted):
            return ()
        view = self.parent.view(run)
        identities = view.identify(span(0, min(view.length, _SEARCHED_ITEMS)))[:, 0]
        groups = np.array(list(map(self._group_of, identities.tolist())))
        firsts = np.flatnonzero(groups[1:] == groups[:-1])[:_PROBED_PAIRS]
        if not (positions := np.union1d(firsts, firsts + 1)).size:
            return ()
        return zip(view.take(positions), identities[positions].tolist(), strict=True)


@dataclass(frozen=True, eq=False)
class SubsetOfRecordsByKey(SubsetOfGroupsByKey):
    """Implements `.random_split(key=fn)` after `expand`, and raises if that divides a record."""

    def _groups(self) -> int:
        return self.values.numbers.size

    def _group_of(self, identity: int) -> int:
        return identity // ITEMS_PER_ROW

    def _division(self, identity: int) -> str:
        return (
            "random_split's key differs between the items that expand makes of "
            f"{self.values.place(self._group_of(identity))}, so held-out records would be trained "
            "on. Have expand's function keep the record's id, and write key=lambda item: "
            "item['id']; or write key='place', which divides the records by position. If a "
            "record may be in several subsets, make its items with flatmap instead of expand."
        )


def _key_text(key: Any) -> str:
    """The text that is hashed for a key.

    7, 7.0, "7" and b"7" give the same text, because an id's type depends on its file's format.
    """
    if hasattr(key, "tolist"):
        key = key.tolist()
    if isinstance(key, tuple | list):
        return f"({','.join(map(_key_text, key))})"
    if isinstance(key, int) or (isinstance(key, float) and key.is_integer()):
        key = int(key)
    if isinstance(key, int | float | os.PathLike | uuid.UUID):
        key = str(key)
    if isinstance(key, str):
        key = key.encode(errors="surrogatepass")
    if not isinstance(key, bytes):
        raise TypeError(
            "random_split's key must return a str, bytes, a number or a tuple of them, "
            f"not {reprlib.repr(key)}"
        )
    return key.hex()
