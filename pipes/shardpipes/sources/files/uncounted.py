"""Compressed, remote or large files whose counts are unknown: dealt whole, shuffled in blocks."""

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import chain, count, islice
from typing import Any, NamedTuple, assert_never

import numpy as np

from shardpipes.core.cursor import NO_SAMPLE, Cursor, Sample, State, tally, unpack
from shardpipes.core.run import Consumer, Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import Behaviour, Role, SourceTrait, Traits
from shardpipes.core.view import DEFAULT_BLOCK_SIZE
from shardpipes.formats.files import BLOCK_BYTES
from shardpipes.formats.records import Records
from shardpipes.order.algorithms import BLOCKS, PARTS_ONLY, Windows
from shardpipes.order.blocks import JITTER_GROUP, KEY_SCALE, halves, jitter, spread
from shardpipes.order.dealing import cut, deal
from shardpipes.order.keys import Positions, derive, span
from shardpipes.order.permutation import shuffled
from shardpipes.sources.files.shares import UNLIMITED, ShareReader
from shardpipes.sources.files.source import Files
from shardpipes.stages.shard import Shard
from shardpipes.stages.shuffle import Shuffle

# States count windows, so these are part of the format.
_UNSHUFFLED_RECORDS = 8192
_UNSHUFFLED_BYTES = 2 << 20

_PARSED_AT_ONCE = 4096
_UNEQUAL = 0.15  # of the average share


class _Window(NamedTuple):
    """Records in the order of delivery, and where to start reading to make them again."""

    place: State
    number: int
    block: Records
    order: Positions


@dataclass(frozen=True, eq=False)
class DealtFiles(Files):
    shuffle: Shuffle | None = None
    split: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for index, file in enumerate(self.data.files):
            if not file.size:  # it is dealt to no one, so no one else would find it cut off
                next(self.data.scan(index), None)

    def own_traits(self) -> Traits:
        shuffled = {Behaviour.VARIES, SourceTrait.SHUFFLES_ITSELF} if self.shuffle else set()
        split = {Role.SPLITS} if self.split else set()
        return super().own_traits() | shuffled | split

    def arguments(self) -> dict[str, Any]:
        shuffling = self.shuffle.arguments() if self.shuffle else {}
        return super().arguments() | shuffling | {"by": "file" if self.split else None}

    def absorb(self, stage: Stage) -> Stage | None:
        if isinstance(stage, Shard):
            return replace(self, split=True)
        if not isinstance(stage, Shuffle) or self.shuffle is not None:
            return None
        algorithm = stage.chosen or BLOCKS
        if algorithm.windows is None or stage.lanes:
            raise ValueError(
                f"{stage.call()} needs to know the number of records in each file; "
                "give the reader an index= from `shardpipes index`, or counts= from "
                "`shardpipes count`"
                + ", or give sp.DataLoader the lanes= instead"
                * bool(stage.lanes)
            )
        if algorithm.buffers:
            by_file = Shuffle((self,), algo=PARTS_ONLY.name, seed=stage.seed)
            return stage.on(replace(self, shuffle=by_file))
        return replace(self, shuffle=replace(stage, parents=(self,), algo=algorithm.name))

    @property
    def _cut(self) -> Windows:
        windows = self.shuffle.algorithm("file").windows if self.shuffle else Windows.UNSHUFFLED
        assert windows is not None  # `absorb` refuses the others
        return windows

    @cached_property
    def _sizes(self) -> list[int]:
        return [file.size for file in self.data.files]

    def has_unequal_shares(self, run: Run) -> bool:
        me = run.consumer
        mean = sum(self._sizes) / me.count
        if run.named_lanes or not self.split or max(self._sizes, default=0) <= mean * _UNEQUAL / 2:
            return False
        key = self.shuffle.key(run) if self.shuffle else None
        hands = (
            deal(self._sizes, key, me.rank, me.ranks, w, me.workers) for w in range(me.workers)
        )
        return any(abs(sum(one.size for one in hand) - mean) > mean * _UNEQUAL for hand in hands)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        place, number, done = unpack(state, place=None, window=0, taken=0)
        key = self.shuffle.key(run) if self.shuffle else None
        seat = astuple(run.consumer if self.split else Consumer())
        rank, ranks = seat[:2]
        slices = (
            cut(self._sizes, key, rank, ranks) if run.named_lanes else deal(self._sizes, key, *seat)
        )
        reader = ShareReader(self.records(run), slices, place, run.lane_bytes or BLOCK_BYTES)
        windows = self._windows(reader, number, derive(key or 0, *seat))
        files = numbers = span(0, 0)
        before = 0  # how many of the window's records come before those
        taken: Callable[[], int] = lambda: done  # noqa: E731

        def pieces(window: _Window) -> Iterator[Iterator[Any]]:
            nonlocal place, number, taken, files, numbers, before
            first = done if window.number == number else 0
            place, number, taken = window.place, window.number, lambda: first
            # From the last record that was delivered, which `sample` may be asked for.
            for start in range(max(first - 1, 0), window.order.size, _PARSED_AT_ONCE):
                piece = window.block.take(window.order[start : start + _PARSED_AT_ONCE])
                files, numbers, before, past = piece.files, piece.numbers, start, int(start < first)
                records, taken = tally(islice(piece.contents(), past, None), start + past)
                yield self.data.parse(records, files[past:], numbers[past:])

        def sample() -> Sample:
            if not files.size:
                return NO_SAMPLE
            last = taken() - 1 - before
            return (int(files[last]) << 40) + int(numbers[last]), 0

        items = chain.from_iterable(chain.from_iterable(map(pieces, windows)))
        return Cursor(items, lambda: {"place": place, "window": number, "taken": taken()}, sample)

    def _windows(self, reader: ShareReader, first: int, key: int) -> Iterator[_Window]:
        if self._cut is Windows.OVERLAPPING_BLOCKS:
            yield from self._spread_windows(reader, first, key)
            return
        for number in count(first):
            place, block = reader.place(), self._block(reader, number, key)
            if not (size := len(block)):
                return
            in_order = self._cut is Windows.UNSHUFFLED
            order = span(0, size) if in_order else shuffled(derive(key, number), size)
            yield _Window(place, number, block, order)
            del block  # before the next one is read

    def _spread_windows(self, reader: ShareReader, first: int, key: int) -> Iterator[_Window]:
        """Each window is the late half of one block and the early half of the next."""
        earlier_place, late, late_keys = reader.place(), Records.joined([]), span(0, 0)
        for number in count(max(first - 1, 0)):
            place, block = reader.place(), self._block(reader, number, key)
            size = len(block)
            if not size and not late_keys.size:
                return
            start = size if number else 0  # only the first block bounces off the lane's start
            end = start + size if reader.at_end() else None
            keys = spread(derive(key, number), start, start + size, max(size, 1), end)
            keys -= start * KEY_SCALE
            early, later = halves(keys)
            if number >= first:
                order = np.argsort(np.concatenate((late_keys, keys[early])), kind="stable")
                yield _Window(
                    earlier_place, number, Records.joined([late, block.take(early)]), order
                )
            earlier_place, late, late_keys = (
                place,
                block.take(later),
                keys[later] - size * KEY_SCALE,
            )
            del block

    def _block(self, reader: ShareReader, number: int, key: int) -> Records:
        chosen = self.shuffle.block_size if self.shuffle else None
        size, budget = (chosen, UNLIMITED) if chosen else (DEFAULT_BLOCK_SIZE, reader.block_bytes)
        match windows := self._cut:
            case Windows.UNSHUFFLED:
                return reader.read(_UNSHUFFLED_RECORDS, _UNSHUFFLED_BYTES, one_file=True)
            case Windows.FILES:
                return reader.read(UNLIMITED, UNLIMITED, one_file=True)
            case Windows.BLOCKS | Windows.OVERLAPPING_BLOCKS:
                return _with_short_rest(reader, size, budget)
            case Windows.RAGGED_BLOCKS:
                group, inside = divmod(number, JITTER_GROUP)
                change = int(jitter(derive(key, "jitter", group), size)[inside])
                return _with_short_rest(reader, size + change, budget + budget * change // size)
            case _:
                assert_never(windows)


def _with_short_rest(reader: ShareReader, size: int, budget: int) -> Records:
    """A short last block would mix badly, so a short rest joins the one before it."""
    first = reader.share
    block = reader.read(size, budget)
    if 4 * reader.stored_bytes(reader.share, None) <= 3 * reader.stored_bytes(first, reader.share):
        return Records.joined([block, reader.read(size * 3 // 4, budget * 3 // 4)])
    return block
