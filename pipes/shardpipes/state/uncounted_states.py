"""The state of an uncounted pipe's loader: a record for each rank, under a key of its own."""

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
from shardpipes.state import changes, format1, rank_records
from shardpipes.state.checksummed_json import verified_fields, with_checksum
from shardpipes.state.identity import mix_identity
from shardpipes.state.lanes import LaneProgress
from shardpipes.state.progress import Progress
from shardpipes.state.requests import LanePosition
from shardpipes.state.resize import inferred, resized
from shardpipes.state.states import (
    common_fields,
    fitting_header,
    header,
    is_sampled,
    other_layout,
    own_header,
    refusing_damage,
    whole,
)
from shardpipes.state.usage import Usage

_KEY = "rank_"
_MIXED = "the list holds states of different saves; give one for each rank"
_GATHER = (
    "Load a list of all ranks' states, or save with state_dict(gather=True). For a "
    "torch.distributed.checkpoint folder, load sp.gathered_state(folder, key)."
)


@dataclass
class _Saved:
    ranks: int
    named: int | None  # the `lanes=` of the loader that saved it
    workers: int | None  # its `num_workers`, if it had no `lanes=`
    records: dict[int, Progress]
    listed: bool  # whether it sets out all ranks, so that one without a record is missing
    mix: Any  # see `mix_identity`

    @cached_property
    def begun(self) -> list[Progress]:
        """The records from the middle of an epoch, which say how that epoch is split.

        If some ranks have ended an epoch that the others have not begun, this has a stand-in.
        """
        epochs = {record.epoch for record in self.records.values()}
        begun = [record for record in self.records.values() if record.steps]
        if begun or len(epochs) == 1:
            return begun
        lanes = Lanes(self.ranks, self.workers) if self.workers else None
        by_lane = LaneProgress.at_start(lanes.count if lanes else self.named or 1, 0, self.ranks)
        return [Progress(min(epochs), steps=1, steps_before=1, lanes=lanes, by_lane=by_lane)]


class UncountedStates:
    def __init__(self, plan: Plan, world: World, run: Run) -> None:
        self._plan, self._world, self._run = plan, world, run
        self._rank, self._ranks = plan.options.ranks.resolve(world)
        self._named = run.named_lanes
        # Otherwise each rank has a whole epoch of its own.
        self._ranks_share = plan.distribution(world) == "shard"

    @cached_property
    def _header(self) -> dict[str, Any]:
        return header(self._plan, self._world, batches=True)

    @cached_property
    def _common(self) -> dict[str, Any]:
        return common_fields(self._plan, self._world, self._run)

    @cached_property
    def _mix(self) -> dict[str, Any]:
        mix = mix_identity(self._plan, batches=True, sampled=is_sampled(self._plan, self._world))
        return {"mix": mix | {"holds_one": changes.holds_one(self._plan)}} if mix else {}

    def save(self, progress: Progress, *, unused: bool = False) -> dict[str, Any]:
        """A checkpoint folder is asked for the keys of an `unused` loader.

        So under `lanes=` those are the first `lanes` ranks' keys, and whatever ranks there are
        save all of these between them.
        """
        state = self._header | {"ranks": self._ranks}
        keys = range(self._named or 0) if self._ranks_share else range(0)
        rank = 0 if keys and unused else self._rank
        state |= {"lanes": self._named} if self._named else {}
        # Ranks may differ in this, so each one's record holds its own.
        # Before its first step, a resumed epoch may already be bound to the saved number.
        split = self._run.lanes if progress.steps else progress.lanes or self._run.lanes
        workers = {} if self._named else {"workers": split.workers}
        fields = rank_records.fields_of(progress) | workers | self._mix | self._common
        fields |= {} if rank == self._rank else {"rank": self._rank}
        record = with_checksum(fields, state | {"of": f"{_KEY}{rank}"})
        state |= workers
        blank = keys if unused else keys[rank :: self._ranks]
        return state | {f"{_KEY}{one}": "" for one in blank} | {f"{_KEY}{rank}": record}

    def load(self, states: Sequence[Mapping[str, Any]]) -> Progress:
        with refusing_damage():
            for state in states:
                fitting_header(state, self._plan, self._world, batches=True)
            saved = self._read(states)
        return replace(self._progress(saved), usage=self._usage(saved))

    def load_changed(self, states: Sequence[Mapping[str, Any]]) -> tuple[Progress, str]:
        """The progress in this pipe of another pipe's state, and what differs."""
        with refusing_damage():
            saved = self._read(states)
            found = changes.Changes(self._plan, self._world, states[0], saved.mix)
        if not saved.begun:
            usage = self._usage(saved, all_ranks=self._plan.counted)
            return replace(self._progress(saved), usage=usage), found.between_epochs()
        said = found.mid_epoch()
        if not all(one.steps for one in saved.records.values()):
            raise changes.refusal("only some of its ranks have begun or ended the epoch")
        self._check_lanes(saved, saved.begun[0])
        own = saved.records.get(self._rank) if saved.ranks == self._ranks else None
        # Ranks that share a lane must change it at the same batch.
        progress = own if own is not None and _is_exact(own, alone=True) else self._resized(saved)
        lanes = _lanes(progress).copy()
        found.check_lanes(lanes.schedule.lanes)
        if None in lanes.places.values():
            raise changes.ended()
        if not _is_exact(progress, alone=False):
            raise changes.refusal(
                "ranks that share a lane saved at different steps, or the place of one is missing. "
                + _GATHER.rstrip(".")
            )
        for lane, place in lanes.places.items():
            if place is not None and place.state is not None:
                lanes.places[lane] = place._replace(state=found.place(place.state))
        return replace(progress, by_lane=lanes, changed=True, usage=self._usage(saved)), said

    def _usage(self, saved: _Saved, *, all_ranks: bool = False) -> Usage:
        own = saved.records.get(self._rank)
        if saved.ranks == self._ranks and own is not None and not all_ranks:
            return own.usage or Usage()
        usages = [one.usage or Usage() for one in saved.records.values()]
        pooled = Usage.pooled(usages, saved.ranks).over(self._ranks)
        return pooled if all_ranks else pooled.of_rank(self._rank)

    def _progress(self, saved: _Saved) -> Progress:
        same_ranks, own = saved.ranks == self._ranks, saved.records.get(self._rank)
        if not saved.begun:
            start = own or next(iter(saved.records.values()))
            return self._at_epoch_start(saved, start) if same_ranks else start
        self._check_lanes(saved, own or saved.begun[0])
        if same_ranks and self._ranks_share:
            self._check_later_epochs(saved)
        if same_ranks and own is not None and not own.steps:
            return self._at_epoch_start(saved, own)
        if not same_ranks:
            return self._resized(saved)
        return own or self._inferred(saved, self._rank) or self._to_replay(saved)

    def _at_epoch_start(self, saved: _Saved, start: Progress) -> Progress:
        """`start`, set to split its epoch as the ranks that have begun that epoch do."""
        if not self._ranks_share:
            return start
        for other in saved.begun:
            if other.epoch == start.epoch:
                return replace(start, lanes=other.lanes, fixed_streams=other.fixed_streams)
        # A rank whose state is missing may have begun. After the first epoch it may just as well
        # be in the one before, so nothing follows, and `RankCheck` has to catch a difference.
        unknown = len(saved.records) < saved.ranks and not start.epoch
        if unknown and saved.workers and self._split_follows_workers(saved):
            return replace(start, lanes=Lanes(saved.ranks, saved.workers))
        return start

    def _check_later_epochs(self, saved: _Saved) -> None:
        """Raise if some ranks have begun an epoch that the others would split in another way."""
        epoch = min(record.epoch for record in saved.records.values())
        for record in saved.begun:
            other_split = record.lanes not in (None, self._run.lanes)
            if record.epoch > epoch and other_split and self._split_follows_workers(saved):
                raise other_layout(
                    f"num_workers={saved.workers}",
                    f"num_workers={self._run.consumer.workers}",
                    "its ranks are in different epochs. Resume with the saved num_workers.",
                )

    def _split_follows_workers(self, saved: _Saved) -> bool:
        """Whether a rank's share of an epoch may differ between the saved workers and these."""
        runs = (self._run, replace(self._run, lanes=Lanes(saved.ranks, saved.workers or 1)))
        return not self._plan.follows_real_ranks and any(map(self._plan.needs_equal_workers, runs))

    def _read(self, states: Sequence[Mapping[str, Any]]) -> _Saved:
        records: dict[int, Progress] = {}
        for state in states:
            found, mix = self._records(state)
            for rank, progress in found.items():
                known = records.setdefault(rank, progress)
                if (known.epoch, known.steps) != (progress.epoch, progress.steps):
                    raise StateError(_MIXED)
            if (_layout(state), own_header(state)) != (_layout(states[0]), own_header(states[0])):
                raise StateError(_MIXED)
        first = states[0]
        listed = len(states) > 1 or f"{_KEY}{first.get('lanes')}" in first
        workers = whole(first["workers"], 1) if "workers" in first else None
        saved = _Saved(whole(first["ranks"], 1), first.get("lanes"), workers, records, listed, mix)
        if not records:
            raise _lacking(saved, self._ranks)
        return saved

    def _records(self, state: Mapping[str, Any]) -> tuple[dict[int, Progress], Any]:
        beside = own_header(state) | _layout(state)
        records, workers, mix = {}, set(), None
        for key in (key for key in state if key.startswith(_KEY) and state[key]):
            if (rank := int(key.removeprefix(_KEY))) >= whole(state["ranks"], 1):
                raise StateError(
                    f"the state is from {state['ranks']} ranks, but has {key}. {_GATHER}"
                )
            seat, seats = (rank, whole(state["ranks"], 1)) if self._ranks_share else (0, 1)
            if beside["format"] > 1:
                fields = verified_fields(state[key], beside | {"of": key})
                workers.add(fields.get("workers"))
                rank, mix = fields.get("rank", rank), fields.get("mix")
                records[rank] = rank_records.progress_of(fields, seat, seats, state.get("lanes"))
            else:
                consumers = Lanes(seats, whole(state["workers"], 1))
                records[rank] = format1.rank_progress(state[key], self._plan, seat, consumers)
        if workers and state.get("workers") not in workers:
            raise StateError("the state's number of workers is not that of its ranks' places")
        return records, mix

    def _check_lanes(self, saved: _Saved, some: Progress) -> None:
        if (consumers := (some if some.steps else saved.begun[0]).lanes) is None:
            if saved.named != self._named:
                raise StateError(
                    f"the state was saved mid-epoch with lanes={saved.named}, and this loader has "
                    f"lanes={self._named}. It can change only between epochs."
                )
            return
        layout = (self._ranks, self._run.consumer.workers)
        if self._plan.follows_real_ranks and (saved.ranks, consumers.workers) != layout:
            raise other_layout(
                f"{saved.ranks} ranks x {consumers.workers} workers", "{} x {}".format(*layout)
            )
        if self._named not in (None, consumers.count) and self._plan.root.endless:
            warn(
                f"the state was saved without lanes=, so this endless pipe goes on in its "
                f"{consumers.count} lanes, one for each consumer, and not in {self._named}"
            )

    def _resized(self, saved: _Saved) -> Progress:
        if not self._ranks_share:
            raise other_layout(f"{saved.ranks} ranks", f"{self._ranks}")
        epoch = min(one.epoch for one in saved.records.values())
        begun = saved.begun
        if any(one.epoch > epoch + (not one.steps) for one in saved.records.values()):
            raise other_layout(
                f"{saved.ranks} ranks",
                f"{self._ranks}",
                "its ranks are in different epochs. Resume on the saved ranks. Wrapping the loader "
                "in sp.fullsync keeps them in one.",
            )
        if len({(one.lanes, one.steps_before, _lanes(one).schedule) for one in begun}) > 1:
            raise other_layout(
                f"{saved.ranks} ranks",
                f"{self._ranks}",
                "its ranks had different numbers of workers, or are not from one save.",
            )
        every = [
            saved.records.get(rank) or self._inferred(saved, rank) for rank in range(saved.ranks)
        ]
        old = [
            _lanes(one) if one.steps else _idle(_lanes(begun[0]), rank, ended=one.epoch > epoch)
            for rank, one in enumerate(every)
            if one is not None and not one.replay
        ]
        if len(old) < saved.ranks:
            raise _lacking(saved, self._ranks)
        steps = max(one.steps for one in begun)
        by_lane = resized(old, self._rank, self._ranks)
        return replace(begun[0], steps=steps, steps_before=steps, by_lane=by_lane)

    def _inferred(self, saved: _Saved, rank: int) -> Progress | None:
        """A folder gives only the first `lanes` ranks. The others kept step with them."""
        first = [saved.records.get(one) for one in range(saved.named or 0)]
        begun = [one for one in first if one and one.steps and not (one.lanes or one.replay)]
        if saved.listed or not first or len(begun) < len(first) or not self._ranks_share:
            return None
        known = list(map(_lanes, begun))
        if len({one.steps for one in begun}) > 1 or (handed := known[0].handed_by(rank)) is None:
            return None
        by_lane = inferred(known, rank, begun[0].steps_here + handed)
        if by_lane is None or (
            begun[0].changed and LanePosition(0, None) in by_lane.places.values()
        ):
            return None
        return replace(begun[0], by_lane=by_lane)

    def _to_replay(self, saved: _Saved) -> Progress:
        """Where this rank is if it has made as many steps as the rank that saved."""
        other, me = saved.begun[0], self._run.consumer
        lanes = _lanes(other)
        other_workers = other.lanes is not None and other.lanes.workers != me.workers
        made_otherwise = other.steps_before or other_workers or other.changed
        if made_otherwise or (handed := lanes.handed_by(me.rank)) is None:
            raise _lacking(saved, self._ranks)
        warn(
            f"the state has no place for rank {self._rank}, which will replay {other.steps} steps "
            "to find it. Save with state_dict(gather=True) to avoid this."
        )
        mine = LaneProgress.at_start(lanes.schedule.lanes, me.rank, me.ranks)
        mine.handed = lanes.handed
        return replace(other, by_lane=mine, replay=other.steps + handed)


def absent(rank: int) -> dict[str, Any]:
    """Stands for the state of a rank that was asked for its place, and did not give it."""
    return {f"{_KEY}{rank}": ""}


def _layout(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: state[name] for name in ("ranks", "lanes") if name in state}


def _lanes(begun: Progress) -> LaneProgress:
    assert begun.by_lane is not None
    return begun.by_lane


def _is_exact(progress: Progress, *, alone: bool) -> bool:
    """Whether each place follows the last batch that any rank delivered of its lane.

    If `alone`, no other rank may have a part in any of the lanes.
    """
    lanes = _lanes(progress)
    schedule = lanes.schedule
    if progress.replay or (alone and schedule.lanes % schedule.ranks):
        return False
    return all(
        place is None
        or (place.number >= lanes.backlog(lane).first and not _has_heads(lanes, lane, place))
        for lane, place in lanes.places.items()
    )


def _has_heads(lanes: LaneProgress, lane: int, place: LanePosition) -> bool:
    position = place.number * lanes.schedule.lanes + lane
    return any(head.reaches(position) for head in lanes.backlog(lane).heads)


def _idle(other: LaneProgress, rank: int, *, ended: bool) -> LaneProgress:
    """A rank that has not begun the epoch of `other`, or has finished it."""
    schedule = other.schedule
    if ended:
        return LaneProgress(schedule, rank, dict.fromkeys(schedule.lanes_of(rank)))
    return LaneProgress.at_start(schedule.lanes, rank, schedule.ranks)


def _lacking(saved: _Saved, ranks: int) -> StateError:
    known = {rank for rank, one in saved.records.items() if not one.replay}
    missing = [rank for rank in range(saved.ranks) if rank not in known]
    return StateError(
        f"the state was saved mid-epoch on {saved.ranks} ranks, and lacks the places of ranks "
        f"{reprlib.repr(missing)}, which this resume on {ranks} ranks needs. {_GATHER}"
    )
