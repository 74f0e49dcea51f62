"""Support for Accelerate."""

import sys
from typing import Any

from shardpipes.callstack import CallSite, Library
from shardpipes.errors import PipeOrderError, StateError, warn
from shardpipes.torch_compat.hooks import TrainerHooks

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
_TRAINER_ADVICE = (
    "In place of transformers' Trainer, use shardpipes.integrations.transformers.Trainer "
    "(see docs/reference/trainers.md)."
)


class AccelerateHooks(TrainerHooks):
    """Keeps Accelerate from splitting data twice or skipping into it."""

    def refuse_split(self) -> None:
        for splitter in (site.caller() for site in _SPLITTERS):
            if splitter is None:
                continue
            ACCELERATE.require(state := getattr(splitter, "state", splitter), "num_processes")
            if state.num_processes > 1:
                raise PipeOrderError(
                    "Accelerate is splitting this loader over its processes, which would lose or "
                    "repeat samples. Give accelerator.prepare an sp.DataLoader or "
                    f"sp.prepare(loader), which it leaves alone. {_TRAINER_ADVICE}"
                )

    def refuse_skip(self) -> None:
        if _SKIPPER.frame() is not None:
            raise StateError(
                "skip_first_batches builds a new loader with another order, and would lose and "
                f"repeat samples. Resume with sp.DataLoader's load_state_dict. {_TRAINER_ADVICE}"
            )

    def warn_of_skip(self) -> None:
        for prepared in (site.caller() for site in _PREPARED):
            if prepared is None:
                continue
            ACCELERATE.require(prepared, "skip_batches", "iteration")
            if not prepared.skip_batches:
                continue
            advice = f"Resume with sp.DataLoader's load_state_dict. {_TRAINER_ADVICE}"
            if prepared.iteration:
                raise StateError(
                    f"skip_first_batches would resume epoch {prepared.iteration} in another order "
                    f"than it had, and lose and repeat samples. {advice}"
                )
            # The first epoch's order does come again under the same seed, and Accelerate may not
            # have been told of a later one.
            warn(
                "skip_first_batches loses and repeats samples of a shuffled pipe, except in the "
                f"first epoch and with the same seeds. {advice}"
            )

    def unwrap(self, dataset: Any) -> Any:
        shard = getattr(sys.modules.get("accelerate.data_loader"), "IterableDatasetShard", ())
        return dataset.dataset if isinstance(dataset, shard) else dataset

    def has_prepared(self, loader: Any) -> bool:
        return type(loader).__module__.startswith("accelerate.")

    def mark_prepared(self, loader: Any) -> None:
        # If a later Accelerate ignores this attribute, `refuse_split` raises.
        loader._is_accelerate_prepared = True
