"""The source for compressed, remote or large files whose record counts are unknown.

In a finite pipe each worker gets whole files where possible. In an endless one, and in lanes, it
gets an equal stretch of the bytes. It reads its files from start to end, and shuffles one window of
records at a time. Its state is the start of the current window, and how much of it was taken.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import chain, count, islice, repeat
from typing import Any, NamedTuple, assert_never

import numpy as np

from shardpipes.core.cursor import NO_SAMPLE, Cursor, Sample, State, tally, unpack
from shardpipes.core.places import Place
from shardpipes.core.run import Consumer, Run
from shardpipes.core.stage import RECORDS_PER_FILE, Source, Stage
from shardpipes.core.traits import Behaviour, Role, SourceTrait, Traits
from shardpipes.core.view import DEFAULT_BLOCK_SIZE
from shardpipes.formats.files import BLOCK_BYTES
from shardpipes.formats.records import Records
from shardpipes.order.algorithms import BLOCKS, PARTS_ONLY, Windows
from shardpipes.order.blocks import JITTER_GROUP, KEY_SCALE, halves, jitter, spread
from shardpipes.order.file_shares import equal_share, lane_share, worker_share
from shardpipes.order.keys import Positions, derive, span
from shardpipes.order.permutation import shuffled
from shardpipes.sources.files.shares import UNLIMITED, ShareReader
from shardpipes.sources.files.source import Files
from shardpipes.stages.shard import Shard
from shardpipes.stages.shuffle import Shuffle
from shardpipes.storage.compression import compressed

# Checkpoints count windows, so these sizes must never change.
_UNSHUFFLED_RECORDS = 8192
_UNSHUFFLED_BYTES = 2 << 20

_PARSED_AT_ONCE = 4096
_UNEQUAL_FRACTION = 0.15  # a share is unequal if it is this far from the average


class _Window(NamedTuple):
    """Records that are shuffled together."""

    start: State  # the reader's position from which the window can be read again
    number: int
    block: Records
    order: Positions  # the indices in `block`, in the order of delivery


@dataclass(frozen=True, eq=False)
class UncountedFiles(Files):
    """Files without counts. The source absorbs the shuffle and the shard, and does their work."""

    shuffle: Shuffle | None = None  # the absorbed shuffle
    split: bool = False  # whether it has absorbed the shard
    equal_shares: bool = False  # whether the planner asked for them; see `in_equal_shares`

    def __post_init__(self) -> None:
        super().__post_init__()
        for index, file in enumerate(self.data.files):
            # No worker gets an empty file, so scan it here in case it was truncated.
            if not file.size:
                next(self.data.scan(index), None)

    def own_traits(self) -> Traits:
        shuffled = {Behaviour.VARIES, SourceTrait.SHUFFLES_ITSELF} if self.shuffle else set()
        split = {Role.SPLITS} if self.split else set()
        return super().own_traits() | shuffled | split

    def arguments(self) -> dict[str, Any]:
        shuffling = self.shuffle.arguments() if self.shuffle else {}
        return super().arguments() | shuffling | {"by": "file" if self.split else None}

    def code(self) -> str:
        return super().code() + (f".{self.shuffle.code()}" if self.shuffle else "")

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
    def _windowing(self) -> Windows:
        windows = self.shuffle.algorithm("file").windows if self.shuffle else Windows.UNSHUFFLED
        assert windows is not None  # `absorb` refuses the others
        return windows

    @cached_property
    def _sizes(self) -> list[int]:
        return [file.size for file in self.data.files]

    def in_equal_shares(self, *, keep_neighbours: bool) -> Source:
        if not self.split or (keep_neighbours and self._windowing is Windows.UNSHUFFLED):
            return self
        return replace(self, equal_shares=True)

    def _cuts_files(self, run: Run) -> bool:
        """Whether the workers get equal shares, rather than whole files."""
        return self.equal_shares and run.by != "file" and run.order_format >= 3

    def has_unequal_shares(self, run: Run) -> bool:
        consumer = run.consumer
        mean = sum(self._sizes) / consumer.count
        if (
            run.named_lanes
            or self._cuts_files(run)
            or not self.split
            or max(self._sizes, default=0) <= mean * _UNEQUAL_FRACTION / 2
        ):
            return False
        key = self.shuffle.key(run) if self.shuffle else None
        shares = (
            worker_share(self._sizes, key, consumer.rank, consumer.ranks, worker, consumer.workers)
            for worker in range(consumer.workers)
        )
        sizes = (sum(file_slice.size for file_slice in share) for share in shares)
        return any(abs(size - mean) > mean * _UNEQUAL_FRACTION for size in sizes)

    def open_cursor(self, run: Run, state: State) -> Cursor:
        position, number, _ = unpack(state, place=None, window=0, taken=0)
        key = self.shuffle.key(run) if self.shuffle else None
        consumer = astuple(run.consumer if self.split else Consumer())
        if run.named_lanes:
            slices = lane_share(self._sizes, key, *consumer[:2])
        else:
            share = equal_share if self._cuts_files(run) else worker_share
            slices = share(self._sizes, key, *consumer)
        reader = ShareReader(self.records(run), slices, position, run.lane_bytes or BLOCK_BYTES)
        windows = self._windows(reader, number, derive(key or 0, *consumer))
        if (reopening := run.reopening) is None:
            return self._cursor(windows, state)
        current: deque[_Window] = deque(maxlen=1)

        def windows_from(first: int) -> Iterator[_Window]:
            for window in chain(list(current), windows):
                current.append(window)
                if window.number >= first:
                    yield window

        def moved(state: State) -> Cursor | None:
            position, number, _ = unpack(state, place=None, window=0, taken=0)
            if not current:
                return None
            if number < current[0].number:
                reopening.restarts += 1
                return None
            if number > current[0].number:  # Only a compressed file is read from its start again.
                share = unpack(position, file=0)[0]
                if share > reader.share or not compressed(self.data.files[slices[share].file].name):
                    return None
            return self._cursor(windows_from(number), state)

        return replace(self._cursor(windows_from(number), state), moved=moved)

    def _cursor(self, windows: Iterator[_Window], state: State) -> Cursor:
        """Return a cursor over `windows`, the first of which is the one that `state` is in."""
        position, number, done = unpack(state, place=None, window=0, taken=0)
        # The file and the record number of each record in the chunk that is being parsed.
        files = numbers = span(0, 0)
        before = 0  # how many of the window's records come before that chunk
        taken: Callable[[], int] = lambda: done  # noqa: E731

        def parsed_chunks(place: Place, window: _Window) -> Iterator[Iterator[Any]]:
            nonlocal position, number, taken, files, numbers, before
            first = done if window.number == number else 0
            position, number, taken = window.start, window.number, lambda: first
            # Start at the last delivered record, as `sample` may be asked for its identity.
            for start in range(max(first - 1, 0), window.order.size, _PARSED_AT_ONCE):
                chunk = window.block.take(window.order[start : start + _PARSED_AT_ONCE])
                files, numbers, before, past = chunk.files, chunk.numbers, start, int(start < first)
                records, taken = tally(islice(chunk.contents(), past, None), start + past)
                yield self.data.parse(records, files[past:], numbers[past:])

        def sample() -> Sample:
            if not files.size:
                return NO_SAMPLE
            last = taken() - 1 - before
            return int(files[last]) * RECORDS_PER_FILE + int(numbers[last]), 0

        def last_record() -> str | None:
            return self.record_place(*divmod(sample()[0], RECORDS_PER_FILE)) if files.size else None

        chunks = map(parsed_chunks, repeat(Place(last_record)), windows)
        items = chain.from_iterable(chain.from_iterable(chunks))
        return Cursor(
            items, lambda: {"place": position, "window": number, "taken": taken()}, sample
        )

    def _windows(self, reader: ShareReader, first: int, key: int) -> Iterator[_Window]:
        """Yield the windows of this worker's share, numbered from `first`."""
        if self._windowing is Windows.OVERLAPPING_BLOCKS:
            yield from self._spread_windows(reader, first, key)
            return
        for number in count(first):
            position, block = reader.position(), self._block(reader, number, key)
            if not (size := len(block)):
                return
            in_order = self._windowing is Windows.UNSHUFFLED
            order = span(0, size) if in_order else shuffled(derive(key, number), size)
            yield _Window(position, number, block, order)
            del block  # before the next one is read

    def _spread_windows(self, reader: ShareReader, first: int, key: int) -> Iterator[_Window]:
        """Yield the windows of py1e: the late half of one block and the early half of the next."""
        earlier_position, late, late_keys = reader.position(), Records.joined([]), span(0, 0)
        for number in count(max(first - 1, 0)):
            position, block = reader.position(), self._block(reader, number, key)
            size = len(block)
            if not size and not late_keys.size:
                return
            start = size if number else 0  # only the first block's keys are reflected at 0
            end = start + size if reader.at_end() else None
            keys = spread(derive(key, number), start, start + size, max(size, 1), end)
            keys -= start * KEY_SCALE
            early, later = halves(keys)
            if number >= first:
                order = np.argsort(np.concatenate((late_keys, keys[early])), kind="stable")
                yield _Window(
                    earlier_position, number, Records.joined([late, block.take(early)]), order
                )
            earlier_position, late, late_keys = (
                position,
                block.take(later),
                keys[later] - size * KEY_SCALE,
            )
            del block

    def _block(self, reader: ShareReader, number: int, key: int) -> Records:
        """Read the records of block `number`."""
        chosen = self.shuffle.block_size if self.shuffle else None
        size, budget = (chosen, UNLIMITED) if chosen else (DEFAULT_BLOCK_SIZE, reader.block_bytes)
        match windows := self._windowing:
            case Windows.UNSHUFFLED:
                return reader.read(_UNSHUFFLED_RECORDS, _UNSHUFFLED_BYTES, one_file=True)
            case Windows.FILES:
                return reader.read(UNLIMITED, UNLIMITED, one_file=True)
            case Windows.BLOCKS | Windows.OVERLAPPING_BLOCKS:
                return _read_block(reader, size, budget)
            case Windows.RAGGED_BLOCKS:
                group, inside = divmod(number, JITTER_GROUP)
                change = int(jitter(derive(key, "jitter", group), size)[inside])
                return _read_block(reader, size + change, budget + budget * change // size)
            case _:
                assert_never(windows)


def _read_block(reader: ShareReader, size: int, budget: int) -> Records:
    """Read a block. If little would remain, include that too, as a short last block mixes badly."""
    first = reader.share
    block = reader.read(size, budget)
    if 4 * reader.stored_bytes(reader.share, None) <= 3 * reader.stored_bytes(first, reader.share):
        return Records.joined([block, reader.read(size * 3 // 4, budget * 3 // 4)])
    return block
