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
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any, TypeVar

import torch.distributed as dist

from shardpipes.loader.ranks import peers as timing
from shardpipes.loader.ranks.peers import Activity, Grace, Mark, Peers, named
from shardpipes.torch_compat.torch_internals import collectives_begun

T = TypeVar("T")

_SHORT = 1 << 32  # A short rank adds this to the counter, besides its vote of 1.
_LAST = 1 << 62  # A verdict for this step ends the levelling. It is also the last mark of a step.
_CHUNK_BYTES = 4 << 20  # torch's store refuses values of more than 8 MiB.
# A peek may have run this many steps, as a device and a trainer each fetch ahead.
_REPEATABLE_STEPS = 4
# Gradient accumulation never gets a rank this far ahead of one that it still trains with.
_MOST_STEPS_WITHOUT = 1024
_MOMENT_SECONDS = 1.0


class Exchange:
    """One rank's side of the exchange, in one pass. Steps count from 0 at the start of the pass."""

    def __init__(self, peers: Peers, *, is_resumed: bool = False) -> None:
        self._peers, self._store, self._is_resumed = peers, peers.store, is_resumed
        self.is_open = True  # False once no later step can be levelled.
        self.has_levelled = False
        self._last_voted = self.last_offered = -1  # These are steps.
        self._verdict_key = f"{peers.prefix}/verdict"
        peers.garbage.add(self._verdict_key)
        self._verdict = b""  # as last seen: the last step decided, and the last one levelled
        self._missing_since: int | None = None  # The step from which ranks are not waited for.
        self._collectives = collectives_begun()
        self.steps_with_collectives = 0  # It counts no further than 2.
        self._step_keys: deque[tuple[int, str]] = deque()
        self._results: dict[tuple[Any, ...], Any] = {}

    @property
    def in_lockstep(self) -> bool:
        """Whether the user's loop runs collectives, so that every rank must come to every step."""
        return self.steps_with_collectives > 1

    @property
    def goes_without_some(self) -> bool:
        return self._missing_since is not None

    def begin_step(self) -> None:
        """Note whether the user's code has run a collective since the last step."""
        if not self.in_lockstep and (begun := collectives_begun()) != self._collectives:
            self._collectives = begun
            self.steps_with_collectives += 1

    def vote(self, step: int, *, is_short: bool) -> None:
        """Say whether this rank is short of a batch for `step`, unless it has said so already."""
        if step > self._last_voted:
            self._store.add(self._key(step, "votes"), 1 + _SHORT * (is_short or self.has_levelled))
            self._last_voted = step
            self._peers.reach((step - 1, 0))

    def meet(self) -> None:
        """Wait for the other ranks to join, in a pass that needs no votes."""
        self.vote(0, is_short=False)
        self.is_any_short(0)

    def stays_open(self) -> bool:
        """Whether no rank leaves the pass in a moment, as all do if they start over together."""
        deadline = time.monotonic() + _MOMENT_SECONDS
        with suppress(dist.DistError):
            while not self._is_decided(_LAST):
                if time.monotonic() > deadline:
                    return True
                time.sleep(0.05)
        return False

    def is_any_short(self, step: int) -> bool:
        """Wait for the votes, and return whether the step needs offers."""
        return self._once((step, "votes"), lambda: self._read_votes(step))

    def _read_votes(self, step: int) -> bool:
        key, ranks, votes = f"{self._peers.prefix}/votes/{step}", self._peers.ranks, 0

        def is_ready() -> bool:
            nonlocal votes
            votes = self._store.add(key, 0)
            return votes == ranks or votes >= _SHORT or self._is_decided(step)

        self._wait(is_ready, step, (step - 1, 0), Grace(*self._graces(timing.SHORT_GRACE)))
        if votes % _SHORT == ranks:
            self._missing_since = None
            self._delete_keys_before(step - 1)
        elif votes < _SHORT:
            self.decide(step, level=False)
        return votes >= _SHORT

    def offers(self, step: int, round_: int, offer: Any, *, has_batch: bool) -> list[Any] | None:
        """Post an offer, and return those of all ranks, or None if the step is not levelled."""
        return self._once((step, round_), lambda: self._gathered(step, round_, offer, has_batch))

    def _gathered(self, step: int, round_: int, offer: Any, has_batch: bool) -> list[Any] | None:
        peers, mark, self.last_offered = self._peers, (step, round_ + 1), step
        lines, counter = (self._key(step, f"{name}/{round_}") for name in ("offers", "offered"))
        self._store.append(lines, json.dumps([peers.rank, offer], separators=(",", ":")) + ",")
        count = self._store.add(counter, 1)
        self._peers.reach(mark)

        def is_ready() -> bool:
            nonlocal count
            count = count if count == peers.ranks else self._store.add(counter, 0)
            return count == peers.ranks or (not round_ and self._is_decided(step))

        if round_:
            self._wait_within_step(is_ready, mark)
        else:
            alone, together = self._graces(timing.LONG_GRACE)
            self._wait(
                is_ready, step, mark, Grace(alone if has_batch else timing.LONG_GRACE, together)
            )
            if not self.decide(step, level=count == peers.ranks):
                return None
        self.has_levelled, self._missing_since = True, None
        by_rank = dict(json.loads(b"[%b]" % self._store.get(lines)[:-1]))
        return [by_rank[rank] for rank in range(peers.ranks)]

    def send(self, step: int, taker: int, data: bytes) -> None:
        def post() -> None:
            key = f"{self._peers.prefix}/data/{step}/{self._peers.rank}/{taker}"
            starts = range(0, len(data), _CHUNK_BYTES)
            for number, start in enumerate(starts):
                self._store.set(f"{key}/{number}", data[start : start + _CHUNK_BYTES])
            self._store.set(key, str(len(starts)))

        self._once((step, "send", taker), post)

    def receive(self, step: int, giver: int) -> bytes:
        def fetch() -> bytes:
            key = f"{self._peers.prefix}/data/{step}/{giver}/{self._peers.rank}"
            self._wait_within_step(lambda: self._store.check([key]), (step, _LAST), giver)
            chunks = [f"{key}/{number}" for number in range(int(self._store.get(key)))]
            data = b"".join(map(self._store.get, chunks))
            for read in (key, *chunks):
                self._store.delete_key(read)
            return data

        return self._once((step, "receive", giver), fetch)

    def end_step(self, step: int) -> None:
        """Note that this rank needs nothing more from the store for a levelled step."""
        self._peers.reach((step, _LAST))

    def wait_for_readers(self) -> None:
        """Wait until all ranks have what they need of the last step that this rank has levelled.

        The process that holds the store calls this, because it may exit right after the pass.
        """
        peers = self._peers
        last = self._seen()[1], _LAST

        def is_behind(rank: int, status: timing.Status) -> bool:
            return status.activity is Activity.LOADING and status.mark < last and rank != peers.rank

        if self.has_levelled:
            with suppress(TimeoutError):
                peers.wait(
                    lambda: not any(is_behind(*entry) for entry in peers.statuses().items()),
                    is_behind,
                    Grace(timing.SHORT_GRACE, timing.SHORT_GRACE),
                )

    def decide(self, step: int, *, level: bool) -> bool:
        """Decide whether `step` is levelled, unless another rank has. Returns the decision."""
        while self._seen()[0] < step:
            decision = f"{step} {step if level else self._seen()[1]}"
            seen = self._store.compare_set(self._verdict_key, self._verdict, decision)
            if seen == self._verdict:  # The key is gone, as the other ranks left long ago.
                seen = b"%d -1" % _LAST
            self._verdict = seen
        self.is_open = self._seen()[0] < _LAST
        if self._missing_since is not None and step - self._missing_since == _MOST_STEPS_WITHOUT:
            self.close()
        return self._seen()[1] == step

    def close(self) -> None:
        """Level no later step, on any rank."""
        self.is_open, self._missing_since = False, None
        if self._peers.can_post:
            try:
                self.decide(_LAST, level=False)
                self._peers.close()
            except dist.DistError:
                self._peers.is_reachable = False

    def _seen(self) -> tuple[int, int]:
        """The last step that was decided, and the last that was levelled, as far as is known."""
        decided, levelled = self._verdict.split() or (b"-1", b"-1")
        return int(decided), int(levelled)

    def _is_decided(self, step: int) -> bool:
        if self._seen()[0] < step:
            self._verdict = self._peers.peek(self._verdict_key) or b""
        return self._seen()[0] >= step

    def _graces(self, together: float) -> tuple[float, float]:
        # Ranks that have loaded a checkpoint will all come, though some take much longer.
        alone = timing.LONG_GRACE if self._is_resumed else timing.SHORT_GRACE
        return alone, inf if self.in_lockstep else together

    def _wait(self, is_ready: Callable[[], bool], step: int, mark: Mark, grace: Grace) -> None:
        """Wait for the ranks to reach `mark`, unless they have failed to come before."""
        if self._missing_since is not None:
            is_ready()
        elif not self._peers.wait(is_ready, lambda rank, status: status.mark < mark, grace):
            self._missing_since = step

    def _wait_within_step(
        self, is_ready: Callable[[], bool], mark: Mark, only: int | None = None
    ) -> None:
        """Wait for ranks that have agreed to level this step. They can fail only by an error."""

        def is_behind(rank: int, status: timing.Status) -> bool:
            return status.mark < mark and only in (None, rank)

        if not self._peers.wait(is_ready, is_behind, Grace(timing.SHORT_GRACE, timing.SHORT_GRACE)):
            failed = (
                rank for rank, status in self._peers.statuses().items() if is_behind(rank, status)
            )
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

    def _once(self, what: tuple[Any, ...], action: Callable[[], T]) -> T:
        """Do `action`, unless a peek has done it already. `what` begins with its step."""
        if what[0] > _REPEATABLE_STEPS:
            if what[0] > _REPEATABLE_STEPS + 1:
                self._results.clear()
            return action()
        if what not in self._results:
            self._results[what] = action()
        result: T = self._results[what]
        return result
