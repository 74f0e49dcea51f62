"""A rank's place in one numbered pass, and its move to that pass's successor.

A rank that stops closes the pass, and the others go on with their own batches. If it stopped after
a peek or an error, it may begin again where it was. Its new pass is then the "successor" of the old
one, and the ranks that are still in that move over to it.
"""

import weakref
from contextlib import suppress

from shardpipes.loader.ranks.exchange import Exchange
from shardpipes.loader.ranks.peers import Activity, Peers, Status
from shardpipes.loader.ranks.positions import Positions
from shardpipes.loader.ranks.store import StoreGone
from shardpipes.loader.ranks.waiting import Grace, wait


class Membership:
    """This rank's place in the pass of `peers`, whose step 0 is `first_step` of the epoch."""

    def __init__(self, peers: Peers, first_step: int, *, is_resumed: bool) -> None:
        self.peers, self.first_step, self._is_resumed = peers, first_step, is_resumed
        self.exchange, self.positions = Exchange(peers, is_resumed=is_resumed), Positions(peers)
        self._successor_key = f"{peers.prefix}/successor"
        self._has_waited = False  # for a successor
        self._successor: Membership | None = None  # if this rank has joined one
        weakref.finalize(self, _retire, peers, self.exchange).atexit = False

    @property
    def step(self) -> int:
        """The steps of the epoch that this rank has posted."""
        return self.first_step + self.peers.status.delivered

    def stop(self, activity: Activity) -> None:
        """Leave the pass, which closes it."""
        self.peers.update(activity=activity)
        self.exchange.close()
        if self.peers.member.global_rank == 0:
            with suppress(StoreGone):
                self.exchange.wait_for_readers()

    def name_successor(self, successor: "Membership") -> None:
        """Call the ranks that are still in this pass, which this rank has stopped, to another."""
        if self._successor is not None:  # Another rank has called them.
            return
        begins_at, stopped_at = successor.first_step - self.first_step, self.peers.status.delivered
        with suppress(StoreGone):
            text = f"{successor.peers.prefix} {begins_at} {stopped_at}"
            self.peers.store.set(self._successor_key, text)

    def join_successor(self, *, may_wait: bool) -> "Membership | None":
        """Join the successor of this closed pass, if it has one.

        A rank does so only once it has gone as far as the one that stopped. Until then it may be
        making just the same peek. If it has stopped too, it must have gone further. Otherwise it
        would take a place that it needs when it begins again, and hold up the ranks there.
        """
        if may_wait and not self._has_waited:
            self._wait_for_successor()
        if (text := self.peers.store.peek(self._successor_key)) is None:
            return None
        prefix, begins_at, stopped_at = text.decode().split()
        peers = Peers(self.peers.store, self.peers.member, prefix)
        least = int(stopped_at) + self.peers.status.activity.has_stopped
        if self.peers.status.delivered < least or not peers.take_place():
            return None
        first_step = self.first_step + int(begins_at)
        self._successor = Membership(peers, first_step, is_resumed=self._is_resumed)
        return self._successor

    def open_successor(self, step: int) -> "Membership | None":
        """The place that this rank already has in a successor, if it can begin again at `step`."""
        if (successor := self._successor) is None:
            return None
        if successor.exchange.is_decided():
            return successor.open_successor(step)
        return successor if successor.first_step <= step else None

    def _wait_for_successor(self) -> None:
        peers = self.peers

        def is_paused(rank: int, status: Status) -> bool:
            return status.activity is Activity.PAUSED

        paused = [own for rank, own in peers.statuses().items() if is_paused(rank, own)]
        if any(status.delivered > peers.status.delivered for status in paused):
            return
        self._has_waited = True
        if paused:
            grace = Grace.short(is_optional=True)
            wait(peers, lambda: peers.store.check([self._successor_key]), is_paused, grace)


def _retire(peers: Peers, exchange: Exchange) -> None:
    if not peers.status.activity.has_stopped:
        peers.update(activity=Activity.LEFT)
        exchange.close()
    peers.retire()
