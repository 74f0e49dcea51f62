"""Recognising the trainer that drives a loader. None of them says so, except by the call stack."""

import sys
from types import FrameType
from typing import Any

from shardpipes.errors import PipeOrderError, StateError

LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


def caller(packages: tuple[str, ...], *methods: str) -> Any:
    """The `self` of the nearest caller in `packages` whose qualified name starts as given."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_qualname.startswith(methods) and module.startswith(packages):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


def caller_fetches_ahead() -> bool:
    """Whether the caller that takes a pass's first batch always holds one batch in reserve."""
    fetchers = ("_PrefetchDataFetcher.__iter__", "_WrappedDataLoader._prefetch_next_batch")
    return caller((*LIGHTNING, "ray.train."), *fetchers) is not None


def refuse_accelerate_split() -> None:
    """Raise inside a loader that Accelerate rebuilt in order to split it over processes."""
    splitters = ("DataLoaderDispatcher.", "IterableDatasetShard.", "BatchSamplerShard.")
    splitter = caller(("accelerate.",), *splitters)
    if splitter is not None and getattr(splitter, "state", splitter).num_processes > 1:
        raise PipeOrderError(
            "Accelerate is splitting this loader over its processes, which would lose or repeat "
            "samples. Give accelerator.prepare an sp.DataLoader or sp.prepare(loader), which it "
            "leaves alone. Under transformers' Trainer, return one from get_train_dataloader."
        )


def refuse_accelerate_skip() -> None:
    if caller(("accelerate.",), "SkipDataLoader.__iter__") is not None:
        raise StateError(
            "skip_first_batches builds a new loader with another order, and would lose and repeat "
            "samples. Resume with sp.DataLoader's load_state_dict, and under transformers' "
            "Trainer set ignore_data_skip=True."
        )
