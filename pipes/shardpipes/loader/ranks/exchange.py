"""The messages with which the ranks of a pass agree on each step.

1. One step ahead, each rank adds a vote to a counter: it has a batch for that step, or is short.
   If none is short, each delivers its own batch, and that is all.
2. Otherwise each posts an offer, which says what it has left, and reads all the offers.
3. Ranks then send each other batches or samples.

A step is levelled only if every rank has made an offer for it. A rank that has waited in vain
decides that the step is not. One key, the verdict, makes the first such decision hold for all, so a
late rank learns which steps went ahead without it, and takes part again once it has caught up.
"""

import json
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any

from shardpipes.loader.ranks import waiting
from shardpipes.loader.ranks.peers import Activity, Mark, Peers, Status, named
from shardpipes.loader.ranks.store import StoreGone
from shardpipes.loader.ranks.waiting import Grace, wait

_SHORT = 1 << 32  # A short rank adds this to the counter, besides its vote of 1.
_LAST = 1 << 62  # A verdict for this step ends the levelling. It is also the last mark of a step.
_CHUNK_BYTES = 4 << 20  # torch's store refuses values of more than 8 MiB.
# Gradient accumulation never gets a rank this far ahead of one that it still trains with.
_MOST_STEPS_WITHOUT = 1024


class Exchange:
    """One rank's side of the exchange, in one pass. Steps count from 0 at the start of the pass."""

    def __init__(self, peers: Peers, *, is_resumed: bool = False) -> None:
        self._peers, self._store, self._is_resumed = peers, peers.store, is_resumed
        self.is_open = True  # False once no later step can be levelled.
        # Whether the user's loop runs collectives, so that a rank that is slow will still come.
        self.in_lockstep = False
        self._has_offered = False
        self._last_voted = self.last_levelled = -1  # These are steps.
        self._verdict_key = f"{peers.prefix}/verdict"
        peers.garbage.add(self._verdict_key)
        self._verdict = b""  # as last seen: the last step decided, and the last one levelled
        self._missing_since: int | None = None  # The step from which ranks are not waited for.
        self._step_keys: deque[tuple[int, str]] = deque()

    @property
    def goes_without_some(self) -> bool:
        return self._missing_since is not None

    def wait_again(self) -> None:
        """Wait in the next step, although some ranks have failed to come."""
        self._missing_since = None

    def vote(self, step: int, *, is_short: bool) -> None:
        """Say whether this rank is short of a batch for `step`, unless it has said so already."""
        if step > self._last_voted + 1:  # It made the steps between in the pass that this succeeds.
            self.decide(step - 1, level=False)
        for next_step in range(self._last_voted + 1, step + 1):
            is_short = is_short or self.last_levelled >= 0
            self._store.add(self._key(next_step, "votes"), 1 + _SHORT * is_short)
            self._last_voted = next_step
        self._peers.reach((step - 1, 0))

    def is_any_short(self, step: int) -> bool:
        """Wait for the votes, and return whether the step needs offers."""
        key, ranks, votes = f"{self._peers.prefix}/votes/{step}", self._peers.ranks, 0

        def is_ready() -> bool:
            nonlocal votes
            votes = self._store.add(key, 0)
            return votes == ranks or votes >= _SHORT or self.is_decided(step)

        self._wait(is_ready, step, (step - 1, 0), self._grace(waiting.SHORT_GRACE))
        if votes % _SHORT == ranks:
            self._missing_since = None
            self._delete_keys_before(step - 1)
        elif votes < _SHORT:
            self.decide(step, level=False)
        return votes >= _SHORT

    def offers(self, step: int, round_: int, offer: Any, *, has_batch: bool) -> list[Any] | None:
        """Post an offer, and return those of all ranks, or None if the step is not levelled."""
        peers, mark = self._peers, (step, round_ + 1)
        lines, counter = (self._key(step, f"{name}/{round_}") for name in ("offers", "offered"))
        self._store.append(lines, json.dumps([peers.rank, offer], separators=(",", ":")) + ",")
        count = self._store.add(counter, 1)
        peers.reach(mark)

        def is_ready() -> bool:
            nonlocal count
            count = count if count == peers.ranks else self._store.add(counter, 0)
            return count == peers.ranks or (not round_ and self.is_decided(step))

        if round_:
            self._wait_within_step(is_ready, mark)
        else:
            self._wait(is_ready, step, mark, self._grace_for_offers(has_batch))
            if not self.decide(step, level=count == peers.ranks):
                return None
        self.last_levelled, self._missing_since = step, None
        by_rank = dict(json.loads(b"[%b]" % self._store.get(lines)[:-1]))
        return [by_rank[rank] for rank in range(peers.ranks)]

    def send(self, step: int, taker: int, data: bytes) -> None:
        key = f"{self._peers.prefix}/data/{step}/{self._peers.rank}/{taker}"
        starts = range(0, len(data), _CHUNK_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"{key}/{number}", data[start : start + _CHUNK_BYTES])
        self._store.set(key, str(len(starts)))

    def receive(self, step: int, giver: int) -> bytes:
        key = f"{self._peers.prefix}/data/{step}/{giver}/{self._peers.rank}"
        self._wait_within_step(lambda: self._store.check([key]), (step, _LAST), giver)
        chunks = [f"{key}/{number}" for number in range(int(self._store.get(key)))]
        data = b"".join(map(self._store.get, chunks))
        for read in (key, *chunks):
            self._store.delete_key(read)
        return data

    def end_step(self, step: int) -> None:
        """Note that this rank needs nothing more from the store for a levelled step."""
        self._peers.reach((step, _LAST))

    def wait_for_readers(self) -> None:
        """Wait until all ranks have what they need of the last step that this rank has levelled.

        The process that holds the store calls this, because it may exit right after the pass.
        """
        peers, last = self._peers, (self.last_levelled, _LAST)

        def is_behind(rank: int, status: Status) -> bool:
            return status.activity is Activity.LOADING and status.mark < last

        def is_ready() -> bool:
            return not any(is_behind(*entry) for entry in peers.statuses().items())

        if self.last_levelled >= 0:
            wait(peers, is_ready, is_behind, Grace.short(is_optional=True))

    def decide(self, step: int, *, level: bool) -> bool:
        """Decide whether `step` is levelled, unless another rank has. Returns the decision."""
        while self._seen()[0] < step:
            decision = f"{step} {step if level else self._seen()[1]}"
            seen = self._store.compare_set(self._verdict_key, self._verdict, decision)
            # If nothing has changed, the key is gone, as the other ranks left long ago.
            self._note(b"%d -1" % _LAST if seen == self._verdict else seen)
        if self._missing_since is not None and step - self._missing_since == _MOST_STEPS_WITHOUT:
            self.close()
        return self._seen()[1] == step

    def is_decided(self, step: int = _LAST) -> bool:
        """Whether some rank has decided `step`. With no step, whether one has closed the pass."""
        if self._seen()[0] < step:
            self._note(self._store.peek(self._verdict_key) or b"")
        return self._seen()[0] >= step

    def close(self) -> None:
        """Level no later step, on any rank."""
        self._missing_since = None
        with suppress(StoreGone):
            self.decide(_LAST, level=False)
            self._peers.close()
        self.is_open = False

    def _note(self, verdict: bytes) -> None:
        self._verdict = verdict
        self.is_open = self._seen()[0] < _LAST

    def _seen(self) -> tuple[int, int]:
        """The last step that was decided, and the last that was levelled, as far as is known."""
        decided, levelled = self._verdict.split() or (b"-1", b"-1")
        return int(decided), int(levelled)

    def _grace(self, together: float) -> Grace:
        if self.in_lockstep:
            return Grace(inf, inf)
        # Ranks that have loaded a checkpoint will all come, though some take much longer.
        alone = waiting.LONG_GRACE if self._is_resumed else waiting.SHORT_GRACE
        return Grace(alone, together)

    def _grace_for_offers(self, has_batch: bool) -> Grace:
        """A rank that is short needs all the others, so they get longer than for their votes."""
        if not self.in_lockstep:
            grace = self._grace(waiting.LONG_GRACE)
            return grace if has_batch else grace._replace(alone=waiting.LONG_GRACE)
        if not self._has_offered:
            self._has_offered, self._missing_since = True, None
        return Grace(inf, inf, blocked=waiting.SHORT_GRACE)

    def _wait(self, is_ready: Callable[[], bool], step: int, mark: Mark, grace: Grace) -> None:
        """Wait for the ranks to reach `mark`, unless they have failed to come before."""
        if self._missing_since is not None:
            is_ready()
        elif not wait(self._peers, is_ready, lambda rank, status: status.mark < mark, grace):
            self._missing_since = step

    def _wait_within_step(
        self, is_ready: Callable[[], bool], mark: Mark, only: int | None = None
    ) -> None:
        """Wait for ranks that have agreed to level this step. They can fail only by an error."""

        def is_behind(rank: int, status: Status) -> bool:
            return status.mark < mark and only in (None, rank)

        if not wait(self._peers, is_ready, is_behind, Grace.short()):
            failed = (entry[0] for entry in self._peers.statuses().items() if is_behind(*entry))
            raise RuntimeError(
                f"rank {self._peers.rank} can't finish its step, because {named(failed)} failed "
                "while the ranks were handing each other batches. See the error there."
            )

    def _key(self, step: int, name: str) -> str:
        """The key for one of a step's messages. It is deleted when all ranks are past the step."""
        key = f"{self._peers.prefix}/{name}/{step}"
        self._step_keys.append((step, key))
        self._peers.garbage.add(key)
        return key

    def _delete_keys_before(self, step: int) -> None:
        while self._step_keys and self._step_keys[0][0] < step:
            of_step, key = self._step_keys.popleft()
            self._peers.garbage.discard(key)
            if of_step % self._peers.ranks == self._peers.rank:
                self._store.delete_key(key)
