"""Getting all ranks' states to one rank, for a trainer that saves only that rank's objects.

A collective would hang if that rank saves alone, as Accelerate allows. So the ranks post their
states to the process group's store, and the saving rank reads them from there.
"""

import json
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from shardpipes.errors import warn
from shardpipes.state.progress import Progress
from shardpipes.state.uncounted_states import absent_state
from shardpipes.torch_compat.torch_internals import default_store

# How far a rank may have run ahead of the one that saves, as under gradient accumulation.
_STEPS_KEPT = 128
_LARGEST_ROUTINE_POST = 64 << 10  # A larger state is not posted at every step.
_PATIENCE_SECONDS = 30.0


class StateExchange:
    """Posts and collects one loader's states."""

    def __init__(self) -> None:
        self._patience = _PATIENCE_SECONDS

    def post(
        self,
        channel: str,
        rank: int,
        progress: Progress,
        state: dict[str, Any],
        *,
        for_checkpoint: bool,
    ) -> None:
        """Post this rank's state, because it is being saved or in case another rank saves."""
        text = json.dumps([_stamp(progress), state])
        if for_checkpoint or len(text) <= _LARGEST_ROUTINE_POST:
            with suppress(dist.DistError):  # The rank that hosts the store has exited.
                default_store().set(_key(channel, rank, progress), text)

    def collect(self, channel: str, ranks: list[int], progress: Progress) -> list[dict[str, Any]]:
        """Wait for the states that `ranks` had at this step. A missing one gets a placeholder."""
        store, deadline = default_store(), time.monotonic() + self._patience
        states: dict[int, dict[str, Any]] = {}
        with suppress(dist.DistError):
            while True:
                for rank in set(ranks) - set(states):
                    if store.check([key := _key(channel, rank, progress)]):
                        stamp, state = json.loads(store.get(key))
                        if stamp == _stamp(progress):
                            states[rank] = state
                if len(states) == len(ranks) or time.monotonic() > deadline:
                    break
                time.sleep(0.01)
        if len(states) < len(ranks):
            self._patience = min(self._patience, 1)
            warn(
                f"{len(ranks) - len(states)} ranks were not at step {progress.steps} of epoch "
                f"{progress.epoch}, so this checkpoint lacks their positions. It resumes only with "
                "the same ranks and num_workers, by replaying the epoch. Wrap the loader in "
                "sp.fullsync, and save on all ranks."
            )
        return [states.get(rank) or absent_state(rank) for rank in ranks]


def _key(channel: str, rank: int, progress: Progress) -> str:
    return f"{channel}/state/{rank}/{progress.steps % _STEPS_KEPT}"


def _stamp(progress: Progress) -> list[int]:
    """Identifies a step. The keys are reused, so a post may be from another step."""
    return [progress.epoch, progress.steps, progress.steps_before_resume]
