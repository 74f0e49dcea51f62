"""Bringing all ranks' places to a rank whose trainer saves only its own object.

A collective would hang where that rank saves alone, as Accelerate allows. So the ranks leave their
records in the process group's store, where it picks them up.
"""

import json
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from shardpipes.errors import warn
from shardpipes.state.progress import Progress
from shardpipes.state.uncounted_states import absent
from shardpipes.torch_compat.torch_internals import default_store

# How far a rank may have run ahead of the one that saves, as under gradient accumulation.
_STEPS_KEPT = 128
_LARGEST_UNASKED = 64 << 10
_PATIENCE_SECONDS = 30.0


class StateExchange:
    def __init__(self) -> None:
        self._patience = _PATIENCE_SECONDS

    def post(
        self, channel: str, rank: int, progress: Progress, state: dict[str, Any], *, asked: bool
    ) -> None:
        text = json.dumps([_stamp(progress), state])
        if asked or len(text) <= _LARGEST_UNASKED:
            with suppress(dist.DistError):  # the rank that holds the store has finished and left
                default_store().set(_key(channel, rank, progress), text)

    def collect(self, channel: str, ranks: list[int], progress: Progress) -> list[dict[str, Any]]:
        """The states that these ranks had at the same step, or a note of their absence."""
        store, deadline = default_store(), time.monotonic() + self._patience
        found: dict[int, dict[str, Any]] = {}
        with suppress(dist.DistError):
            while True:
                for rank in set(ranks) - set(found):
                    if store.check([key := _key(channel, rank, progress)]):
                        stamp, state = json.loads(store.get(key))
                        if stamp == _stamp(progress):
                            found[rank] = state
                if len(found) == len(ranks) or time.monotonic() > deadline:
                    break
                time.sleep(0.01)
        if len(found) < len(ranks):
            self._patience = min(self._patience, 1)
            warn(
                f"{len(ranks) - len(found)} ranks were not at step {progress.steps} of epoch "
                f"{progress.epoch}, so this checkpoint lacks their places, and resumes only on "
                "this layout, by a replay. Wrap the loader in sp.fullsync, and save on all ranks."
            )
        return [found.get(rank) or absent(rank) for rank in ranks]


def _key(channel: str, rank: int, progress: Progress) -> str:
    return f"{channel}/state/{rank}/{progress.steps % _STEPS_KEPT}"


def _stamp(progress: Progress) -> list[int]:
    return [progress.epoch, progress.steps, progress.steps_before]
