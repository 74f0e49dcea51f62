"""Saving and loading the state of a loader over an uncounted pipe.

Each rank has its own position, so a state holds a record for each rank that contributed to it,
under the keys "rank_0", "rank_1" and so on. The states of several ranks merge as dicts do.

On loading in the middle of an epoch, a rank finds its position in the first way that applies:

- On another number of ranks, it computes its position from all records (`_resized`).
- It uses its own record.
- It infers its position from the records of the ranks that read the same lane (`_inferred`).
- It replays the epoch for as many steps as another rank had made (`_to_replay`).
"""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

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
from shardpipes.state.resize import inferred, resized
from shardpipes.state.usage import Usage
from shardpipes.state.validation import checked_int, layout_error, reporting_damage

_RANK_PREFIX = "rank_"
_DIFFERENT_SAVES = (
    "the list holds states of different saves; pass each rank's state from the same checkpoint"
)
_GATHER_ADVICE = (
    "Load a list of all ranks' states, or save with state_dict(gather=True). For a "
    "torch.distributed.checkpoint folder, load sp.gathered_state(folder, key)."
)


@dataclass
class _Saved:
    """What was read from one state, or from a list of several ranks' states."""

    ranks: int
    named_lanes: int | None  # The `lanes=` of the loader that saved it.
    workers: int | None  # Without `lanes=`, the workers that the earliest epoch is split over.
    records: dict[int, Progress]  # By rank.
    # Whether all ranks' records were meant to be here. A direct load from a checkpoint folder reads
    # only the first `lanes=` records, so only then may the others be inferred.
    lists_all_ranks: bool
    mix: Any  # See `mix_identity`.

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
        self._rank, self._ranks = plan.options.ranks.resolve(world)
        self._named_lanes = run.named_lanes
        # Whether the ranks split one epoch. Otherwise each rank has a whole epoch of its own.
        self._splits_epoch = plan.distribution(world) == "shard"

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

    def save(self, progress: Progress, *, unused: bool = False) -> dict[str, Any]:
        """The state with this rank's record. If `unused`, it may be a template to load into.

        `torch.distributed.checkpoint` loads just the keys that the template has, and all of them
        must have been saved. So under `lanes=L`, a template has the keys of ranks 0 to L - 1, and
        the ranks that save write all of those keys between them, leaving the spare ones blank.
        """
        state = self._header | {"ranks": self._ranks}
        keys = range(self._named_lanes or 0) if self._splits_epoch else range(0)
        rank = 0 if keys and unused else self._rank
        state |= {"lanes": self._named_lanes} if self._named_lanes else {}
        # Ranks may have different numbers of workers, so each record holds its rank's number.
        # Before its first step, a resumed epoch may already be bound to the saved number.
        layout = self._run.lanes if progress.steps else progress.lanes or self._run.lanes
        workers = {} if self._named_lanes else {"workers": layout.workers}
        fields = rank_records.fields_of(progress) | workers | self._mix_fields | self._common_fields
        fields |= {} if rank == self._rank else {"rank": self._rank}
        record = with_checksum(fields, state | {"of": f"{_RANK_PREFIX}{rank}"})
        state |= workers
        blank = keys if unused else keys[rank :: self._ranks]
        return (
            state
            | {f"{_RANK_PREFIX}{other}": "" for other in blank}
            | {f"{_RANK_PREFIX}{rank}": record}
        )

    def load(self, states: Sequence[Mapping[str, Any]]) -> Progress:
        with reporting_damage():
            for state in states:
                checked_header(state, self._plan, self._world, batches=True)
            saved = self._read(states)
        return replace(self._progress(saved), usage=self._usage(saved))

    def load_changed(self, states: Sequence[Mapping[str, Any]]) -> tuple[Progress, str]:
        """Load a different pipe's state, for `allow_changes`, and describe what has changed."""
        with reporting_damage():
            saved = self._read(states)
            changed = changes.Changes(self._plan, self._world, states[0], saved.mix)
        if not saved.begun:
            usage = self._usage(saved, all_ranks=self._plan.counted)
            return replace(self._progress(saved), usage=usage), changed.between_epochs()
        description = changed.mid_epoch()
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
        if None in lanes.positions.values():
            raise lane_changes.ended_error()
        if not _is_exact(progress, alone=False):
            raise changes.refusal(
                "ranks that read the same data saved at different steps, or a rank's state is "
                "missing. " + _GATHER_ADVICE.rstrip(".")
            )
        for lane, position in lanes.positions.items():
            if position is not None and position.state is not None:
                adapted = lane_changes.adapted_state(position.state, saved.mix, changed.removed)
                lanes.positions[lane] = position._replace(state=adapted)
        return replace(progress, by_lane=lanes, changed=True, usage=self._usage(saved)), description

    def _usage(self, saved: _Saved, *, all_ranks: bool = False) -> Usage:
        """This rank's saved usage, or else an even share of the total, or every rank's share."""
        own_record = saved.records.get(self._rank)
        if saved.ranks == self._ranks and own_record is not None and not all_ranks:
            return own_record.usage or Usage()
        usages = [record.usage or Usage() for record in saved.records.values()]
        pooled = Usage.pooled(usages, saved.ranks).over(self._ranks)
        return pooled if all_ranks else pooled.of_rank(self._rank)

    def _progress(self, saved: _Saved) -> Progress:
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
        return own_record or self._inferred(saved, self._rank) or self._to_replay(saved)

    def _at_epoch_start(self, saved: _Saved, start: Progress) -> Progress:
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

    def _check_later_epochs(self, saved: _Saved) -> None:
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

    def _read(self, states: Sequence[Mapping[str, Any]]) -> _Saved:
        """Merge the records of `states`, and raise if they come from different checkpoints."""
        records: dict[int, Progress] = {}
        workers: dict[int, int | None] = {}
        for state in states:
            in_state, workers_in_state, mix = self._records(state)
            workers |= workers_in_state
            for rank, progress in in_state.items():
                known = records.setdefault(rank, progress)
                if (known.epoch, known.steps) != (progress.epoch, progress.steps):
                    raise StateError(_DIFFERENT_SAVES)
            same_layout = _layout(state) == _layout(states[0])
            same_header = saved_header(state) == saved_header(states[0])
            if not (same_layout and same_header):
                raise StateError(_DIFFERENT_SAVES)
        first = states[0]
        lists_all_ranks = len(states) > 1 or f"{_RANK_PREFIX}{first.get('lanes')}" in first
        earliest = min(records, key=lambda rank: records[rank].epoch, default=0)
        saved = _Saved(
            checked_int(first["ranks"], 1),
            first.get("lanes"),
            workers.get(earliest),
            records,
            lists_all_ranks,
            mix,
        )
        if not records:
            raise _missing_ranks_error(saved, self._ranks)
        return saved

    def _records(
        self, state: Mapping[str, Any]
    ) -> tuple[dict[int, Progress], dict[int, int | None], Any]:
        """One state's records and numbers of workers, both by rank, and its `mix_identity`."""
        entries = saved_header(state) | _layout(state)
        records, workers, mix = {}, {}, None
        for key in (key for key in state if key.startswith(_RANK_PREFIX) and state[key]):
            if (rank := int(key.removeprefix(_RANK_PREFIX))) >= checked_int(state["ranks"], 1):
                raise StateError(
                    f"the state is from {state['ranks']} ranks, but has {key}. {_GATHER_ADVICE}"
                )
            # A rank with an epoch of its own counts as rank 0 of 1 in its schedule.
            schedule_rank, schedule_ranks = (
                (rank, checked_int(state["ranks"], 1)) if self._splits_epoch else (0, 1)
            )
            if entries["format"] > 1:
                fields = verified_fields(state[key], entries | {"of": key})
                rank, mix = fields.get("rank", rank), fields.get("mix")
                workers[rank] = fields.get("workers")
                records[rank] = rank_records.progress_of(
                    fields, schedule_rank, schedule_ranks, state.get("lanes")
                )
            else:
                consumers = Lanes(schedule_ranks, checked_int(state["workers"], 1))
                workers[rank] = consumers.workers
                records[rank] = format1.rank_progress(
                    state[key], self._plan, schedule_rank, consumers
                )
        if workers and state.get("workers") not in workers.values():
            raise StateError(
                "the state is damaged: its 'workers' differs from the number that its ranks saved"
            )
        return records, workers, mix

    def _check_lanes(self, saved: _Saved, record: Progress) -> None:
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
        if self._named_lanes not in (None, began_on.count) and self._plan.root.endless:
            warn(
                f"lanes={self._named_lanes} has no effect: the state was saved without lanes=, so "
                f"this endless pipe continues in its {began_on.count} lanes, one for each worker "
                "of each rank that it began with"
            )

    def _resized(self, saved: _Saved) -> Progress:
        """Compute this rank's progress from the records of all the ranks that saved."""
        if not self._splits_epoch:
            raise layout_error(f"{saved.ranks} ranks", f"{self._ranks}")
        epoch = min(record.epoch for record in saved.records.values())
        begun = saved.begun
        if any(record.epoch > epoch + (not record.steps) for record in saved.records.values()):
            raise layout_error(
                f"{saved.ranks} ranks",
                f"{self._ranks}",
                "its ranks are in different epochs. Resume on the saved number of ranks. Wrapping "
                "the loader in sp.fullsync keeps the ranks in the same epoch.",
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
        all_records = [
            saved.records.get(rank) or self._inferred(saved, rank) for rank in range(saved.ranks)
        ]
        old = [
            _lanes(record)
            if record.steps
            else _idle_progress(_lanes(begun[0]), rank, ended=record.epoch > epoch)
            for rank, record in enumerate(all_records)
            if record is not None and not record.replay
        ]
        if len(old) < saved.ranks:
            raise _missing_ranks_error(saved, self._ranks)
        steps = max(record.steps for record in begun)
        by_lane = resized(old, self._rank, self._ranks)
        return replace(begun[0], steps=steps, steps_before_resume=steps, by_lane=by_lane)

    def _inferred(self, saved: _Saved, rank: int) -> Progress | None:
        """The progress of a rank without a record, or None if it can't be inferred.

        A direct load from a checkpoint folder reads only the first `lanes=` ranks. The other ranks
        are assumed to have saved at the same step.
        """
        first = [saved.records.get(other) for other in range(saved.named_lanes or 0)]
        begun = [
            record
            for record in first
            if record and record.steps and not (record.lanes or record.replay)
        ]
        if saved.lists_all_ranks or not first or len(begun) < len(first) or not self._splits_epoch:
            return None
        known = list(map(_lanes, begun))
        if (
            len({record.steps for record in begun}) > 1
            or (handed := known[0].handed_by(rank)) is None
        ):
            return None
        by_lane = inferred(known, rank, begun[0].steps_since_resume + handed)
        if by_lane is None or (
            begun[0].changed and LanePosition(0, None) in by_lane.positions.values()
        ):
            return None
        return replace(begun[0], by_lane=by_lane)

    def _to_replay(self, saved: _Saved) -> Progress:
        """A progress that replays the epoch for as many steps as the rank that saved had made."""
        other, consumer = saved.begun[0], self._run.consumer
        lanes = _lanes(other)
        other_workers = other.lanes is not None and other.lanes.workers != consumer.workers
        cannot_replay = other.steps_before_resume or other_workers or other.changed
        if cannot_replay or (handed := lanes.handed_by(consumer.rank)) is None:
            raise _missing_ranks_error(saved, self._ranks)
        warn(
            f"the state has no position for rank {self._rank}, which will replay {other.steps} "
            "steps to find it. Save with state_dict(gather=True) to avoid this."
        )
        at_start = LaneProgress.at_start(lanes.schedule.lanes, consumer.rank, consumer.ranks)
        at_start.handed = lanes.handed
        return replace(other, by_lane=at_start, replay=other.steps + handed)


def absent_state(rank: int) -> dict[str, Any]:
    """A placeholder for a rank that was asked for its state, and did not provide it."""
    return {f"{_RANK_PREFIX}{rank}": ""}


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


def _missing_ranks_error(saved: _Saved, ranks: int) -> StateError:
    known = {rank for rank, record in saved.records.items() if not record.replay}
    missing = [rank for rank in range(saved.ranks) if rank not in known]
    return StateError(
        f"the state was saved mid-epoch on {saved.ranks} ranks, and lacks the positions of ranks "
        f"{reprlib.repr(missing)}, which this resume on {ranks} ranks needs. {_GATHER_ADVICE}"
    )
