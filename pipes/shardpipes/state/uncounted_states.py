"""Saving and loading the state of a loader over an uncounted pipe.

Each rank has its own position, which is its "record". Under a process group, a state has the key
"rank_0" on every rank, with the record of the rank that saved it and those of all the others.
Otherwise it has only that rank's record, under "rank_0", "rank_1" and so on. States merge as dicts
or lists, and the record that a rank saved itself then counts before any other rank's copy of it.

On loading in the middle of an epoch, a rank finds its position in the first way that applies:

- On another number of ranks, it computes its position from all records (`_resized`).
- It uses its own record.
- It replays the epoch for as many steps as another rank had made (`_to_replay`).
"""

import copy
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from shardpipes.core.ranks import World
from shardpipes.core.run import Run
from shardpipes.errors import StateError, warn
from shardpipes.order.lanes import Lanes
from shardpipes.plan.plan import Plan
from shardpipes.state import changes, format1, lane_changes, rank_records
from shardpipes.state.checksummed_json import verified_fields, with_checksum
from shardpipes.state.header import checked_header, common_fields, header, is_sampled, saved_header
from shardpipes.state.identity import mix_identity
from shardpipes.state.lanes import LaneProgress
from shardpipes.state.progress import Progress
from shardpipes.state.requests import LanePosition
from shardpipes.state.resize import resized
from shardpipes.state.usage import Usage
from shardpipes.state.validation import (
    checked_int,
    layout_error,
    reporting_damage,
    warn_of_unused_lanes,
)

_DIFFERENT_SAVES = (
    "the list holds states of different saves; pass each rank's state from the same checkpoint"
)
_GATHER_ADVICE = (
    "Load a list of all ranks' states. For a torch.distributed.checkpoint folder, give its load "
    "the loader itself, or load sp.gathered_state(folder, key)."
)


class _Record(NamedTuple):
    """One rank's saved position, and its number of workers unless the loader had `lanes=`."""

    progress: Progress
    workers: int | None


@dataclass
class Saved:
    """What was read from one state, or from a list of several ranks' states."""

    ranks: int
    named_lanes: int | None  # The `lanes=` of the loader that saved it.
    workers: int | None  # Without `lanes=`, the workers that the earliest epoch is split over.
    records: dict[int, Progress]  # By rank.
    mix: Any  # See `mix_identity`.
    # If the mix has changed in mid-epoch, the names of the inputs that were removed from it.
    removed: list[str] | None = None

    @cached_property
    def begun(self) -> list[Progress]:
        """The records from the middle of an epoch, which say how that epoch is split.

        If there are none, but some ranks have ended an epoch that others have not begun, the list
        holds one made-up record from the middle of that epoch.
        """
        epochs = {record.epoch for record in self.records.values()}
        begun = [record for record in self.records.values() if record.steps]
        if begun or len(epochs) == 1:
            return begun
        lanes = Lanes(self.ranks, self.workers) if self.workers else None
        by_lane = LaneProgress.at_start(
            lanes.count if lanes else self.named_lanes or 1, 0, self.ranks
        )
        return [Progress(min(epochs), steps=1, steps_before_resume=1, lanes=lanes, by_lane=by_lane)]


class UncountedStates:
    """Converts between a `Progress` and the state dict of an uncounted pipe."""

    def __init__(self, plan: Plan, world: World, run: Run) -> None:
        self._plan, self._world, self._run = plan, world, run
        # Ranks that all make the same batches have one position, which is saved as a single rank's.
        self._rank, self._ranks = (0, 1) if plan.deals else plan.options.ranks.resolve(world)
        self._named_lanes = run.named_lanes
        # Whether the ranks split one epoch. Otherwise each rank has a whole epoch of its own.
        self._splits_epoch = plan.distribution(world) == "shard"
        self.saved: Saved | None = None  # What the last load has read.

    @cached_property
    def _header(self) -> dict[str, Any]:
        return header(self._plan, self._world, batches=True)

    @cached_property
    def _common_fields(self) -> dict[str, Any]:
        return common_fields(self._plan, self._world, self._run)

    @cached_property
    def _mix_fields(self) -> dict[str, Any]:
        mix = mix_identity(self._plan, batches=True, sampled=is_sampled(self._plan, self._world))
        if not mix:
            return {}
        return {"mix": mix | {"holds_one": lane_changes.holds_only_latest_item(self._plan)}}

    def record(self, progress: Progress) -> dict[str, Any]:
        """The fields of this rank's record."""
        return rank_records.fields_of(progress) | rank_records.workers_of(progress, self._run)

    def save(
        self,
        progress: Progress,
        others: Mapping[int, dict[str, Any]] | None = None,
        *,
        with_own_key: bool = False,
    ) -> dict[str, Any]:
        """The state with this rank's record, and with the `others` by rank, if it has peers.

        `with_own_key` adds this rank's record alone, under a key such as "own_1".
        """
        state = self._header | {"ranks": self._ranks}
        state |= {"lanes": self._named_lanes} if self._named_lanes else {}
        own = self.record(progress) | self._mix_fields | self._common_fields
        if others is None:
            records = {f"rank_{self._rank}": own}
        else:
            more = {"rank": self._rank, "others": others}
            records = {"rank_0": own | {name: value for name, value in more.items() if value}}
            records |= {f"own_{self._rank}": own} if with_own_key else {}
        texts = {key: with_checksum(fields, state | {"of": key}) for key, fields in records.items()}
        return state | rank_records.workers_of(progress, self._run) | texts

    def load(self, states: Sequence[Mapping[str, Any]]) -> Progress:
        with reporting_damage():
            for state in states:
                checked_header(state, self._plan, self._world, batches=True)
            self.saved = saved = self._read(states)
        progress = self._with_usage(saved)
        if progress.replay and self._rank not in saved.records:
            warn(
                f"the state has no position for rank {self._rank}, which will replay "
                f"{progress.steps} steps to find it. {_GATHER_ADVICE}"
            )
        return progress

    def load_changed(self, states: Sequence[Mapping[str, Any]]) -> tuple[Progress, str]:
        """Load a different pipe's state, for `allow_changes`, and describe what has changed."""
        with reporting_damage():
            self.saved = saved = self._read(states)
            changed = changes.Changes(self._plan, self._world, states[0], saved.mix)
        if not saved.begun:
            return self._with_usage(saved), changed.between_epochs()
        description = changed.mid_epoch()
        saved.removed = changed.removed
        return self._with_usage(saved), description

    def records_of_others(self, saved: Saved) -> dict[int, dict[str, Any]]:
        """The records that the other ranks have right after loading `saved`, where known."""
        records = {}
        for rank in sorted(set(range(self._ranks)) - {self._rank}):
            other = copy.copy(self)
            other._rank = rank
            if self._splits_epoch:
                other._run = replace(self._run, consumer=replace(self._run.consumer, rank=rank))
            with suppress(StateError):
                records[rank] = other.record(other._with_usage(saved))
        return records

    def _with_usage(self, saved: Saved) -> Progress:
        """Where this rank continues, with what it had used until then."""
        progress = (
            self._progress(saved) if saved.removed is None else self._changed(saved, saved.removed)
        )
        return replace(progress, usage=self._usage(saved, all_ranks=self._plan.counted))

    def _changed(self, saved: Saved, removed: list[str]) -> Progress:
        """Where this rank continues with a mix that has changed in mid-epoch."""
        if not all(record.steps for record in saved.records.values()):
            raise changes.refusal("only some of its ranks have begun or ended the epoch")
        self._check_lanes(saved, saved.begun[0])
        own_record = saved.records.get(self._rank) if saved.ranks == self._ranks else None
        # Ranks that share a lane must change it at the same batch.
        progress = (
            own_record
            if own_record is not None and _is_exact(own_record, alone=True)
            else self._resized(saved)
        )
        lanes = _lanes(progress).copy()
        lane_changes.check_lanes(self._plan, lanes.schedule.lanes)
        if None in lanes.positions.values() or any(own.taken for own in lanes.backlogs.values()):
            raise lane_changes.ended_error()
        if not _is_exact(progress, alone=False):
            raise changes.refusal(
                "ranks that read the same data saved at different steps, or a rank's state is "
                "missing. " + _GATHER_ADVICE.rstrip(".")
            )
        for lane, position in lanes.positions.items():
            if position is not None and position.state is not None:
                adapted = lane_changes.adapted_state(position.state, saved.mix, removed)
                lanes.positions[lane] = position._replace(state=adapted)
        return replace(progress, by_lane=lanes, changed=True)

    def _usage(self, saved: Saved, *, all_ranks: bool = False) -> Usage:
        """This rank's saved usage, or else an even share of the total, or every rank's share."""
        own_record = saved.records.get(self._rank)
        if saved.ranks == self._ranks and own_record is not None and not all_ranks:
            return own_record.usage or Usage()
        usages = [record.usage or Usage() for record in saved.records.values()]
        pooled = Usage.pooled(usages, saved.ranks).over(self._ranks)
        return pooled if all_ranks else pooled.of_rank(self._rank)

    def _progress(self, saved: Saved) -> Progress:
        """Where this rank continues. The module's docstring lists the cases."""
        same_ranks, own_record = saved.ranks == self._ranks, saved.records.get(self._rank)
        if not saved.begun:
            start = own_record or next(iter(saved.records.values()))
            return self._at_epoch_start(saved, start) if same_ranks else start
        self._check_lanes(saved, own_record or saved.begun[0])
        if same_ranks and self._splits_epoch:
            self._check_later_epochs(saved)
        if same_ranks and own_record is not None and not own_record.steps:
            return self._at_epoch_start(saved, own_record)
        if not same_ranks:
            return self._resized(saved)
        return own_record or self._to_replay(saved)

    def _at_epoch_start(self, saved: Saved, start: Progress) -> Progress:
        """Make `start` split its epoch in the same way as the ranks that have already begun it."""
        if not self._splits_epoch:
            return start
        for other in saved.begun:
            if other.epoch == start.epoch:
                return replace(start, lanes=other.lanes, fixed_streams=other.fixed_streams)
        # In epoch 0, a rank whose record is missing may have begun with the saved workers. In a
        # later epoch it may just as well be an epoch behind, so nothing can be assumed, and
        # `RankCheck` has to catch a difference.
        unknown = len(saved.records) < saved.ranks and not start.epoch
        lanes = Lanes(saved.ranks, saved.workers) if unknown and saved.workers else None
        return replace(start, lanes=lanes) if lanes and self._splits_otherwise(lanes) else start

    def _check_later_epochs(self, saved: Saved) -> None:
        """Raise if some ranks have begun an epoch that the others would split in another way."""
        epoch = min(record.epoch for record in saved.records.values())
        for record in saved.begun:
            if record.epoch > epoch and record.lanes and self._splits_otherwise(record.lanes):
                raise layout_error(
                    f"num_workers={record.lanes.workers}",
                    f"num_workers={self._run.consumer.workers}",
                    "its ranks are in different epochs. Resume with the saved num_workers.",
                )

    def _splits_otherwise(self, lanes: Lanes) -> bool:
        """Whether a rank's share of an epoch in `lanes` may differ from that on this layout."""
        if lanes == self._run.lanes or self._plan.follows_real_ranks:
            return False
        return any(
            map(self._plan.needs_equal_workers, (self._run, replace(self._run, lanes=lanes)))
        )

    def _read(self, states: Sequence[Mapping[str, Any]]) -> Saved:
        """Merge the records of `states`, and raise if they come from different checkpoints."""
        own: dict[int, _Record] = {}
        copies: dict[int, _Record] = {}
        first, mix = states[0], None
        for state in states:
            own_in_state, copies_in_state, mix_in_state = self._records(state)
            copies, mix = copies_in_state | copies, mix_in_state or mix
            for rank, record in own_in_state.items():
                known, progress = own.setdefault(rank, record).progress, record.progress
                if (known.epoch, known.steps) != (progress.epoch, progress.steps):
                    raise StateError(_DIFFERENT_SAVES)
            if (_layout(state), saved_header(state)) != (_layout(first), saved_header(first)):
                raise StateError(_DIFFERENT_SAVES)
        records = dict(sorted((copies | own).items()))
        earliest = min(records.values(), key=lambda record: record.progress.epoch, default=None)
        saved = Saved(
            checked_int(first["ranks"], 1),
            first.get("lanes"),
            earliest and earliest.workers,
            {rank: record.progress for rank, record in records.items()},
            mix,
        )
        if not records:
            raise _missing_ranks_error(saved, self._ranks)
        return saved

    def _records(
        self, state: Mapping[str, Any]
    ) -> tuple[dict[int, _Record], dict[int, _Record], Any]:
        """The records that ranks saved themselves, those that others saved, and `mix_identity`."""
        entries, ranks = saved_header(state) | _layout(state), checked_int(state["ranks"], 1)
        own, copies, mix = {}, {}, None

        def in_schedule(rank: int) -> tuple[int, int]:
            # A rank with an epoch of its own counts as rank 0 of 1 in its schedule.
            return (rank, ranks) if self._splits_epoch else (0, 1)

        def record(rank: int, fields: dict[str, Any]) -> _Record:
            progress = rank_records.progress_of(fields, *in_schedule(rank), state.get("lanes"))
            return _Record(progress, fields.get("workers"))

        for key in (key for key in state if key.startswith(("rank_", "own_")) and state[key]):
            if (rank := int(key.partition("_")[2])) >= ranks:
                raise StateError(
                    f"the state is from {ranks} ranks, but has {key}. {_GATHER_ADVICE}"
                )
            if entries["format"] > 1:
                fields = verified_fields(state[key], entries | {"of": key})
                rank, mix = fields.get("rank", rank), fields.get("mix")
                own[rank] = record(rank, fields)
                for other, of_other in fields.get("others", {}).items():
                    copies[int(other)] = record(int(other), of_other)
            else:
                consumers = Lanes(in_schedule(rank)[1], checked_int(state["workers"], 1))
                progress = format1.rank_progress(
                    state[key], self._plan, in_schedule(rank)[0], consumers
                )
                own[rank] = _Record(progress, consumers.workers)
        known_workers = {saved.workers for saved in (copies | own).values()}
        if own and state.get("workers") not in known_workers:
            raise StateError(
                "the state is damaged: its 'workers' differs from the number that its ranks saved"
            )
        return own, copies, mix

    def _check_lanes(self, saved: Saved, record: Progress) -> None:
        """Raise if the saved epoch can't continue with this loader's `lanes=` and layout."""
        if (began_on := (record if record.steps else saved.begun[0]).lanes) is None:
            if saved.named_lanes != self._named_lanes:
                raise StateError(
                    f"the state was saved mid-epoch with lanes={saved.named_lanes}, and this "
                    f"loader has lanes={self._named_lanes}. It can change only between epochs."
                )
            return
        layout = (self._ranks, self._run.consumer.workers)
        if self._plan.follows_real_ranks and (saved.ranks, began_on.workers) != layout:
            raise layout_error(
                f"{saved.ranks} ranks x {began_on.workers} workers", "{} x {}".format(*layout)
            )
        if self._named_lanes and self._named_lanes != began_on.count and self._plan.root.endless:
            warn_of_unused_lanes(self._named_lanes, began_on.count)

    def _resized(self, saved: Saved) -> Progress:
        """Compute this rank's progress from the records of all the ranks that saved."""
        if not self._splits_epoch:
            raise layout_error(f"{saved.ranks} ranks", f"{self._ranks}")
        epoch = min(record.epoch for record in saved.records.values())
        begun = saved.begun
        if any(record.epoch > epoch + (not record.steps) for record in saved.records.values()):
            raise layout_error(
                f"{saved.ranks} ranks",
                f"{self._ranks}",
                "its ranks are in different epochs. Resume on the saved number of ranks.",
            )
        splits = {
            (record.lanes, record.steps_before_resume, _lanes(record).schedule) for record in begun
        }
        if len(splits) > 1:
            raise layout_error(
                f"{saved.ranks} ranks",
                f"{self._ranks}",
                "its ranks had different numbers of workers, or their states are from different "
                "checkpoints.",
            )
        old = [
            _lanes(record)
            if record.steps
            else _idle_progress(_lanes(begun[0]), rank, ended=record.epoch > epoch)
            for rank, record in saved.records.items()
            if not record.replay
        ]
        if len(old) < saved.ranks:
            raise _missing_ranks_error(saved, self._ranks)
        steps = max(record.steps for record in begun)
        by_lane = resized(old, self._rank, self._ranks)
        return replace(begun[0], steps=steps, steps_before_resume=steps, by_lane=by_lane)

    def _to_replay(self, saved: Saved) -> Progress:
        """A progress that replays the epoch for as many steps as the rank that saved had made."""
        other, consumer = saved.begun[0], self._run.consumer
        lanes = _lanes(other)
        other_workers = other.lanes is not None and other.lanes.workers != consumer.workers
        cannot_replay = other.steps_before_resume or other_workers or other.changed
        if cannot_replay or (handed := lanes.handed_by(consumer.rank)) is None:
            raise _missing_ranks_error(saved, self._ranks)
        at_start = LaneProgress.at_start(lanes.schedule.lanes, consumer.rank, consumer.ranks)
        at_start.handed = lanes.handed
        return replace(other, by_lane=at_start, replay=other.steps + handed)


def _layout(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: state[name] for name in ("ranks", "lanes") if name in state}


def _lanes(begun: Progress) -> LaneProgress:
    assert begun.by_lane is not None
    return begun.by_lane


def _is_exact(progress: Progress, *, alone: bool) -> bool:
    """Whether each lane's position is right after the last batch that any rank delivered from it.

    With `alone`, it also requires that no lane is shared between ranks.
    """
    lanes = _lanes(progress)
    schedule = lanes.schedule
    if progress.replay or (alone and schedule.lanes % schedule.ranks):
        return False
    return all(
        position is None
        or (
            position.number >= lanes.backlog(lane).first
            and not _was_read_past(lanes, lane, position)
        )
        for lane, position in lanes.positions.items()
    )


def _was_read_past(lanes: LaneProgress, lane: int, position: LanePosition) -> bool:
    """Whether an earlier layout may have delivered batches of `lane` from `position` on."""
    global_position = position.number * lanes.schedule.lanes + lane
    return any(past.reaches(global_position) for past in lanes.backlog(lane).earlier)


def _idle_progress(other: LaneProgress, rank: int, *, ended: bool) -> LaneProgress:
    """The progress of a rank that has not begun the epoch of `other`, or has `ended` it."""
    schedule = other.schedule
    if ended:
        return LaneProgress(schedule, rank, dict.fromkeys(schedule.lanes_of(rank)))
    return LaneProgress.at_start(schedule.lanes, rank, schedule.ranks)


def _missing_ranks_error(saved: Saved, ranks: int) -> StateError:
    known = {rank for rank, record in saved.records.items() if not record.replay}
    missing = [rank for rank in range(saved.ranks) if rank not in known]
    return StateError(
        f"the state was saved mid-epoch on {saved.ranks} ranks, and lacks the positions of ranks "
        f"{reprlib.repr(missing)}, which this resume on {ranks} ranks needs. {_GATHER_ADVICE}"
    )
