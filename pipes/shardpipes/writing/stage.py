"""The stage that ends a written pipe. In each lane it makes drafts, and says where each ends."""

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
from shardpipes.core.run import Run
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Role, SourceTrait
from shardpipes.errors import DataError
from shardpipes.plan.switching import with_own_sources
from shardpipes.stages.columns.columns import Columns
from shardpipes.state.checksummed_json import verified_fields, with_checksum
from shardpipes.writing.batches import Batch, comes_from, is_batch
from shardpipes.writing.job import Lane, Witness, another_job
from shardpipes.writing.pattern import Pattern
from shardpipes.writing.sample_hashes import prints_of
from shardpipes.writing.shards import Draft, Setting, ShardWriter
from shardpipes.writing.values import Unfit

_REPORT_SECONDS = 0.25
_SECONDS_PER_MARK_SECOND = 30  # so that taking states costs a small part of the time
_FIRST_SAMPLES = 8


class Task(NamedTuple):
    """The state that the stage is opened with."""

    lane: Lane
    compares: bool  # whether to see first that the pipe still makes the lane's first samples
    verifies: bool  # whether to see that it still makes the lane's witness
    is_finished: bool  # whether all the lanes of its share are


class Report(NamedTuple):
    items: int  # that the lane has taken from the pipe, in all runs
    drafts: list[tuple[Draft, Lane]]  # each with the lane as it is once that is published


class Mark(NamedTuple):
    """The pipe's state after so many items, which held so many samples."""

    input: State = None
    items: int = 0
    samples: int = 0

    @classmethod
    def of(cls, lane: Lane) -> "Mark":
        return cls(**verified_fields(lane.place, {})) if lane.place else cls()


@dataclass(frozen=True, eq=False)
class Write(Stage):
    pattern: Pattern
    writer: type[ShardWriter]
    max_bytes: int
    options: Mapping[str, Any]

    name = "write"

    def open_cursor(self, run: Run, state: State) -> Cursor:
        # The states that matter are those at the ends of shards, which the reports hold.
        return Cursor(self._reports(run, state), lambda: None, lambda: NO_SAMPLE)

    def _reports(self, run: Run, task: Task) -> Iterator[Report]:
        if task.compares:
            self._compare(run, task)
        if not task.lane.ended:
            me = run.consumer
            numbers = range(me.number, maxsize, me.count)[task.lane.samples :]
            folder, suffix = self.pattern.job_folder, self.pattern.suffix
            setting = Setting(folder, me.rank, suffix, self.max_bytes, self.options, numbers)
            with closing(self.writer(setting)) as writer:
                yield from _Cutting(self, run, task, writer).reports()

    def _compare(self, run: Run, task: Task) -> None:
        """A pipe's identity says nothing of its functions, nor of a stream. Its samples do."""
        try:
            copies = [with_own_sources(self.parent) for _ in range(2)]
        except TypeError:  # reading a stream that can't be copied might move it
            return
        first = task.lane.first
        tries = (_first_prints(copy, run, len(first)) for copy in copies)
        if (now := next(tries)) == first:
            return
        if now == next(tries):
            raise another_job(
                self.pattern,
                "this pipe makes other samples than those written (allow_changes=True would mix "
                "both kinds, so pass it if only a time or the like differs, and never after a "
                "change of tokenizer or other preparation)",
            )
        if not (task.is_finished or _has_fixed_places(self.parent)):
            raise DataError(
                f"sp.write can't go on with {self.pattern}: the pipe makes other samples each time "
                "it runs, so some could be lost or repeated. If only their values differ, and not "
                "their order or which are kept, pass allow_changes=True. Otherwise seed what is "
                "random, and delete the shards to start again."
            )


class _Cutting:
    """A writer holds samples back, so a shard ends at a mark and some samples beyond it.

    A rerun passes over those by their number, which is right only if the pipe keeps the same ones.
    A later sample, the witness, is then at the same place too.
    """

    def __init__(self, stage: Write, run: Run, task: Task, writer: ShardWriter) -> None:
        parent, lane, self._pattern = stage.parent, task.lane, stage.pattern
        self._awaited = lane.witness if task.verifies else None
        self._may_shift = not _has_fixed_places(parent)
        self._lane, self._writer, self._who = lane, writer, run.who
        self._mark = Mark.of(lane)
        self._marks: dict[int, Mark] = {}
        self._cursor = parent.cursor(run, self._mark.input)
        self._first = list(lane.first)
        self._after_columns = comes_from(parent, Columns)
        self._alone = run.consumer.count == 1

    def reports(self) -> Iterator[Report]:
        writer, written, numbers = self._writer, self._lane.samples, count(1)
        _, items, samples = self._mark
        kind, is_many, mark_at, report_at = None, False, 0.0, 0.0
        for item in self._cursor.items:
            if type(item) is not kind:
                is_many = is_batch(kind := type(item), self._after_columns)
            before, items, samples = samples, items + 1, samples + 1
            try:
                if is_many:
                    samples = before + (item := Batch.of(item)).size
                if samples > written and not is_many:
                    writer.add(item)
                elif samples > max(before, written):
                    writer.add_batch(item.after(written - before) if written > before else item)
                if before < _FIRST_SAMPLES and not written:
                    self._first += prints_of(item, _FIRST_SAMPLES - before)
            except Unfit as error:
                raise self._refusal(samples, error) from error
            if (now := perf_counter()) >= mark_at:
                # Few marks are kept, the more the newer they are.
                number = next(numbers)
                self._marks[number & -number] = Mark(self._cursor.state(), items, samples)
                mark_at = now + (perf_counter() - now) * _SECONDS_PER_MARK_SECOND
            if self._awaited:
                if samples <= self._awaited[0]:
                    continue
                if _witness(item, before, self._awaited[0]) != self._awaited:
                    raise self._shifted()
                self._awaited = None
            if writer.drafts or now >= report_at:
                yield Report(items, self._drafts(partial(_witness, item, before)))
                report_at = perf_counter() + _REPORT_SECONDS
        if self._awaited:
            raise self._shifted()
        if samples < written:
            raise DataError(
                f"the pipe ends after {samples} samples, but {written} of them were written before"
            )
        try:
            writer.finish()
        except Unfit as error:
            raise self._refusal(samples, error) from error
        if drafts := self._drafts(lambda last: None):
            drafts[-1] = drafts[-1][0], replace(self._lane, ended=True)
        yield Report(items, drafts)

    def _drafts(self, witness: Callable[[int], Witness | None]) -> list[tuple[Draft, Lane]]:
        drafts = [(draft, self._after(draft, witness)) for draft in self._writer.drafts]
        self._writer.drafts.clear()
        return drafts

    def _after(self, draft: Draft, witness: Callable[[int], Witness | None]) -> Lane:
        samples = self._lane.samples + draft.counted.records
        reached = (one for one in self._marks.values() if one.samples <= samples)
        self._mark = max([self._mark, *reached], key=lambda mark: mark.items)
        place, shards = with_checksum(self._mark._asdict(), {}), self._lane.shards + 1
        seen = witness(samples - 1) if self._may_shift and self._mark.samples < samples else None
        self._lane = Lane(shards, samples, place, self._first[:samples], witness=seen)
        return self._lane

    def _shifted(self) -> DataError:
        return DataError(
            f"sp.write can't go on with {self._pattern}: where its shards end, the pipe makes or "
            "keeps other samples than before, so a few could be lost or repeated. Pass "
            "allow_changes=True to accept that, or delete the shards to start again."
        )

    def _refusal(self, samples: int, error: Unfit) -> DataError:
        whose = "" if self._alone else f" of {self._who}"
        return DataError(f"sp.write stopped at sample {samples - 1}{whose}: {error}")


def _witness(item: Any, before: int, wanted: int) -> Witness:
    """The sample of that number, or else the first, in an item that follows `before` samples."""
    number = max(wanted, before)
    return number, "".join(prints_of(item, 1, number - before))


def _first_prints(pipe: Stage, run: Run, most: int) -> list[str]:
    after_columns = comes_from(pipe, Columns)
    items = pipe.cursor(run, None).items
    taken = (Batch.of(one) if is_batch(type(one), after_columns) else one for one in items)
    try:
        return list(islice(chain.from_iterable(prints_of(one, most) for one in taken), most))
    except Unfit:  # so these are not what was written
        return []


def _has_fixed_places(pipe: Stage) -> bool:
    """Whether the n-th sample comes from the same input, whatever the user's functions return."""
    if SourceTrait.STREAM in pipe.upstream or comes_from(pipe, Columns):
        return False
    stages = (one for one in walk(pipe) if one.parents)
    keeps = {Behaviour.KEEPS_COUNT, Behaviour.SELECTS_BY_PLACE, Role.SHARD} | ANY_SHUFFLE
    return all(one.traits & keeps for one in stages)
