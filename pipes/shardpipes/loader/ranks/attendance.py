"""What ranks need to know of each other's passes, for counted pipes too, at no cost per step."""

import time
from collections import Counter
from contextlib import suppress

import torch.distributed as dist

from shardpipes.errors import PipeOrderError, warn
from shardpipes.loader.ranks import waiting
from shardpipes.loader.ranks.signs_of_life import Sign, sign_of
from shardpipes.loader.ranks.store import Store, StoreGone
from shardpipes.state.progress import Progress

_ALONE = (
    "sp.DataLoader splits a data set over all ranks, but only rank {} iterates this one, so it "
    "gets just a part of the samples. Iterate it on every rank, or give one rank all of it with "
    "sp.DataLoader(sp.source(dataset).unsharded(), ...)."
)


class _OwnPasses(Counter[tuple[str, str]]):
    """How many passes this process has begun and ended, by data set."""


class LoneRankCheck:
    """Notices that one rank alone iterates a data set which the loader has split unasked."""

    def __init__(self, channel: str) -> None:
        self._key = f"{channel}/passes"
        self._store = Store.current()
        self._own = self._store.local(_OwnPasses)

    def begin(self) -> None:
        """Count a pass, and raise if this rank has made a whole earlier one alone."""
        with suppress(StoreGone):
            self._store.add(self._key, 1)
            self._own[self._key, "begun"] += 1
        if self._own[self._key, "ended"] and self._is_alone(waiting.LONG_GRACE):
            raise PipeOrderError(_ALONE.format(dist.get_rank()))

    def end(self) -> None:
        """Warn if no other rank has begun, as this may be the last pass."""
        self._own[self._key, "ended"] += 1
        if self._is_alone(waiting.SHORT_GRACE):
            warn(_ALONE.format(dist.get_rank()))

    def _is_alone(self, seconds: float) -> bool:
        """Whether no other rank has begun within `seconds`, and the next one is not just late."""
        deadline = time.monotonic() + seconds
        neighbour = (dist.get_rank() + 1) % dist.get_world_size()
        with suppress(StoreGone):
            while True:
                sign = sign_of(self._store, neighbour)
                if self._store.add(self._key, 0) > self._own[self._key, "begun"]:
                    return False
                # One that seems blocked gets its time too, as gloo counts a send as a collective.
                if sign is Sign.ENDED or time.monotonic() > deadline:
                    return sign is not Sign.BUSY
                time.sleep(0.02)
        return False


class FirstPass:
    """The first pass of a loader, or after a load. It does not count if it is only a peek.

    `key` identifies the pass on all ranks, or is None if there are no others.
    """

    def __init__(self, start: Progress, key: str | None) -> None:
        self.start, self._key = start, key
        self._store = Store.current() if key else None

    def is_peek(self, progress: Progress) -> bool:
        """Whether this rank took just one batch, and no other rank has left the pass later."""
        if progress.steps != self.start.steps + 1:
            return False
        with suppress(StoreGone):
            return not (self._store and self._store.check([self._key]))
        return True

    def note_break(self, progress: Progress) -> None:
        """Tell the other ranks if this one has stopped early, but after more than a peek."""
        if self._store and progress.steps > self.start.steps + 1:
            with suppress(StoreGone):
                self._store.set(self._key, "1")
