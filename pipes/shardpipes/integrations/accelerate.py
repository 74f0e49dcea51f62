"""Keeping Accelerate from splitting, or skipping into, what is split already; seeing it save."""

import sys
from typing import Any

from shardpipes.callstack import CallSite, Library
from shardpipes.errors import PipeOrderError, StateError, warn

ACCELERATE = Library("Accelerate", "1.0 to 1.16", ("accelerate",))

_SPLITTERS = [
    CallSite(ACCELERATE, "data_loader", name)
    for name in ("DataLoaderDispatcher", "IterableDatasetShard", "BatchSamplerShard")
]
_SKIPPER = CallSite(ACCELERATE, "data_loader", "SkipDataLoader.__iter__")
_PREPARED = [
    CallSite(ACCELERATE, "data_loader", name)
    for name in ("DataLoaderDispatcher", "DataLoaderShard")
]
_SAVE = CallSite(ACCELERATE, "checkpointing", "save_custom_state")
_TRAINER = (
    "In place of transformers' Trainer, use shardpipes.integrations.transformers.Trainer "
    "(see docs/trainers.md)."
)


def is_running() -> bool:
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.is_initialized())


def is_saving() -> bool:
    return _SAVE.frame() is not None


def refuse_split() -> None:
    """Raise inside a loader that Accelerate rebuilt in order to split it over processes."""
    for splitter in (place.caller() for place in _SPLITTERS):
        if splitter is None:
            continue
        ACCELERATE.require(state := getattr(splitter, "state", splitter), "num_processes")
        if state.num_processes > 1:
            raise PipeOrderError(
                "Accelerate is splitting this loader over its processes, which would lose or "
                "repeat samples. Give accelerator.prepare an sp.DataLoader or sp.prepare(loader), "
                f"which it leaves alone. {_TRAINER}"
            )


def refuse_skip() -> None:
    if _SKIPPER.frame() is not None:
        raise StateError(
            "skip_first_batches builds a new loader with another order, and would lose and repeat "
            f"samples. Resume with sp.DataLoader's load_state_dict. {_TRAINER}"
        )


def warn_of_skip() -> None:
    """For a pass that torch's generator orders. A program may have seeded that as it was before."""
    for prepared in (place.caller() for place in _PREPARED):
        if prepared is None:
            continue
        ACCELERATE.require(prepared, "skip_batches")
        if prepared.skip_batches:
            warn(
                "skip_first_batches is skipping into an order that was drawn anew, which loses and "
                f"repeats samples. Resume with sp.DataLoader's load_state_dict. {_TRAINER}"
            )


def unwrapped(dataset: Any) -> Any:
    """The data set that Accelerate has wrapped in order to split it, or else `dataset`."""
    shard = getattr(sys.modules.get("accelerate.data_loader"), "IterableDatasetShard", ())
    return dataset.dataset if isinstance(dataset, shard) else dataset
