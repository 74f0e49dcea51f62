"""The stage that `sp.write` appends to a pipe. It writes drafts, and reports where each ends."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice
from sys import maxsize
from time import perf_counter
from typing import Any, NamedTuple

from msgspec.structs import replace

from shardpipes.core.cursor import NO_SAMPLE, Cursor, State
from shardpipes.core.graph import walk
from shardpipes.core.outer_run import handing_down
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Role, SourceTrait, Traits
from shardpipes.errors import DataError, explaining_full_disk
from shardpipes.plan.switching import with_own_sources
from shardpipes.stages.columns.collate import Collate
from shardpipes.stages.columns.columns import Columns
from shardpipes.state.checksummed_json import verified_fields, with_checksum
from shardpipes.writing.batches import Batch, check_not_collated, comes_from, is_batch
from shardpipes.writing.job import LaneRecord, Witness, another_job_error
from shardpipes.writing.pattern import Pattern
from shardpipes.writing.sample_hashes import hashes_of
from shardpipes.writing.shards import Draft, ShardWriter, WriterSettings
from shardpipes.writing.values import UnwritableSample

FULL_DISK_REMEDY = "Make room, and run sp.write again to continue."

_REPORT_SECONDS = 0.25
# After saving a position, wait this many times as long as that took, so that saving costs little.
_SAVE_INTERVAL_FACTOR = 30
_FIRST_SAMPLES = 8


class Task(NamedTuple):
    """The work of one lane. The `Write` stage receives it as its state."""

    lane: LaneRecord
    compares: bool  # whether to check first that the pipe still makes the lane's first samples
    verifies: bool  # whether to check that the pipe still makes the lane's `witness` sample
    is_finished: bool  # whether all the lanes of this rank have ended


class Report(NamedTuple):
    """What a lane sends to the main process: its progress, and its finished drafts."""

    items: int  # how many the lane has taken from the pipe, including earlier runs
    drafts: list[tuple[Draft, LaneRecord]]  # each with the record to store on publishing it


class PipePosition(NamedTuple):
    """The pipe's state after `items` items, which held `samples` samples. Jobs store its fields."""

    input: State = None
    items: int = 0
    samples: int = 0

    @classmethod
    def of(cls, lane: LaneRecord) -> "PipePosition":
        return cls(**verified_fields(lane.place, {})) if lane.place else cls()


@dataclass(frozen=True, eq=False)
class Write(Stage):
    """The stage that consumes a pipe's samples, writes them to drafts, and yields `Report`s."""

    pattern: Pattern
    writer: type[ShardWriter]
    max_bytes: int
    options: Mapping[str, Any]

    name = "write"

    def own_traits(self) -> Traits:
        return {Behaviour.REGROUPS, Role.SINK}

    def open_cursor(self, run: Run, state: State) -> Cursor:
        # This cursor has no state of its own. The reports carry the state at each shard's end.
        return Cursor(self._reports(run, state), lambda: None, lambda: NO_SAMPLE)

    def _reports(self, run: Run, task: Task) -> Iterator[Report]:
        if task.compares:
            self._compare(run, task)
        if not task.lane.ended:
            consumer = run.consumer
            numbers = range(consumer.number, maxsize, consumer.count)[task.lane.samples :]
            settings = WriterSettings(
                self.pattern, consumer.rank, self.max_bytes, self.options, numbers
            )
            with (
                explaining_full_disk(self.pattern.folder.scratch, FULL_DISK_REMEDY),
                closing(self.writer(settings)) as writer,
            ):
                yield from _LaneWriter(self, run, task, writer).reports()

    def _compare(self, run: Run, task: Task) -> None:
        """Raise if the pipe's first samples differ from those that the lane wrote.

        A pipe's identity covers neither its functions nor a stream's content, so only samples can
        reveal such a change. A second try tells a changed pipe from a random one.
        """
        try:
            copies = [with_own_sources(self.parent) for _ in range(2)]
        except TypeError:  # the stream can't be copied, and reading it here might consume samples
            return
        first = task.lane.first
        tries = (_first_hashes(copy, run, len(first)) for copy in copies)
        if (current := next(tries)) == first:
            return
        if current == next(tries):
            raise another_job_error(
                self.pattern,
                "this pipe makes other samples than those written (allow_changes=True would mix "
                "both kinds, so pass it if only a time or the like differs, and never after a "
                "change of tokenizer or other preparation)",
            )
        if not (task.is_finished or _has_fixed_positions(self.parent)):
            raise DataError(
                f"sp.write can't continue {self.pattern}: the pipe makes other samples each time "
                "it runs, so some could be lost or repeated. If only their values differ, and not "
                "their order or which are kept, pass allow_changes=True. Otherwise seed what is "
                "random, and delete the shards to start again."
            )


class _LaneWriter:
    """The loop that feeds one lane's samples to a `ShardWriter`, and tracks where to resume.

    Writers buffer samples, so a shard ends some samples after a saved `PipePosition`. A rerun
    resumes at that position and skips those samples by count, which is right only if the pipe keeps
    the same ones. To check that, the record holds the number and hash of a sample at or after the
    shard's end, called the witness.
    """

    def __init__(self, stage: Write, run: Run, task: Task, writer: ShardWriter) -> None:
        parent, lane, self._pattern = stage.parent, task.lane, stage.pattern
        self._expected_witness = lane.witness if task.verifies else None
        self._may_shift = not _has_fixed_positions(parent)
        self._lane, self._writer, self._who = lane, writer, run.who
        self._position = PipePosition.of(lane)
        self._positions: dict[int, PipePosition] = {}
        self._cursor = parent.cursor(run, self._position.input)
        self._first = list(lane.first)
        self._after_columns = comes_from(parent, Columns)
        self._after_collate = comes_from(parent, Collate)
        self._is_only_lane = run.consumer.count == 1

    def reports(self) -> Iterator[Report]:
        writer, written, numbers = self._writer, self._lane.samples, count(1)
        _, items, samples = self._position
        item_type, item_is_batch, save_at, report_at = None, False, 0.0, 0.0
        for item in self._cursor.items:
            if type(item) is not item_type:
                item_is_batch = is_batch(item_type := type(item), self._after_columns)
            before, items, samples = samples, items + 1, samples + 1
            try:
                if item_is_batch:
                    samples = before + (item := Batch.of(item)).size
                elif self._after_collate:
                    check_not_collated(item)
                if samples > written and not item_is_batch:
                    writer.add(item)
                elif samples > max(before, written):
                    writer.add_batch(item.after(written - before) if written > before else item)
                if before < _FIRST_SAMPLES and not written:
                    self._first += hashes_of(item, _FIRST_SAMPLES - before)
            except UnwritableSample as error:
                raise self._sample_error(samples, error) from error
            if (now := perf_counter()) >= save_at:
                # Keying by the lowest set bit keeps few positions, most of them recent.
                number = next(numbers)
                self._positions[number & -number] = PipePosition(
                    self._cursor.state(), items, samples
                )
                save_at = now + (perf_counter() - now) * _SAVE_INTERVAL_FACTOR
            if self._expected_witness:
                if samples <= self._expected_witness[0]:
                    continue
                if _witness(item, before, self._expected_witness[0]) != self._expected_witness:
                    raise self._shifted_error()
                self._expected_witness = None
            if writer.drafts or now >= report_at:
                yield Report(items, self._drafts(partial(_witness, item, before)))
                report_at = perf_counter() + _REPORT_SECONDS
        if self._expected_witness:
            raise self._shifted_error()
        if samples < written:
            raise DataError(
                f"the pipe ends after {samples} samples, but {written} of them were written before"
            )
        try:
            writer.finish()
        except UnwritableSample as error:
            raise self._sample_error(samples, error) from error
        if drafts := self._drafts(lambda last: None):
            drafts[-1] = drafts[-1][0], replace(self._lane, ended=True)
        yield Report(items, drafts)

    def _drafts(self, witness: Callable[[int], Witness | None]) -> list[tuple[Draft, LaneRecord]]:
        """Take the writer's finished drafts, each with the lane's record after it."""
        drafts = [(draft, self._after(draft, witness)) for draft in self._writer.drafts]
        self._writer.drafts.clear()
        return drafts

    def _after(self, draft: Draft, witness: Callable[[int], Witness | None]) -> LaneRecord:
        """Advance the lane's record past `draft`, and return it."""
        samples = self._lane.samples + draft.counted.records
        reached = (position for position in self._positions.values() if position.samples <= samples)
        self._position = max([self._position, *reached], key=lambda position: position.items)
        position_json, shards = with_checksum(self._position._asdict(), {}), self._lane.shards + 1
        seen = (
            witness(samples - 1) if self._may_shift and self._position.samples < samples else None
        )
        self._lane = LaneRecord(shards, samples, position_json, self._first[:samples], witness=seen)
        return self._lane

    def _shifted_error(self) -> DataError:
        return DataError(
            f"sp.write can't continue {self._pattern}: where its shards end, the pipe makes or "
            "keeps other samples than before, so a few could be lost or repeated. Pass "
            "allow_changes=True to accept that, or delete the shards to start again."
        )

    def _sample_error(self, samples: int, error: UnwritableSample) -> DataError:
        whose = "" if self._is_only_lane else f" of {self._who}"
        return DataError(f"sp.write stopped at sample {samples - 1}{whose}: {error}")


def _witness(item: Any, before: int, wanted: int) -> Witness:
    """Return the number and hash of sample `wanted`, or of the item's first if that is later.

    `before` is the number of samples that precede `item`.
    """
    number = max(wanted, before)
    return number, "".join(hashes_of(item, 1, number - before))


def _first_hashes(pipe: Stage, run: Run, most: int) -> list[str]:
    after_columns = comes_from(pipe, Columns)
    items = handing_down(run, lambda: pipe.cursor(run, None)).items
    taken = (Batch.of(item) if is_batch(type(item), after_columns) else item for item in items)
    try:
        return list(islice(chain.from_iterable(hashes_of(item, most) for item in taken), most))
    except UnwritableSample:  # then these can't be the samples that were written
        return []


def _has_fixed_positions(pipe: Stage) -> bool:
    """Whether the n-th sample comes from the same input, whatever the user's functions return."""
    if SourceTrait.STREAM in pipe.upstream or comes_from(pipe, Columns):
        return False
    stages = (stage for stage in walk(pipe) if stage.parents)
    keeps = {Behaviour.KEEPS_COUNT, Behaviour.SELECTS_BY_POSITION, Role.SHARD} | ANY_SHUFFLE
    return all(stage.traits & keeps for stage in stages)
