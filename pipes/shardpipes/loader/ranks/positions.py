"""Posting each rank's position at every step, so that any one rank can save them all."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardpipes.loader.ranks.peers import Activity, Peers, Status
from shardpipes.loader.ranks.waiting import Grace, wait
from shardpipes.state import rank_records
from shardpipes.state.lanes import LaneProgress
from shardpipes.state.progress import Progress

# How far a rank may have run ahead of the one that saves, as under gradient accumulation.
_STEPS_KEPT = 128
# Large positions are kept for fewer steps, to stay within this. One that exceeds it is not posted,
# since torch's store refuses values of more than 8 MiB.
_BYTES_KEPT = 7 << 20


class Window(NamedTuple):
    """The stretch between two collectives of the pipe's group, in which a rank took a batch.

    Under gloo, a send or a receive counts as a collective too, so the first number may be off on
    some ranks. Their windows are then never equal to the others', because of the second.
    """

    collectives: int  # How many the rank had begun.
    rounds: int  # After how many steps of this pass it had begun one.

    def after(self, collectives: int) -> "Window":
        """The window of a later step, before which the rank has begun so many."""
        return self if collectives == self.collectives else Window(collectives, self.rounds + 1)


class Position(NamedTuple):
    """Another rank's position."""

    fields: dict[str, Any]  # as `rank_records.fields_of` gives them
    has_finished: bool  # Whether that rank has had all its batches of the epoch.
    has_left_earlier: bool  # Whether it left the pass well before the step that was asked for.
    is_too_late: bool  # Whether it is from a later step, as the one asked for is no longer kept.


class _Post(NamedTuple):
    """What a rank has posted after one step."""

    delivered: int
    window: Window
    fields: dict[str, Any]


class Positions:
    """The positions of all ranks in the last steps of one pass."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._oldest = 0  # The first step whose position may still be in the store.
        self._lanes: dict[int, tuple[Any, Any, bytes]] = {}

    def post(
        self,
        delivered: int,
        window: Window,
        progress: Progress,
        more: Mapping[str, Any],
        activity: Activity,
    ) -> None:
        """Post this rank's record and `more` fields, after `delivered` batches of the pass."""
        try:
            data = pickle.dumps(
                (delivered, tuple(window), rank_records.fields_of(progress, self._pickled), more)
            )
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

    def of_others(
        self, delivered: int, back: int, window: Window | None, grace: Grace, *, has_stopped: bool
    ) -> dict[int, Position]:
        """The other ranks' positions, leaving out those that are unknown.

        This rank has `delivered` batches, and saves its position from `back` steps before that. Any
        other rank is taken after as many batches, or at its latest position if it does not get that
        far. There are two exceptions, in which ranks may rightly have had different numbers:

        - If this rank `has_stopped`, any other that has stopped is taken where it did.
        - If this rank has begun a collective since its last batch, `window` is that batch's. Each
          other rank is then taken after its own last batch in that window.
        """
        peers, statuses = self._peers, {}

        def is_behind(rank: int, status: Status) -> bool:
            return status.delivered < delivered - back and not status.activity.has_stopped

        def is_ready() -> bool:
            statuses.update(peers.statuses())
            everyone = statuses.items()
            return len(statuses) == peers.ranks and not any(is_behind(*entry) for entry in everyone)

        wait(peers, is_ready, is_behind, grace)
        latest = {
            rank: status.delivered
            for rank, status in statuses.items()
            if rank != peers.rank and status.delivered >= 0
        }
        wanted = {rank: min(step, delivered - back) for rank, step in latest.items()}
        if window is not None:
            wanted |= {
                rank: max(step - back, 0) for rank, step in self._last_in(window, latest).items()
            }
        if has_stopped and not back:
            wanted |= {
                rank: step for rank, step in latest.items() if statuses[rank].activity.has_stopped
            }
        found = self._read(wanted)
        found |= self._read({rank: latest[rank] for rank in wanted.keys() - found.keys()})
        return {
            rank: Position(
                post.fields,
                statuses[rank].activity is Activity.FINISHED and post.delivered == latest[rank],
                statuses[rank].activity is Activity.LEFT and post.delivered < delivered - back - 1,
                post.delivered > wanted[rank],
            )
            for rank, post in sorted(found.items())
        }

    def _last_in(self, window: Window, steps: dict[int, int]) -> dict[int, int]:
        """Each rank's last step in `window`, if it has one. The search goes back from `steps`."""
        found: dict[int, int] = {}
        while posts := self._read(steps):
            known = {
                rank: post.window for rank, post in posts.items() if post.delivered == steps[rank]
            }
            found |= {rank: steps[rank] for rank in known if known[rank] == window}
            steps = {
                rank: steps[rank] - 1
                for rank in known
                if steps[rank] and known[rank].rounds > window.rounds
            }
        return found

    def _read(self, steps: dict[int, int]) -> dict[int, _Post]:
        """What each of these ranks has posted in the place of that step, if anything."""
        store = self._peers.store
        keys = {rank: self._key(rank, step) for rank, step in steps.items()}
        if keys and not store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if store.check([key])}
        values = store.multi_get(list(keys.values())) if keys else []
        return {rank: _loaded(data) for rank, data in zip(keys, values, strict=True) if data}

    def _key(self, rank: int, step: int) -> str:
        return f"{self._peers.prefix}/position/{rank}/{step % _STEPS_KEPT}"


def _loaded(data: bytes) -> _Post:
    delivered, window, fields, more = pickle.loads(data)
    if "lanes" in fields:
        fields["lanes"] = {lane: pickle.loads(own) for lane, own in fields["lanes"].items()}
    return _Post(delivered, Window(*window), fields | more)
