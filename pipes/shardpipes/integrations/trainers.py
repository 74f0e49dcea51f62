"""Where trainers meet an `sp.DataLoader`: its `sampler`, and the start of each pass."""

import weakref
from collections.abc import Iterator
from itertools import repeat
from types import FrameType
from typing import TYPE_CHECKING, Any

from shardpipes.integrations import accelerate, lightning, ray

if TYPE_CHECKING:
    from shardpipes.loader.data_loader import DataLoader
    from shardpipes.loader.epoch_loop import EpochLoop


class EpochSampler:
    """Stands where trainers look for a `DistributedSampler`, through which they name epochs."""

    def __init__(self, loader: "DataLoader[Any]", epoch_loop: "EpochLoop") -> None:
        # Weak, so that dropping the loader stops its persistent workers at once.
        self._loader = weakref.proxy(loader)
        self.epoch_loop = epoch_loop

    def set_epoch(self, epoch: int) -> None:
        if (fit := lightning.FitLoop.calling(self)) is None:
            self.name(epoch)
        else:
            fit.set_epoch(epoch)

    def name(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)
        # Lightning names the epoch after iter(), and may have fetched a batch by then.
        self.epoch_loop.let_running_pass_answer(epoch)

    def steps(self) -> int:
        return len(self._loader)

    def pass_begins(self, steps: int | None) -> bool:
        """Tell the calling trainer the steps left, and say if it holds one batch in reserve."""
        if steps is not None and (fit := lightning.FitLoop.calling(self)):
            fit.end_epoch_at(fit.fetched + steps)
        return lightning.fetches_ahead() or ray.fetches_ahead()

    def __iter__(self) -> Iterator[None]:
        return repeat(None)


def has_prepared(loader: Any) -> bool:
    """Whether this loader is what a trainer made of one, in order to split it."""
    return type(loader).__module__.startswith(("accelerate.", "ray."))


def mark_prepared(loader: Any) -> None:
    """Have `accelerator.prepare` return it as it is. Were that ignored, `refuse_split` raises."""
    loader._is_accelerate_prepared = True


def counts_epochs_by_length(caller: FrameType) -> bool:
    """Whether this is transformers' Trainer, which resumes a loader with no length in epoch 0."""
    return caller.f_globals.get("__name__") == "transformers.trainer"


def saves_one_ranks_state() -> bool:
    """Whether the caller is making a checkpoint that will hold one rank's objects."""
    return lightning.is_saving() or accelerate.is_saving()


def may_save_alone() -> bool:
    """Whether a trainer is at work that lets one rank make a checkpoint by itself."""
    return accelerate.is_running()
