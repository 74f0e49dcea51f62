"""Posting each rank's position at every step, so that any one rank can save them all."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardpipes.loader.ranks.peers import Activity, Grace, Peers, Status
from shardpipes.state import rank_records
from shardpipes.state.lanes import LaneProgress
from shardpipes.state.progress import Progress

# How far a rank may have run ahead of the one that saves, as under gradient accumulation.
_STEPS_KEPT = 128
# Large positions are kept for fewer steps, to stay within this. One that exceeds it is not posted,
# since torch's store refuses values of more than 8 MiB.
_BYTES_KEPT = 7 << 20
_STOPPED = (Activity.PAUSED, Activity.LEFT, Activity.FINISHED)


class Position(NamedTuple):
    """Another rank's position."""

    fields: dict[str, Any]  # as `rank_records.fields_of` gives them
    has_finished: bool  # Whether that rank has had all its batches of the epoch.
    has_left_earlier: bool  # Whether it left the pass well before the step that was asked for.
    is_too_late: bool  # Whether it is from a later step, as the one asked for is no longer kept.


class Positions:
    """The positions of all ranks in the last steps of one pass."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._oldest = 0  # The first step whose position may still be in the store.
        self._lanes: dict[int, tuple[Any, Any, bytes]] = {}

    def post(
        self, delivered: int, progress: Progress, more: Mapping[str, Any], activity: Activity
    ) -> None:
        """Post this rank's record and `more` fields, after `delivered` batches of the pass."""
        try:
            data = pickle.dumps((delivered, rank_records.fields_of(progress, self._pickled), more))
        except Exception:  # The state of a user's stream. Saving it would raise, and say why.
            data = b""
        rank, entries = self._peers.rank, {}
        kept = max(_BYTES_KEPT // (len(data) + 1), 2)
        for old in range(max(self._oldest, delivered - _STEPS_KEPT + 1), delivered - kept + 1):
            entries[self._key(rank, old)], self._oldest = b"", old + 1
        entries[key := self._key(rank, delivered)] = b"" if len(data) > _BYTES_KEPT else data
        self._peers.garbage.add(key)
        self._peers.update(entries, activity=activity, delivered=delivered)

    def _pickled(self, lanes: LaneProgress, lane: int) -> bytes:
        """A lane's fields. A step moves few lanes, so the others need not be pickled again."""
        position, backlog = lanes.positions[lane], lanes.backlogs.get(lane)
        known = self._lanes.get(lane)
        if known is None or known[0] is not position or known[1] is not backlog:
            data = pickle.dumps(rank_records.lane_fields(lanes, lane))
            known = self._lanes[lane] = position, backlog, data
        return known[2]

    def of_others(self, delivered: int, grace: Grace) -> dict[int, Position]:
        """The other ranks' positions after as many batches, leaving out those that are unknown.

        A rank that does not get that far counts with its latest position. If this rank has stopped
        there, so does every other rank that has stopped.
        """
        peers, statuses = self._peers, {}

        def is_behind(rank: int, status: Status) -> bool:
            return status.delivered < delivered and status.activity not in _STOPPED

        def is_ready() -> bool:
            statuses.update(peers.statuses())
            return len(statuses) == peers.ranks and not any(
                map(is_behind, statuses, statuses.values())
            )

        peers.wait(is_ready, is_behind, grace)
        has_stopped = peers.status.activity in _STOPPED and peers.status.delivered == delivered
        wanted = {
            rank: status.delivered
            if has_stopped and status.activity in _STOPPED
            else min(status.delivered, delivered)
            for rank, status in statuses.items()
            if rank != peers.rank and status.delivered >= 0
        }
        found = self._read(wanted)
        lost = {rank: statuses[rank].delivered for rank in wanted.keys() - found.keys()}
        return {
            rank: Position(
                fields,
                statuses[rank].activity is Activity.FINISHED and step == statuses[rank].delivered,
                statuses[rank].activity is Activity.LEFT and step < delivered - 1,
                step > wanted[rank],
            )
            for rank, (step, fields) in sorted((found | self._read(lost)).items())
        }

    def _read(self, steps: dict[int, int]) -> dict[int, tuple[int, dict[str, Any]]]:
        """What each of these ranks has posted in the place of that step, if anything."""
        store = self._peers.store
        keys = {rank: self._key(rank, step) for rank, step in steps.items()}
        if keys and not store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if store.check([key])}
        values = store.multi_get(list(keys.values())) if keys else []
        return {rank: _loaded(data) for rank, data in zip(keys, values, strict=True) if data}

    def _key(self, rank: int, step: int) -> str:
        return f"{self._peers.prefix}/position/{rank}/{step % _STEPS_KEPT}"


def _loaded(data: bytes) -> tuple[int, dict[str, Any]]:
    """The step and the fields that `Positions.post` has pickled."""
    delivered, fields, more = pickle.loads(data)
    if "lanes" in fields:
        fields["lanes"] = {lane: pickle.loads(own) for lane, own in fields["lanes"].items()}
    return delivered, fields | more
